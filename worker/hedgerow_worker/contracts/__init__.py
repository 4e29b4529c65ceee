"""Contract types: their payoffs, exercise dates, Black-Scholes values and price bounds."""
