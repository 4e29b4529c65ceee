"""The baseline strategies that a policy is compared with, including a no-trade band tuned on validation paths."""

import itertools
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from hedgerow_worker.account.risk import Entropic, Objective
from hedgerow_worker.hedging import hedges, optimum
from hedgerow_worker.hedging.hedges import ClassicalHedges
from hedgerow_worker.hedging.sampling import Sample
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.learning.evaluation import Rule, RuleRunner, compute_risk
from hedgerow_worker.progress import Monitor, Progress

NO_HEDGE, WHALLEY_WILMOTT, TUNED_BAND, OPTIMUM = "no hedge", "Whalley-Wilmott", "tuned band", "optimum"

_WIDTH_MULTIPLES = [0.0, *(2 ** (power / 2) for power in range(-12, 5))]


@dataclass(frozen=True)
class Band:
    """A no-trade band around the classical hedge `hedge_name`, with a half-width of `multiple` times `widths`.

    `widths` is a constant [instruments], or the key of a gamma-dependent array in `Sample.extras`. A holding outside
    the band is traded to the band's edge or centre, according to `style`.
    """

    hedge_name: str
    widths: Tensor | str
    style: Literal["edge", "centre"]
    multiple: float

    def to_rule(self, extras: dict[str, Tensor]) -> Rule:
        """Return the band's trading rule on the paths of `extras`."""
        target = extras[self.hedge_name]
        widths = extras[self.widths] if isinstance(self.widths, str) else self.widths.expand_as(target)
        return Rule(target, widths, self.multiple, self.style)

    def format_note(self) -> str:
        """Return the note on this band that a study's result stores."""
        unit = "Whalley-Wilmott's width" if isinstance(self.widths, str) else "each holding's standard deviation"
        extent = f"reaches {self.multiple:.3g} times {unit}"
        return f"The tuned band lies around {self.hedge_name}, {extent}, and trades to its {self.style}."


class Baselines:
    """The baselines that apply to a scenario. `loss_unit` replaces 1 / risk aversion if `objective` has none."""

    def __init__(self, scenario: Scenario, objective: Objective, loss_unit: float) -> None:
        self.objective, self.hedge_names = objective, hedges.list_hedges(scenario)
        has_trading_costs = any(item.trading_cost or item.has_extra_costs for item in scenario.instruments)
        self.has_bands = bool(self.hedge_names) and has_trading_costs
        self.has_fixed_costs = any(item.fixed_cost for item in scenario.instruments)
        self.aversion = objective.risk_aversion if isinstance(objective, Entropic) else 1 / loss_unit
        is_solvable = isinstance(objective, Entropic) and self.has_bands and optimum.is_solvable(scenario)
        self.optimum = optimum.solve_band(scenario, self.aversion) if is_solvable else None
        self.band: Band | None = None

    def compute_extras(self, classical: ClassicalHedges) -> dict[str, Tensor]:
        """Return the target holdings and half-widths [instruments, dates, paths] that `build_rules` reads."""
        arrays = {name: classical.get_holdings(name) for name in self.hedge_names}
        if self.has_bands:
            arrays["gamma reach"] = classical.compute_band(self.aversion)
        if self.has_bands and self.has_fixed_costs:
            arrays["fixed reach"] = classical.compute_band(self.aversion, for_fixed_costs=True)
        if self.optimum:
            centre, half_width = self.optimum.interpolate(classical.paths[0]["spot"][:-1])
            arrays |= {OPTIMUM: centre[None], "optimal reach": half_width[None]}
        return arrays

    def tune_band(self, runner: RuleRunner, validation: Sample, monitor: Monitor) -> None:
        """Set `band` to the candidate with the lowest risk on `validation`. Without trading costs, do nothing."""
        if not self.has_bands:
            return
        band_forms: list[tuple[str, Tensor | str, Literal["edge", "centre"]]] = []
        for name in self.hedge_names:
            widths = validation.extras[name].flatten(0, 1).std(0, correction=0)
            band_forms += [(name, "gamma reach", "edge"), (name, widths, "edge"), (name, widths, "centre")]
            band_forms += [(name, "fixed reach", "centre")] * self.has_fixed_costs
        bands = [Band(*form, multiple) for form, multiple in itertools.product(band_forms, _WIDTH_MULTIPLES)]
        risks = []
        for band in bands:
            monitor.raise_if_cancelled()
            outcome = runner.evaluate_rule(band.to_rule(validation.extras), validation.batch)
            risks.append(compute_risk(runner.rollout.config, outcome))
            monitor.report(Progress("tuning the band", len(risks), len(bands)))
        self.band = bands[risks.index(min(risks))]

    def build_rules(self, sample: Sample) -> dict[str, Rule]:
        """Return each baseline's trading rule on `sample`, by name."""
        extras = sample.extras
        rules = {NO_HEDGE: Rule.from_no_hedge(sample.batch)}
        rules |= {name: Rule(extras[name]) for name in self.hedge_names}
        if self.has_bands and isinstance(self.objective, Entropic):
            rules[WHALLEY_WILMOTT] = Rule(extras[hedges.DELTA], extras["gamma reach"])
        if self.band:
            rules[TUNED_BAND] = self.band.to_rule(extras)
        if self.optimum:
            rules[OPTIMUM] = Rule(extras[OPTIMUM], extras["optimal reach"])
        return rules
