"""Render HTML reports, each one file with its plots embedded."""

import jinja2

from hedgerow import tables
from hedgerow.report import plots
from hedgerow.tables import Fields

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("hedgerow", "report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_report(comparison: Fields, study: Fields | None, with_plots: bool = True) -> str:
    """Render a Comparison message, and the RunStudyResponse `study` that holds it, if any. Only plots need arrays.

    `verify` compares stored reports with this text, so a change to it needs a new version of the manifest.
    """
    policy, *others = comparison["strategies"]
    best_baseline = min(others, key=lambda strategy: strategy["risk"]["value"])
    images = dict.fromkeys(("pnl_plot", "holdings_plot", "learning_plot"), "")
    return TEMPLATES.get_template("report.html").render(
        comparison=comparison,
        study=study,
        policy=policy,
        best_baseline=best_baseline,
        statistics=tables.get_statistic_headings(comparison),
        scale=lambda statistic: tables.compute_scale(comparison, statistic),
        tables=tables,
        format_number=tables.format_number,
        format_interval=tables.format_interval,
        plot_exercise=plots.plot_exercise if with_plots else lambda _: "",
        plot_fit=plots.plot_fit if with_plots else lambda _: "",
        **(_draw_plots(comparison, study, [policy, best_baseline]) if with_plots else images),
    )


def _draw_plots(comparison: Fields, study: Fields | None, strategies: list[Fields]) -> dict[str, str]:
    colors, marks = plots.assign_colors(comparison["strategies"]), comparison["sample_marks"]
    instruments = study["instruments"] if study else [f"instrument {index}" for index in range(marks.shape[2])]
    objective = tables.format_objective(comparison["objective"])
    return {
        "pnl_plot": plots.plot_pnl(comparison["strategies"], colors),
        "holdings_plot": plots.plot_holdings(strategies, marks, instruments, colors),
        "learning_plot": plots.plot_learning_curve(study["trainings"], objective) if study else "",
    }


def render_exercise(valuation: Fields, position: Fields) -> str:
    """Render the ExerciseValuation message `valuation` of `position`."""
    template = TEMPLATES.get_template("exercise.html")
    return template.render(valuation=valuation, position=position, tables=tables, plot_exercise=plots.plot_exercise)


def render_calibration(calibration: Fields) -> str:
    """Render the reply of `Client.calibrate`."""
    template = TEMPLATES.get_template("calibration.html")
    return template.render(calibration=calibration, tables=tables, plot_fit=plots.plot_fit)
