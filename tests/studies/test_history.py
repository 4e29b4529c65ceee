import numpy as np
import pytest

import hedgerow
from hedgerow.desk import backtests
from hedgerow_worker.studies.backtest import compare_episodes
from study_support import make_small_study, run_cli
from support import ROOT, SHORT_CALL, make_scenario, open_browser_page


@pytest.fixture(scope="module")
def history():
    return backtests.load_example_history()


@pytest.fixture
def garch(client, history):
    return client.connection.call("Calibrate", {"histories": [{"prices": history.prices}]})


def test_garch_paths_match_the_history_in_variance_and_skew_and_have_martingale_marks(client, garch):
    [model] = garch["underlyings"]
    assert garch["removed_drifts"][0] > 0.04
    hedges = [{"kind": "stock"}] + [
        {"kind": "option", "right": r, "strike": k, "expiry": 15} for r, k in (("put", 92), ("call", 106))
    ]
    marks = client.sample(make_scenario(model | {"spot": 100}, hedges=hedges, book=[], rate=0.03), 300_000).arrays[
        "marks"
    ]
    gains = marks[:, -1] * np.exp(-0.03 * 10 / 252) - marks[:, 0]
    assert np.all(np.abs(gains.mean(0)) < 4 * gains.std(0) / len(gains) ** 0.5)
    returns = np.log(marks[:, 1, 0] / 100)
    assert returns.var() * 252 == pytest.approx(model["variance"], rel=0.02)
    assert ((returns - returns.mean()) ** 3).mean() / returns.std() ** 3 < -0.3


def test_a_backtest_never_looks_ahead(client, history, tmp_path):
    study = make_small_study(
        backtests.EXAMPLE_STUDY | {"market": backtests.EXAMPLE_STUDY["market"] | {"dates": 5}},
        updates=40,
        validation_paths=2000,
    )
    study["book"] = [SHORT_CALL]
    series = backtests.History(history.dates[-400:], history.prices[-400:], history.implied[-80:])
    changed = series._replace(
        prices=series.prices * np.where(np.arange(400) > 372, 1.04, 1),
        implied=series.implied * np.where(np.arange(320, 400) > 372, 2, 1),
    )
    first, second = (client.backtest(study, item, retrain_every=40) for item in (series, changed))
    assert (first.fields["starts"], first.fields["trainings"]) == (list(range(320, 395, 5)), 2)
    is_known = np.add.outer(first.fields["starts"], range(5)) <= 372
    for name in ("policy", "delta", "delta at implied volatility", "tuned band"):
        np.testing.assert_array_equal(first[name]["holdings"][is_known], second[name]["holdings"][is_known])
        np.testing.assert_array_equal(first[name]["pnl"][:10], second[name]["pnl"][:10])
        assert first[name]["holdings"][10, 3] != second[name]["holdings"][10, 3]

    growth, deviation = series.prices[325] / series.prices[320], series.implied[0] * (5 / 252) ** 0.5
    assert first["no hedge"]["pnl"][0] == pytest.approx(100 * (0.39894 * deviation - max(growth - 1, 0)), abs=1e-3)
    assert first["no hedge"]["deviation"]["low"] < first["no hedge"]["deviation"]["difference"] < 0
    first.write(tmp_path)
    with open_browser_page(offline=True) as page:
        page.goto((tmp_path / "report.html").as_uri())
        assert all(text in page.inner_text("body") for text in ("15 episodes", "nothing about the tails", "unreliable"))


@pytest.mark.parametrize(("comparison_count", "normal_quantile"), [(1, 1.960), (5, 2.576)])
def test_backtest_intervals_have_the_bonferroni_correction(comparison_count, normal_quantile):
    losses = np.random.default_rng(0).standard_normal((1 + comparison_count, 400))
    ledgers = {str(index): {"loss": loss, "fees": loss, "holdings": loss} for index, loss in enumerate(losses)}
    policy, *baselines = compare_episodes(ledgers, block_length=1, seed=1)
    assert policy.figures["mean_loss"].difference is None
    for baseline, differences in zip(baselines, losses[0] - losses[1:], strict=True):
        figure = baseline.figures["mean_loss"]
        assert figure.difference == pytest.approx(differences.mean())
        standard_error = differences.std() / len(differences) ** 0.5
        assert figure.high - figure.low == pytest.approx(2 * normal_quantile * standard_error, rel=0.1)


def test_another_history_does_not_change_the_book_and_errors_name_a_date(service, client, tmp_path):
    files = {role: ROOT / f"examples/desk/{role}.csv" for role in ("positions", "prices")}
    (tmp_path / "early.csv").write_text("\n".join(files["prices"].read_text().splitlines()[:270]))
    study = {"files": files, "calendar": "XNYS", "objective": {"kind": "squared_loss"}}
    with pytest.raises(hedgerow.InvalidInputError, match="fewer than two episodes of 32 steps"):
        client.backtest(study, tmp_path / "early.csv")
    with pytest.raises(hedgerow.InvalidInputError, match=r"first: must be 2022-05-\d\d or later"):
        client.backtest(study, first="2021-09-01")
    with pytest.raises(hedgerow.InvalidInputError, match="fewer than two episodes of 252 steps"):
        client.backtest("bermudan-put", tmp_path / "early.csv")
    run = run_cli("calibrate", "--prices", files["prices"], "--server", service.worker, cwd=tmp_path)
    assert "is left out" in run.stdout, run.stderr
