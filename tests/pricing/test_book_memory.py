"""Large books are priced and sampled within the memory limit."""

import json
import subprocess
import sys

import psutil
import pytest

from hedgerow_worker import memory
from hedgerow_worker.errors import RequestError
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.pricing import valuation
from hedgerow_worker.pricing.exercise.holders import Holders
from hedgerow_worker.progress import Monitor
from support import GBM, HESTON

# Runs in a new process, as the peak resident size cannot be reset and the allocator's settings are the worker's.
MEASURE_PEAK_GROWTH = """
import json, resource, sys
from hedgerow_worker import memory
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.pricing import valuation
from hedgerow_worker.progress import Monitor

def get_peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

memory.reuse_freed_blocks()
scenario = Scenario.parse(json.load(sys.stdin))
valuation.value_book(scenario.model_copy(update={"book": scenario.book[:1]}), 1 << 15, 1, True, Monitor())
one_position_peak = get_peak_bytes()
valuation.value_book(scenario, 1 << 15, 1, True, Monitor())
print(get_peak_bytes() - one_position_peak)
"""
PUT = {"right": "put", "strike": 100, "quantity": 1}


def limit_free_memory(monkeypatch, free_bytes):
    memory.release_freed_blocks()
    monkeypatch.setattr(memory.budget, "limit", psutil.Process().memory_info().rss + free_bytes)


def test_peak_memory_does_not_grow_with_the_position_count():
    book = [PUT | {"kind": "lookback", "strike": 80 + index} for index in range(24)]
    scenario = json.dumps({"market": {"dates": 20, "underlyings": [GBM]}, "book": book})
    growth = subprocess.check_output([sys.executable, "-c", MEASURE_PEAK_GROWTH], input=scenario, text=True)
    assert int(growth) < 24 << 20


def test_an_autograd_graph_that_cannot_fit_is_rejected_before_it_is_built(monkeypatch):
    market = {"dates": 5000, "underlyings": [HESTON] * 8}
    scenario = Scenario.parse({"market": market, "book": [PUT | {"kind": "basket"}]})
    limit_free_memory(monkeypatch, 1 << 30)
    with pytest.raises(RequestError, match=r"market.dates: needs .* GiB of memory"):
        valuation.value_book(scenario, 2, 1, True, Monitor())


def test_equal_contracts_share_a_grid_and_too_many_distinct_ones_are_rejected(monkeypatch):
    def build_holders(term):
        book = [PUT | {"kind": "american", term: 70 + index} for index in range(60)]
        return Holders(Scenario.parse({"market": {"dates": 200, "underlyings": [GBM]}, "book": book}), 1, Monitor())

    limit_free_memory(monkeypatch, 128 << 20)
    assert len({id(grid) for grid in build_holders("quantity").grids.values()}) == 1
    with pytest.raises(RequestError, match=r"book: needs 0.268 GiB of memory"):
        build_holders("strike")
