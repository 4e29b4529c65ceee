"""The time to reach the risk that pfhedge reaches on its own examples.

Hedgerow's update count is the smallest in `UPDATES` that reaches that risk on validation paths. Training is then timed
from initialization in a warm worker, and both hedges are evaluated once on common test paths, with Hedgerow's account.
"""

import operator
import time

import torch
from pfhedge import instruments, nn

import hedgerow
from benchmarks.features.compute import GBM, make_short_call
from benchmarks.timing import format_ms, print_header, print_row, time_interleaved

# pfhedge's criterion and `fit` arguments, and the equivalent Hedgerow objective.
EXAMPLES = {
    "README": (nn.EntropicRiskMeasure(), {"n_epochs": 200}, {"kind": "entropic", "risk_aversion": 1}),
    "Expected shortfall": (
        nn.ExpectedShortfall(0.1),
        {"n_epochs": 200, "n_paths": 10_000},
        {"kind": "cvar", "alpha": 0.9},
    ),
}
OBSERVABLES = {"Greeks too": None, "pfhedge's": ["spot", "time"]}
COST, DATES, PATHS = 1e-4, 20, 200_000
UPDATES = (1, 5, 10, 20, 40, 80, 160, 320, 640, 1280)


def compute_pfhedge_holdings(hedger: nn.Hedger, option: instruments.EuropeanOption, sample: hedgerow.Sample) -> dict:
    """Return the holdings [paths, dates, 1] of `hedger` on the paths of `sample`, by strategy name."""
    option.ul().register_buffer("spot", torch.from_numpy(sample.arrays["marks"][:, :, 0]))
    with torch.no_grad():
        return {"pfhedge": hedger.compute_hedge(option)[:, 0, :-1, None].numpy()}


def get_risks(comparison: hedgerow.Comparison) -> list[float]:
    """Return Hedgerow's and pfhedge's risks net of the mean trading gain, which is noise as large as their gap."""
    return [
        comparison[name]["risk"]["value"] + comparison[name]["trading_gain"]["value"] for name in ("policy", "pfhedge")
    ]


def compare_example(client: hedgerow.Client, name: str, criterion: torch.nn.Module, fit: dict, objective: dict) -> None:
    """Train both libraries on one example and print a row for each set of `OBSERVABLES`."""
    torch.manual_seed(42)
    option = instruments.EuropeanOption(instruments.BrownianStock(cost=COST))
    hedger = nn.Hedger(
        nn.MultiLayerPerceptron(), ["log_moneyness", "time_to_maturity", "volatility", "prev_hedge"], criterion
    )
    start_time = time.perf_counter()
    hedger.fit(option, verbose=False, **fit)
    peer_seconds = time.perf_counter() - start_time
    for inputs, observe in OBSERVABLES.items():
        scenario = make_short_call(GBM, DATES, COST) | {"observe": observe}
        validation, test = (client.sample(scenario, PATHS, seed=seed, precision="f32") for seed in (2, 3))
        config = test.config | {"objective": objective, "policy_engine": "auto", "precision": "f32"}
        if "delta: stock" in test.feature_names:
            config["policy"] = config["policy"] | {"anchor_features": [test.feature_names.index("delta: stock")]}

        def train_model(updates: int, config: dict = config, scenario: dict = scenario) -> hedgerow.Model:
            model = client.create_model(config)
            model.register_dataset("market", [{"split": "train", "first_path": 0, "paths": 1 << 40}], study=scenario)
            model.train(dataset_id="market", updates=updates)
            return model

        def train_and_assess(updates: int, sample: hedgerow.Sample) -> hedgerow.Comparison:
            holdings = compute_pfhedge_holdings(hedger, option, sample)
            return train_model(updates).assess(**sample.arrays, holdings=holdings).comparison

        updates = next((n for n in UPDATES if operator.le(*get_risks(train_and_assess(n, validation)))), UPDATES[-1])
        [seconds] = time_interleaved({"train": lambda updates=updates: train_model(updates)}, rounds=3).values()
        risks = [f"{risk:.6f}" for risk in get_risks(train_and_assess(updates, test))]
        times = format_ms(peer_seconds), format_ms(seconds)
        print_row([name, inputs, *risks, updates, *times, f"{peer_seconds / seconds:.0f}"])


def main() -> None:
    print_header("Example", "Our inputs", "Our risk", "Its risk", "Updates", "Its ms", "Our ms", "Ratio")
    with hedgerow.local() as client:
        for name, example in EXAMPLES.items():
            compare_example(client, name, *example)


if __name__ == "__main__":
    main()
