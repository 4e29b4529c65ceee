"""The results that refer to a resident model, and the directories that they write."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hedgerow import outputs, tables
from hedgerow.desk import manifests
from hedgerow.desk.input_files import list_input_files
from hedgerow.desk.study_resolution import ResolvedStudy
from hedgerow.errors import StaleVersionError
from hedgerow.model import Model
from hedgerow.results import Comparison, write_json
from hedgerow_protos import checkpoint_file
from hedgerow_protos.forms import Fields

_LEDGER_PATHS, _LEDGER_MARKS = 1000, 1_000_000


class StudyResult:
    """A study's trained model and its comparison. `fields` is the whole RunStudyResponse message."""

    def __init__(
        self, model: Model, fields: Fields, resolved: ResolvedStudy, worker: Fields, start: Fields | None = None
    ) -> None:
        self.model, self.fields, self.comparison = model, fields, Comparison(fields["comparison"])
        self.resolved, self.worker, self._start = resolved, worker, start

    def __str__(self) -> str:
        fields = self.fields
        parts = [str(self.comparison), *map(tables.format_exercise, fields["exercise"])]
        parts += [tables.format_table(tables.build_variation_rows(fields))] if fields["variations"] else []
        parts += ["\n".join(tables.describe_calibration(fields["calibration"]))] if "calibration" in fields else []
        return "\n\n".join([*parts, tables.format_price(fields)])

    def write(self, directory: outputs.PathLike) -> None:
        """Write report.html, result.json, policy.safetensors, paths.npz, ledger.parquet and manifest.json."""
        output_paths = [Path(directory, name) for name in outputs.RUN_FILES]
        outputs.require_distinct("directory", output_paths, list_input_files(self.resolved.files))
        with outputs.publish_directory(directory, [outputs.START]) as staging:
            self.write_numeric_files(staging)
            checkpoint, scored_version = self.model.checkpoint(), self.fields["status"]["version"]
            if checkpoint["version"] != scored_version:
                cause = f"is at version {checkpoint['version']}, but these results are of version {scored_version}"
                raise StaleVersionError("model", cause, "stale_version", checkpoint["version"])
            checkpoint_file.save(checkpoint, staging / outputs.POLICY)
            if self._start:
                checkpoint_file.save(self._start, staging / outputs.START)
            html = self.comparison.render_report(self.fields if "study" in self.fields else None)
            (staging / outputs.REPORT).write_text(html, encoding="utf-8")
            manifests.write_manifest(staging, Path(directory), self.resolved, self.fields, self.worker)

    def write_numeric_files(self, directory: Path) -> None:
        """Write result.json, paths.npz and ledger.parquet to `directory`."""
        write_json(directory / outputs.RESULT, self.fields)
        per_path = {
            f"{name}/{key.removeprefix('path_')}": values
            for name, strategy in self.comparison.strategies.items()
            for key, values in strategy.items()
            if key.startswith("path_")
        }
        np.savez(directory / outputs.PATHS, **per_path)
        marks = self.comparison.fields["sample_marks"]
        path_count = max(1, min(_LEDGER_PATHS, self.comparison.fields["paths"], _LEDGER_MARKS // marks[0].size))
        ledger = self.model.ledger(path_count, batch_id=None if "study" in self.fields else manifests.TEST_BATCH)
        ledger.write(directory / outputs.LEDGER, self.fields["instruments"])


@dataclass(frozen=True)
class ExerciseResult:
    """An option's price bounds and `holder` (None for the numerical method). `fields` is the ExerciseValuation."""

    holder: Model | None
    fields: Fields
    position: Fields

    def __str__(self) -> str:
        return tables.format_exercise(self.fields)

    def write(self, directory: outputs.PathLike) -> None:
        """Write report.html, result.json and holder.safetensors."""
        from hedgerow.report import render_exercise

        with outputs.publish_directory(directory, [outputs.HOLDER]) as staging:
            if self.holder:
                self.holder.save(staging / outputs.HOLDER)
            write_json(staging / outputs.RESULT, self.fields)
            (staging / outputs.REPORT).write_text(render_exercise(self.fields, self.position), encoding="utf-8")
