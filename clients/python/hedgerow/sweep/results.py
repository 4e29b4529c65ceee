"""Store the results of a sweep's studies, and aggregate them over seeds."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import orjson

from hedgerow import tables
from hedgerow.desk import manifests
from hedgerow.desk.input_files import hash_file
from hedgerow.errors import InvalidInputError
from hedgerow.outputs import POLICY, RESULT, lock_for_reading, publish_directory
from hedgerow.results import Comparison
from hedgerow.sweep.grid import SEED, Point
from hedgerow.sweep.running import OutputFiles
from hedgerow_protos.forms import Fields


class SweepDirectory:
    """A sweep's output directory, with one results directory per study under `runs`."""

    def __init__(self, root: Path) -> None:
        self._runs = root / "runs"

    def read_result(self, point: Point, build_id: str | None = None) -> Fields | None:
        """Return the stored result, or None if it or its policy is missing or corrupt, or is not from `build_id`."""
        directory = self._runs / point.key
        with contextlib.suppress(FileNotFoundError, InvalidInputError), lock_for_reading(directory):
            manifest = manifests.read_manifest(directory)
            digests = {name: hash_file(directory / name) for name in (RESULT, POLICY)}
            is_intact = digests.items() <= manifest["output_sha256"].items()
            if is_intact and build_id in (None, manifest["versions"].get("build")):
                return dict(orjson.loads((directory / RESULT).read_bytes()))
        return None

    def save_result(self, key: str, files: OutputFiles) -> None:
        """Publish `files` as the results directory of the study `key`."""
        with publish_directory(self._runs / key) as staging:
            for name, content in files.items():
                (staging / name).write_bytes(content)


@dataclass(frozen=True)
class Row:
    """The studies that differ only in their seed, with statistics over those seeds."""

    points: Sequence[Point]
    comparisons: Sequence[Comparison]

    @property
    def label(self) -> str:
        """The source and the varied values, except the seed."""
        return self.points[0].format_label(SEED)

    @property
    def objective(self) -> str:
        """The display name of the objective."""
        return tables.format_objective(self.comparisons[0].fields["objective"])

    @property
    def level(self) -> float:
        """The CVaR level of the assessment, as a fraction."""
        return float(self.comparisons[0].fields["level"])

    @property
    def baselines(self) -> list[str]:
        """The strategies other than the policy that every seed has."""
        first, *rest = self.comparisons
        return [name for name in list(first.strategies)[1:] if all(name in other.strategies for other in rest)]

    @property
    def best_baseline(self) -> str:
        """The baseline with the lowest mean risk."""
        return min(self.baselines, key=lambda name: self.get_mean("risk", name))

    @property
    def verdict(self) -> str:
        """Whether every seed's 95% interval shows the policy "better" or "worse" than `best_baseline`, or "unclear"."""
        risks = [comparison[self.best_baseline]["risk"] for comparison in self.comparisons]
        if all(risk.get("high", 0) < 0 for risk in risks):
            return "better"
        return "worse" if all(risk.get("low", 0) > 0 for risk in risks) else "unclear"

    def get_values(self, statistic: str, strategy: str = "policy") -> list[float]:
        """Return `statistic` of `strategy` for each seed."""
        return [comparison[strategy][statistic]["value"] for comparison in self.comparisons]

    def get_mean(self, statistic: str, strategy: str = "policy") -> float:
        """Return the mean over seeds of `statistic` for `strategy`."""
        return statistics.fmean(self.get_values(statistic, strategy))

    def get_stdev(self, statistic: str) -> float | None:
        """Return the standard deviation over seeds of the policy's `statistic`, or None for one seed."""
        return statistics.stdev(self.get_values(statistic)) if len(self.points) > 1 else None

    def get_cost_risk(self, strategy: str = "policy") -> tuple[float, float]:
        """Return the mean fees, and CVaR minus the mean loss, which excludes the mean fees and the premium."""
        return self.get_mean("fees", strategy), self.get_mean("cvar", strategy) - self.get_mean("mean_loss", strategy)


def group_rows(points: Iterable[Point], results: Mapping[str, Fields]) -> list[Row]:
    """Group the `points` that have `results` into rows, by all values except the seed."""
    groups = defaultdict(list)
    for point in points:
        if point.key in results:
            groups[point.format_label(SEED)].append(point)
    return [Row(group, [Comparison(results[p.key]["comparison"]) for p in group]) for group in groups.values()]


def find_frontier(pairs: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the Pareto-efficient (cost, risk) `pairs`, by ascending cost."""
    frontier: list[tuple[float, float]] = []
    for pair in sorted(pairs):
        if not frontier or pair[1] < frontier[-1][1]:
            frontier.append(pair)
    return frontier
