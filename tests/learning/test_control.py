"""The control variate for entropic risk lowers the gradient's noise and does not change its mean."""

import numpy as np
import pytest
import torch

import hedgerow
from cases import prepare_problem
from hedgerow_worker.hedging.sampling import Sampler
from hedgerow_worker.learning import control_variate, evaluation, training
from hedgerow_worker.learning.rollout import ParameterizedPolicy
from hedgerow_worker.learning.training import Plan
from hedgerow_worker.studies.pools import FreshPools, uses_control_variate
from hedgerow_worker.studies.settings import Study
from support import GBM, HESTON, SHORT_CALL, make_random_problem, make_scenario


def make_objective(aversion):
    return {"objective": {"kind": "entropic", "risk_aversion": aversion}}


def make_study(*underlyings, aversion=1, training=None, **parts):
    fields = make_scenario(*underlyings, **parts) | make_objective(aversion) | {"training": training}
    return {name: value for name, value in fields.items() if value is not None}


def test_it_adds_the_same_fraction_of_each_paths_trading_gain_to_the_gradient():
    fields, arrays = make_random_problem(4, extras=("exercise", "initial_holdings", "cash_flows"))
    snapshot, batch = prepare_problem(fields | make_objective(0.8), arrays)
    rollout, weights, level = snapshot.policy.rollout, snapshot.train_state.weights, 0.1
    direction = torch.randn(len(weights), generator=torch.Generator().manual_seed(0), dtype=weights.dtype)
    (_, baseline, before), (_, controlled, after) = (
        training.apply_update(snapshot.policy, snapshot.train_state, 0, paths)
        for paths in (batch, batch.with_constant(control_variate.LEVEL, level))
    )
    up, down = (
        evaluation.evaluate_policy(ParameterizedPolicy(rollout, weights + step * direction), batch)
        for step in (1e-7, -1e-7)
    )
    gain_derivative = (up["trading_gain"] - down["trading_gain"]).mean() / 2e-7
    added = (controlled.first_moments - baseline.first_moments) / 0.1 @ direction
    assert after.losses == before.losses
    assert float(added) == pytest.approx(np.exp(0.8 * (level - before.losses[0])) * gain_derivative, rel=1e-5)


def test_at_a_low_aversion_a_short_training_finds_the_hedge_only_with_it(client):
    def compute_excess_risk(**training):
        study = make_study(GBM, aversion=0.01, observe=["spot"], training={"updates": 200} | training)
        actual = client.run(study | {"assessment": {"paths": 20_000, "stress": {"paths": 0}}}).comparison
        policy, delta = (
            actual[name]["risk"]["value"] + actual[name]["trading_gain"]["value"] for name in ("policy", "delta")
        )
        return policy - delta

    assert compute_excess_risk(keep="last") < 2e-4 < compute_excess_risk(keep="last", control_variate=False) / 5


ARBITRAGE = [{"kind": "stock"}, {"kind": "variance_swap", "remaining": "continuous"}]


@pytest.mark.parametrize(
    ("fields", "level"),
    [
        (make_study(GBM), 1.589),
        (make_study(GBM) | {"premium": 1}, 0.589),
        (make_study(GBM, training={"engine": "volt_time_mlp", "control_variate": True}), 1.589),
        (make_study(GBM, training={"engine": "volt_time_mlp"}), None),
        (make_study(GBM, training={"control_variate": False}), None),
        (make_study(GBM | {"drift": 0.1}), None),
        (make_study(HESTON, hedges=ARBITRAGE), None),
        (make_study(GBM, aversion=3, book=[SHORT_CALL | {"quantity": 1}]), None),
        (make_study(GBM) | {"objective": {"kind": "cvar", "alpha": 0.5}}, None),
    ],
)
def test_pools_enable_it_only_where_it_is_unbiased(fields, level):
    study = Study.parse(fields)
    sampler = Sampler(study.scenario, 1)
    config = study.build_config(sampler).model_copy(update={"premium": study.premium or 0.0, "target": "cpu"})
    steadied = uses_control_variate(config, study, study.training.control_variate)
    batch, _ = FreshPools(sampler, config, range(8192), Plan(), 8, 0, use_control=steadied)(0)
    actual = float(batch.arrays[control_variate.LEVEL][0]) if control_variate.LEVEL in batch.arrays else None
    assert actual == (level and pytest.approx(level, abs=0.07))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [(make_scenario(GBM | {"drift": 0.1}), "drift"), ({"objective": {"kind": "squared_loss"}}, "entropic")],
)
def test_enabling_it_where_it_does_not_apply_is_rejected(client, changes, cause):
    with pytest.raises(hedgerow.InvalidInputError, match=rf"training\.control_variate.*{cause}"):
        client.run(make_study(GBM, training={"control_variate": True}) | changes)
