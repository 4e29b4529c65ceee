"""The distributions of simulated paths, and the validation of scenarios."""

import numpy as np
import pytest
import torch
from scipy import stats

import hedgerow
from hedgerow_protos.forms import to_dict, to_message
from hedgerow_protos.v1 import service_pb2 as pb
from hedgerow_worker.hedging.sampling import Sampler
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.evaluation import Rule, RuleRunner
from hedgerow_worker.market.dynamics import jivr
from hedgerow_worker.pricing import valuation
from hedgerow_worker.progress import Monitor
from support import GBM, HESTON, JUMPS, ROUGH_BERGOMI, SHORT_CALL, make_scenario

STOCK, SWAP = {"kind": "stock"}, {"kind": "variance_swap"}
OPTIONS = [
    {"kind": "option", "right": "put", "strike": 97, "expiry": 6},
    {"kind": "option", "right": "call", "strike": 100, "expiry": 10},
    {"kind": "option", "right": "straddle", "strike": 104, "expiry": 25},
]
RISK_NEUTRAL = {
    "gbm": (GBM, [STOCK, *OPTIONS]),
    "heston": (HESTON, [STOCK, SWAP, *OPTIONS]),
    "heston, left point": (HESTON | {"scheme": "left_point"}, [STOCK, SWAP, *OPTIONS]),
    "merton": (GBM | JUMPS | {"kind": "merton"}, [STOCK, SWAP, *OPTIONS]),
    "bates": (HESTON | JUMPS | {"kind": "bates"}, [STOCK, SWAP, *OPTIONS]),
    "rough bergomi": (ROUGH_BERGOMI, [STOCK, SWAP]),
}


def make_sampler(fields, seed=1):
    """Return a sampler of the scenario `fields`. The message conversion flattens matrices and drops None values."""
    request = to_dict(to_message(pb.SampleRequest, {"scenario": fields}))
    return Sampler(Scenario.parse(request["scenario"]), seed)


def sample_arrays(fields, path_count, seed=1, first_path=0):
    sample = make_sampler(fields, seed).sample_paths(first_path, path_count, torch.float64, Monitor())
    return {name: array.numpy() for name, array in sample.batch.arrays.items()}


def sample_spots(*underlyings, **market):
    return sample_arrays(make_scenario(*underlyings, book=(), observe=["spot"], **market), 100_000)["marks"]


@pytest.mark.parametrize("name", RISK_NEUTRAL)
def test_every_instrument_is_a_martingale_at_every_date(name):
    underlying, hedges = RISK_NEUTRAL[name]
    market = {"rate": 0.2, "dates_per_year": 120, "substeps": 1 if "left" in name else 2}
    fields = make_scenario(underlying | {"dividend_yield": 0.1}, hedges=hedges, observe=["spot", "variance"], **market)
    arrays, config = sample_arrays(fields, 200_000), make_sampler(fields).build_config_fields()
    marks = arrays["marks"]
    gains = marks[:, 1:] * np.reshape(config["income_growth"], (10, -1)) + arrays.get("cash_income", 0)
    gains -= marks[:, :-1] * config["cash_growth"][0]
    # A holding may depend on the state, so the gains must also have zero mean conditional on it.
    state = arrays["features"][:, :, -1:]
    for holding in (1, np.sign(state - np.median(state, 0))):
        for sums in (holding * gains, (holding * gains).sum(1)):
            assert (np.abs(sums.mean(0)) <= 4.5 * sums.std(0) / len(sums) ** 0.5 + 1e-14).all()


def test_a_path_depends_only_on_its_seed_and_index():
    fields, first_path = make_scenario(HESTON | JUMPS | {"kind": "bates"}), 2**63 + 5
    whole = sample_arrays(fields, 40_000, first_path=first_path)
    part = sample_arrays(fields, 3, first_path=first_path + 39_001)
    np.testing.assert_array_equal(part["marks"], whole["marks"][39_001:39_004])
    np.testing.assert_allclose(part["features"], whole["features"][39_001:39_004], rtol=1e-12, atol=1e-14)
    others = [
        sample_arrays(fields, 1, seed, path_index)["marks"][0, -1, 0]
        for seed, path_index in [(1, 5), (1 + 2**32, 5), (2, 5), (1, 6)]
    ]
    assert len({whole["marks"][0, -1, 0], *others}) == 5


@pytest.mark.parametrize("parameters", [{}, {"volatility_of_variance": 0.1, "mean_reversion": 3.0}])
def test_heston_variance_has_its_exact_distribution_and_is_never_negative(parameters):
    model = HESTON | parameters
    features = sample_arrays(make_scenario(model, observe=["variance"], dates_per_year=365), 100_000)["features"]
    variances, kappa, xi = features[:, :, 0] ** 2, model["mean_reversion"], model["volatility_of_variance"]
    decay = np.exp(-kappa * 9 / 365)
    scale = xi**2 * (1 - decay) / (4 * kappa)
    expected = stats.ncx2(4 * kappa * 0.04 / xi**2, 0.04 * decay / scale)
    assert variances.min() >= 0
    assert stats.kstest(variances[:, 9] / scale, expected.cdf).pvalue > 0.001


def test_gbm_is_lognormal_with_its_drift_and_substeps_add_no_dates():
    marks = sample_spots(
        GBM | {"drift": 0.3, "dividend_yield": 0.05, "spot": 50}, dates=4, dates_per_year=8, substeps=3
    )
    assert marks.shape == (100_000, 5, 1)
    assert stats.kstest(np.log(marks[:, -1, 0] / 50), stats.norm((0.25 - 0.02) / 2, 0.2 / 2**0.5).cdf).pvalue > 0.001


def test_rough_variance_has_the_fractional_variance_and_constant_mean():
    features = sample_arrays(make_scenario(ROUGH_BERGOMI, observe=["variance"], dates=101, dates_per_year=200), 50_000)[
        "features"
    ]
    log_variance = 2 * np.log(features[:, :, 0])
    for date in (1, 10, 100):
        assert log_variance[:, date].var() == pytest.approx(1.9**2 * (date / 200) ** 0.2, rel=0.025)
        assert np.exp(log_variance[:, date]).mean() == pytest.approx(0.05, rel=0.06)


def test_underlyings_have_the_configured_correlations():
    expected = [[1, 0.5, -0.3], [0.5, 1, 0.1], [-0.3, 0.1, 1]]
    heston = HESTON | {"volatility_of_variance": 0.1, "correlation": -0.5}
    spots = sample_spots(GBM, heston, GBM, correlation=expected)
    returns = np.diff(np.log(spots), axis=1).reshape(-1, 3)
    np.testing.assert_allclose(np.corrcoef(returns.T), expected, atol=0.005)


def test_jivr_shocks_have_the_published_quantiles():
    probabilities = np.linspace(0.0001, 0.9995, 1000)
    expected = {0: [-5.0415, -0.0285, 4.7455], 1: [-3.4995, -0.1317, 5.8259], 5: [-5.5864, 0.065, 3.269]}
    for channel, quantiles in expected.items():
        table = jivr.build_shock_quantiles()[channel].to(torch.float64)
        np.testing.assert_allclose(np.interp([0.0001, 0.5, 0.9995], probabilities, table), quantiles, atol=0.001)


@pytest.mark.parametrize(
    ("convention", "delta", "delta_gamma"), [("divided", 3.112, 2.207), ("annualised", 3.62, 2.85)]
)
def test_jivr_reproduces_the_published_prices_and_classical_hedges(convention, delta, delta_gamma):
    study = hedgerow.load_study("jivr-straddle")
    study["market"]["underlyings"][0]["variance_convention"] = convention
    sampler = make_sampler({name: study[name] for name in ("market", "book", "hedges")})
    _, book = valuation.value_book(sampler.scenario, valuation.DEFAULT_PATHS, 1, True, Monitor())
    premium = -float(book.numbers["value"])

    def compute_holdings(classical):
        return {name: classical.get_holdings(name) for name in ("delta", "delta-gamma")}

    sample = sampler.sample_paths(0, 30_000, torch.float64, Monitor(), compute_holdings)
    assert (premium, float(sample.batch.arrays["marks"][0, 0, 1])) == pytest.approx((7.942679, 4.817335), abs=1e-6)
    runner = RuleRunner(Config.parse(sampler.build_config_fields() | {"premium": premium}), torch.device("cpu"))
    losses = [runner.evaluate_rule(Rule(holdings), sample.batch)["loss"] for holdings in sample.extras.values()]
    assert np.square(losses).mean(1) == pytest.approx((delta, delta_gamma), rel=0.05)


def test_jivr_redraws_out_of_range_paths_and_counts_them():
    fields = make_scenario({"kind": "jivr"}, dates=63, substeps=8, dates_per_year=31.5, observe=["spot", "variance"])
    sample = make_sampler(fields).sample_paths(0, 3000, torch.float64, Monitor())
    assert sample.redraw_count > 0
    assert sample.batch.arrays["marks"].max() <= 200
    halves = [sample_arrays(fields, 1500, first_path=first_path)["marks"] for first_path in (0, 1500)]
    np.testing.assert_array_equal(np.concatenate(halves), sample.batch.arrays["marks"])


@pytest.mark.parametrize(
    ("study", "field", "cause"),
    [
        (make_scenario(ROUGH_BERGOMI, hedges=[STOCK, OPTIONS[0]]), "hedges[1]", "cannot be marked"),
        (make_scenario(GBM, hedges=[SWAP]), "hedges[0]", "variance is certain"),
        (make_scenario({"kind": "jivr"}, hedges=[SWAP]), "hedges[0]", "cannot be marked"),
        (make_scenario({"kind": "jivr"}, dates_per_year=365), "market.underlyings[0].kind", "daily"),
        (make_scenario(GBM, hedges=[STOCK, STOCK]), "hedges[1]", "repeats"),
        (make_scenario(GBM, GBM), "book[0].underlying", "several"),
        (make_scenario(GBM, GBM, GBM, correlation=-0.9), "market.correlation", "positive semidefinite"),
        (make_scenario(GBM | {"volatility": 20}), "market.underlyings[0].volatility", "less than or equal to 5"),
        (make_scenario({"kind": "heston"}), "market.underlyings[0].variance", "is required"),
        (make_scenario(GBM | {"volatilty": 0.2}), "market.underlyings[0].volatilty", "did you mean 'volatility'"),
        (make_scenario(GBM, dates=29.000000000000004), "market.dates", "whole number"),
        (make_scenario(GBM, book=[SHORT_CALL | {"expiry": 11}]), "book[0].expiry", "market.dates"),
        (make_scenario(GBM, book=[SHORT_CALL | {"strike": float("nan")}]), "book[0].strike", "finite"),
    ],
)
def test_the_service_rejects_an_invalid_scenario_with_its_field_and_cause(client, study, field, cause):
    with pytest.raises(hedgerow.InvalidInputError, match=cause) as error:
        client.sample(study, 10)
    assert error.value.field == f"scenario.{field}"
