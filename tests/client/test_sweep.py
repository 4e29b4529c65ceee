"""`hedgerow sweep` on local workers. benchmarks/cluster.py runs it on Ray."""

import json
import re
import subprocess

import pytest

import hedgerow
from hedgerow.sweep import grid, results
from hedgerow_protos.build import compute_build_id
from support import CLI_COMMAND, open_browser_page

STUDY = """
market = { dates = 10, underlyings = [{ kind = "gbm", volatility = 0.2 }] }
book = [{ kind = "european", right = "call", strike = 100, quantity = -1 }]
objective = { kind = "cvar", alpha = 0.9 }
training = { updates = 30, validation_paths = 500 }
assessment = { paths = 2000 }
"""


def test_a_sweep_runs_a_grid_reports_failures_and_resumes(tmp_path, client):
    (tmp_path / "desk").mkdir()
    (tmp_path / "desk" / "<b>call.toml").write_text(STUDY)

    def run_sweep(levels):
        options = ["--costs", "0.002", "--risk-levels", levels, "--seeds", "1,2", "--workers", "1", "--out", "out"]
        return subprocess.run([*CLI_COMMAND, "sweep", "desk", *options], cwd=tmp_path, capture_output=True, text=True)

    first = run_sweep("0.5,95")
    assert first.returncode == 1
    assert "risk level 95, seed 2: objective.alpha: must be less than 1" in first.stderr
    assert "must be less than 1" in (tmp_path / "out/report.html").read_text()
    intact, corrupt = (tmp_path / "out/runs").glob("*/result.json")
    modified_ns = intact.stat().st_mtime_ns
    corrupt.write_text("{")

    second = run_sweep(".5")
    assert (second.returncode, "1 of 2 studies are already done" in second.stderr) == (0, True)
    assert intact.stat().st_mtime_ns == modified_ns
    entries = json.loads((tmp_path / "out/sweep.json").read_text())
    study = hedgerow.load_study(tmp_path / "desk" / "<b>call.toml") | {"seed": 2}
    study |= {"hedges": [{"kind": "stock", "trading_cost": 0.002}], "objective": {"kind": "cvar", "alpha": 0.5}}
    risks = [item["comparison"]["strategies"][0]["risk"]["value"] for item in entries]
    assert (risks[1], entries[1]["comparison"]["level"]) == (
        client.run(study).comparison["policy"]["risk"]["value"],
        0.9,
    )
    with open_browser_page(offline=True) as page:
        page.goto((tmp_path / "out/report.html").as_uri())
        assert page.locator("tbody th").all_inner_texts() == ["desk/<b>call.toml, cost 0.002, risk level 0.5"]
        assert page.locator("tbody td").nth(1).inner_text().startswith(f"{sum(risks) / 2:.4f}")
        assert page.locator("img").evaluate("image => image.naturalWidth") > 0
        page.get_by_role("link", name="2").click()
        assert page.locator("h1").inner_text() == "<b>call"


def test_a_result_of_another_build_is_not_reused(tmp_path, client):
    (tmp_path / "call.toml").write_text(STUDY)
    [point], directory = grid.build_points([str(tmp_path / "call.toml")], {}), results.SweepDirectory(tmp_path)
    client.run(point.study).write(tmp_path / "runs" / point.key)
    assert directory.read_result(point, compute_build_id())["comparison"]["paths"] == 2000
    assert directory.read_result(point, "another build") is None


def test_a_grid_is_every_combination_once():
    points = grid.build_points(["gbm-call", "basket", "gbm-call"], {"book[0].strike": [90, 110], grid.COST: [0, 0.01]})
    assert [(point.study["book"][0]["strike"], point.study["hedges"][-1]["trading_cost"]) for point in points] == [
        (strike, cost) for _ in range(2) for strike in (90, 110) for cost in (0, 0.01)
    ]


def test_input_files_are_read_once_and_a_change_alters_the_key(tmp_path):
    (study := tmp_path / "desk.toml").write_text(re.sub("book = .*", 'files = { positions = "book.csv" }', STUDY))
    points = []
    for strike in (100, 100, 105):
        (tmp_path / "book.csv").write_text(f"kind,right,strike,quantity,expiry\neuropean,call,{strike},-1,10\n")
        points += grid.build_points([str(study)], {grid.COST: [0.01]})
    assert points[0].key == points[1].key != points[2].key
    assert ("files" in points[2].study, points[2].study["book"][0]["strike"]) == (False, 105)


@pytest.mark.parametrize(
    ("study", "axes", "message"),
    [
        ("gbm-call", {"book[0].strke": [1]}, "did you mean 'strike'"),
        ("gbm-call", {"book[3].strike": [1]}, r"the study has no book\[3\].strike"),
        ("gbm-call", {"book.strike": [1]}, "the study has no book.strike"),
        ("gbm-call", {grid.COST: ["1%"]}, "trading_cost: invalid type"),
        ("jivr-straddle", {grid.RISK_LEVEL: [0.5]}, "needs an objective of the kind cvar or entropic"),
    ],
)
def test_an_invalid_grid_is_rejected_before_any_study_runs(study, axes, message):
    with pytest.raises(hedgerow.InvalidInputError, match=message):
        grid.build_points([study], axes)


def test_the_frontier_keeps_only_pareto_efficient_pairs():
    assert results.find_frontier([(3, 1), (1, 5), (2, 6), (1, 7), (2, 2), (4, 1)]) == [(1, 5), (2, 2), (3, 1)]
