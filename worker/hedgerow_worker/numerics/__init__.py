"""Black formulas, Fourier quadrature and statistics. Nothing here knows a market or a contract."""
