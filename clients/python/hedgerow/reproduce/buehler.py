"""Buehler, Gonon, Teichmann and Wood (2019), as rerun in `lozlrc/deep-hedging`."""

import math
from collections.abc import Sequence

import numpy as np

from hedgerow.report import plots
from hedgerow.reproduce.experiment_runner import ExperimentRunner, Fit
from hedgerow.reproduce.findings import Findings, Measurement, Row, Table
from hedgerow.studies import load_study
from hedgerow_protos.forms import Fields

HESTON_PRICE, GBM_PRICE = 1.691834, 2.2870535
LEARNERS = ("Default learner", "Published network", "Without batch norm")

_PUBLISHED_PATHS, _PUBLISHED_UPDATES, _BATCH_NORM_UPDATES = 500_000, 30_000, 1000
_FEES = [2.0**-power for power in range(6, 11)]


def make_heston_study(objective: Fields, fee: float = 0.0, closing_fee: float = 0.0) -> Fields:
    """Return the built-in Heston call study with `objective` and proportional trading and liquidation costs."""
    return _apply_terms(load_study("heston-call"), objective, fee, closing_fee)


def _apply_terms(study: Fields, objective: Fields, fee: float, closing_fee: float) -> Fields:
    hedges = [item | {"trading_cost": fee, "liquidation_cost": closing_fee} for item in study["hedges"]]
    return study | {"objective": objective, "hedges": hedges, "assessment": {}}


def make_cvar(alpha: float) -> Fields:
    """Return a CVaR objective at the level `alpha`."""
    return {"kind": "cvar", "alpha": alpha}


def make_per_date_study(study: Fields, paths: int, updates: int, batch_norm: bool, **changes: object) -> Fields:
    """Return `study` with the paper's network for each date; `changes` override its training settings."""
    policy = {"per_date": True, "batch_norm": {"enabled": batch_norm}}
    policy["include_previous_holdings"] = changes.pop("recurrent", True)
    training = {"engine": "published_mlp", "hidden_width": 15 + len(study["hedges"]), "learning_rate": 0.005}
    training |= {"updates": updates, "batch_paths": 256, "pool_paths": min(100_000, 10 * paths), "policy": policy}
    training |= {"keep": "last", "validation_paths": min(paths, 8192)} | changes
    assessment = study["assessment"] | {"paths": paths}
    return study | {"observe": ["spot", "variance"], "training": training, "assessment": assessment}


def _fit_all(
    runner: ExperimentRunner,
    study: Fields,
    recurrent: bool = True,
    updates: int = _PUBLISHED_UPDATES,
    **changes: object,
) -> list[Fit]:
    """Return one fit for each of LEARNERS."""
    paths = runner.count_paths(200_000, _PUBLISHED_PATHS)
    training = {} if recurrent else {"policy": {"include_previous_holdings": False}}
    fits = [runner.fit_default(study, paths, **training)]
    for batch_norm, default in ((True, _BATCH_NORM_UPDATES), (False, _PUBLISHED_UPDATES)):
        count = runner.get_budget(default, updates)
        network = make_per_date_study(study, paths, count, batch_norm, recurrent=recurrent, **changes)
        fits.append(runner.fit(network, seeds=3, in_stages=True))
    return fits


def _format_budget(runner: ExperimentRunner, published: int = _PUBLISHED_UPDATES) -> str:
    with_norm, without_norm = (runner.get_budget(n, published) for n in (_BATCH_NORM_UPDATES, _PUBLISHED_UPDATES))
    updates = f"{with_norm:,} of its {published:,} updates, and {without_norm:,} without batch norm"
    return f"The published network made {updates}; {runner.count_paths(200_000, _PUBLISHED_PATHS):,} test paths."


def _measure(fits: Sequence[Fit], statistic: str = "risk", premium: float = 0.0) -> list[Measurement]:
    return [fit.measure(statistic).subtract(premium) for fit in fits]


def run_prices(runner: ExperimentRunner) -> Findings:
    """The 2019 prices without costs, and Figure 7."""
    cvar50, cvar99 = (
        _fit_all(runner, make_heston_study(make_cvar(alpha)) | {"assessment": {"level": other}})
        for alpha, other in ((0.5, 0.99), (0.99, 0.5))
    )
    baselines = [
        Row(f"Model hedge, CVaR {level}", published, [fit.measure("risk", "model hedge")], "same", _PUBLISHED_PATHS)
        for level, published, fit in (("50%", "1.9462", cvar50[0]), ("99%", "3.4184", cvar99[0]))
    ]
    learned = [
        Row("Price, CVaR 50% (paper: 1.94)", "1.9832", _measure(cvar50)),
        Row("Price, CVaR 99% (paper: 3.49)", "2.8567", _measure(cvar99)),
        Row("Figure 7, trained at 99%, scored at 50%", "0.5580", _measure(cvar99, "cvar", HESTON_PRICE), "none"),
        Row("Figure 7, trained at 99%, scored at 99%", "1.1648", _measure(cvar99, "risk", HESTON_PRICE)),
        Row("Figure 7, trained at 50%, scored at 50%", "0.2914", _measure(cvar50, "risk", HESTON_PRICE)),
        Row("Figure 7, trained at 50%, scored at 99%", "2.1345", _measure(cvar50, "cvar", HESTON_PRICE), "none"),
    ]
    profits = {"trained at 50%": cvar50[0].pnl + HESTON_PRICE, "trained at 99%": cvar99[0].pnl + HESTON_PRICE}
    tables = [Table("Baseline", ["Ours"], baselines), Table("Learned", LEARNERS, learned)]
    caption = "Figure 7: the default learner's profit with the risk-neutral premium"
    return Findings(tables, [_format_budget(runner)], {caption: plots.plot_profits(profits)})


def _build_figure_5(runner: ExperimentRunner, closing_fee: float, published: Sequence[str]) -> tuple[list[Row], str]:
    study = make_heston_study(make_cvar(0.99), 0.01, closing_fee)
    variants = {"with previous holdings": True, "without previous holdings": False}
    fits = {name: _fit_all(runner, study, recurrent) for name, recurrent in variants.items()}
    rows = [Row(f"Price, {name}", text, _measure(fits[name])) for name, text in zip(fits, published, strict=True)]
    return rows, plots.plot_profits({name: group[0].pnl for name, group in fits.items()})


def run_figure_5(runner: ExperimentRunner) -> Findings:
    """Figure 5: the price at CVaR 99% with 1% fees, with and without previous holdings."""
    rows, plot = _build_figure_5(runner, 0.0, ["4.6144", "4.6385"])
    notes = [_format_budget(runner), "The paper has 5.5137 and 6.7446."]
    return Findings([Table("Learned", LEARNERS, rows)], notes, {"Figure 5: the default learner's profit": plot})


def _run_fee_scaling(runner: ExperimentRunner, name: str, closes: bool, published: str, first: str | None) -> Findings:
    study, price = load_study(name), HESTON_PRICE if name == "heston-call" else GBM_PRICE
    objective = {"kind": "entropic", "risk_aversion": 1}
    fits = [_fit_all(runner, _apply_terms(study, objective, fee, fee * closes)) for fee in _FEES]
    excess = [_measure(group, premium=price) for group in fits]
    curves = {learner: [row[index].value for row in excess] for index, learner in enumerate(LEARNERS)}
    exponents = [
        Measurement(float(np.polyfit(np.log(_FEES), np.log(curve), 1)[0])) if min(curve) > 0 else None
        for curve in curves.values()
    ]
    rows = [
        Row(f"Price less the risk-neutral one, fee 2^{math.log2(fee):.0f}", first if fee == _FEES[0] else None, row)
        for fee, row in zip(_FEES, excess, strict=True)
    ]
    rows.append(Row("Slope of its log in the log of the fee", published, exponents, "none"))
    note = "Theory gives a slope of 2/3. It is no score: a better hedge can move it either way."
    plot = plots.plot_curves(_FEES, curves, "fee", "price less the risk-neutral one", "log", "log")
    return Findings([Table("Learned", LEARNERS, rows)], [_format_budget(runner), note], {"The price of costs": plot})


def run_figure_10(runner: ExperimentRunner) -> Findings:
    """Figure 10: how the price grows with fees under GBM."""
    return _run_fee_scaling(runner, "gbm-call", False, "0.698", "1.771")


def run_figure_11(runner: ExperimentRunner) -> Findings:
    """Figure 11: how the price grows with fees in the Heston market."""
    return _run_fee_scaling(runner, "heston-call", False, "0.638", "1.498")


def run_closing_costs(runner: ExperimentRunner) -> Findings:
    """Figures 5 and 10 again, with a fee on closing the hedge."""
    findings = _run_fee_scaling(runner, "gbm-call", True, "0.778", None)
    findings.tables.append(Table("Figure 5", LEARNERS, _build_figure_5(runner, 0.01, ["5.11", "5.17"])[0]))
    return findings


def run_five_markets(runner: ExperimentRunner) -> Findings:
    """One call in each of one and of five independent Heston markets, by mean squared loss."""
    baselines, learned = [], []
    for count, model_hedge, paper in ((1, "0.145", "0.20"), (5, "0.720", "1.13")):
        study, names = make_heston_study({"kind": "squared_loss"}), [f"stock{index + 1}" for index in range(count)]
        underlying = study["market"]["underlyings"][0] | {"scheme": "trapezoid"}
        study["market"]["underlyings"] = [underlying | {"name": name} for name in names]
        for part in ("book", "hedges"):
            study[part] = [item | {"underlying": name} for name in names for item in study[part]]
        fits = _fit_all(runner, study, updates=200_000, hidden_width=12 * count)
        label = "One market" if count == 1 else "Five markets"
        baselines.append(Row(label, model_hedge, [fits[0].measure("risk", "model hedge")], "same", 1_000_000))
        learned.append(Row(label, paper, _measure(fits)))
    tables = [Table("Model hedge", ["Ours"], baselines), Table("Learned", LEARNERS, learned)]
    return Findings(tables, [_format_budget(runner, 200_000)])


def run_arbitrage(runner: ExperimentRunner) -> Findings:
    """The riskless last-day gain in a variance swap that is marked by the continuous-time formula."""
    fair, mispriced = make_heston_study(make_cvar(0.5)), make_heston_study(make_cvar(0.5))
    mispriced["hedges"][1]["remaining"] = "continuous"
    learned = [
        Row("Price, continuous formula", "-18.76", _measure(fits := _fit_all(runner, mispriced)), "none"),
        Row("Its mean trading gain", None, _measure(fits, "trading_gain")),
        Row("Price, the grid's own expectation", "1.9832", _measure(_fit_all(runner, fair))),
    ]
    gains, paths = [], runner.count_paths(20_000)
    for study in (mispriced, fair):
        arrays = runner.client.sample(study | {"observe": ["variance"]}, paths, seed=runner.seed).arrays
        side = np.sign(arrays["features"][:, -1, 0] ** 2 - study["market"]["underlyings"][0]["long_run_variance"])
        gains.append(1e8 * side * np.diff(arrays["marks"][:, -2:, 1])[:, 0])
    rule = [
        Row(name, None, [Measurement(float(reduce(gain))) for gain in gains])
        for name, reduce in (("Mean gain", np.mean), ("Least gain", np.min))
    ]
    rule_table = Table("A rule for the last day", ["Continuous formula", "The grid's own expectation"], rule)
    notes = [
        _format_budget(runner),
        "The rule holds 100 million swaps, long if variance is above its long-run level.",
        "With an arbitrage the price has no floor: it shows only how far training has gone.",
    ]
    return Findings([Table("Learned", LEARNERS, learned), rule_table], notes)
