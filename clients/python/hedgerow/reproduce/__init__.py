"""Rerun published studies, and report the published and the measured values side by side."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import orjson

from hedgerow.client import Client
from hedgerow.connection import OnProgress
from hedgerow.outputs import publish_directory
from hedgerow.report import TEMPLATES
from hedgerow.reproduce import buehler, early_exercise, murray, stocks_and_options
from hedgerow.reproduce.experiment_runner import ExperimentRunner
from hedgerow.reproduce.findings import Findings

REPRODUCTIONS: dict[str, Callable[[ExperimentRunner], Findings]] = {
    "two-day": stocks_and_options.run_two_day,
    "matched-heston": stocks_and_options.run_matched_heston,
    "prices-2019": buehler.run_prices,
    "figure-5": buehler.run_figure_5,
    "figure-10": buehler.run_figure_10,
    "figure-11": buehler.run_figure_11,
    "five-markets": buehler.run_five_markets,
    "arbitrage": buehler.run_arbitrage,
    "closing-costs": buehler.run_closing_costs,
    "table-2022": murray.run_table,
    "table-2022-alternative": murray.run_alternative_table,
    "jivr-straddle": stocks_and_options.run_jivr_straddle,
    "bermudan-holders": early_exercise.run_holders,
    "bermudan-writer": early_exercise.run_writer,
    "longstaff-schwartz": early_exercise.run_longstaff_schwartz,
    "bermudan-max-call": early_exercise.run_max_call,
}


def reproduce(
    client: Client, name: str, out: Path, full: bool = False, effort: float = 1.0, progress: OnProgress | None = None
) -> Findings:
    """Run the reproduction `name`, and write report.html, findings.md and findings.json to `out`.

    Each fit is cached under fits/ for later runs. `full` selects the published budgets; otherwise `effort` scales the
    default ones.
    """
    run = REPRODUCTIONS[name]
    findings = run(ExperimentRunner(client, out / "fits", full, effort, progress))
    page = TEMPLATES.get_template("findings.html").render(name=name, about=run.__doc__, findings=findings)
    document = {"tables": [asdict(table) for table in findings.tables], "notes": findings.notes}
    with publish_directory(out) as staging:
        (staging / "report.html").write_text(page, encoding="utf-8")
        (staging / "findings.md").write_text(findings.format_markdown(), encoding="utf-8")
        (staging / "findings.json").write_bytes(orjson.dumps(document, option=orjson.OPT_INDENT_2))
    return findings
