"""The default engine, and engines from another package."""

import numpy as np
import pytest

import hedgerow
from cases import prepare_problem, train_snapshot
from hedgerow_worker.learning import evaluation
from hedgerow_worker.learning.inference import InferenceRunner
from support import GBM, attach_batch, compute_relative_error, flatten_parameters, make_random_problem, make_scenario

PLUGINS = [
    ("residual", {"options": {"depth": 1}}, True),
    ("recurrent", {"memory_cells": 6}, True),
    ("normalised", {}, False),
]


@pytest.fixture
def paths(client):
    return [
        client.sample(make_scenario(GBM, observe=["spot"]), 4000, seed=seed, classical_hedges=True) for seed in (1, 2)
    ]


def infer_all_dates(model, arrays):
    """Return the holdings [paths, dates, instruments] from calling `decide` on each date."""
    holdings, memory, history = np.zeros_like(arrays["marks"][:, 0]), None, []
    for date in range(arrays["features"].shape[1]):
        holdings, memory, _ = model.decide(date, arrays["features"][:, date], holdings, memory=memory)
        history.append(holdings)
    return np.stack(history, 1)


@pytest.mark.parametrize(("engine", "policy", "is_fused"), [("auto", {"memory_cells": 2}, True), *PLUGINS])
def test_an_engine_trains_checkpoints_and_serves(client, paths, tmp_path, engine, policy, is_fused):
    train, test = paths
    config = {"policy_engine": engine, "premium": 1.59, "trading_costs": [1e-4], "policy": policy}
    model = client.fit(**train.arrays, config=config, updates=150, batch_paths=256)
    assert model.status()["fused"] is is_fused
    assert is_fused or "batch_norm" in model.status()["plain_reason"]
    assessment = model.assess(**test.arrays, retain_holdings=True)
    assert assessment.loss < 0.2 * assessment.comparison["no hedge"]["mse"]["value"]
    for count in (3, 4000):
        first = {name: array[:count] for name, array in test.arrays.items()}
        assert compute_relative_error(infer_all_dates(model, first), assessment.holdings[:count]) < 1e-12

    for name in ("policy.safetensors", "policy.json"):
        model.save(tmp_path / name)
    models = [
        attach_batch(candidate, test.arrays, "more")
        for candidate in (model, *map(client.restore, sorted(tmp_path.iterdir())))
    ]
    for candidate in models:
        candidate.update("more")
        candidate.train("more", updates=30, batch_paths=64)
    for part in ("values", "first_moment", "second_moment"):
        assert all(
            np.array_equal(
                flatten_parameters(candidate.checkpoint(), part), flatten_parameters(model.checkpoint(), part)
            )
            for candidate in models
        )


def test_engines_are_listed_and_a_faulty_one_is_rejected(client):
    assert {"auto", "residual", "volt_time_mlp"} <= set(client.describe()["engines"])
    with pytest.raises(hedgerow.InvalidInputError, match="did you mean 'residual'"):
        client.create_model({"policy_engine": "residuall"})
    with pytest.raises(hedgerow.HedgerowError, match=r"'residual' failed: TypeError.*dept"):
        client.create_model({"policy_engine": "residual", "policy": {"options": {"dept": 1}}})
    with pytest.raises(hedgerow.HedgerowError, match="'recurrent' failed"):
        client.create_model({"policy_engine": "recurrent"})
    assert client.models() == []


def test_the_default_engine_is_invariant_to_units(client, paths):
    train, test = (sample.arrays for sample in paths)

    def compute_scaled_loss(book, price):
        scaled = [
            {"marks": a["marks"] * price, "features": a["features"] * price + price, "payoffs": a["payoffs"] * book}
            for a in (train, test)
        ]
        model = client.fit(
            **scaled[0], config={"precision": "f32", "premium": 1.59 * book}, updates=200, batch_paths=256
        )
        return model.assess(**scaled[1]).loss / book**2

    assert [compute_scaled_loss(1e12, 1e-3), compute_scaled_loss(1e-8, 1e4)] == pytest.approx(
        [compute_scaled_loss(1, 1)] * 2, rel=0.03
    )


def test_decisions_do_not_depend_on_later_data():
    fields, arrays = make_random_problem(0, paths=200, memory_cells=2, include_wealth=True)
    snapshot, batch = prepare_problem(fields | {"policy_engine": "auto"}, arrays)
    policy, _ = train_snapshot(snapshot, batch, 20, batch.paths)
    original = evaluation.evaluate_policy(policy, batch, record=True)["holdings"]
    batch.arrays["marks"][:, 3:] *= 2
    batch.arrays["features"][:, 3:] += 1
    changed = evaluation.evaluate_policy(policy, batch, record=True)["holdings"]
    np.testing.assert_array_equal(original[:, :3], changed[:, :3])
    assert not np.array_equal(original[:, 3], changed[:, 3])


def test_an_instrument_past_its_last_trading_date_is_not_traded():
    fields, arrays = make_random_problem(0)
    snapshot, batch = prepare_problem(fields | {"trading_ends": [4, 2]}, arrays)
    policy, runner = snapshot.policy, InferenceRunner(snapshot.policy.rollout)
    holdings = evaluation.evaluate_policy(policy, batch, record=True)["holdings"]
    assert (holdings[:, 2:, 1] == holdings[:, 1:2, 1]).all()
    sources = {"features": np.array([[1.0, 2, 3]]), "holdings": np.array([[5.0, 7]])}
    assert runner.infer_holdings(policy, 2, sources, False)["holdings"][0, 1] == 7
    assert runner.infer_holdings(policy, 1, sources | {"tradable": np.array([[0.0, 1]])}, False)["holdings"][0, 0] == 5


def test_the_default_engine_rejects_double_dividends_and_volt_settings(client):
    config, arrays = make_random_problem(0, extras=("cash_income",))
    with pytest.raises(hedgerow.InvalidInputError, match=r"cash_income\[\d+, 0, 0\]: must be zero where income_growth"):
        client.fit(**arrays, config=config)
    tracking = {"liability_feature": 0, "threshold_multiple": 1, "coefficient": 1}
    for extra in ({"tracking_penalty": tracking}, {"policy": {"small_trade_gate": {}}}):
        with pytest.raises(hedgerow.InvalidInputError, match="engine auto"):
            client.create_model({"policy_engine": "auto"} | extra)


def test_memory_is_required_after_the_first_date(client):
    model = client.create_model({"policy_engine": "auto", "policy": {"memory_cells": 2}})
    with pytest.raises(hedgerow.InvalidInputError, match="memory: is required after date 0"):
        model.infer(1, [0, 0], [0, 0])


def test_feature_outliers_do_not_degrade_the_hedge_and_a_tiny_sample_warns(client, paths):
    train, test = (sample.arrays for sample in paths)
    corrupted = train | {"features": train["features"].copy()}
    corrupted["features"][5:8, 3] = 1e7
    clean_loss, outlier_loss = (
        client.fit(**arrays, config={"premium": 1.59}, updates=200).assess(**test).loss for arrays in (train, corrupted)
    )
    assert outlier_loss < 1.1 * clean_loss
    with pytest.warns(UserWarning, match="12 paths are too few"):
        client.fit(**{name: array[:12] for name, array in train.items()}, updates=1)
