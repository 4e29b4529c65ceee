"""The client's calls that create, restore and list models."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from hedgerow.connection import Connection, OnProgress
from hedgerow.desk import manifests
from hedgerow.errors import HedgerowError, InvalidInputError
from hedgerow.model import Model
from hedgerow.path_arrays import PathArrays, RowIndices, select_rows
from hedgerow_protos import checkpoint_json
from hedgerow_protos.forms import Fields


class ModelCalls:
    """Base class of `Client` with the methods that need no study."""

    connection: Connection

    def describe(self) -> Fields:
        """Return the worker's version, build and devices."""
        return self.connection.call("Describe", {})

    def models(self) -> list[str]:
        """Return the ids of the worker's models."""
        return list(self.connection.call("ListModels", {})["models"])

    def overview(self) -> Fields:
        """Return a summary of the `models`, and the running and queued `jobs`, which include long calls."""
        return self.connection.call("GetOverview", {})

    def cancel(self, job_id: str) -> Fields:
        """Cancel a job that `overview` lists, and return its status."""
        return dict(self.connection.call("CancelJob", {"job_id": job_id})["job"])

    def model(self, model_id: str) -> Model:
        """Return a handle on the existing model `model_id`."""
        return self._wrap_model(self.connection.call("GetModel", {"model_id": model_id}))

    def create_model(
        self, config: Mapping[str, Any] | None = None, *, model_id: str | None = None, request_id: str | None = None
    ) -> Model:
        """Create an untrained model from `config`."""
        fields = {"model_id": model_id, "config": config, "request_id": request_id}
        return self._wrap_model(self.connection.call("CreateModel", fields))

    def restore(
        self,
        checkpoint: Fields | str | os.PathLike[str],
        *,
        model_id: str | None = None,
        request_id: str | None = None,
        target: str | Fields | None = None,
    ) -> Model:
        """Create a model from `Model.checkpoint()`, a file of `Model.save`, or the HTTP API's JSON as a file or dict.

        `target` selects another device; "available" is the checkpoint's device if the worker has it, or else the CPU.
        """
        with self.connection.errors:
            state = checkpoint if isinstance(checkpoint, Mapping) else _read_checkpoint(Path(checkpoint))
            state = checkpoint_json.parse_checkpoint(state) if "schema" in state else state
        if target and isinstance(config := state.get("config"), Mapping):
            if target == "available":
                saved = config.get("target", "cpu")
                device = "cuda" if isinstance(saved, Mapping) else saved
                target = saved if device in self.describe()["devices"] else "cpu"
            state = {**state, "config": {**config, "target": target}}
        fields = {"model_id": model_id, "checkpoint": state, "request_id": request_id}
        return self._wrap_model(self.connection.call("RestoreModel", fields))

    def fit(
        self,
        *,
        marks: Any,
        features: Any,
        payoffs: Any = None,
        config: Mapping[str, Any] | None = None,
        validation_share: float = 0.1,
        updates: int | None = None,
        batch_paths: int | None = None,
        model_id: str | None = None,
        progress: OnProgress | None = None,
        **arrays: Any,
    ) -> Model:
        """Train a policy on arrays of paths, keeping the weights with the lowest loss on a random validation split.

        `marks` is [paths, dates + 1, instruments], `features` [paths, dates, n] and `payoffs` [paths], positive when
        owed. Further arrays are those of `Model.upload`. The engine defaults to `auto`, and the precision to that of
        `marks`. The two splits stay resident as the batches "train" and "validation".
        """
        with self.connection.errors:
            paths = PathArrays({"marks": marks, "features": features, "payoffs": payoffs, **arrays})
        splits = paths.split(validation_share)
        model = self.create_model(paths.build_config(config or {}), model_id=model_id)
        try:
            _upload_splits(model, paths, splits)
            validation = "validation" if "validation" in splits else None
            model.train(
                "train", validation_batch_id=validation, updates=updates, batch_paths=batch_paths, progress=progress
            )
            if warning := model.evaluate("train", check_drift=True).fields.get("drift_warning"):
                warnings.warn(warning, stacklevel=2)
        except BaseException:
            model.delete()
            raise
        return model

    def _wrap_model(self, reply: Fields) -> Model:
        return Model(self.connection, reply["status"]["model_id"], reply["status"]["config"])


def _upload_splits(model: Model, paths: PathArrays, splits: Mapping[str, RowIndices]) -> None:
    """Upload each split as a partition and a batch of its name. Errors index the unsplit arrays."""
    offsets = dict(zip(splits, np.cumsum([0, *map(len, splits.values())]).tolist(), strict=False))
    partitions = [{"split": name, "first_path": offsets[name], "paths": len(rows)} for name, rows in splits.items()]
    model.register_dataset("fit", partitions)
    for split, rows in splits.items():
        try:
            model.upload(split, split, dataset_id="fit", first_path=offsets[split], **select_rows(paths.arrays, rows))
        except HedgerowError as error:
            raise paths.relocate_error(error, rows) from None


def _read_checkpoint(path: Path) -> Fields:
    if path.suffix.lower() != ".json":
        return manifests.read_policy(path)[0]
    try:
        return checkpoint_json.parse_checkpoint(orjson.loads(path.read_text(encoding="utf-8-sig")))
    except (orjson.JSONDecodeError, UnicodeDecodeError) as error:
        raise InvalidInputError(str(path), f"is not JSON: {error}") from None
