import numpy as np
import pytest

import scalar_reference as reference
from hedgerow_worker.account.risk import Cvar, Entropic, SemiSquaredLoss, SquaredLoss
from hedgerow_worker.studies import comparison

MEASURES = [
    SquaredLoss(),
    SemiSquaredLoss(),
    Cvar(alpha=0.9),
    Cvar(alpha=0),
    Entropic(risk_aversion=0.7),
    Entropic(risk_aversion=0.01),
]


@pytest.mark.parametrize(
    ("measure", "losses", "expected"),
    [
        (Cvar(alpha=0.95), range(1, 101), 98),
        (Cvar(alpha=0.95), [0] * 98 + [10, 20], 6),
        (Cvar(alpha=0.625), [4, 1, 3, 2], (4 + 0.5 * 3) / 1.5),
        (Cvar(alpha=0.999), [1, 7, 3], 7),
        (Entropic(risk_aversion=1e-8), [1, 2, 3, 4], 2.5 + 1e-8 * 1.25 / 2),
        (Entropic(risk_aversion=10), [90, 0], 90 - np.log(2) / 10),
    ],
)
def test_known_values(measure, losses, expected):
    assert measure.compute_risk_and_gradient(np.array(losses, float))[0] == pytest.approx(expected, rel=1e-13)


def test_ties_at_the_boundary_go_to_the_lower_path():
    assert Cvar(alpha=0.5).compute_risk_and_gradient(np.array([1.0, 2, 1, 1, 0]))[1] == pytest.approx(
        [0.4, 0.4, 0.2, 0, 0]
    )


@pytest.mark.parametrize("measure", MEASURES)
def test_values_and_gradients_on_random_samples(measure):
    random = np.random.default_rng(0)
    for count in random.integers(1, 300, 25):
        losses, direction = random.standard_normal((2, count))
        risk, gradient = measure.compute_risk_and_gradient(losses)
        assert risk == pytest.approx(reference.compute_risk(measure.to_dict(), losses), rel=1e-10, abs=1e-12)
        difference = (
            measure.compute_risk_and_gradient(losses + 1e-7 * direction)[0]
            - measure.compute_risk_and_gradient(losses - 1e-7 * direction)[0]
        ) / 2e-7
        assert gradient @ direction == pytest.approx(difference, abs=1e-6)
        if measure.degree == 1:
            assert measure.compute_risk_and_gradient(losses + 3)[0] == pytest.approx(risk + 3)


@pytest.mark.parametrize("measure", MEASURES)
def test_a_nan_loss_gives_a_nan_risk(measure):
    assert np.isnan(measure.compute_risk_and_gradient(np.array([5, np.nan, 1, 2.0]))[0])


def compare_losses(losses_by_name, objective=MEASURES[4]):
    def make_ledger(losses):
        return {"loss": losses, **dict.fromkeys(("fees", "turnover", "trading_gain"), 0 * losses)}

    strategies = {name: [make_ledger(losses) for losses in seeds] for name, seeds in losses_by_name.items()}
    return comparison.compare_strategies(strategies, objective, 0.9, comparison.IndifferencePricer(premium=1, growth=2))


def test_errors_and_paired_intervals_match_the_spread_over_repeated_samples():
    random, runs = np.random.default_rng(1), []
    for _ in range(400):
        common, noise = random.standard_normal((2, 2000))
        runs.append(compare_losses({"policy": [common + 0.2 * noise], "other": [1.1 * common]})["other"])
    for statistic in ("risk", "mean_loss", "mse", "var", "cvar", "price"):
        values, errors, differences, highs = np.array(
            [
                [getattr(run[statistic], key) for run in runs]
                for key in ("value", "standard_error", "difference", "high")
            ]
        )
        assert errors.mean() == pytest.approx(values.std(), rel=0.15), statistic
        assert (highs - differences).mean() / 1.96 == pytest.approx(differences.std(), rel=0.15), statistic
    assert runs[0]["price"].value == pytest.approx(1 + runs[0]["risk"].value / 2)


def test_intervals_widen_with_more_baselines_and_with_variance_between_seeds():
    common, noise = np.random.default_rng(2).standard_normal((2, 5000))

    def compute_half_width(policies, baseline_count):
        estimate = compare_losses({"policy": policies, **{str(n): [common] for n in range(baseline_count)}})["0"][
            "mean_loss"
        ]
        return estimate.high - estimate.difference

    assert compute_half_width([common + noise], 5) / compute_half_width([common + noise], 1) == pytest.approx(
        2.576 / 1.960, rel=1e-3
    )
    assert compute_half_width([common + shift for shift in (-0.1, 0, 0.1)], 1) == pytest.approx(
        4.303 * 0.1 / 3**0.5, rel=1e-3
    )
