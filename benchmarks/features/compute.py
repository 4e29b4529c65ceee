"""Simulation, training and evaluation, against pfhedge, PyTorch and JAX."""

import functools
import itertools

import torch
from pfhedge import instruments, nn, stochastic

import hedgerow
from benchmarks import peers
from benchmarks.features.bench import Bench, chain_calls
from benchmarks.peers import Problem
from benchmarks.training import create_problem_model
from hedgerow_protos.v1 import service_pb2 as pb

INTERVAL = 1 / 250
GBM = {"kind": "gbm", "spot": 1, "volatility": 0.2}
HESTON = {
    "kind": "heston",
    "spot": 1,
    "variance": 0.04,
    "long_run_variance": 0.04,
    "mean_reversion": 1,
    "volatility_of_variance": 0.2,
    "correlation": -0.7,
}
MERTON = GBM | {"kind": "merton", "jump_intensity": 68.2, "jump_mean": 0, "jump_volatility": 0.02}
ROUGH_BERGOMI = {
    "kind": "rough_bergomi",
    "spot": 1,
    "variance": 0.04,
    "hurst": 0.1,
    "volatility_of_variance": 1.9,
    "correlation": -0.9,
}
MARKETS = {
    "GBM": (GBM, functools.partial(stochastic.generate_geometric_brownian, sigma=0.2)),
    "Heston": (HESTON, functools.partial(stochastic.generate_heston, kappa=1, theta=0.04, sigma=0.2, rho=-0.7)),
    "Merton": (
        MERTON,
        functools.partial(stochastic.generate_merton_jump, sigma=0.2, jump_per_year=68.2, jump_mean=0, jump_std=0.02),
    ),
    "rough Bergomi": (
        ROUGH_BERGOMI,
        functools.partial(stochastic.generate_rough_bergomi, alpha=-0.4, rho=-0.9, eta=1.9, xi=0.04),
    ),
}
SIMULATION_SIZES = ((10_007, 23), (300_000, 41))
PROBLEMS = (Problem(333, 21, 3, 2, 19), Problem(20_011, 37, 4, 3, 29))


def make_short_call(underlying: dict, dates: int, cost: float = 0.0) -> dict:
    """Return a short at-the-money call scenario with pfhedge's conventions: a spot of 1 and 250 dates a year."""
    return {
        "market": {"dates": dates, "dates_per_year": 1 / INTERVAL, "underlyings": [underlying]},
        "book": [{"kind": "european", "right": "call", "strike": 1, "quantity": -1}],
        "hedges": [{"kind": "stock", "trading_cost": cost}],
    }


def create_simulating_model(client: hedgerow.Client, scenario: dict) -> hedgerow.Model:
    """Create a float32 model whose dataset "market" simulates `scenario`."""
    model = client.create_model(client.sample(scenario, 1).config | {"precision": "f32"})
    model.register_dataset("market", [{"split": "train", "first_path": 0, "paths": 1 << 40}], study=scenario)
    return model


def benchmark_simulate(bench: Bench) -> None:
    """Hedgerow's time includes computing and dropping marks, features and payoffs; pfhedge's, only float32 paths."""
    for (name, (underlying, generate)), (paths, dates) in itertools.product(MARKETS.items(), SIMULATION_SIZES):
        scenario = make_short_call(underlying, dates) | {"observe": ["spot", "variance"]}
        model = create_simulating_model(bench.service.client, scenario)
        fields = {"batch_id": "b", "split": "train", "dataset_id": "market", "first_path": 0, "paths": paths}
        calls = bench.make_calls(
            "Simulate", fields | {"model_id": model.id}, functools.partial(model.simulate, **fields)
        )
        calls = calls if name == "Heston" else {"Python": calls["Python"]}
        peer_calls = {"pfhedge": functools.partial(generate, paths, dates + 1, dt=INTERVAL)}
        bench.compare(
            f"{name}, {paths:,} x {dates}", chain_calls(calls, functools.partial(model.drop_batch, "b")), peer_calls
        )


def _benchmark_learning(bench: Bench, problem: Problem, operation: str, **options: int) -> None:
    model = create_problem_model(bench.service.client, problem, problem.make_config())
    updates = options.get("updates", 1)
    versions, rpc = itertools.count(0, updates), operation.title()
    stub, request_type = bench.service.client.connection.stubs[rpc], getattr(pb, f"{rpc}Request")

    def make_fields() -> dict:
        return {"batch_id": "train", "expected_version": next(versions), **options}

    calls = {
        "Python": lambda: getattr(model, operation)(**make_fields()),
        "gRPC": lambda: stub(request_type(model_id=model.id, **make_fields())),
        "HTTP": lambda: bench.service.request_ok("POST", f"/v2/native/models/{model.id}/{operation}", make_fields()),
    }
    peer_updates = {"PyTorch": peers.make_torch_update(problem), "JAX": peers.make_jax_update(problem)}
    bench.compare(f"{problem}{f', {updates} updates' * bool(options)}", calls, peer_updates, updates)


def benchmark_update(bench: Bench) -> None:
    for problem in PROBLEMS:
        _benchmark_learning(bench, problem, "update")


def benchmark_train(bench: Bench) -> None:
    for problem, updates in zip(PROBLEMS, (500, 10), strict=True):
        _benchmark_learning(bench, problem, "train", updates=updates)


def benchmark_evaluate(bench: Bench) -> None:
    for problem in (PROBLEMS[0], Problem(200_003, 37, 4, 3, 29)):
        model = create_problem_model(bench.service.client, problem, problem.make_config())
        fields = {"model_id": model.id, "batch_id": "train"}
        calls = bench.make_calls("Evaluate", fields, functools.partial(model.evaluate, "train"))
        bench.compare(
            str(problem), calls, {"PyTorch": peers.make_torch_losses(problem), "JAX": peers.make_jax_losses(problem)}
        )


def benchmark_baselines(bench: Bench) -> None:
    """Simulate paths and compute the P&L of no hedge, the delta hedge and Whalley-Wilmott.

    Hedgerow runs a complete study with one update, so it also solves and evaluates the optimum, tunes and evaluates a
    no-trade band, runs the policy, and computes every statistic.
    """
    for paths, dates in SIMULATION_SIZES:
        study = make_short_call(GBM, dates, 1e-3) | {"objective": {"kind": "entropic", "risk_aversion": 50}}
        study["training"] = {"updates": 1, "validation_paths": 2000}
        study["assessment"] = {"paths": paths, "stress": {"paths": 0}}
        option = instruments.EuropeanOption(instruments.BrownianStock(cost=1e-3), maturity=(dates - 0.5) * INTERVAL)
        rules = nn.BlackScholes(option), nn.WhalleyWilmott(option, a=50)
        hedgers = [nn.Hedger(nn.Naked(), ["zeros"]), *(nn.Hedger(rule, rule.inputs()) for rule in rules)]

        @torch.no_grad()
        def run_pfhedge(
            option: instruments.EuropeanOption = option, hedgers: list = hedgers, paths: int = paths
        ) -> list:
            option.simulate(paths)
            return [hedger.compute_pl(option) for hedger in hedgers]

        client = bench.service.client
        calls = bench.make_calls(
            "RunStudy", {"study": study, "model_id": "m"}, functools.partial(client.run, study, model_id="m")
        )
        calls["HTTP, figures only"] = bench.make_http_call(
            "RunStudy", {"study": study, "model_id": "m", "retain_paths": False}
        )
        delete = bench.make_grpc_call("DeleteModel", {"model_id": "m"})
        bench.compare(f"{paths:,} x {dates}", chain_calls(calls, delete), {"pfhedge": run_pfhedge})
