"""The report's plots. Each `plot_` function returns an SVG image as a data URL."""

import base64
import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from hedgerow.tables import Fields

_COLORS = ["#1b7a4a", "#c2571a", "#3a6ea5", "#8a5fa8", "#a8923a", "#b5446e", "#2f9aa0"]
_GRAY = "#9aa09c"
_MAX_INSTRUMENTS, _MAX_STRATEGIES = 4, 8


def assign_colors(strategies: Sequence[Fields]) -> dict[str, str]:
    """Return a color for each strategy by name."""
    hedged = [strategy["name"] for strategy in strategies if strategy["name"] != "no hedge"]
    return dict(zip(hedged, itertools.cycle(_COLORS))) | {"no hedge": _GRAY}


def plot_pnl(strategies: Sequence[Fields], colors: dict[str, str]) -> str:
    """Plot a histogram of each strategy's `path_pnl`, on a log scale because risk measures depend on the tails."""
    figure, [[axes]] = create_figure(1, 1, 3.4)
    plotted = strategies[:_MAX_STRATEGIES]
    hedged = [strategy for strategy in plotted if strategy["name"] != "no hedge"]
    quantiles = np.array([np.quantile(strategy["path_pnl"][:100_000], [0.0005, 0.9995]) for strategy in hedged])
    low, high = quantiles[:, 0].min(), quantiles[:, 1].max()
    margin = 0.1 * (high - low) or max(1.0, abs(low))
    lines = []
    for strategy in plotted:
        counts, edges = np.histogram(strategy["path_pnl"], 90, (low - margin, high + margin))
        style = {"linewidth": 2, "zorder": 3} if strategy is plotted[0] else {"linewidth": 1.1}
        lines.append(axes.stairs(counts / len(strategy["path_pnl"]), edges, color=colors[strategy["name"]], **style))
    axes.set(yscale="log", xlabel="profit and loss at the last date", ylabel="share of paths")
    add_legend(axes, lines, [strategy["name"] for strategy in plotted])
    return encode_svg(figure)


def plot_profits(by_name: Mapping[str, NDArray[np.floating]]) -> str:
    """Plot a histogram of each array [paths] of `by_name`."""
    strategies = [{"name": name, "path_pnl": values} for name, values in by_name.items()]
    return plot_pnl(strategies, assign_colors(strategies))


def plot_curves(
    x_values: Any, by_name: Mapping[str, Any], xlabel: str, ylabel: str, xscale: str = "", yscale: str = ""
) -> str:
    """Plot each series of `by_name` against `x_values`. `xscale` and `yscale` are Matplotlib's scale names."""
    figure, [[axes]] = create_figure(1, 1, 3.2)
    style = {"marker": "o" if len(x_values) <= 60 else "", "markersize": 4, "linewidth": 1.3}
    lines = [
        axes.plot(x_values, values, color=color, **style)[0]
        for values, color in zip(by_name.values(), itertools.cycle(_COLORS))
    ]
    scales = {key: scale for key, scale in (("xscale", xscale), ("yscale", yscale)) if scale}
    axes.set(xlabel=xlabel, ylabel=ylabel, **scales)
    add_legend(axes, lines, list(by_name))
    return encode_svg(figure)


def plot_holdings(
    strategies: Sequence[Fields], marks: NDArray[np.floating], instruments: Sequence[str], colors: dict[str, str]
) -> str:
    """Plot each instrument's holdings: three paths over time, and all at the middle date against the first mark."""
    plotted, dates = instruments[:_MAX_INSTRUMENTS], marks.shape[1] - 1
    figure, rows = create_figure(len(plotted), 2, 2.6)
    for index, (name, (time_axes, price_axes)) in enumerate(zip(plotted, rows, strict=True)):
        markers = []
        for strategy, zorder in zip(strategies, (3, 2), strict=True):
            style = {"color": colors[strategy["name"]], "zorder": zorder}
            holdings = strategy["sample_holdings"][:, :, index]
            for path in holdings[:3]:
                time_axes.stairs(path, baseline=None, linewidth=1.1, **style)
            markers += price_axes.plot(marks[:, dates // 2, 0], holdings[:, dates // 2], ".", markersize=4, **style)
        time_axes.set(xlabel="date", ylabel="units held")
        time_axes.set_title(name, loc="left", fontsize=10, parse_math=False)
        price_axes.set_xlabel(f"{instruments[0]} at date {dates // 2}", parse_math=False)
        if index == 0:
            add_legend(price_axes, markers, [strategy["name"] for strategy in strategies])
    return encode_svg(figure)


def plot_exercise(valuation: Fields) -> str:
    """Plot each holder's exercise boundary and exercise frequency by date, from an ExerciseValuation message."""
    figure, [[boundary_axes, frequency_axes]] = create_figure(1, 2, 3.0)
    dates, lines = np.array(valuation["dates"]), []
    holders = {name: valuation[name] for name in ("learned", "numerical") if name in valuation}
    width = 0.8 * np.diff(dates, prepend=0).min() / len(holders)
    for index, (statistics, color) in enumerate(zip(holders.values(), _COLORS, strict=False)):
        for levels in filter(None, (statistics.get("upper_boundary"), statistics["boundary"])):
            style = {"color": color, "marker": "o" if len(dates) <= 60 else "", "markersize": 3}
            [line] = boundary_axes.plot(dates, np.where(levels, levels, np.nan), **style)
        lines.append(line)
        frequency_axes.bar(dates + width * (index - (len(holders) - 1) / 2), statistics["shares"], width, color=color)
    boundary_axes.set(xlabel="date", ylabel="exercise boundary")
    frequency_axes.set(xlabel="date", ylabel="share of paths exercised")
    add_legend(boundary_axes, lines, [f"{name} holder" for name in holders])
    return encode_svg(figure)


def plot_fit(calibration: Fields) -> str:
    """Plot quoted (markers) and fitted (lines) implied volatilities by strike, with one color for each expiry."""
    figure, [[axes]] = create_figure(1, 1, 3.6)
    rows = sorted(
        (quote["years"], quote["strike"], 100 * fit["market_volatility"], 100 * fit["model_volatility"])
        for quote, fit in zip(calibration["quotes"], calibration["fits"], strict=True)
    )
    lines = {}
    for (years, group), color in zip(itertools.groupby(rows, lambda row: row[0]), itertools.cycle(_COLORS)):
        _, strikes, quoted, fitted = zip(*group, strict=True)
        axes.plot(strikes, quoted, "o", color=color, markersize=3)
        [lines[f"{years:.3g} years"]] = axes.plot(strikes, fitted, color=color, linewidth=1.1)
    axes.set(xlabel="strike", ylabel="implied volatility (%)")
    add_legend(axes, list(lines.values())[:_MAX_STRATEGIES], list(lines)[:_MAX_STRATEGIES])
    return encode_svg(figure)


def plot_learning_curve(trainings: Sequence[Fields], objective: str) -> str:
    """Plot the training and validation loss by update, and mark the weights that were kept."""
    figure, [[axes]] = create_figure(1, 1, 2.8)
    for training in trainings:
        updates, lines = [point["updates"] for point in training["curve"]], []
        for key, color in (("validation_loss", _COLORS[0]), ("training_loss", _GRAY)):
            lines += axes.plot(updates, [point.get(key, np.nan) for point in training["curve"]], color=color)
        lines += axes.plot(training["best_update"], training.get("validation_loss", np.nan), "o", color=_COLORS[0])
    axes.set(xlabel="updates", ylabel=objective)
    add_legend(axes, lines, ["validation paths", "training minibatches", "weights kept"])
    return encode_svg(figure)


def create_figure(rows: int, columns: int, row_height: float) -> tuple[Figure, Any]:
    """Return a figure and its axes [rows, columns] in the report's style. `row_height` is in inches."""
    figure = Figure((9.5, rows * row_height), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e8ebe8", linewidth=0.7)
        axes.set_axisbelow(True)
    return figure, grid


def add_legend(axes: Axes, handles: Sequence[Any], names: Sequence[str]) -> None:
    """Add a legend with `names` verbatim. Matplotlib would parse dollar signs and hide a name that starts with "_"."""
    labels = axes.legend(handles, ["name"] * len(names), frameon=False, fontsize=9).get_texts()
    for text, name in zip(labels, names, strict=True):
        text.set(text="".join(filter(str.isprintable, name[:40])), parse_math=False)


def encode_svg(figure: Figure) -> str:
    """Return `figure` as an SVG data URL, without metadata."""
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None, "Type": None, "Format": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
