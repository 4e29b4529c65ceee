"""One version of a model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hedgerow_worker.account.batch import Batch
from hedgerow_worker.errors import prefix_error_field
from hedgerow_worker.learning import training
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.optimizer import TrainState
from hedgerow_worker.learning.rollout import ParameterizedPolicy, Rollout
from hedgerow_worker.learning.updater import UpdateMetrics
from hedgerow_worker.store import checkpoints
from hedgerow_worker.store.datasets import Dataset, Datasets


@dataclass(frozen=True)
class Snapshot:
    """The content of a checkpoint, in memory. Its tensors are never mutated."""

    version: int
    policy: ParameterizedPolicy
    train_state: TrainState
    datasets: Datasets

    @classmethod
    def from_config(cls, config: Config) -> Snapshot:
        """Return version 0, with initial weights and no datasets."""
        rollout = Rollout.from_config(config)
        train_state = TrainState.from_policy(rollout.policy, rollout.device)
        return cls(0, ParameterizedPolicy(rollout, train_state.weights), train_state, Datasets())

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any]) -> Snapshot:
        """Validate and load a Checkpoint message's dict. Feature names are checked later, by `Dataset.sampler`."""
        with prefix_error_field("config"):
            rollout = Rollout.from_config(config := Config.from_fields(checkpoint.get("config", {})))
        version = checkpoint["version"]
        state = checkpoints.restore_train_state(rollout.policy, checkpoint["parameters"], version, rollout.device)
        datasets = []
        for index, fields in enumerate(checkpoint["datasets"]):
            with prefix_error_field(f"datasets[{index}]"):
                datasets.append(Dataset.from_fields(fields))
        policy = ParameterizedPolicy(rollout, state.weights)
        return cls(version, policy, state, Datasets().with_datasets(datasets, config))

    def to_checkpoint(self) -> dict[str, Any]:
        """Return a Checkpoint message's dict."""
        rollout = self.policy.rollout
        return {
            "config": rollout.config.to_dict(),
            "version": self.version,
            "parameters": checkpoints.export_parameters(rollout.policy, self.train_state),
            "datasets": [self.datasets[name].to_dict() for name in sorted(self.datasets.by_id)],
        }

    def apply_update(self, batch: Batch) -> tuple[Snapshot, UpdateMetrics]:
        """Return the next version, after one update on the whole `batch`, and the update's metrics."""
        policy, train_state, metrics = training.apply_update(self.policy, self.train_state, self.version, batch)
        return replace(self, version=self.version + 1, policy=policy, train_state=train_state), metrics

    def with_weights_of(self, other: Snapshot, version: int) -> Snapshot:
        """Return `version` with the weights and optimizer state of `other`, a snapshot of the same model."""
        policy = ParameterizedPolicy(self.policy.rollout, other.train_state.weights, other.policy.constants)
        return replace(self, version=version, policy=policy, train_state=other.train_state)
