"""Readers and writers of CSV, Excel and Parquet files.

This package imports polars, so the command line imports it lazily.
"""

from hedgerow.files.positions import read_positions
from hedgerow.files.prices import Prices, read_prices
from hedgerow.files.quotes import Quotes, read_quotes
from hedgerow.files.scenarios import Scenarios, read_scenarios
from hedgerow.files.writing import write_table

__all__ = [
    "Prices",
    "Quotes",
    "Scenarios",
    "read_positions",
    "read_prices",
    "read_quotes",
    "read_scenarios",
    "write_table",
]
