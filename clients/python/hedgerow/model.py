"""Handles on a resident model and on its training jobs."""

import copy
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import ArrayLike, NDArray

from hedgerow.connection import Connection, OnProgress
from hedgerow.desk_calls import DeskCalls
from hedgerow.errors import InvalidInputError, create_error
from hedgerow.path_arrays import PathArrays
from hedgerow.results import Evaluation
from hedgerow.studies import StudyLike, build_scenario_fields
from hedgerow_protos import checkpoint_file, checkpoint_json, transport
from hedgerow_protos.arrays import ArrayPacker, ArrayUnpacker, to_numeric_array
from hedgerow_protos.atomic_write import write_atomic
from hedgerow_protos.forms import Fields, to_dict, to_message
from hedgerow_protos.v1.service_pb2 import InferRequest

_MAX_INFER_BYTES = transport.MAX_MESSAGE_BYTES // 2
_INFER_ARRAYS = ("features", "previous_holdings", "wealth", "memory", "tradable", "force_trade_signal")


class Decision(NamedTuple):
    """Target holdings [paths, instruments], the memory to pass at the next date, and the model version used."""

    holdings: NDArray[np.floating]
    memory: NDArray[np.floating] | None
    version: int


class Job:
    """A training run on the worker."""

    def __init__(self, connection: Connection, model_id: str, job_id: str) -> None:
        self.id, self._connection, self._job_key = job_id, connection, {"model_id": model_id, "job_id": job_id}

    def status(self) -> Fields:
        """Return the job's current state and progress."""
        return dict(self._connection.call("GetJob", self._job_key)["job"])

    def cancel(self) -> Fields:
        """Cancel the job, keeping the updates made so far, and return its status."""
        return dict(self._connection.call("CancelJob", self._job_key)["job"])

    def wait(self, progress: OnProgress | None = None) -> Fields:
        """Block until the job ends and return its final status, or raise its failure. Ctrl-C cancels the job."""
        try:
            with self._connection.stream("WatchJob", self._job_key) as replies:
                for reply in replies:
                    status: Fields = to_dict(reply.job)
                    if progress:
                        progress(status["progress"])
        except KeyboardInterrupt:
            self.cancel()
            raise
        if "failure" in status:
            raise create_error(**status["failure"])
        return status


class Model(DeskCalls):
    """A handle on a model that is resident on a worker. An omitted `expected_version` defaults to the current one."""

    def __init__(self, connection: Connection, model_id: str, config: Fields) -> None:
        self.id, self.config, self._connection = model_id, config, connection

    def __repr__(self) -> str:
        return f"<hedgerow.Model {self.id!r} at {self._connection.address}>"

    def status(self) -> Fields:
        """Return the model's status message, which includes its version and configuration."""
        return dict(self._call("GetModel")["status"])

    @property
    def version(self) -> int:
        return int(self.status()["version"])

    def metrics(self) -> list[Fields]:
        """Return the history of the model's training metrics."""
        return list(self._call("GetMetrics")["history"])

    def delete(self) -> None:
        """Delete the model from the worker."""
        self._call("DeleteModel")

    def register_dataset(
        self,
        dataset_id: str,
        partitions: Sequence[Mapping[str, Any]],
        *,
        study: StudyLike | None = None,
        seed: int | None = None,
    ) -> Fields:
        """Register `partitions`, each with `split`, `first_path` and `paths`. With `study`, they can be simulated."""
        source = {"seed": seed} if study is None else build_scenario_fields(study, seed)
        return self._call("RegisterDataset", dataset_id=dataset_id, partitions=partitions, **source)

    def upload(self, batch_id: str, split: str, *, dataset_id: str, first_path: int, **arrays: Any) -> Fields:
        """Make paths resident: `marks`, `features` and `payoffs`, and optionally any other array of a Batch message.

        Those are `exercise` (a dict of `settlement_step` and `settlement_amounts`), `cash_income`, `initial_wealth`,
        `initial_holdings`, `cash_flows`, `tradable` and `force_trade_signal`.
        """
        with self._connection.errors:
            if arrays.get("payoffs") is None:
                raise InvalidInputError("batch.payoffs", "is required")
            path_count = len(np.atleast_1d(to_numeric_array("batch.payoffs", arrays["payoffs"])))
        batch = {"paths": path_count, "provenance": {"dataset_id": dataset_id, "first_path": first_path}, **arrays}
        return dict(self._call("UploadBatch", batch_id=batch_id, split=split, batch=batch)["batch"])

    def simulate(
        self,
        batch_id: str,
        split: str,
        *,
        dataset_id: str,
        first_path: int,
        paths: int,
        progress: OnProgress | None = None,
    ) -> Fields:
        """Simulate `paths` paths of the dataset's study from index `first_path`, as the resident batch `batch_id`."""
        source = {"dataset_id": dataset_id, "first_path": first_path, "paths": paths}
        return dict(self._call("Simulate", progress, batch_id=batch_id, split=split, **source)["batch"])

    def drop_batch(self, batch_id: str) -> None:
        """Delete the resident batch `batch_id`."""
        self._call("DropBatch", batch_id=batch_id)

    def update(self, batch_id: str, *, expected_version: int | None = None, request_id: str | None = None) -> Fields:
        """Apply one update on the whole batch. Raises StaleVersionError if `expected_version` is not current."""
        version = self.version if expected_version is None else expected_version
        return self._call("Update", batch_id=batch_id, expected_version=version, request_id=request_id)

    def start_training(
        self, batch_id: str | None = None, *, expected_version: int | None = None, **options: Any
    ) -> Job:
        """Start a training job and return without waiting.

        Options: `updates`, `batch_paths`, `validation_batch_id`, `request_id`, `dataset_id` and `passes`.
        """
        version = self.version if expected_version is None else expected_version
        reply = self._call("Train", batch_id=batch_id, expected_version=version, **options | {"wait": False})
        return Job(self._connection, self.id, reply["job"]["job_id"])

    def train(self, batch_id: str | None = None, *, progress: OnProgress | None = None, **options: Any) -> Fields:
        """Call `start_training`, wait for the job and return its final status."""
        return self.start_training(batch_id, **options).wait(progress)

    def name_version(self, name: str, *, expected_version: int | None = None, replace: bool = False) -> int:
        """Retain the current version as `name`, for `infer(version_name=...)` and `roll_back`. Return its number."""
        version = self.version if expected_version is None else expected_version
        return int(self._call("NameVersion", name=name, expected_version=version, replace=replace)["version"])

    def drop_version(self, name: str) -> None:
        """Delete the named version `name`."""
        self._call("DropVersion", name=name)

    def roll_back(self, name: str, *, expected_version: int | None = None, request_id: str | None = None) -> int:
        """Create a version with the weights of the named version `name`, and return its number."""
        version = self.version if expected_version is None else expected_version
        return int(self._call("RollBack", name=name, expected_version=version, request_id=request_id)["version"])

    def evaluate(self, batch_id: str, *, holdings: Mapping[str, ArrayLike] | None = None, **options: Any) -> Evaluation:
        """Score the policy on a resident batch, beside the strategies in `holdings`, each [paths, dates, instruments].

        Options: `retain_holdings`, `compare`, `level`, `check_drift` and `sharpen_gate`.
        """
        if not isinstance(holdings, Mapping | None):
            holdings = {"your holdings": holdings}
        strategies = [{"name": name, "holdings": values} for name, values in (holdings or {}).items()]
        return Evaluation.from_reply(self._call("Evaluate", batch_id=batch_id, strategies=strategies, **options))

    def assess(
        self,
        *,
        holdings: Mapping[str, ArrayLike] | None = None,
        level: float | None = None,
        retain_holdings: bool = False,
        **arrays: Any,
    ) -> Evaluation:
        """Upload out-of-sample paths as a temporary test batch, and `evaluate` it with a comparison."""
        with self._connection.errors:
            paths, batch_id = PathArrays(arrays), uuid.uuid4().hex
        self.register_dataset("assess", [{"split": "test", "first_path": 0, "paths": 2**63}])
        self.upload(batch_id, "test", dataset_id="assess", first_path=0, **paths.arrays)
        try:
            return self.evaluate(
                batch_id, holdings=holdings, compare=True, level=level, retain_holdings=retain_holdings
            )
        finally:
            self.drop_batch(batch_id)

    def infer(self, step: int, features: ArrayLike, previous_holdings: ArrayLike, **state: Any) -> NDArray[np.floating]:
        """Return only the target holdings [paths, instruments] of `decide`."""
        return self.decide(step, features, previous_holdings, **state).holdings

    def decide(
        self,
        step: int,
        features: ArrayLike,
        previous_holdings: ArrayLike,
        *,
        wealth: ArrayLike | None = None,
        memory: ArrayLike | None = None,
        tradable: ArrayLike | None = None,
        force_trade_signal: ArrayLike | None = None,
        sharpen_gate: bool | None = None,
        version_name: str | None = None,
    ) -> Decision:
        """Compute targets at date `step` from `features` [paths, n] and `previous_holdings` [paths, instruments]."""
        inputs = (features, previous_holdings, wealth, memory, tradable, force_trade_signal)
        with self._connection.errors:
            arrays = {
                name: to_numeric_array(name, values)
                for name, values in zip(_INFER_ARRAYS, inputs, strict=True)
                if values is not None
            }
            if type(step) is int and 0 <= step < 2**32 and sharpen_gate is None and version_name is None:
                request = InferRequest(model_id=self.id, step=step)  # Fast path: no schema conversion.
            else:
                options = {"sharpen_gate": sharpen_gate, "version_name": version_name}
                request = to_message(InferRequest, {"model_id": self.id, "step": step} | options)
            chunk_count = sum([array.nbytes for array in arrays.values()]) // _MAX_INFER_BYTES + 1
            if chunk_count == 1:
                return self._decide(request, arrays)
            return self._decide_in_chunks(request, arrays, chunk_count)

    def _decide(self, request: InferRequest, arrays: Fields) -> Decision:
        outbox, inbox = ArrayPacker(streams=False), ArrayUnpacker()
        request.paths = len(arrays["features"]) if "features" in arrays and arrays["features"].ndim > 1 else 1
        for name, array in arrays.items():
            outbox.pack(array, getattr(request, name))
        reply = self._connection.stubs["Infer"](request)
        memory = inbox.unpack("memory", reply.memory) if reply.HasField("memory") else None
        return Decision(inbox.unpack("holdings", reply.holdings), memory, reply.version)

    def _decide_in_chunks(self, request: InferRequest, arrays: Fields, count: int) -> Decision:
        splits = zip(*(np.array_split(np.atleast_1d(array), count) for array in arrays.values()), strict=True)
        chunks = [dict(zip(arrays, split, strict=True)) for split in splits]
        while True:  # Retry until all chunks were computed by the same model version.
            decisions = [self._decide(copy.copy(request), chunk) for chunk in chunks]
            holdings, memories, versions = zip(*decisions, strict=True)
            if len(set(versions)) == 1:
                memory = None if memories[0] is None else np.concatenate(memories)
                return Decision(np.concatenate(holdings), memory, versions[0])

    def checkpoint(self) -> Fields:
        """Return the weights, optimizer state, configuration and datasets, as `Client.restore` takes them."""
        return dict(self._call("GetCheckpoint")["checkpoint"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors checkpoint, or the HTTP API's JSON form if the name ends in .json."""
        if Path(path).suffix.lower() == ".json":
            document = checkpoint_json.export_checkpoint(self.checkpoint())
            write_atomic(Path(path), orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY))
        else:
            checkpoint_file.save(self.checkpoint(), path)
