"""The European studies of "Learning to Hedge with Stocks and Options" (strategynet.ai, 2026)."""

import numpy as np

from hedgerow.report import plots
from hedgerow.reproduce import buehler
from hedgerow.reproduce.experiment_runner import ExperimentRunner
from hedgerow.reproduce.findings import Findings, Measurement, Row, Table
from hedgerow.studies import load_study
from hedgerow_protos.forms import Fields

_LEARNERS = ("Default learner", "Published network")


def run_two_day(runner: ExperimentRunner) -> Findings:
    """The two-day straddle under GBM, a check of the workflow."""
    stock = {"kind": "stock", "trading_cost": 0.0005, "liquidation_cost": 0.0005}
    call = {"kind": "option", "right": "call", "strike": 100, "expiry": 84}
    call |= {"trading_cost": 0.01, "liquidation_cost": 0.01}
    underlying = {"kind": "gbm", "volatility": 0.2, "dividend_yield": 0.01}
    study = {
        "market": {"dates": 2, "rate": 0.03, "underlyings": [underlying]},
        "book": [{"kind": "european", "right": "straddle", "strike": 100, "quantity": -1}],
        "hedges": [stock, call],
        "objective": {"kind": "squared_loss"},
    }
    network = {"engine": "volt_time_mlp", "hidden_width": 8, "updates": 30, "pool_paths": 64, "validation_paths": 64}
    network |= {"precision": "f64", "policy": {"feature_affine": {"offsets": [0, 0], "scales": [50, 126]}}}
    paths = runner.count_paths(200_000)
    published = study | {"observe": ["spot", "time"], "training": network, "assessment": {"paths": paths}}
    fits = [runner.fit_default(study, paths), runner.fit(published)]
    call_price = float(runner.client.sample(study, 1).arrays["marks"][0, 0, 1])
    prices = [
        Row("Premium", "1.421436", [Measurement(fits[0].results[0]["comparison"]["premium"])], "same"),
        Row("Hedge call", "4.912196", [Measurement(call_price)], "same"),
    ]
    losses = [Row(name, None, [fit.measure("risk", name) for fit in fits]) for name in ("policy", "no hedge", "delta")]
    notes = [
        f"The published network made its 30 updates on 64 paths; {paths:,} test paths. No loss is published.",
        "The article's CVaR of 0.262 is from another experiment, whose terms it does not give.",
    ]
    return Findings([Table("Price", ["Ours"], prices), Table("Mean squared loss", _LEARNERS, losses)], notes)


def run_matched_heston(runner: ExperimentRunner) -> Findings:
    """The matched Heston comparison at CVaR 50%, and what a small pool of paths does to it."""
    study: Fields = buehler.make_heston_study(buehler.make_cvar(0.5)) | {"premium": buehler.HESTON_PRICE}
    study["market"]["underlyings"][0]["scheme"] = "trapezoid"
    paths, updates, learned = runner.count_paths(200_000), runner.get_budget(10_000), []
    for pool, published in ((131_072, "0.28700"), (8192, "0.45563")):
        size = min(pool, runner.count_paths(pool))
        network = buehler.make_per_date_study(study, paths, updates, False, pool_paths=size, keep="best")
        fits = [runner.fit_default(study, paths, pool_paths=size), runner.fit(network, seeds=3)]
        learned.append(Row(f"{pool:,} training paths", published, [fit.measure() for fit in fits]))
    baselines = [
        Row(name, published, [fits[0].measure("risk", name)], "same", 32_768)
        for name, published in (("no hedge", "1.44924"), ("model hedge", "0.24552"))
    ]
    notes = [
        f"The published network made {updates:,} of its 10,000 updates; {paths:,} test paths.",
        "Each published learned figure is the better of the article's two engines.",
    ]
    return Findings([Table("Baseline", ["Ours"], baselines), Table("Learned", _LEARNERS, learned)], notes)


def run_jivr_straddle(runner: ExperimentRunner) -> Findings:
    """The straddle under JIVR, hedged with the index and a call."""
    study, paths, updates = load_study("jivr-straddle"), runner.count_paths(50_000), runner.get_budget(1000)
    pool_paths = runner.count_paths(32_000)
    policy = {"shared_lstm_reset": {"recurrent_activation": "hard_sigmoid"}, "small_trade_gate": {}}
    policy["adam"] = {"epsilon_convention": "tensorflow_uncorrected"}
    network = {"engine": "volt_shared_lstm_reset", "hidden_width": 56, "learning_rate": 0.0005, "policy": policy}
    network |= {"updates": updates, "batch_paths": 1000, "pool_paths": pool_paths, "validation_paths": 4000}
    observe = ["spot", "time", "variance", "greeks", "gamma", "marks", "wealth"]
    published = study | {"observe": observe, "training": network, "assessment": {"paths": paths}}
    fits = [runner.fit_default(study, paths), runner.fit(published, seeds=3)]

    sample = runner.client.sample(study, paths, seed=runner.seed, precision="f32", classical_hedges=True)
    with runner.restore_model(fits[0].checkpoint) as model:
        rules = {"band": _apply_band(sample.holdings["delta-gamma"], 3)}
        comparison = model.assess(**sample.arrays, holdings=rules).comparison
    assert comparison
    band = comparison["band"]
    mse, fees = (Measurement(band[name]["value"], band[name]["standard_error"], paths) for name in ("risk", "fees"))
    baselines = [
        Row("No hedge", "30.581", [fits[0].measure("risk", "no hedge")], "none"),
        Row("Delta", "3.756", [fits[0].measure("risk", "delta")], "none"),
        Row("Delta-gamma", "2.250", [fits[0].measure("risk", "delta-gamma")], "same", 4000),
        Row("Its fees", "1.150", [fits[0].measure("fees", "delta-gamma")], "same", 4000),
        Row("Band of 3", "1.333", [mse], "same", 4000),
        Row("Its fees", "0.711", [fees], "same", 4000),
    ]
    learned = [
        Row("Mean squared loss", "0.286", [fit.measure() for fit in fits]),
        Row("Fees", "0.625", [fit.measure("fees") for fit in fits], "none"),
    ]
    notes = [
        f"The published network made {updates:,} of its 1,000 updates; {paths:,} test paths.",
        "The first two published figures do not reproduce; one runaway path among their 8,000 would explain both.",
    ]
    plot = plots.plot_profits(dict(zip(_LEARNERS, (fit.pnl for fit in fits), strict=True)))
    tables = [Table("Baseline's mean squared loss", ["Ours"], baselines), Table("Learned", _LEARNERS, learned)]
    return Findings(tables, notes, {"Profit and loss": plot})


def _apply_band(targets: np.ndarray, threshold: float) -> np.ndarray:
    """Return holdings that move to `targets` [paths, dates, instruments] when their L1 distance exceeds `threshold`."""
    holdings, previous = np.empty_like(targets), np.zeros_like(targets[:, 0])
    for date in range(targets.shape[1]):
        is_outside = np.abs(targets[:, date] - previous).sum(1, keepdims=True) > threshold
        holdings[:, date] = previous = np.where(is_outside, targets[:, date], previous)
    return holdings
