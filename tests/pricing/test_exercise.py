"""Early exercise: learned holders, their price bounds, and hedges of exercisable positions."""

import numpy as np
import pytest

import hedgerow
import scalar_reference as reference
from hedgerow_worker.market.simulation import Simulator
from hedgerow_worker.pricing.exercise.holders import Holders
from hedgerow_worker.pricing.portfolio import Portfolio
from hedgerow_worker.progress import Monitor
from study_support import make_small_study, run_cli
from support import GBM, HESTON, MODELS_ROUTE, SHORT_CALL, make_scenario, open_browser_page

SMALL_HOLDER = {
    "training_paths": 100_000,
    "updates": 120,
    "lower_paths": 200_000,
    "outer_paths": 256,
    "inner_paths": 256,
}
TINY_HOLDER = {"training_paths": 20_000, "updates": 50, "lower_paths": 20_000, "outer_paths": 64, "inner_paths": 64}
PUT = {"kind": "american", "right": "put", "strike": 100, "quantity": -1}
MONTHLY_PUT = make_scenario(GBM, book=[PUT], dates=12, dates_per_year=12, rate=0.05)


@pytest.mark.parametrize("method", ["regression", "direct"])
def test_a_neural_holder_bounds_the_monthly_put_and_decides_after_restore(http, client, tmp_path, method):
    result = client.value_exercise(MONTHLY_PUT | {"holder": SMALL_HOLDER | {"method": method}})
    valuation = result.fields
    assert valuation["low"] < 6.0428 < valuation["high"]
    assert 0 <= valuation["upper"]["value"] - valuation["lower"]["value"] < 0.02
    assert -0.03 < valuation["one_step_upper"]["value"] - 6.0428 < 0.06
    assert 3.55 < valuation["interval_hedge"]["mse"]["value"] < 3.67
    assert valuation["longstaff_schwartz"]["value"] == pytest.approx(6.0428, abs=0.06)
    assert valuation["learned"]["boundary"][4:] == pytest.approx(valuation["numerical"]["boundary"][4:], abs=1.2)

    result.holder.save(tmp_path / "holder.json")
    holder = client.restore(tmp_path / "holder.json", model_id="m")
    decision = holder.decide_exercise(6, [[78], [95], [110]])
    assert decision.exercise.tolist() == [True, False, False]
    assert decision.holdings[:, 0] == pytest.approx([0, -0.6, -0.2], abs=0.05)
    reply = http.request_ok(
        "POST", f"{MODELS_ROUTE}/m/decide_exercise", {"date": 6, "paths": 3, "spots": [78, 95, 110]}
    )
    assert (reply["exercise"], reply["continuation"]) == (decision.exercise.tolist(), decision.continuation.tolist())
    assert holder.decide_exercise(12, 99).exercise.tolist() == [True]
    for date, spots, message in (
        (13, 90, "date: must be"),
        (6, [[90, 90]], "spots: must have shape"),
        (6, np.nan, "finite"),
    ):
        with pytest.raises(hedgerow.InvalidInputError, match=message):
            holder.decide_exercise(date, spots)


def test_the_five_asset_max_call_overlaps_the_published_interval(client):
    valuation = client.value_exercise(
        hedgerow.load_study("bermudan-max-call") | {"holder": SMALL_HOLDER | {"updates": 200}}
    ).fields
    assert valuation["low"] < 26.171
    assert valuation["high"] > 26.138
    assert valuation["upper"]["value"] - valuation["lower"]["value"] < 0.05


def test_an_undertrained_holder_gives_valid_bounds(client):
    valuation = client.value_exercise(
        MONTHLY_PUT | {"holder": TINY_HOLDER | {"updates": 1, "training_paths": 200, "outer_paths": 500}}
    ).fields
    assert (
        valuation["lower"]["value"] + 0.1
        < 6.0428
        < min(valuation["upper"]["value"], valuation["one_step_upper"]["value"])
    )


def test_a_heston_holder_depends_on_volatility_and_matches_the_book_price(client):
    study = make_scenario(
        HESTON | {"volatility_of_variance": 0.5}, book=[PUT], dates=4, dates_per_year=4, substeps=4, rate=0.08
    )
    study["holder"] = TINY_HOLDER | {"updates": 100}
    result = client.value_exercise(study)
    assert result.holder.decide_exercise(1, [[88], [88]], [[0.05], [0.45]]).exercise.tolist() == [True, False]
    european = -client.price(study | {"book": [PUT | {"kind": "european"}]})["book"]["numbers"]["value"]
    american = -client.price(study, paths=50_000)["book"]["numbers"]["value"]
    assert european + 0.3 < american == pytest.approx(result.fields["lower"]["value"], abs=0.1)


@pytest.mark.parametrize(("fee", "method"), [(0, "numerical"), (0.001, "numerical"), (0.001, "regression")])
def test_the_writer_policy_matches_the_finite_difference_delta(client, fee, method):
    study = hedgerow.load_study("bermudan-put") | {"holder": TINY_HOLDER | {"method": method}}
    study["hedges"] = [{"kind": "stock", "trading_cost": fee, "liquidation_cost": fee}]
    result = client.run(make_small_study(study, 100_000, 20_000, updates=600, validation_paths=50_000))
    assert result.comparison["policy"]["risk"]["value"] < 1.001 * result.comparison["delta"]["risk"]["value"]
    assert result.comparison["delta"]["risk"]["value"] == pytest.approx(3.984 if fee else 3.935, rel=0.03)
    assert result.fields["risk_neutral_price"]["value"] == pytest.approx(5.9566, abs=2e-4)
    means = {case["name"]: case["strategies"][0]["mean_loss"]["value"] for case in result.fields["variations"]}
    # Suboptimal exercise lowers the writer's loss: never exercising early forfeits the early-exercise premium.
    assert means["exercised never early"] - means["as studied"] == pytest.approx(
        -(5.9566 - 5.5735) * np.exp(0.05), abs=0.03
    )
    assert means["exercised as soon as it pays"] < means["exercised one chance late"] < means["as studied"]


@pytest.mark.parametrize("name", ["bermudan-put", "american-book"])
def test_pnl_and_fees_match_the_scalar_reference_on_every_path(client, name):
    model = client.run(make_small_study(name, 100, updates=20, precision="f64", validation_paths=100)).model
    sample = client.sample(name, 300)
    model.simulate("test", "test", dataset_id="study", first_path=0, paths=300)
    actual = model.evaluate("test", retain_holdings=True)
    pnl, fees, _ = reference.run_account(
        model.config, sample.arrays, lambda path, date, *_: actual.holdings[path, date]
    )
    np.testing.assert_allclose(actual.pnl, pnl, rtol=0, atol=1e-11)
    np.testing.assert_allclose(actual.costs, fees, rtol=0, atol=1e-11)
    assert len(set(sample.arrays["exercise"]["settlement_step"])) > 3


def test_a_mixed_book_with_a_dividend_has_zero_mean_loss_at_its_price(client):
    study = hedgerow.load_study("american-book") | {"objective": {"kind": "squared_loss"}, "hedges": None}
    delta = client.run(make_small_study(study, 40_000, updates=2)).comparison["delta"]
    assert abs(delta["mean_loss"]["value"]) < 4 * delta["mean_loss"]["standard_error"] < 0.05
    assert abs(delta["trading_gain"]["value"]) < 4 * delta["trading_gain"]["standard_error"]


def test_a_put_is_never_exercised_early_at_a_zero_rate():
    portfolio = Portfolio.parse({"market": make_scenario(GBM)["market"], "book": [PUT]})
    paths, _ = Simulator(portfolio.market, 1).simulate_paths(0, 1 << 17)
    end_dates = Holders(portfolio, 1, Monitor()).compute_exercise(paths).end_dates[0]
    assert end_dates.unique().tolist() == [portfolio.market.dates]


def test_a_straddle_has_two_exercise_boundaries(client):
    straddle = make_scenario(
        GBM | {"dividend_yield": 0.05}, book=[PUT | {"right": "straddle"}], dates_per_year=12, rate=0.05
    )
    statistics = client.value_exercise(straddle | {"holder": {"method": "numerical"}}).fields["numerical"]
    assert 60 < statistics["boundary"][7] < 90 < 110 < statistics["upper_boundary"][7]


def test_an_american_book_retrains_from_a_policy_with_more_dates(client):
    def make_study(dates):
        book = [{"kind": "american", "right": "put", "strike": 100, "quantity": -1}]
        return make_small_study(
            make_scenario(GBM, book=book, dates=dates) | {"objective": {"kind": "squared_loss"}}, 500, updates=20
        )

    assert client.run(make_study(8), start_from=client.run(make_study(10)).model).model.version == 40


def test_orders_exclude_an_exercised_position(client):
    model = client.run(make_small_study("american-book", 100, updates=2, validation_paths=100)).model
    state, book = {"date": 24, "spot": 118, "holdings": {"stock": 1.9}}, hedgerow.load_study("american-book")["book"]
    assert model.hedge(**state).fields["orders"][0]["target"] > 1.7
    assert model.hedge(**state, exercised=[0]) == model.hedge(**state, book=book[1:])
    assert abs(model.hedge(**state, exercised=[0]).fields["orders"][0]["target"]) < 0.3
    with pytest.raises(hedgerow.InvalidInputError, match="training had 1"):
        model.hedge(**state, book=book[:2])


def test_the_report_plots_the_exercise_boundary_and_dates(service, client, tmp_path):
    text = (
        run_cli("studies", "bermudan-put").stdout
        + "[holder]\n"
        + "".join(f"{k} = {v}\n" for k, v in TINY_HOLDER.items())
    )
    (tmp_path / "put.toml").write_text(text)
    run = run_cli("exercise", "put.toml", "--server", service.worker, cwd=tmp_path)
    assert "5.9566" in run.stdout, run.stderr
    with open_browser_page(offline=True) as page:
        page.goto((tmp_path / "results/put-holder/report.html").as_uri())
        assert "upper bound, nested" in page.inner_text(".exercise")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True]


@pytest.mark.parametrize(
    ("study", "message"),
    [
        (make_scenario(GBM), "has no position that can be exercised early"),
        (make_scenario(GBM, book=[PUT, PUT]), "position: must be that of"),
        (
            make_scenario(GBM, book=[PUT | {"kind": "bermudan", "exercise_dates": [3, 11]}]),
            r"exercise_dates\[1\]: must be from 1",
        ),
        (make_scenario(HESTON, book=[PUT]) | {"holder": {"method": "numerical"}}, "has no numerical holder"),
        (make_scenario({"kind": "jivr"}, book=[PUT]), "no pricing measure"),
        (
            make_scenario(GBM | {"dividends": [{"date": 2, "amount": 1}]}, book=[PUT, SHORT_CALL | {"kind": "asian"}]),
            "cash dividends",
        ),
    ],
)
def test_an_invalid_valuation_request_is_rejected_and_creates_no_model(client, study, message):
    with pytest.raises(hedgerow.InvalidInputError, match=message):
        client.value_exercise(study)
    assert client.models() == []
