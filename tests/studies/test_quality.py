"""Hedge quality under the default settings. `benchmarks/quality.py` runs every study at its full size."""

import numpy as np
import pytest

import hedgerow
from hedgerow.studies import list_built_in_studies
from hedgerow_worker.learning import evaluation
from hedgerow_worker.progress import Monitor
from hedgerow_worker.studies.settings import Study
from hedgerow_worker.studies.study import fit_study
from study_support import make_small_study
from support import GBM, SHORT_CALL, make_scenario


def sample_raw_heston(client, seed, **options):
    """Return arrays whose features are the unscaled spot and variance, and the classical holdings."""
    study = hedgerow.load_study("heston-call") | {"observe": ["spot", "variance"]}
    sample = client.sample(study, 500_000, seed=seed, precision="f32", **options)
    features = np.stack([sample.arrays["marks"][:, :-1, 0], sample.arrays["features"][:, :, 1] ** 2], 2)
    return sample.arrays | {"features": features}, sample.holdings


def test_fit_on_raw_heston_arrays_beats_the_model_hedge_and_the_published_tail(client):
    (train, _), (test, classical) = sample_raw_heston(client, 11), sample_raw_heston(client, 12, classical_hedges=True)

    def fit_and_compare(alpha):
        model = client.fit(**train, config={"objective": {"kind": "cvar", "alpha": alpha}})
        return model.assess(**test, holdings={"model hedge": classical["model hedge"]}).comparison

    middle, tail = fit_and_compare(0.5), fit_and_compare(0.99)
    assert middle["model hedge"]["cvar"]["high"] < 0
    assert tail["policy"]["cvar"]["value"] <= 2.65
    published = [figures["model hedge"]["cvar"]["value"] for figures in (middle, tail)]
    assert published == [pytest.approx(1.9462, abs=0.005), pytest.approx(3.4184, abs=0.04)]


def test_with_costs_the_policy_is_near_the_optimum_and_beats_the_bands(client):
    result = client.run(hedgerow.load_study("gbm-call") | {"assessment": {"paths": 100_000}})
    excess = {
        name: figures["price"]["value"] - result.fields["risk_neutral_price"]["value"]
        for name, figures in result.comparison.strategies.items()
    }
    assert 0.995 < excess["policy"] / excess["optimum"] < 1.02
    assert excess["optimum"] < excess["tuned band"] < excess["Whalley-Wilmott"] < excess["delta"] < excess["no hedge"]


@pytest.mark.parametrize(
    "name",
    sorted(
        set(list_built_in_studies())
        - {
            "heston-call",
            "heston-call-99",
            "gbm-call",
            "gbm-drift",
            "heston-hidden",
            "heston-family",
            "bermudan-put",
            "bermudan-max-call",
            "lots-and-fees",
        }
    ),
)
def test_a_built_in_study_beats_its_baselines_after_a_short_training(client, name):
    result = client.run(make_small_study(name, paths=10_000))
    _, *baselines = result.comparison.strategies.values()
    assert all(baseline["risk"]["high"] < 0 for baseline in baselines)
    assert result.fields["status"]["fused"]
    assert not result.comparison.fields["warnings"]


@pytest.mark.parametrize("barrier", [86, 88])
def test_a_barrier_that_is_rarely_touched_is_hedged_no_worse_than_by_delta(client, barrier):
    book = [SHORT_CALL | {"kind": "barrier", "barrier": barrier, "knock": "down_and_out"}]
    study = make_scenario(GBM, book=book, dates=20) | {"objective": {"kind": "cvar", "alpha": 0.9}}
    assert client.run(make_small_study(study)).comparison["delta"]["risk"]["high"] < 0


def test_with_variance_hidden_memory_beats_no_memory(client):
    with_memory, without_memory = (
        client.run(make_small_study("heston-hidden", updates=1000, memory_cells=cells)) for cells in (None, 0)
    )
    differences = (
        with_memory.comparison["policy"]["path_pnl"] ** 2 - without_memory.comparison["policy"]["path_pnl"] ** 2
    )
    assert differences.mean() < -3 * differences.std() / len(differences) ** 0.5
    assert [result.fields["status"]["memory_width"] > 0 for result in (with_memory, without_memory)] == [True, False]


def test_with_a_squared_loss_holdings_saturate_as_the_shortfall_grows(client):
    study = make_small_study(make_scenario(GBM | {"drift": 0.5}) | {"objective": {"kind": "squared_loss"}}, paths=2000)
    result, sample = client.run(study), client.sample(study, 1)
    features = sample.arrays["features"][:, 5].repeat(4, 0)
    wealth = features[:, sample.feature_names.index("book value")] - [0, 0.5, 2, 20]
    [at_par], [small_deficit], [large_deficit], [extreme_deficit] = result.model.infer(
        5, features, np.zeros((4, 1)), wealth=wealth
    )
    assert at_par < small_deficit <= large_deficit == extreme_deficit < at_par + 0.5


def test_a_start_model_with_a_different_wealth_input_is_rejected(client):
    study = make_small_study(make_scenario(GBM) | {"objective": {"kind": "squared_loss"}}, paths=100, updates=1)
    config = client.run(study).fields["status"]["config"]
    incompatible = client.create_model(config | {"policy": config["policy"] | {"value_feature": None}})
    with pytest.raises(hedgerow.InvalidInputError, match="starting model"):
        client.run(study, start_from=incompatible)


def test_a_start_model_whose_stored_feature_names_are_stale_is_rejected(client):
    study = make_small_study(make_scenario(GBM) | {"objective": {"kind": "squared_loss"}}, paths=100, updates=1)
    checkpoint = client.run(study).model.checkpoint()
    checkpoint["datasets"][0]["feature_schema"]["names"].reverse()
    with pytest.raises(hedgerow.InvalidInputError, match=r"start_model_id\.feature_schema\.names\[0\]"):
        client.run(study, start_from=client.restore(checkpoint))


def test_the_price_is_net_of_what_an_empty_book_earns_and_counts_the_premium_once(client):
    study = make_scenario(GBM | {"drift": 0.35}, rate=0.05) | {"objective": {"kind": "entropic", "risk_aversion": 0.5}}
    free, paid = (client.run(make_small_study(study | {"premium": premium}, paths=100_000)) for premium in (0, 3))
    # Merton's investor gains half the squared Sharpe ratio over the horizon, divided by the risk aversion.
    assert free.fields["empty_book_risk"] == pytest.approx(-(1.5**2) * 10 / 252, rel=0.1)
    price, growth = free.comparison["policy"]["price"]["value"], np.exp(0.05 * 10 / 252)
    assert price == pytest.approx(
        (free.comparison["policy"]["risk"]["value"] - free.fields["empty_book_risk"]) / growth
    )
    assert price == pytest.approx(paid.comparison["policy"]["price"]["value"], abs=0.003)
    assert 0 < price - free.fields["risk_neutral_price"]["value"] < 0.1


def test_several_seeds_are_averaged_and_a_study_repeats_exactly(client):
    study = make_scenario(GBM, hedges=[{"kind": "stock"}], observe=["spot"]) | {"objective": {"kind": "squared_loss"}}
    one, repeated, three = (client.run(make_small_study(study, updates=50, seeds=seeds)) for seeds in (1, 1, 3))
    for result in (repeated, three):
        np.testing.assert_array_equal(result.comparison["policy"]["path_pnl"], one.comparison["policy"]["path_pnl"])
    assert len({training["validation_loss"] for training in three.fields["trainings"]}) == 3

    fitted = fit_study(Study.parse(make_small_study(study, updates=50, seeds=3)), Monitor())
    test_paths = fitted.scorer.sample_test_paths(fitted.scorer.sampler, 0, 30_000).batch
    risks = [
        np.square(evaluation.evaluate_policy(trained.policy, test_paths)["loss"]).mean() for trained in fitted.policies
    ]
    assert one.comparison["policy"]["risk"]["value"] == pytest.approx(risks[0], rel=1e-6)
    assert three.comparison["policy"]["risk"]["value"] == pytest.approx(np.mean(risks), rel=1e-6)
    assert np.mean(risks) != pytest.approx(risks[0], rel=1e-3)


def test_a_drift_that_makes_cvar_unbounded_is_rejected(client):
    study = make_scenario(GBM | {"drift": 0.2}, dates_per_year=12) | {"objective": {"kind": "cvar", "alpha": 0.3}}
    with pytest.raises(hedgerow.InvalidInputError, match=r"objective\.alpha: .* without bound"):
        client.run(make_small_study(study))


def test_rounding_error_is_not_treated_as_arbitrage(client):
    result = client.run(
        make_small_study(
            make_scenario(GBM | {"volatility": 0}, rate=0.05) | {"objective": {"kind": "cvar", "alpha": 0.9}}
        )
    )
    assert result.comparison["policy"]["price"]["value"] == pytest.approx(
        result.fields["risk_neutral_price"]["value"], abs=1e-3
    )


def test_equal_books_have_the_same_optimum_and_an_extreme_aversion_gets_a_warning(client):
    def run_book(*quantities):
        study = make_scenario(
            GBM,
            book=[SHORT_CALL | {"quantity": n} for n in quantities],
            hedges=[{"kind": "stock", "trading_cost": 0.005}],
        )
        return client.run(
            make_small_study(study | {"objective": {"kind": "entropic", "risk_aversion": 1}}, 5000, updates=10)
        ).comparison

    assert run_book(-101, 100)["optimum"]["risk"]["value"] == pytest.approx(
        run_book(-1)["optimum"]["risk"]["value"], rel=1e-5
    )
    assert "rests on about" in run_book(-100).fields["warnings"][0]
