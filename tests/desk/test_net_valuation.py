"""`price` adds the hedges' holdings to the book."""

import math

import pytest

from hedgerow import tables
from hedgerow_worker.desk.holdings import value_holdings
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.progress import Monitor

MARKET = {"dates": 21, "rate": 0.03, "underlyings": [{"kind": "gbm", "name": "KLM", "spot": 50, "volatility": 0.3}]}


def test_stock_rows_are_in_the_net_and_not_in_the_book(client, tmp_path):
    options = "ticker,type,qty,strike,multiplier\nKLM,euro call,-4,50,100\n"
    (path := tmp_path / "positions.csv").write_text(options)
    unhedged = client.price({"files": {"positions": path}, "market": MARKET})
    assert unhedged["net"] == unhedged["book"]
    path.write_text(options + "KLM,stock,150,,\nKLM,stock,60,,\n")
    reply = client.price({"files": {"positions": path}, "market": MARKET})
    book = unhedged["book"]["numbers"]
    assert reply["book"]["numbers"] == book
    assert reply["net"]["numbers"] == book | {"value": book["value"] + 210 * 50, "delta": [book["delta"][0] + 210]}
    [net_row] = (line for line in tables.format_valuation(reply).splitlines() if line.startswith("net"))
    assert net_row.split()[2] == tables.format_number(book["delta"][0] + 210)


def test_held_derivatives_have_their_model_values():
    def value_hedges(*hedges):
        return value_holdings(Scenario.parse({"market": MARKET, "hedges": hedges}), 1 << 14, 1, Monitor())

    # A long call and a short put that outlive the last date make a forward, which short stock hedges.
    option = {"kind": "option", "strike": 50, "expiry": 252}
    forward = value_hedges(
        option | {"right": "call", "holding": 2},
        option | {"right": "put", "holding": -2},
        {"kind": "stock", "holding": -2},
    )
    assert forward.numbers["value"] == pytest.approx(-100 * math.exp(-0.03))
    assert forward.numbers["delta"] == pytest.approx([0], abs=1e-9)
    variance = value_hedges({"kind": "variance_swap", "holding": 1000})
    expected = 1000 * 0.3**2 / 12 * math.exp(-0.03 / 12)
    assert variance.numbers["value"] == pytest.approx(expected, abs=4 * variance.standard_errors["value"])
    assert variance.standard_errors["value"] < 0.005 * expected
