"""Datasets, which assign ranges of path numbers to splits."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import AfterValidator

from hedgerow_worker.errors import Reason, RequestError, prefix_error_field
from hedgerow_worker.hedging.features import FEATURE_SCHEMA_VERSION
from hedgerow_worker.hedging.sampling import Sampler
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.original_api import DEFAULT_PROVENANCE_BYTES
from hedgerow_worker.spec import Seed, Spec
from hedgerow_worker.store.feature_schema import FeatureSchema

Split = Literal["train", "validation", "test"]


def _validate_name(name: str) -> str:
    if not 1 <= len(name.encode()) <= 128:
        raise ValueError("must be 1 to 128 bytes long")
    return name


Name = Annotated[str, AfterValidator(_validate_name)]


class Partition(Spec, frozen=True):
    """The path numbers [`first_path`, `end`) of one split."""

    split: Split
    first_path: int
    paths: int

    @property
    def end(self) -> int:
        return self.first_path + self.paths

    def __str__(self) -> str:
        return f"the {self.split} range [{self.first_path}, {self.end})"


class Dataset(Spec, frozen=True):
    """Disjoint partitions and, optionally, the scenario and seed that simulate their paths."""

    dataset_id: Name
    partitions: tuple[Partition, ...] = ()
    scenario: Scenario | None = None
    seed: Seed | None = None
    feature_schema: FeatureSchema | None = None

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        """Validate `fields`, sort the partitions by `first_path`, and default the seed of a scenario to 1."""
        dataset = cls.parse(fields)
        if not dataset.partitions:
            raise RequestError("partitions", "must not be empty")
        for name in ("seed", "feature_schema"):
            if getattr(dataset, name) is not None and dataset.scenario is None:
                raise RequestError(name, "applies only to a dataset with a scenario")
        if (schema := dataset.feature_schema) and schema.version != FEATURE_SCHEMA_VERSION:
            cause = f"is {schema.version}, but this release computes the features of version {FEATURE_SCHEMA_VERSION}"
            raise RequestError("feature_schema.version", cause)
        for index, partition in enumerate(dataset.partitions):
            if partition.paths == 0:
                raise RequestError(f"partitions[{index}].paths", "must be at least 1")
            if partition.end >= 2**64:
                raise RequestError(f"partitions[{index}]", f"{partition} must end at or below 2^64 - 1", Reason.LIMIT)
        ordered = sorted(enumerate(dataset.partitions), key=lambda item: item[1].first_path)
        for (_, earlier), (index, later) in itertools.pairwise(ordered):
            if later.first_path < earlier.end:
                raise RequestError(f"partitions[{index}]", f"{later} overlaps {earlier}")
        seed = 1 if dataset.scenario and dataset.seed is None else dataset.seed
        return dataset.model_copy(update={"partitions": tuple(item for _, item in ordered), "seed": seed})

    def with_feature_names(self, names: Sequence[str]) -> Self:
        """Return a copy that records `names` under the current feature schema version."""
        schema = FeatureSchema(version=FEATURE_SCHEMA_VERSION, names=tuple(names))
        return self.model_copy(update={"feature_schema": schema})

    def require_range(self, field: str, requested: Partition) -> None:
        """Raise `RequestError` for `field` unless `requested` lies within one partition of its split."""
        index = bisect.bisect_right(self.partitions, requested.first_path, key=lambda partition: partition.first_path)
        nearest = self.partitions[max(index - 1, 0)]
        is_within = nearest.first_path <= requested.first_path < requested.end <= nearest.end
        if nearest.split != requested.split or not is_within:
            cause = f"{requested} is not within one {requested.split} partition of {self.dataset_id!r}"
            raise RequestError(field, f"{cause}; the nearest is {nearest}", Reason.WRONG_SPLIT)

    @cached_property
    def sampler(self) -> Sampler:
        """The scenario's sampler, checked against `feature_schema`. Lazy, because building it can train holders."""
        if self.scenario is None or self.seed is None:
            raise RequestError("dataset_id", f"{self.dataset_id!r} has no scenario to simulate")
        with prefix_error_field("scenario"):
            sampler = Sampler(self.scenario, self.seed)
        if self.feature_schema:
            self.feature_schema.require_names(sampler.feature_names)
        return sampler

    def require_compatible(self, config: Config) -> None:
        """Raise `RequestError` unless `config` has the scenario's dimensions, family, growth and expiries.

        Simulated marks are martingales only under the growth and expiries that the scenario implies.
        """
        required = self.sampler.build_config_fields()
        for name, value in required["policy"].items():
            if getattr(config.policy, name) != value:
                raise RequestError("scenario", f"needs a model whose policy.{name} is {value}")
        family = required.get("family")
        if family and not (config.family and list(config.family.term_features) == family["term_features"]):
            raise RequestError("scenario", f"needs a model whose family is {family}")
        for name in ("cash_growth", "income_growth", "trading_ends"):
            actual, expected = getattr(config, name) or (), required.get(name, ())
            if expected and (not actual or any(abs(a - b) > 1e-12 for a, b in zip(actual, expected, strict=True))):
                first_values = expected[: config.policy.hedge_count]
                raise RequestError("scenario", f"needs a model whose {name} starts {first_values}")


@dataclass(frozen=True)
class Datasets:
    """A model's datasets. `provenance_bytes` is the length of their partitions as compact JSON."""

    by_id: Mapping[str, Dataset] = field(default_factory=dict)
    provenance_bytes: int = len("{}")

    def __getitem__(self, dataset_id: str) -> Dataset:
        if dataset_id not in self.by_id:
            raise RequestError("dataset_id", f"{dataset_id!r} is not registered", Reason.NOT_FOUND)
        return self.by_id[dataset_id]

    def with_datasets(self, datasets: list[Dataset], config: Config) -> Datasets:
        """Return the union with `datasets`, or `self` if all are registered already with the same content.

        A registered dataset keeps its `feature_schema`, which is not compared: an older checkpoint has none.
        """
        by_id, size = dict(self.by_id), self.provenance_bytes
        for dataset in datasets:
            if dataset.dataset_id not in by_id:
                ranges = [{key: str(value) for key, value in partition} for partition in dataset.partitions]
                size += len(orjson.dumps({dataset.dataset_id: ranges})) - (1 if by_id else 2)
            registered = by_id.setdefault(dataset.dataset_id, dataset)
            if registered.model_dump(exclude={"feature_schema"}) != dataset.model_dump(exclude={"feature_schema"}):
                cause = f"{dataset.dataset_id!r} is already registered differently"
                raise RequestError("dataset_id", cause, Reason.ALREADY_EXISTS)
        if DEFAULT_PROVENANCE_BYTES != config.provenance_budget_bytes < size:
            cause = f"the datasets would take {size} bytes, and it allows {config.provenance_budget_bytes}"
            raise RequestError("provenance_budget_bytes", cause, Reason.LIMIT)
        return self if len(by_id) == len(self.by_id) else Datasets(by_id, size)
