"""The result of a backtest, as text and as files."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hedgerow import tables
from hedgerow.desk.backtests import History
from hedgerow.outputs import REPORT, RESULT, PathLike, publish_directory
from hedgerow.results import write_json
from hedgerow_protos.forms import Fields

_STATISTICS = {"mean_loss": "mean loss", "deviation": "its deviation", "fees": "fees"}


@dataclass(frozen=True)
class BacktestResult:
    """A walk-forward backtest. `fields` is the BacktestResponse, and `result["delta"]` one of its strategies."""

    fields: Fields
    history: History
    name: str

    def __getitem__(self, name: str) -> Fields:
        return {strategy["name"]: strategy for strategy in self.fields["strategies"]}[name]  # type: ignore[no-any-return]

    def __str__(self) -> str:
        return "\n".join([tables.format_table(self.build_rows()), "", *self.build_summary()])

    @property
    def starts(self) -> NDArray[np.datetime64]:
        """The first date of each episode."""
        return self.history.dates[self.fields["starts"]]

    def build_rows(self) -> list[list[str]]:
        """Return a header, and each strategy's statistics with the policy's differences from them."""
        scale = 10 * self["policy"]["deviation"]["value"]
        rows = [["strategy", *(text for name in _STATISTICS.values() for text in (name, "policy minus it"))]]
        for strategy in self.fields["strategies"]:
            rows.append([strategy["name"]])
            for key in _STATISTICS:
                estimate = strategy[key]
                rows[-1] += [tables.format_number(estimate["value"], scale), tables.format_interval(estimate, scale)]
        return rows

    def build_summary(self) -> list[str]:
        """Return sentences on the backtest's setup, its significant differences and its warnings."""
        fields, findings = self.fields, []
        for key, name in (("mean_loss", "mean loss"), ("deviation", "deviation"), ("fees", "bill of fees")):
            for direction, bound, sign in (("lower", "high", -1), ("higher", "low", 1)):
                if baselines := [other["name"] for other in fields["strategies"][1:] if sign * other[key][bound] > 0]:
                    findings.append(f"The policy's {name} is {direction} than that of: {', '.join(baselines)}.")
        premium = "the implied volatility" if self.history.implied is not None else "the fitted model's volatility"
        return [
            f"{len(self.starts):,} episodes start from {self.starts[0]} to {self.starts[-1]}; "
            f"{fields['separate_episodes']} would fit without overlapping.",
            f"The model was fitted and the policy trained {fields['trainings']} times, each on the prices up to then.",
            f"Losses are net of a Black-Scholes premium at {premium}.",
            f"The 95% intervals are by a bootstrap of blocks of {fields['block_episodes']} episodes, and hold jointly.",
            *findings,
            "No other difference is distinguishable from zero. So few episodes say nothing about the tails.",
            *tables.format_warnings(fields),
            *filter(None, [self.history.credit]),
        ]

    def write(self, directory: PathLike) -> None:
        """Write report.html, result.json and episodes.csv."""
        from hedgerow.files import write_table
        from hedgerow.report import TEMPLATES, plots

        profits = {strategy["name"]: strategy["pnl"] for strategy in self.fields["strategies"]}
        hedged = {name: values for name, values in profits.items() if name != "no hedge"}
        plot = plots.plot_curves(self.starts, hedged, "start of the episode", "profit")
        html = TEMPLATES.get_template("backtest.html").render(result=self, plot=plot)
        with publish_directory(directory) as staging:
            write_table(staging / "episodes.csv", {"start": self.starts} | profits)
            write_json(staging / RESULT, self.fields)
            (staging / REPORT).write_text(html, encoding="utf-8")
