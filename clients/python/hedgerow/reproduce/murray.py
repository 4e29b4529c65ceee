"""Murray, Wood, Buehler, Wiese and Pakkanen (2022), as rerun in `lozlrc/deep-hedging`. Utility is minus the risk."""

from collections.abc import Mapping, Sequence

import numpy as np

from hedgerow.report import plots
from hedgerow.reproduce.experiment_runner import ExperimentRunner, Fit
from hedgerow.reproduce.findings import Criterion, Findings, Measurement, Row, Table
from hedgerow.results import Quote
from hedgerow.studies import load_study
from hedgerow_protos.forms import Fields

_STRIKES, _AVERSIONS = (0.9, 0.95, 1.0, 1.05, 1.1), (0.0001, 0.005, 0.1, 1.0)
_PATHS, _DEFAULT_PATHS = 200_000, 100_000
_PUBLISHED_UPDATES, _VANILLA_UPDATES, _CRITIC_UPDATES = 15_000, 200, 150
_NETWORK = {"hidden_layers": 3, "activation": "sigmoid"}
_WHALLEY_WILMOTT = "Whalley-Wilmott"
_FAMILIES = ("Default learner", "Our actor-critic", "Published actor-critic")

PublishedValues = Mapping[str, str]
"""Each row's published values at the five strikes, separated by spaces."""


def _fit_family(runner: ExperimentRunner, study: Fields) -> list[Fit]:
    small = {"assessment": {"paths": 2000}}
    paths, batch_paths = runner.count_paths(20_000), runner.get_budget(256, 2048)
    paper = {"engine": "published_mlp", "hidden_width": 256, "policy": _NETWORK, "learning_rate": 0.001, "keep": "last"}
    paper |= {"updates": runner.get_budget(_CRITIC_UPDATES, _PUBLISHED_UPDATES)}
    paper |= {"learner": "actor_critic", "actor_critic": {"critic_rate_multiple": 0.1, "target_rate": 0.001}}
    paper |= {"control_variate": False, "passes": 1, "validation_paths": 2000, "batch_paths": batch_paths}
    nine_strikes = [study["family"][0] | {"levels": 9}, study["family"][1]]
    training = {"learner": "actor_critic", "updates": runner.get_budget(500), "validation_paths": paths}
    return [
        runner.fit_default(study, paths),
        runner.fit(study | small | {"training": training}),
        runner.fit(study | small | {"family": nine_strikes, "training": paper}, seeds=1, in_stages=True),
    ]


def _fit_vanilla(runner: ExperimentRunner, study: Fields, strike: float, recurrent: bool) -> Measurement:
    training = {"engine": "published_mlp", "hidden_width": 256, "learning_rate": 0.001, "batch_paths": 256}
    training |= {"updates": runner.get_budget(_VANILLA_UPDATES, _PUBLISHED_UPDATES), "keep": "last"}
    policy = _NETWORK | {"include_previous_holdings": recurrent}
    training |= {"policy": policy, "pool_paths": runner.count_paths(100_000), "validation_paths": 2000}
    single = study | {"family": None, "book": [study["book"][0] | {"strike": strike}], "observe": ["spot", "variance"]}
    settings = {"training": training, "assessment": {"paths": runner.count_paths(30_000, _PATHS)}}
    return -runner.fit(single | settings, seeds=2, in_stages=True).measure()


def _quote_members(
    runner: ExperimentRunner, fits: Sequence[Fit], members: Sequence[Mapping[str, float]]
) -> list[tuple[Quote, ...]]:
    """Return each fit's quote for each of `members`. The first fit's also has the baselines, on the same paths."""
    quotes, paths = [], runner.count_paths(_DEFAULT_PATHS, _PATHS)
    for fit in fits:
        with runner.restore_model(fit.checkpoint) as model:
            options: Fields = {"paths": paths, "compare": fit is fits[0], "retain_pnl": True}
            quotes.append(model.quote(*members, **options, progress=runner.progress))
    return list(zip(*quotes, strict=True))


def _get_utility(quote: Quote, baseline: str | None = None) -> Measurement:
    risk = quote.comparison[baseline]["risk"] if baseline and quote.comparison else quote.fields["price"]
    return Measurement(-risk["value"], risk["standard_error"], len(quote.fields["pnl"]))


def _compute_gains(quotes: Sequence[Quote], baseline: str) -> list[Measurement]:
    """Return each policy's utility minus that of `baseline`, with the standard error of the paired difference."""
    assert quotes[0].comparison
    aversion, reference = quotes[0].terms["risk_aversion"], quotes[0].comparison[baseline]
    weights, gains = np.exp(-aversion * (reference["path_pnl"] + reference["risk"]["value"])), []
    for quote in quotes:
        paired = (weights - np.exp(-aversion * (quote.fields["pnl"] + quote.price))) / aversion
        gains.append(Measurement(reference["risk"]["value"] - quote.price, float(paired.std() / np.sqrt(len(paired)))))
    return gains


def _build_table(
    runner: ExperimentRunner, study: Fields, published: PublishedValues, paths: int | None
) -> tuple[Findings, list[Fit]]:
    fits = _fit_family(runner, study)
    by_strike = _quote_members(runner, fits, [{"strike": strike} for strike in _STRIKES])

    def build_rows(name: str, label: str, values: list[list[Measurement]], aim: Criterion = "higher") -> list[Row]:
        texts = published[name].split() if name in published else [None] * len(_STRIKES)
        cells = zip(_STRIKES, texts, values, strict=True)
        return [Row(f"{label}strike {k:g}", text, row, aim, paths) for k, text, row in cells]

    baselines = [
        row
        for name in ("delta", _WHALLEY_WILMOTT)
        for row in build_rows(name, f"{name}, ", [[_get_utility(quotes[0], name)] for quotes in by_strike], "same")
    ]
    gains = [_compute_gains(quotes, _WHALLEY_WILMOTT) for quotes in by_strike]
    vanilla = []
    for name, recurrent in (("vanilla", True), ("vanilla without its holding", False)):
        vanilla += build_rows(name, f"{name}, ", [[_fit_vanilla(runner, study, k, recurrent)] for k in _STRIKES])
    utilities = [[*map(_get_utility, quotes)] for quotes in by_strike]
    tables = [
        Table("Baseline's utility", ["Ours"], baselines),
        Table("Utility of one policy", _FAMILIES, build_rows("actor-critic", "", utilities)),
        Table("Its gain over Whalley-Wilmott", _FAMILIES, build_rows("gain", "", gains)),
        Table("Utility of a 3 x 256 network for each strike", ["Ours"], vanilla),
    ]
    critic, network = (runner.get_budget(count, _PUBLISHED_UPDATES) for count in (_CRITIC_UPDATES, _VANILLA_UPDATES))
    note = (
        f"Our actor-critic made {runner.get_budget(500):,} updates. Of their {_PUBLISHED_UPDATES:,} updates, the "
        f"published actor-critic made {critic:,}, of {runner.get_budget(256, 2048):,} episodes, and each vanilla "
        f"network {network:,}. The one-policy rows share {runner.count_paths(_DEFAULT_PATHS, _PATHS):,} test paths."
    )
    curves = {name: [row[index].value for row in gains] for index, name in enumerate(_FAMILIES)}
    plot = plots.plot_curves(_STRIKES, curves, "strike", "gain over Whalley-Wilmott")
    return Findings(tables, [note], {"One policy for all strikes": plot}), fits


def run_table(runner: ExperimentRunner) -> Findings:
    """The 2022 table in the market of its rerun, with the ablation and the sweep of risk aversion."""
    published = {
        "delta": "-11.035 -7.021 -3.780 -1.586 -0.491",
        _WHALLEY_WILMOTT: "-10.933 -6.866 -3.593 -1.399 -0.352",
        "vanilla": "-10.936 -6.867 -3.590 -1.395 -0.349",
        "vanilla without its holding": "-10.950 -6.902 -3.634 -1.422 -0.348",
        "actor-critic": "-10.918 -6.842 -3.560 -1.365 -0.331",
        "gain": "0.015 0.024 0.033 0.034 0.021",
    }
    findings, fits = _build_table(runner, load_study("heston-family"), published, _PATHS)
    sweep = _quote_members(runner, fits, [{"risk_aversion": aversion} for aversion in _AVERSIONS])
    conditioned, fixed, margins = [], [], []
    texts = zip(["-3.312", "-3.369", "-3.560", "-4.049"], ["-3.459", "-3.464", "-3.560", "-4.547"], strict=True)
    for aversion, quotes, (matched, unmatched) in zip(_AVERSIONS, sweep, texts, strict=True):
        conditioned.append(Row(f"At {aversion:g}, told so", matched, [*map(_get_utility, quotes)], "none"))
        profits = (quote.fields["pnl"] for quote in sweep[_AVERSIONS.index(0.1)])
        scores = [Measurement(-float(np.log(np.exp(-aversion * pnl).mean())) / aversion) for pnl in profits]
        fixed.append(Row(f"At {aversion:g}, told 0.1", unmatched, scores, "none"))
        best = max(("no hedge", _WHALLEY_WILMOTT, "tuned band"), key=lambda name: _get_utility(quotes[0], name).value)
        gains = _compute_gains(quotes, best)
        margins.append(Row(f"At {aversion:g}, gain over the best baseline ({best})", None, gains))
    findings.tables.append(Table("Utility by risk aversion, strike 1", _FAMILIES, [*conditioned, *fixed, *margins]))
    return findings


def run_alternative_table(runner: ExperimentRunner) -> Findings:
    """The 2022 table in the market that fits the paper's own delta row."""
    study = load_study("heston-family")
    study["market"]["dates_per_year"] = 252
    study["market"]["underlyings"][0] |= {"variance": 0.0625, "long_run_variance": 0.0625}
    published = {
        "delta": "-11.10 -7.06 -3.78 -1.52 -0.43",
        "vanilla": "-10.87 -6.74 -3.36 -1.14 -0.26",
        "actor-critic": "-10.91 -6.68 -3.41 -1.11 -0.27",
    }
    findings = _build_table(runner, study, published, 10_000)[0]
    findings.notes.append(
        "The published figures are the paper's. It gives neither its market whole nor its count of paths: this market "
        "is inferred, and 10,000 paths are assumed for the delta row's error."
    )
    return findings
