"""Every built-in study with default settings, and `fit` on raw arrays, each evaluated once on test paths."""

import time

import numpy as np

import hedgerow
from benchmarks.timing import print_header, print_row
from hedgerow import tables
from hedgerow.studies import list_built_in_studies

RAW_FITS = {"heston-call": 500_000, "heston-call-99": 500_000, "gbm-call": 200_000, "jivr-straddle": 100_000}
COLUMNS = (
    "Objective",
    "Test paths",
    "Policy",
    "Best baseline",
    "Its risk",
    "Policy minus it, 95% interval",
    "Training (s)",
)


def print_comparison(name: str, comparison: hedgerow.Comparison, seconds: float) -> None:
    """Print the policy's risk against the best baseline, and against the optimum if there is one."""
    (policy, *others), scale = comparison.strategies.values(), tables.compute_scale(comparison.fields, "risk")
    for baseline in [
        min((s for s in others if s["name"] != "optimum"), key=lambda s: s["risk"]["value"]),
        *(s for s in others if s["name"] == "optimum"),
    ]:
        risks = [tables.format_number(strategy["risk"]["value"], scale) for strategy in (policy, baseline)]
        objective = tables.format_objective(comparison.fields["objective"])
        print_row(
            [
                name,
                objective,
                f"{comparison.fields['paths']:,}",
                risks[0],
                baseline["name"],
                risks[1],
                tables.format_interval(baseline["risk"], scale),
                f"{seconds:.1f}",
            ]
        )


def sample_raw_features(client: hedgerow.Client, name: str, paths: int, seed: int) -> hedgerow.Sample:
    """Sample paths whose features are the unscaled spot and variance, without Greeks."""
    study = hedgerow.load_study(name) | {"observe": ["spot", "variance"]}
    sample = client.sample(study, paths, seed=seed, precision="f32", classical_hedges=True)
    features = sample.arrays["features"]
    features[:, :, 0] = sample.arrays["marks"][:, :-1, 0]
    features[:, :, [name.endswith("volatility") for name in sample.feature_names]] **= 2
    return sample


def compute_whalley_wilmott(sample: hedgerow.Sample) -> np.ndarray:
    """Return Whalley-Wilmott holdings [paths, 30, 1] for gbm-call: volatility 0.2, fee 0.005, risk aversion 1."""
    spots, deltas = sample.arrays["marks"][:, :-1], sample.holdings["delta"]
    deviations = 0.2 * np.sqrt(np.arange(30, 0, -1) / 365)[:, None]
    gammas = np.exp(-((np.log(spots / 100) / deviations + deviations / 2) ** 2) / 2) / (
        spots * deviations * np.sqrt(2 * np.pi)
    )
    half_widths, holdings = np.cbrt(1.5 * 0.005 * spots * gammas**2), np.zeros_like(deltas)
    for date in range(30):
        holdings[:, date] = holdings[:, date - 1].clip(
            deltas[:, date] - half_widths[:, date], deltas[:, date] + half_widths[:, date]
        )
    return holdings


def main() -> None:
    with hedgerow.local() as client:
        print_header("Study", *COLUMNS)
        for name in list_built_in_studies():
            result = client.run(hedgerow.load_study(name) | {"seed": 2027})
            print_comparison(name, result.comparison, result.fields["trainings"][0]["seconds"])
            result.model.delete()

        print_header("`fit` on raw arrays of", *COLUMNS)
        for name, paths in RAW_FITS.items():
            train, test = (sample_raw_features(client, name, paths, seed) for seed in (2028, 2029))
            config = train.config | {"objective": hedgerow.load_study(name)["objective"]}
            if config["objective"]["kind"] == "squared_loss":
                config |= {
                    "premium": -client.price(name)["book"]["numbers"]["value"],
                    "policy": {"include_wealth": True},
                }
            start_time = time.perf_counter()
            model = client.fit(**train.arrays, config=config)
            seconds = time.perf_counter() - start_time
            rules = {"Whalley-Wilmott": compute_whalley_wilmott(test)} if name == "gbm-call" else {}
            print_comparison(name, model.assess(**test.arrays, holdings=test.holdings | rules).comparison, seconds)
            model.delete()


if __name__ == "__main__":
    main()
