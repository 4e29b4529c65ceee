"""Tables of published and measured values, with a pass or miss for each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from hedgerow import tables

Criterion = Literal["same", "lower", "higher", "none"]
"""Whether a measured value must equal the published one, be at most it, be at least it, or is not compared."""

_MAX_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Measurement:
    """A measured `value`, with its standard `error` from `paths` paths."""

    value: float
    error: float = 0.0
    paths: int = 0

    def __neg__(self) -> Measurement:
        return Measurement(-self.value, self.error, self.paths)

    def subtract(self, amount: float) -> Measurement:
        """Return this measurement minus the constant `amount`."""
        return Measurement(self.value - amount, self.error, self.paths)


@dataclass(frozen=True)
class Row:
    """A published value and the measurements (`ours`) compared with it. The fields are keys of findings.json.

    `published` is text, to keep its digits. `paths` is its sample size, if it is an estimate. `allowance` is an
    additional absolute tolerance for equality.
    """

    label: str
    published: str | None
    ours: Sequence[Measurement | None]
    aim: Criterion = "lower"
    paths: int | None = None
    allowance: float = 0.0

    def is_miss(self, measured: Measurement) -> bool:
        """Return whether `measured` fails `aim`.

        Equality tolerates rounding and both samples' standard errors; an inequality tolerates only rounding.
        """
        if self.published is None or self.aim == "none":
            return False
        gap, rounding = measured.value - float(self.published), 0.5 * 10.0**-self._decimals
        if self.aim != "same":
            return (gap if self.aim == "lower" else -gap) > rounding
        error = measured.error * math.sqrt(1 + (measured.paths / self.paths if self.paths else 0))
        return abs(gap) > _MAX_STANDARD_ERRORS * error + rounding + self.allowance

    @property
    def _decimals(self) -> int:
        return len((self.published or "0.0000").partition(".")[2])

    def format_cells(self) -> list[str]:
        """Return the label, the published value and each measurement as text."""

        def format_cell(measured: Measurement | None) -> str:
            if measured is None:
                return ""
            digits = max(self._decimals, 3)
            error = f" ± {measured.error:.{digits}f}" if measured.error else ""
            return f"{measured.value:.{digits}f}{error}" + " (miss)" * self.is_miss(measured)

        return [self.label, self.published or "", *map(format_cell, self.ours)]


@dataclass(frozen=True)
class Table:
    """Rows under a `title`, with one of `columns` for each measurement. The fields are keys of findings.json."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Row]

    def format_cells(self) -> list[list[str]]:
        """Return the header and the rows as text."""
        return [[self.title, "Published", *self.columns], *(row.format_cells() for row in self.rows)]


@dataclass
class Findings:
    """The result of a reproduction. `plots` maps a caption to an embedded image."""

    tables: list[Table]
    notes: list[str]
    plots: dict[str, str] = field(default_factory=dict)

    def format_text(self) -> str:
        """Return the tables and notes as aligned text."""
        blocks = [tables.format_table(table.format_cells()) for table in self.tables]
        return "\n\n".join([*blocks, "\n".join(self.notes)])

    def format_markdown(self) -> str:
        """Return the tables and notes as Markdown."""
        blocks = []
        for table in self.tables:
            header, *rows = (f"| {' | '.join(cells)} |" for cells in table.format_cells())
            blocks.append("\n".join([header, "|---" * (len(table.columns) + 2) + "|", *rows]))
        return "\n\n".join([*blocks, " ".join(self.notes)]) + "\n"
