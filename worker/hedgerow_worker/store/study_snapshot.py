"""The snapshot of a model that a study trained, which stores the study's scenario as a dataset."""

from collections.abc import Sequence

from hedgerow_worker.errors import RequestError, prefix_error_field
from hedgerow_worker.hedging.sampling import SPLIT_RANGES
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.learning.config import HOLDER
from hedgerow_worker.pricing.exercise.stopping_problem import list_holder_features
from hedgerow_worker.store.datasets import Dataset, Datasets
from hedgerow_worker.store.snapshot import Snapshot
from hedgerow_worker.studies.study import TrainedPolicy

STUDY_DATASET = "study"


def build_study_snapshot(
    scenario: Scenario, seed: int, trained: TrainedPolicy, feature_names: Sequence[str]
) -> Snapshot:
    """Return the snapshot of a trained policy or holder, with `scenario` and `feature_names` as `STUDY_DATASET`."""
    ranges = [{"split": split, "first_path": paths.start, "paths": len(paths)} for split, paths in SPLIT_RANGES.items()]
    fields = {"dataset_id": STUDY_DATASET, "partitions": ranges, "scenario": scenario, "seed": seed}
    dataset = Dataset.from_fields(fields).with_feature_names(feature_names)
    datasets = Datasets().with_datasets([dataset], trained.policy.rollout.config)
    return Snapshot(trained.version, trained.policy, trained.train_state, datasets)


def load_start_policy(snapshot: Snapshot) -> TrainedPolicy:
    """Return `snapshot` as a warm start, if its study's scenario still computes the stored feature names.

    The new study's names are not compared, because they contain strikes and dates that change between retrainings.
    """
    dataset = snapshot.datasets.by_id.get(STUDY_DATASET)
    if dataset and dataset.feature_schema and snapshot.policy.rollout.config.policy_engine != HOLDER:
        dataset.feature_schema.require_names(dataset.sampler.feature_names)
    return TrainedPolicy(snapshot.policy, snapshot.train_state, snapshot.version)


def get_study_dataset(snapshot: Snapshot) -> Dataset:
    """Return `STUDY_DATASET`. A holder's feature names are checked here, and a hedge's by `Dataset.sampler`."""
    if (dataset := snapshot.datasets.by_id.get(STUDY_DATASET)) is None or dataset.scenario is None:
        raise RequestError("model_id", "names a model that no study trained, so its market and book are unknown")
    if dataset.feature_schema and dataset.scenario.book and snapshot.policy.rollout.config.policy_engine == HOLDER:
        with prefix_error_field("scenario"):
            dataset.scenario.check_fields()
        dataset.feature_schema.require_names(list_holder_features(dataset.scenario))
    return dataset
