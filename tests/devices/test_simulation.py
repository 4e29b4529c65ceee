"""Simulation on a device: its code path matches the CPU's, and on the meta device it creates no CPU tensor."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import hedgerow
from hedgerow_worker.account.risk import Entropic
from hedgerow_worker.hedging import batch_writers
from hedgerow_worker.hedging.baselines import Baselines
from hedgerow_worker.hedging.sampling import Sampler
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.numerics import fourier
from hedgerow_worker.progress import Monitor
from hedgerow_worker.studies.stress import Stress
from support import GBM, HESTON, ROUGH_BERGOMI, SHORT_CALL, make_scenario

COSTLY_STOCK = [{"kind": "stock", "trading_cost": 0.01}]
OPTION = {"kind": "option", "right": "put", "strike": 100, "expiry": 2}
GARCH = {"kind": "garch", "variance": 0.04, "base_variance": 0.002, "shock_weight": 0.1, "memory": 0.85}
EXOTICS = [{"kind": "asian"}, {"kind": "lookback"}, {"kind": "barrier", "barrier": 101, "knock": "up_and_in"}]
EXOTICS += [{"kind": "forward_start", "strike": None, "start": 1}, {"kind": "digital", "expiry": 2}]
SCENARIOS = {
    "optimum": make_scenario(GBM, hedges=COSTLY_STOCK, dates=3)
    | {"family": [{"vary": "quantity", "low": -2, "high": -1}]},
    "heston": make_scenario(HESTON, hedges=[*COSTLY_STOCK, OPTION, {"kind": "variance_swap", "holding": 1}], dates=3),
    "paths": make_scenario(
        ROUGH_BERGOMI,
        book=[SHORT_CALL | fields for fields in EXOTICS],
        dates=3,
        observe=["statistics", "greeks", "sensitivities"],
    ),
    "garch": make_scenario(
        GARCH | {"residuals": np.linspace(-2, 2, 60).tolist()}, hedges=[*COSTLY_STOCK, OPTION], dates=3
    ),
    "exercise": make_scenario(
        GBM | {"dividends": [{"date": 2, "amount": 1}]}, book=[SHORT_CALL | {"kind": "american"}, SHORT_CALL], dates=3
    ),
    "several": make_scenario(
        GBM, GBM, book=[SHORT_CALL | {"kind": "basket"}, SHORT_CALL | {"kind": "max", "exercise_dates": [1]}], dates=2
    )
    | {"holder": {"updates": 1, "training_paths": 100}},
}


class MetaValueStub(TorchFunctionMode):
    """Meta tensors have no data, so `bool` returns True for them and a copy to the CPU returns ones."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__bool__ and args[0].is_meta:
            return True
        if is_copy_to_cpu(func, args):
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        return func(*args, **(kwargs or {}))


def is_copy_to_cpu(func, args):
    return func is torch.Tensor.to and args[0].is_meta and args[1:] == (torch.device("cpu"),)


def drop_nones(data):
    if isinstance(data, dict):
        return {key: drop_nones(value) for key, value in data.items() if value is not None}
    return [*map(drop_nones, data)] if isinstance(data, list) else data


def sample_arrays(sampler, extras):
    sample = sampler.sample_paths(5, 70, torch.float64, Monitor(), extras)
    return {**sample.batch.arrays, **sample.extras}


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario_is_sampled_on_the_device(name, monkeypatch):
    sampler = Sampler(Scenario.parse(drop_nones(SCENARIOS[name])), 3)
    extras = Baselines(sampler.scenario, Entropic(risk_aversion=1), 1).compute_extras
    sampler = [stressed for _, stressed, _ in Stress().generate_stress_scenarios(sampler)][2]
    expected = sample_arrays(sampler, extras)
    with MetaValueStub():
        on_meta = sample_arrays(sampler.to_device(torch.device("meta")), extras)
    assert {key: (a.is_meta, a.shape) for key, a in on_meta.items()} == {
        key: (True, a.shape) for key, a in expected.items()
    }
    if not torch.cuda.is_available():
        monkeypatch.setattr(batch_writers, "create_writer", batch_writers.DeviceWriter)
    actual = sample_arrays(
        sampler.to_device(torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")), extras
    )
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-6, atol=1e-6)


def test_compiled_and_tensor_interpolation_agree():
    generator = torch.Generator().manual_seed(0)
    tables, coordinates = (
        torch.rand(3, 7, 9, 2, generator=generator),
        torch.rand(2, 3, 50, generator=generator).double(),
    )
    rows, columns, expected = 6 * coordinates[0], 8 * coordinates[1], np.empty((3, 2, 50))
    for date in range(3):
        fourier._interpolate(tables[date].numpy(), rows[date].numpy(), columns[date].numpy(), expected[date])
    np.testing.assert_allclose(
        fourier._interpolate_on_device(tables, rows, columns).transpose(0, 1), expected, atol=1e-12
    )


@pytest.mark.parametrize("target", ["metal", {"cuda": {"index": 0}}])
def test_an_exercise_rule_trains_on_an_available_device(client, target):
    study = hedgerow.load_study("bermudan-put")
    study["holder"] = {
        "target": target,
        "updates": 50,
        "training_paths": 20_000,
        "lower_paths": 50_000,
        "outer_paths": 64,
    }
    if ("metal" if target == "metal" else "cuda") not in client.describe()["devices"]:
        with pytest.raises(hedgerow.HedgerowError, match=r"holder\.target: .*(absent|has no)"):
            client.value_exercise(study)
        return
    assert client.value_exercise(study).fields["lower"]["value"] == pytest.approx(5.9566, abs=0.04)
