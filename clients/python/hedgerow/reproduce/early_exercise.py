"""Early exercise: "Learning to Hedge with Stocks and Options" (2026), Longstaff and Schwartz (2001), and Becker,
Cheridito and Jentzen (2019 and 2020). The papers' values are as other repositories quote them."""

import itertools
from collections.abc import Sequence

from hedgerow.report import plots
from hedgerow.reproduce.experiment_runner import ExperimentRunner
from hedgerow.reproduce.findings import Findings, Measurement, Row, Table
from hedgerow.studies import load_study
from hedgerow_protos.forms import Fields

# By assets, the published 95% intervals for spots of 90, 100 and 110. That of five assets at 100 is the 2020 paper's.
_MAX_CALLS = {
    2: "8.060 8.081 13.880 13.910 21.336 21.354",
    3: "11.276 11.290 18.673 18.699 27.545 27.591",
    5: "16.633 16.648 26.138 26.171 36.745 36.789",
    10: "26.189 26.289 38.300 38.367 50.834 50.937",
    20: "37.681 37.942 51.549 51.803 65.470 65.812",
    50: "53.883 54.266 69.560 69.945 85.204 85.763",
}
# By spot, for volatility and years of (0.2, 1), (0.2, 2), (0.4, 1) and (0.4, 2).
PUBLISHED_PUT_VALUES = {
    36: "4.478 4.840 7.101 8.508",
    38: "3.250 3.745 6.148 7.670",
    40: "2.314 2.885 5.312 6.920",
    42: "1.617 2.212 4.582 6.248",
    44: "1.110 1.690 3.948 5.647",
}


def _to_measurement(estimate: Fields) -> Measurement:
    return Measurement(estimate["value"], estimate["standard_error"])


def _price_numerically(runner: ExperimentRunner, study: Fields) -> float:
    return -float(runner.client.price(study)["book"]["numbers"]["value"])


def run_holders(runner: ExperimentRunner) -> Findings:
    """Both neural holders of the monthly put, their bounds and the interval hedge."""
    quarterly, monthly = load_study("bermudan-put"), load_study("bermudan-put")
    monthly["book"][0]["exercise_dates"] = list(range(1, 13))
    small = {"hidden_width": 16, "updates": runner.get_budget(500), "training_paths": runner.count_paths(32_768)}
    small |= {"lower_paths": runner.count_paths(65_536), "outer_paths": runner.get_budget(4096), "inner_paths": 64}
    cases = list(itertools.product(({}, small), ("regression", "direct")))
    results = [runner.fit_holder(monthly, budget | {"method": method}) for budget, method in cases]

    def measure_gaps(upper: str) -> list[Measurement]:
        return [Measurement(result[upper]["value"] - result["lower"]["value"]) for result in results]

    values = [
        Row(name, published, [Measurement(_price_numerically(runner, study))], "same")
        for name, published, study in (("Quarterly", "5.9566", quarterly), ("Monthly", "6.0428", monthly))
    ]
    hedges = [result["interval_hedge"] for result in results]
    lower, upper = ([_to_measurement(result[bound]) for result in results] for bound in ("lower", "one_step_upper"))
    rows = [
        Row("Lower bound (best published)", "5.983", lower, "higher"),
        Row("One-step upper bound (best published)", "6.262", upper),
        Row("One-step upper less lower", "0.30", measure_gaps("one_step_upper")),
        Row("Nested upper less lower", None, measure_gaps("upper")),
        *_build_interval_rows("", results, "6.0428", "6.0428")[:2],
        Row("Interval hedge's MSE", "3.986", [_to_measurement(hedge["mse"]) for hedge in hedges]),
        Row("MSE without a hedge", "54.57", [_to_measurement(hedge["unhedged_mse"]) for hedge in hedges], "none"),
    ]
    columns = [method.capitalize() + (", published sizes" if budget else "") for budget, method in cases]
    note = "The published sizes are of networks, updates and paths; the control variates and SOAP are still ours."
    tables = [Table("Finite differences", ["Ours"], values), Table("Monthly put", columns, rows)]
    return Findings(tables, [note], {"The regression holder": plots.plot_exercise(results[0])})


def _build_interval_rows(label: str, results: Sequence[Fields], low: str, high: str) -> list[Row]:
    widths = [Measurement(result["high"] - result["low"]) for result in results]
    return [
        Row(f"{label}95% interval from, at most", high, [Measurement(result["low"]) for result in results]),
        Row(f"{label}95% interval to, at least", low, [Measurement(result["high"]) for result in results], "higher"),
        Row(f"{label}its width", f"{float(high) - float(low):.3f}", widths),
    ]


def run_writer(runner: ExperimentRunner) -> Findings:
    """The writer's monthly hedge of the quarterly put, against the numerical holder."""
    paths, baselines, learned = runner.count_paths(500_000), [], []
    for name, fee, delta, policy in (("no fee", 0, "3.935", "4.013"), ("fee 0.001", 0.001, "3.984", "4.079")):
        stock = {"kind": "stock", "trading_cost": fee, "liquidation_cost": fee}
        study = load_study("bermudan-put") | {"hedges": [stock]}
        network = {"engine": "volt_time_mlp", "hidden_width": 16, "updates": runner.get_budget(3000)}
        network |= {"pool_paths": runner.count_paths(16_384), "validation_paths": 4096}
        published = study | {"observe": ["spot", "time"], "training": network, "assessment": {"paths": paths}}
        fits = [runner.fit_default(study, paths), runner.fit(published, seeds=3)]
        baselines += [Row("No hedge", "61.443", [fits[0].measure("risk", "no hedge")], "same", 16_384)] * (fee == 0)
        baselines.append(Row(f"Numerical delta, {name}", delta, [fits[0].measure("risk", "delta")], "same", 16_384))
        excesses = [Measurement(100 * (fit.measure().value / fit.measure("risk", "delta").value - 1)) for fit in fits]
        learned.append(Row(f"MSE, {name}", policy, [fit.measure() for fit in fits]))
        published_excess = f"{100 * (float(policy) / float(delta) - 1):.2f}"
        learned.append(Row("Its excess over delta's, in percent", published_excess, excesses))
    columns = ["Default learner", "Published network"]
    note = f"The published network made {runner.get_budget(3000):,} of its 3,000 updates; {paths:,} test paths."
    return Findings([Table("Baseline's MSE", ["Ours"], baselines), Table("Learned", columns, learned)], [note])


def run_longstaff_schwartz(runner: ExperimentRunner) -> Findings:
    """Table 1 of Longstaff and Schwartz: puts that can be exercised 50 times a year."""
    rows, paths = [], runner.count_paths(100_000)
    put = {"kind": "bermudan", "right": "put", "strike": 40, "quantity": -1}
    for spot, values in PUBLISHED_PUT_VALUES.items():
        for (volatility, years), published in zip(itertools.product((0.2, 0.4), (1, 2)), values.split(), strict=True):
            stock, dates = {"kind": "gbm", "spot": spot, "volatility": volatility}, 50 * years
            market = {"dates": dates, "dates_per_year": 50, "rate": 0.06, "underlyings": [stock]}
            study = {"market": market, "book": [put | {"exercise_dates": [*range(1, dates + 1)]}]}
            sizes = {"training_paths": paths, "lower_paths": paths, "outer_paths": 2, "inner_paths": 1}
            result = runner.fit_holder(study, sizes | {"method": "longstaff_schwartz"})
            allowance = 0.006 if (volatility, years) == (0.4, 2) else 0.001
            measured = [Measurement(result["numerical_value"]), _to_measurement(result["lower"])]
            label = f"Spot {spot}, volatility {volatility}, {years} y"
            rows.append(Row(label, published, measured, "same", None, allowance))
    notes = [
        f"The regression learns on {paths:,} paths and is scored on as many fresh ones.",
        "The published finite differences are good to 0.001, and to 0.006 at a volatility of 0.4 for two years.",
    ]
    return Findings([Table("Value", ["Finite differences", "Longstaff-Schwartz"], rows)], notes)


def run_max_call(runner: ExperimentRunner) -> Findings:
    """Bermudan calls on the best of 2 to 50 stocks."""
    rows, images = [], {}
    for (assets, bounds), (index, spot) in itertools.product(_MAX_CALLS.items(), enumerate((90, 100, 110))):
        if not runner.is_full and (spot != 100 or assets == 20):
            continue
        study = load_study("bermudan-max-call")
        study["market"]["underlyings"] = [study["market"]["underlyings"][0] | {"spot": spot}] * assets
        results = [runner.fit_holder(study, {"method": method}) for method in ("regression", "direct")]
        rows += _build_interval_rows(f"{assets} stocks at {spot}: ", results, *bounds.split()[2 * index :][:2])
        if (assets, spot) == (5, 100):
            images["Five stocks at 100"] = plots.plot_exercise(results[0])
    note = "Intervals overlap if ours starts below the published end and ends above the published start."
    return Findings([Table("Max-call", ["Regression", "Direct"], rows)], [note], images)
