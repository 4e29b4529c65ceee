"""Named versions, the job queue, a full disk and metrics, on a running service."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import hedgerow
from hedgerow_worker import memory
from hedgerow_worker.errors import RequestError
from hedgerow_worker.store.scheduling import Scheduler, Ticket
from support import GBM, MODELS_ROUTE, attach_batch, flatten_parameters, make_random_problem, make_scenario, wait_until

CONFIG, ARRAYS = make_random_problem(0)
INFER_REQUEST = {"step": 0, "features": [1, 2, 3], "previous_holdings": [0, 0]}
HUGE_UPDATE_COUNT = 10_000_000


@pytest.fixture
def model(client):
    return attach_batch(client.create_model(CONFIG, model_id="m"), ARRAYS)


def test_inference_pins_a_named_version_and_a_rollback_is_a_new_version(http, client, model):
    model.train("train", updates=5)
    assert model.name_version("approved") == model.name_version("approved") == 5
    approved, restored = model.infer(**INFER_REQUEST), attach_batch(client.restore(model.checkpoint()), ARRAYS)
    model.train("train", updates=5)
    pinned = model.decide(**INFER_REQUEST, version_name="approved")
    assert (pinned.version, pinned.holdings.tolist()) == (5, approved.tolist())
    assert model.infer(**INFER_REQUEST).tolist() != approved.tolist()
    assert http.run_operation("infer", **INFER_REQUEST, paths=1, version_name="approved")["version"] == 5
    with pytest.raises(hedgerow.InvalidInputError, match="already names version 5"):
        model.name_version("approved")
    with pytest.raises(hedgerow.StaleVersionError):
        model.roll_back("approved", expected_version=5)

    assert [model.roll_back("approved", expected_version=10, request_id="r") for _ in range(2)] == [11, 11]
    for replica in (model, restored):
        replica.update("train")
    np.testing.assert_array_equal(flatten_parameters(model.checkpoint()), flatten_parameters(restored.checkpoint()))
    model.name_version("approved", replace=True)
    assert http.run_operation("status")["named_versions"] == [{"name": "approved", "version": 12}]
    model.drop_version("approved")
    with pytest.raises(hedgerow.NotFoundError, match="version_name: 'approved' names no version"):
        model.infer(**INFER_REQUEST, version_name="approved")


def test_scheduling_is_round_robin_across_owners_and_fifo_within_one():
    scheduler = Scheduler(slots=1, slice_seconds=0)
    tickets = {name: Ticket(name[0]) for name in ("a1", "a2", "a3", "a4", "b1", "c1", "b2")}
    for ticket in tickets.values():
        scheduler.enqueue(ticket)
    scheduler.release(tickets.pop("a3"))
    order = []
    while tickets:
        [name] = [name for name, ticket in tickets.items() if ticket.may_run.is_set()]
        order.append(name)
        scheduler.release(tickets.pop(name))
    assert order == ["a1", "a2", "b1", "c1", "a4", "b2"]


def test_long_jobs_share_the_worker_with_each_other_and_with_a_short_call(client):
    slots = max(2, client.describe()["threads"] // 4)
    models = [attach_batch(client.create_model(CONFIG), ARRAYS) for _ in range(slots + 1)]
    jobs = [model.start_training("train", updates=HUGE_UPDATE_COUNT) for model in models]
    wait_until(lambda: all(job.status()["progress"]["done"] for job in jobs))
    entries = client.overview()["jobs"]
    assert [(entry["call"], entry["job_id"]) for entry in entries] == [("Train", job.id) for job in jobs]
    assert sum(entry["progress"]["stage"] == "queued" for entry in entries) >= 1
    assert client.price(make_scenario(GBM))["book"]["numbers"]["value"] < 0
    assert [client.cancel(job.id)["state"] for job in jobs] == ["cancelled"] * len(jobs)
    assert client.overview()["jobs"] == []


def test_the_queue_is_bounded_and_a_cancelled_call_frees_its_slot(client):
    study = make_scenario(GBM) | {"objective": {"kind": "squared_loss"}, "training": {"updates": HUGE_UPDATE_COUNT}}
    request = hedgerow.connection.build_request("RunStudy", {"study": study})
    calls = [client.connection.stubs["RunStudy"](request) for _ in range(256)]
    wait_until(lambda: len(client.overview()["jobs"]) == 256)
    with pytest.raises(hedgerow.HedgerowError, match="limit of 256 running and queued jobs"):
        client.price(make_scenario(GBM))
    for call in reversed(calls):
        call.cancel()
    wait_until(lambda: not client.overview()["jobs"])
    assert client.models() == []


@pytest.mark.skipif(not psutil.LINUX, reason="it sets another process's limit")
def test_a_full_disk_rejects_every_write_without_corrupting_state(http, client, model):
    model.name_version("first")
    model.update("train")
    worker, state_path = http.worker_process, Path(http.state_directory.name)
    before = model.status(), {path: path.stat().st_size for path in state_path.rglob("*.*")}
    limits = worker.rlimit(psutil.RLIMIT_FSIZE)
    worker.rlimit(psutil.RLIMIT_FSIZE, (next(state_path.rglob("*.log")).stat().st_size + 20, limits[1]))
    try:
        for change in (
            lambda: model.update("train"),
            lambda: model.train("train", updates=2),
            lambda: model.roll_back("first"),
            lambda: model.name_version("second"),
            lambda: attach_batch(model, ARRAYS, "more"),
            lambda: attach_batch(model, ARRAYS, "more", "test"),
            client.create_model,
        ):
            with pytest.raises(hedgerow.HedgerowError, match="the state directory cannot be written"):
                change()
        assert http.send_http("POST", MODELS_ROUTE)[0] == 507
        assert model.decide(**INFER_REQUEST).version == 1
    finally:
        worker.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert (model.status(), {path: path.stat().st_size for path in state_path.rglob("*.*")}) == before
    assert (client.models(), model.update("train")["version"]) == (["m"], 2)


def test_memory_reserved_by_one_call_is_unavailable_to_another():
    gc.collect()
    memory.release_freed_blocks()  # `require` does so too, which would lower the resident size under the limit.
    budget, granted, done = memory.MemoryBudget(), threading.Event(), threading.Event()
    budget.limit = psutil.Process().memory_info().rss + (300 << 20)

    def reserve_memory():
        with budget:
            budget.require("first", 200 << 20)
            granted.set()
            done.wait(30)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(reserve_memory)
        assert granted.wait(30)
        with pytest.raises(RequestError, match=r"second: needs 0\.195 GiB .* --max-memory is"):
            budget.require("second", 200 << 20)
        done.set()
    budget.require("second", 200 << 20)


def test_metrics_count_calls_on_both_interfaces(http, model):
    def read_samples():
        families = text_string_to_metric_families(http.get_metrics())
        return {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }

    before = read_samples()
    model.infer(**INFER_REQUEST)
    http.run_operation("infer", **INFER_REQUEST, paths=1)
    http.send_http("POST", f"{MODELS_ROUTE}/m/infer")
    after = read_samples()
    for key, count in {
        ("hedgerow_worker_call_seconds_count", "Infer", "ok"): 2,
        ("hedgerow_worker_call_seconds_count", "Infer", "invalid"): 1,
        ("hedgerow_gateway_request_seconds_count", "infer", "200"): 1,
        ("hedgerow_gateway_request_seconds_count", "infer", "400"): 1,
    }.items():
        assert after[key] - before.get(key, 0) == count
    assert after["hedgerow_worker_models",] == 1
    assert after["hedgerow_worker_batch_bytes",] == sum(array.nbytes for array in ARRAYS.values())
