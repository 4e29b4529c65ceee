"""Run the fits of a reproduction, and cache each on disk so that an interrupted run resumes."""

import contextlib
import hashlib
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from hedgerow.client import Client
from hedgerow.connection import OnProgress
from hedgerow.model import Model
from hedgerow.reproduce.findings import Measurement
from hedgerow.results import strip_arrays
from hedgerow_protos.atomic_write import write_atomic
from hedgerow_protos.forms import Fields

# No setting was tuned on the paths of this seed.
_FIRST_SEED = 2027
_PLOTTED_PATHS, _STAGES = 100_000, 30


@dataclass(frozen=True)
class Fit:
    """One study's results for each seed, and the first seed's checkpoint and P&L [paths]."""

    results: list[Fields]
    checkpoint: Path
    pnl: NDArray[np.float32]

    def measure(self, statistic: str = "risk", strategy: str = "policy") -> Measurement:
        """Return the mean of `statistic` over seeds. Its error is the larger of those across paths and seeds."""
        comparisons = [result["comparison"] for result in self.results]
        estimates = [next(s for s in c["strategies"] if s["name"] == strategy)[statistic] for c in comparisons]
        values, count = [estimate["value"] for estimate in estimates], len(estimates)
        path_error = statistics.fmean(estimate["standard_error"] for estimate in estimates)
        error = max(path_error, statistics.stdev(values) if count > 1 else 0)
        return Measurement(statistics.fmean(values), error / math.sqrt(count), comparisons[0]["paths"] * count)


class ExperimentRunner:
    """Runs studies and caches them in `directory`.

    `full` selects the published update and path counts; otherwise `effort` scales the default ones.
    """

    def __init__(self, client: Client, directory: Path, full: bool, effort: float, progress: OnProgress | None) -> None:
        self.client, self.directory, self.is_full, self.effort = client, directory, full, effort
        self.progress, self.seed, self._build_id = progress, _FIRST_SEED, client.describe()["build"]

    def get_budget(self, default: int, published: int | None = None) -> int:
        """Return the `published` count if `full`, or else `default` scaled by `effort`."""
        return (published or default) if self.is_full else max(2, round(default * self.effort))

    def count_paths(self, default: int, published: int | None = None) -> int:
        """Return the path count from `get_budget`, but at least 2,000."""
        return max(2000, self.get_budget(default, published))

    def fit(self, study: Fields, seeds: int = 1, in_stages: bool = False) -> Fit:
        """Train and assess `study`, or load its cached results. `seeds` and `in_stages` apply only if `full`.

        `in_stages` saves a checkpoint after each stage, and requires a constant learning rate.
        """
        study = study | {"assessment": study["assessment"] | {"stress": {"paths": 0}}}
        studies = [study | {"seed": self.seed + seed} for seed in range(seeds if self.is_full else 1)]
        stems = [self._run_cached(seeded, in_stages and self.is_full) for seeded in studies]
        results = [orjson.loads(stem.with_suffix(".json").read_bytes()) for stem in stems]
        pnl = np.fromfile(stems[0].with_suffix(".pnl"), np.float32)
        return Fit(results, stems[0].with_suffix(".safetensors"), pnl)

    @contextlib.contextmanager
    def restore_model(self, checkpoint: Path) -> Iterator[Model]:
        """Yield the model restored from `checkpoint`, and delete it on exit."""
        model = self.client.restore(checkpoint)
        try:
            yield model
        finally:
            model.delete()

    def fit_holder(self, study: Fields, settings: Fields) -> Fields:
        """Return the ExerciseValuation message for `study` with the holder `settings`, cached on disk."""
        if not self.is_full and self.effort != 1:
            paths = {"training_paths": self.count_paths(1 << 18), "lower_paths": self.count_paths(1 << 20)}
            settings = paths | {"updates": self.get_budget(400), "outer_paths": self.get_budget(2048)} | settings
        study = study | {"holder": settings, "seed": self.seed}
        if not (file := self._get_cache_stem(study).with_suffix(".json")).exists():
            result = self.client.value_exercise(study, progress=self.progress)
            assert result.holder
            result.holder.save(file.with_suffix(".safetensors"))
            result.holder.delete()
            write_atomic(file, orjson.dumps(result.fields))
        return dict(orjson.loads(file.read_bytes()))

    def _get_cache_stem(self, study: Fields) -> Path:
        self.directory.mkdir(parents=True, exist_ok=True)
        content = orjson.dumps([self._build_id, study], option=orjson.OPT_SORT_KEYS)
        return self.directory / hashlib.sha256(content).hexdigest()[:20]

    def _run_cached(self, study: Fields, in_stages: bool) -> Path:
        if (stem := self._get_cache_stem(study)).with_suffix(".json").exists():
            return stem
        checkpoint, total = stem.with_suffix(".safetensors"), study["training"].get("updates")
        while True:
            is_resumed = in_stages and checkpoint.exists()
            with self.restore_model(checkpoint) if is_resumed else contextlib.nullcontext() as start:
                completed = start.version if start else 0
                is_last = not in_stages or total - completed <= (stage := math.ceil(total / _STAGES))
                updates = (total and max(total - completed, 1)) if is_last else stage
                changes = {"training": study["training"] | {"updates": updates}}
                if not is_last:
                    changes["assessment"] = study["assessment"] | {"paths": 100}
                result = self.client.run(study | changes, start_from=start, progress=self.progress)
            result.model.save(checkpoint)
            result.model.delete()
            if is_last:
                pnl = result.comparison["policy"]["path_pnl"][:_PLOTTED_PATHS].astype(np.float32)
                write_atomic(stem.with_suffix(".pnl"), pnl.tobytes())
                write_atomic(stem.with_suffix(".json"), orjson.dumps(strip_arrays(result.fields)))
                return stem

    def fit_default(self, study: Fields, paths: int, **training: Any) -> Fit:
        """Fit `study` with the default training settings, overridden by `training`, and assess it on `paths` paths."""
        if not self.is_full and self.effort != 1:
            training = {"updates": self.get_budget(3000), "validation_paths": paths} | training
        assessment = study.get("assessment", {}) | {"paths": paths}
        return self.fit(study | {"training": training, "assessment": assessment})
