"""Kill a local service at random times under load, and check that no acknowledged write is lost.

Two actors write concurrently to each model, one over HTTP and one over gRPC, and retry each request until it gets a
response. A reference service then replays the accepted writes in order. Its inference results must equal all those
observed during the run, and its checkpoints must equal those of the recovered models.
"""

import argparse
import collections
import contextlib
import itertools
import random
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import hedgerow
from benchmarks import harness
from benchmarks.harness import INFER_REQUEST, MODELS_ROUTE, Service
from benchmarks.timing import print_header, print_row
from hedgerow_protos.forms import Fields

CONFIGS = {
    "plain": harness.make_config(),
    "auto": harness.make_config(policy_engine="auto", precision="f32", objective={"kind": "cvar", "alpha": 0.8}),
}
RPC_NAMES = {"update": "Update", "train": "Train", "roll_back": "RollBack", "name_version": "NameVersion"}
RPC_NAMES |= {"upload": "UploadBatch", "drop_batch": "DropBatch", "infer": "Infer", "get_job": "GetJob"}
OPERATION_WEIGHTS = {"update": 70, "infer": 12, "upload": 7, "train": 5, "name_version": 3, "roll_back": 3}
MAX_BATCHES, TIMEOUT_SECONDS = 4, 120


class ConflictError(Exception):
    """The other actor changed the model's version, or has a running job."""


class Actor:
    """A client that sends random operations to one model.

    `accepted` lists each acknowledged write of the weights as (previous version, operation, fields).
    """

    def __init__(self, service: Service, model_id: str, uses_http: bool, seed: int) -> None:
        self.service, self.model_id, self.uses_http, self.rng = service, model_id, uses_http, random.Random(seed)
        self.ids, self.version, self.retries = itertools.count(seed << 32), 0, 0
        self.batches: dict[int, str] = {}
        self.names: dict[str, int] = {}
        self.accepted: list[tuple[int, str, Fields]] = []
        self.decisions: list[tuple[int, list[float]]] = []
        self.completed: collections.Counter[str] = collections.Counter()

    def run(self, stop: threading.Event) -> None:
        self.upload()
        while not stop.wait(0.002):
            [operation] = self.rng.choices(list(OPERATION_WEIGHTS), list(OPERATION_WEIGHTS.values()))
            with contextlib.suppress(ConflictError):
                getattr(self, operation)()
                self.completed[operation] += 1

    def update(self) -> None:
        self.write_weights("update", batch_id=self.choose_batch())

    def train(self) -> None:
        job = self.write_weights("train", batch_id=self.choose_batch(), updates=self.rng.randint(10, 400), wait=False)
        while job["state"] == "running":
            time.sleep(0.01)
            job = self.call_with_retry("get_job", job_id=job["job_id"])
        assert job["state"] == "done", job
        self.version = job["version"]

    def roll_back(self) -> None:
        if self.names:
            name = self.rng.choice(list(self.names))
            assert self.write_weights("roll_back", name=name)["restored_version"] == self.names[name]

    def name_version(self) -> None:
        name = f"{self.uses_http} {self.rng.randrange(3)}"
        reply = self.call_with_retry("name_version", name=name, expected_version=self.version, replace=True)
        self.names[name] = reply["version"]

    def upload(self) -> None:
        seed = next(self.ids)
        batch = {"paths": 128, "provenance": {"dataset_id": "d", "first_path": 0}, **harness.make_arrays(seed)}
        reply = self.call_with_retry("upload", batch_id=str(seed), split="train", batch=batch)
        self.batches[seed] = reply["batch_sha256"]
        if len(self.batches) > MAX_BATCHES:
            del self.batches[oldest := min(self.batches)]
            self.call_with_retry("drop_batch", batch_id=str(oldest))

    def infer(self) -> None:
        name = self.rng.choice([None, *self.names])
        reply = self.call_with_retry("infer", **INFER_REQUEST, paths=1, version_name=name)
        assert reply["version"] == self.names[name] if name else reply["version"] >= self.version
        self.decisions.append((reply["version"], np.ravel(reply["holdings"]).tolist()))

    def choose_batch(self) -> str:
        return str(self.rng.choice(list(self.batches)))

    def write_weights(self, operation: str, **fields: Any) -> Fields:
        reply = self.call_with_retry(operation, **fields, expected_version=self.version, request_id=str(next(self.ids)))
        self.accepted.append((self.version, operation, fields | reply))
        self.version = reply["version"]
        return reply

    def call_with_retry(self, operation: str, **fields: Any) -> Fields:
        for attempt in range(int(TIMEOUT_SECONDS / 0.2)):
            try:
                return self.send_request(operation, fields)
            except ConnectionError:
                self.retries += attempt == 0
                time.sleep(0.2)
            except hedgerow.HedgerowError as error:
                if error.current_version is not None:
                    if error.current_version < self.version:
                        raise AssertionError(f"{self.model_id} lost a version") from error
                    self.version = error.current_version
                elif operation == "drop_batch" and attempt and "is not resident" in str(error):
                    return {}
                elif "is running; wait for it" not in str(error):
                    raise
                raise ConflictError from None
        raise TimeoutError("the service did not restart within TIMEOUT_SECONDS")

    def send_request(self, operation: str, fields: Fields) -> Fields:
        if not self.uses_http:
            reply = self.service.client.connection.call(RPC_NAMES[operation], {"model_id": self.model_id, **fields})
            return reply.get("job") or reply.get("batch") or reply
        status, reply = self.service.send_http("POST", f"{MODELS_ROUTE}/{self.model_id}/{operation}", fields)
        if status == 503:
            raise ConnectionError
        if status != 200:
            raise hedgerow.HedgerowError("", reply["error"], current_version=reply.get("current_version"))
        return reply


def is_healthy(service: Service) -> bool:
    """Return whether `/health` responds with status 200."""
    with contextlib.suppress(ConnectionError):
        return service.send_http("GET", "/health")[0] == 200
    return False


def kill_process(
    service: Service, actors: list[Actor], rng: random.Random, wait_until: Callable[[Callable], None]
) -> str:
    """Kill the worker or the gateway, usually under load and sometimes during startup or recovery. Return a label."""
    [phase] = rng.choices(["under load", "recovering", "starting"], [8, 1, 1])
    if phase != "starting":
        wait_until(lambda: is_healthy(service))
    if phase == "under load":
        thresholds = {actor: actor.completed.total() + rng.randint(1, 30) for actor in actors}
        wait_until(lambda: all(actor.completed.total() >= count for actor, count in thresholds.items()))
    time.sleep(rng.uniform(0, {"under load": 0.1, "recovering": 0.5, "starting": 2}[phase]))
    while len(processes := service.processes) < 2:
        wait_until(lambda: len(service.processes) == 2)
    gateway, worker = processes
    target = rng.choices([worker, gateway], [2, 1])[0]
    target.kill()
    if target is worker:
        wait_until(lambda: not worker.is_running())
        time.sleep(0.3)  # A gateway that was still starting exits with its worker.
        return f"worker, {phase}"
    gateway.wait()
    return f"gateway, {phase}"


def verify_by_replay(client: hedgerow.Client, recovered: hedgerow.Model, actors: list[Actor]) -> None:
    """Replay the writes of `actors` on `client`, and assert that the result equals `recovered`."""
    model = harness.create_resident_model(client, recovered.id, CONFIGS[recovered.id])
    accepted = sorted((change for actor in actors for change in actor.accepted), key=lambda change: change[0])
    restored = {fields.get("restored_version") for _, _, fields in accepted}
    holdings_by_version, uploaded = collections.defaultdict(list), set()
    for version, holdings in itertools.chain(*(actor.decisions for actor in actors)):
        holdings_by_version[version].append(holdings)
    for version, operation, fields in [*accepted, (recovered.version, "end", {})]:
        assert version == model.version, f"{recovered.id} has a non-linear history at version {version}"
        for holdings in holdings_by_version.pop(version, ()):
            assert holdings == model.infer(**INFER_REQUEST).ravel().tolist(), f"version {version} differs"
        if version in restored:
            model.name_version(str(version))
        if (batch_id := fields.get("batch_id")) and batch_id not in uploaded:
            model.upload(batch_id, "train", dataset_id="d", first_path=0, **harness.make_arrays(int(batch_id)))
            uploaded.add(batch_id)
        if operation == "update":
            assert model.update(batch_id)["loss_before_update"] == fields["loss_before_update"]
        elif operation == "train":
            model.train(batch_id, updates=fields["updates"])
        elif operation == "roll_back":
            model.roll_back(str(fields["restored_version"]))
    assert not holdings_by_version, "inference used a version that no acknowledged write created"
    np.testing.assert_equal(recovered.checkpoint(), model.checkpoint())

    status = recovered.status()
    assert status["resident_batches"] == 1 + sum(len(actor.batches) for actor in actors)
    assert {item["name"]: item["version"] for item in status["named_versions"]} == actors[0].names | actors[1].names
    for seed, digest in itertools.chain(*(actor.batches.items() for actor in actors)):
        evaluation = recovered.evaluate(str(seed))
        expected_loss = model.assess(**harness.make_arrays(seed)).loss
        assert (evaluation.fields["batch_sha256"], evaluation.loss) == (digest, expected_loss)


def main(kills: int, seed: int) -> None:
    rng, stop = random.Random(seed), threading.Event()
    with tempfile.TemporaryDirectory() as state, Service("--state-dir", state) as service:
        models = [harness.create_resident_model(service.client, name, config) for name, config in CONFIGS.items()]
        roles = itertools.product(CONFIGS, (True, False))
        actors = [Actor(service, *role, seed=100 * seed + index) for index, role in enumerate(roles)]
        with ThreadPoolExecutor(len(actors)) as pool:
            futures = [pool.submit(actor.run, stop) for actor in actors]

            def wait_until(condition: Callable[[], bool]) -> None:
                """Poll `condition`, and restart the gateway as an init system would.

                The gateway also exits if its first worker dies.
                """
                while True:
                    if service.process.poll() is not None:
                        service.start()
                    if condition():
                        return
                    [future.result() for future in futures if future.done()]
                    time.sleep(0.05)

            try:
                kill_counts = collections.Counter(kill_process(service, actors, rng, wait_until) for _ in range(kills))
                wait_until(lambda: is_healthy(service))
            finally:
                stop.set()
        [future.result() for future in futures]
        with hedgerow.local() as reference_client, hedgerow.connect(service.grpc_address) as recovered_client:
            for model in models:
                model_actors = [actor for actor in actors if actor.model_id == model.id]
                verify_by_replay(reference_client, recovered_client.model(model.id), model_actors)

    completed = sum((actor.completed for actor in actors), collections.Counter())
    print_header(f"{kills} kills, seed {seed}: nothing was lost, and the replay is equal", "Count")
    retry_count = sum(actor.retries for actor in actors)
    for name, count in [*sorted(kill_counts.items()), *completed.items(), ("retried", retry_count)]:
        print_row([name, f"{count:,}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    main(**vars(parser.parse_args()))
