"""Recovery from a state directory. A copy of one that is in use is what a killed worker would leave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from hedgerow_worker import memory
from hedgerow_worker.errors import RequestError
from hedgerow_worker.learning.config import Config
from hedgerow_worker.store import journal, named_versions, queries, study_results, training_jobs
from hedgerow_worker.store.batches import Placement
from hedgerow_worker.store.datasets import Dataset
from hedgerow_worker.store.model import UpdateRequest
from hedgerow_worker.store.registry import Registry
from hedgerow_worker.store.snapshot import Snapshot
from hedgerow_worker.store.state_directory import StateDirectory
from support import flatten_parameters, make_random_problem, wait_until

STORED = Path(__file__).parent / "stored"
CONFIG, ARRAYS = make_random_problem(0)


def make_snapshot():
    return Snapshot.from_config(Config.from_fields(CONFIG))


def upload_batch(model, batch_id, arrays=ARRAYS):
    model.register_dataset(
        Dataset.from_fields({"dataset_id": "d", "partitions": [{"split": "train", "first_path": 0, "paths": 99}]})
    )
    placement = Placement(batch_id=batch_id, split="train", dataset_id="d", first_path=0, paths=37)
    model.upload_batch(placement, lambda: (arrays, lambda: "digest"), None)


def apply_update(model, version=None):
    version = model.snapshot.version if version is None else version
    return model.apply_update(
        UpdateRequest(batch_id="b", expected_version=version, request_id=str(version)), lambda: True
    )


def get_state(model):
    return model.get_status(), [
        flatten_parameters(model.snapshot.to_checkpoint(), part).tobytes() for part in ("values", "second_moment")
    ]


@pytest.fixture
def registry(tmp_path):
    """The model "m" has a snapshot at version 2, which is also named, and three updates in its log."""
    registry = Registry(StateDirectory(tmp_path / "live"))
    registry.create("other", make_snapshot)
    model = registry.create("m", make_snapshot, "made", "like this")
    upload_batch(model, "b")
    upload_batch(model, "spare", make_random_problem(1, extras=("exercise", "tradable"))[1])
    for version in range(5):
        apply_update(model)
        if version == 1:
            named_versions.name_version(model, named_versions.NameRequest(name="early", expected_version=2))
    return registry


@pytest.fixture
def copy_store(registry, tmp_path):
    """A function that copies the state directory and returns the directory of the model "m" in the copy."""
    return lambda: shutil.copytree(tmp_path / "live", tmp_path / "left") / "models" / b"m".hex()


def reopen_registry(directory):
    return Registry(StateDirectory(directory.parent.parent))


def flip_bit(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def test_recovery_restores_all_state_and_discards_torn_lines_and_orphan_files(registry, copy_store):
    study_results.save_study_result(
        model := registry.get("m"), result := {"study": {"name": "s"}, "pnl": [ARRAYS["payoffs"]]}
    )
    directory = copy_store()
    [log] = directory.glob("*.log")
    log.write_bytes(log.read_bytes() + b"0123abcd " + b"x" * 2000)
    (stray := directory / ("a" * 32)).touch()
    reopened = reopen_registry(directory)
    recovered = reopened.get("m")
    assert (get_state(recovered), list(recovered.history), stray.exists()) == (
        get_state(model),
        list(model.history),
        False,
    )
    assert [apply_update(recovered, version) for version in range(5)] == [
        apply_update(model, version) for version in range(5)
    ]
    np.testing.assert_equal(study_results.load_study_result(recovered), result)
    np.testing.assert_equal(recovered.get_batch("spare").to_dict(), model.get_batch("spare").to_dict())
    assert reopened.create(None, make_snapshot, "made", "like this") is recovered
    for each in (model, recovered):
        apply_update(each)
    assert get_state(
        reopen_registry(shutil.copytree(directory.parents[1], directory.parents[2] / "third") / "models/x").get("m")
    ) == get_state(model)


def test_a_replay_with_different_rounding_gets_a_new_version(registry, copy_store, monkeypatch):
    apply_exact = Snapshot.apply_update

    def update_with_rounding(snapshot, batch):
        after, metrics = apply_exact(snapshot, batch)
        after.train_state.weights[0] = np.nextafter(float(after.train_state.weights[0]), 9)
        return after, metrics

    monkeypatch.setattr(Snapshot, "apply_update", update_with_rounding)
    directory = copy_store()
    assert (registry.get("m").snapshot.version, reopen_registry(directory).get("m").snapshot.version) == (5, 6)
    assert not list(directory.glob("*.log"))


def test_no_version_number_is_reused_after_a_power_failure(copy_store, monkeypatch):
    [log] = (directory := copy_store()).glob("*.log")
    log.write_bytes(log.read_bytes().splitlines(keepends=True)[0] + b"\0\0\0\n")
    monkeypatch.setattr(journal, "BOOT_TIME", journal.BOOT_TIME + 600)
    reopened = reopen_registry(directory)
    assert [reopened.get(name).snapshot.version for name in ("m", "other")] == [2 + journal.MAX_LOG_RECORDS + 1, 0]


def test_loading_is_retried_after_insufficient_memory(registry, copy_store, monkeypatch):
    reopened = reopen_registry(copy_store())
    with monkeypatch.context() as patch:
        patch.setattr(memory, "_MAX_UNCHECKED_BYTES", 0)
        patch.setattr(memory.budget, "limit", 0)
        with pytest.raises(RequestError, match=r"cannot be loaded: .* --max-memory"):
            reopened.get("m")
    assert get_state(reopened.get("m")) == get_state(registry.get("m"))


def test_a_log_is_bounded(registry, copy_store, monkeypatch):
    monkeypatch.setattr(journal, "MAX_LOG_RECORDS", 3)
    apply_update(registry.get("m"))
    assert not list((directory := copy_store()).glob("*.log"))
    assert get_state(reopen_registry(directory).get("m")) == get_state(registry.get("m"))


def test_an_interrupted_job_resumes_to_the_same_weights_though_its_batch_was_dropped(registry, copy_store, monkeypatch):
    model, request = registry.get("m"), training_jobs.TrainRequest(batch_id="b", expected_version=5, updates=40)
    with monkeypatch.context() as patch:
        patch.setattr("hedgerow_worker.store.jobs.scheduler.slots", 0)
        job = training_jobs.start_job(model, request, True, lambda: True)
        model.drop_batch("b")
        directory = copy_store()
    recovered = reopen_registry(directory).get("m")
    wait_until(lambda: job.ended.is_set() and recovered.get_job(job.id).ended.is_set())
    assert (recovered.get_job(job.id).get_status()["version"], get_state(recovered)) == (45, get_state(model))
    assert len(list(directory.glob("*.safetensors"))) == 3  # The snapshot, the named version and the spare batch.


@pytest.mark.parametrize("target", ["snapshot", "log", "index", "entry", "used batch"])
def test_a_corrupt_file_is_reported_and_affects_no_other_model(registry, copy_store, target):
    directory, stored = copy_store(), registry.get("m").journal.store
    files = {entry.name or entry.kind: directory / entry.file for entry in stored.read_entries() if entry.file}
    index = directory / "index.sqlite"
    path, position = {
        "snapshot": (files["snapshot"], files["snapshot"].read_bytes().index(b"0.3") + 2),
        "log": (next(directory.glob("*.log")), 50),
        "index": (index, 3),
        "entry": (index, index.read_bytes().index(b"like this")),
        "used batch": (files["b"], -1),
    }[target]
    flip_bit(path, position)
    reopened = reopen_registry(directory)
    with pytest.raises(RequestError, match=f"is stored but cannot be loaded: .*{path.name} is damaged"):
        reopened.get("m")
    with pytest.raises(RequestError, match="already exists"):
        reopened.create("m", make_snapshot)
    assert get_state(reopened.get("other")) == get_state(registry.get("other"))
    reopened.delete("m")
    assert [path.name for path in directory.parent.iterdir()] == [b"other".hex()]


def test_a_corrupt_batch_or_named_version_leaves_its_model_serving(registry, copy_store):
    directory = copy_store()
    for entry in registry.get("m").journal.store.read_entries():
        if entry.name in ("spare", "early"):
            (directory / entry.file).write_bytes(b"half")
    recovered = reopen_registry(directory).get("m")
    assert get_state(recovered)[1] == get_state(registry.get("m"))[1]
    for use in (lambda: recovered.get_batch("spare"), lambda: recovered.get_snapshot("early")):
        with pytest.raises(RequestError, match=r"is stored but cannot be loaded: .* is damaged"):
            use()
    upload_batch(recovered, "spare")
    assert recovered.get_batch("spare").batch.paths == 37


def test_a_locked_directory_or_a_later_format_is_rejected(registry, tmp_path):
    with pytest.raises(OSError, match="another worker is using the state directory"):
        StateDirectory(tmp_path / "live")
    (tmp_path / "format").write_text("3\n")
    with pytest.raises(OSError, match="reads formats up to 2"):
        StateDirectory(tmp_path)


def test_a_released_state_directory_is_migrated_completely(tmp_path):
    """The first release wrote these files. Never regenerate them."""
    root, expected = (
        shutil.copytree(STORED / "v1-state", tmp_path / "a"),
        json.loads((STORED / "v1-state.json").read_text()),
    )
    (root / "models" / f"{b'damaged'.hex()}.safetensors").write_bytes(b"half")
    (root / "models" / "backup.safetensors").touch()
    (root / "models" / b"desk".hex()).mkdir()  # As a killed migration leaves it.
    for registry in (Registry(StateDirectory(root)), Registry(StateDirectory(shutil.copytree(root, tmp_path / "b")))):
        assert registry.list_ids() == ["Desk", "damaged", "desk"]
        for name, case in expected.items():
            model, inputs = registry.get(name), {key: np.array(value) for key, value in case["inputs"].items()}
            version, results = queries.infer(model, int(inputs.pop("step")), 1, None, inputs)
            assert (version, model.get_status()["dataset_count"]) == (case["version"], 1)
            assert results["holdings"][0] == pytest.approx(case["holdings"], rel=1e-10)
            assert flatten_parameters(model.snapshot.to_checkpoint(), "second_moment").sum() == pytest.approx(
                case["second_moment_sum"]
            )
        with pytest.raises(RequestError, match="is not a whole Hedgerow checkpoint"):
            registry.get("damaged")
    assert (root / "models" / "backup.safetensors").exists()
