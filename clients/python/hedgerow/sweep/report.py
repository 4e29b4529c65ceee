"""Report a sweep as a text table, sweep.json, and one HTML page with the cost-risk frontiers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import orjson
from matplotlib import colormaps

from hedgerow import report, tables
from hedgerow.outputs import publish_directory
from hedgerow.report.plots import add_legend, create_figure, encode_svg
from hedgerow.sweep import results
from hedgerow.sweep.grid import COST, RISK_LEVEL, SEED, Point
from hedgerow.sweep.results import Row
from hedgerow_protos.forms import Fields

_MAX_PLOTS = 50
_MARKERS = "s^vDP*X"

_TEMPLATES = report.TEMPLATES.overlay(
    loader=jinja2.FileSystemLoader([Path(__file__).parent, Path(report.__file__).parent])
)


def write_report(out: Path, points: Sequence[Point], outputs: Mapping[str, Fields], failures: Mapping[str, str]) -> str:
    """Write report.html and sweep.json, and return the text table. Both mappings are keyed by `Point.key`."""
    rows, panels = results.group_rows(points, outputs), defaultdict(list)
    for row in rows:
        panels[row.points[0].format_label(SEED, COST, RISK_LEVEL)].append(row)
    page = _TEMPLATES.get_template("sweep.html").render(
        rows=rows,
        study_count=len(outputs),
        failures=[(point.format_label(), failures[point.key]) for point in points if point.key in failures],
        plots={title: _plot_frontier(group) for title, group in list(panels.items())[:_MAX_PLOTS]},
        unplotted_count=max(0, len(panels) - _MAX_PLOTS),
        format_number=tables.format_number,
    )
    entries: list[Fields] = [{"source": point.source, "values": point.values} for point in points]
    for entry, point in zip(entries, points, strict=True):
        if point.key in outputs:
            entry |= {"directory": f"runs/{point.key}", "comparison": outputs[point.key]["comparison"]}
        else:
            entry["error"] = failures[point.key]
    with publish_directory(out) as staging:
        (staging / "report.html").write_text(page, encoding="utf-8")
        (staging / "sweep.json").write_bytes(orjson.dumps(entries, option=orjson.OPT_INDENT_2))
    header = ["study", "objective", "policy", "best other", "its risk", "policy is", "fees"]
    return tables.format_table([header, *map(_format_cells, rows)])


def _format_cells(row: Row) -> list[str]:
    means = row.get_mean("risk"), row.get_mean("risk", row.best_baseline), row.get_mean("fees")
    risk, baseline_risk, fees = map(tables.format_number, means)
    return [row.label, row.objective, risk, row.best_baseline, baseline_risk, row.verdict, fees]


def _plot_frontier(rows: Sequence[Row]) -> str:
    """Plot one frontier per trading cost, since the cost is not a decision variable. Return an embedded image."""
    figure, [[axes]] = create_figure(1, 1, 4.2)
    by_cost, handles = defaultdict(list), {}
    for row in rows:
        by_cost[row.points[0].values.get(COST)].append(row)
    baselines = list(dict.fromkeys(name for row in rows for name in row.baselines if name != "no hedge"))
    for index, (cost, group) in enumerate(by_cost.items()):
        colour = colormaps["Dark2"](index % 8)
        frontier = zip(*results.find_frontier(row.get_cost_risk() for row in group), strict=True)
        [handles["policy" if cost is None else f"policy, cost {cost}"]] = axes.plot(*frontier, "o-", color=colour)
        for row in group:
            axes.plot(*row.get_cost_risk(), "o", color=colour)
            if (level := row.points[0].values.get(RISK_LEVEL)) is not None:
                axes.annotate(f"{level:g}", row.get_cost_risk(), (5, 5), textcoords="offset points", fontsize=8)
            for name, marker in zip(baselines, _MARKERS, strict=False):
                if name in row.baselines:
                    axes.plot(*row.get_cost_risk(name), marker, color=colour, fillstyle="none")
    for name, marker in zip(baselines, _MARKERS, strict=False):
        [handles[name]] = axes.plot([], [], marker, color="grey", fillstyle="none")
    axes.set(xlabel="mean fees", ylabel=f"CVaR {100 * rows[0].level:g}% beyond the mean loss")
    add_legend(axes, list(handles.values()), list(handles))
    return encode_svg(figure)
