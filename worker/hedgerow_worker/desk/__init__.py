"""Daily desk operations: orders, valuation of current holdings, and ledgers."""
