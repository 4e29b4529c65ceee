"""Platform behaviour: recovery from a corrupt cache, durable writes on macOS, and serialised Metal calls."""

import fcntl
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hedgerow_worker import metal
from hedgerow_worker.store.model_store import Entry, ModelStore

COMPILED_CALL = """
from hedgerow_worker.compiled import compiled
double = compiled(lambda value: 2 * value)
print(double(49.0), sum(double.stats.cache_hits.values()))
"""


def test_corrupt_compiled_code_is_compiled_again(tmp_path):
    (script := tmp_path / "call.py").write_text(COMPILED_CALL)

    def call_compiled():
        environment = os.environ | {"HEDGEROW_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, script], env=environment, text=True).split()

    assert call_compiled() == ["98.0", "0"]
    for path in filter(os.path.isfile, tmp_path.rglob("cache/**/*")):
        os.truncate(path, path.stat().st_size // 2)
    assert call_compiled() == ["98.0", "0"]
    assert call_compiled() == ["98.0", "1"]


def test_on_macos_every_sync_flushes_the_drives_cache(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: commands.append(command))
    monkeypatch.setattr(os, "fsync", lambda _: pytest.fail("fsync leaves the data in the drive's cache"))
    store = ModelStore(tmp_path)
    store.append_record(file := store.write_dict({"version": 1}), 0, {"version": 2})
    store.commit_entries([Entry("snapshot", "", {}, file)])
    assert commands == [51] * 4  # The file, its log, and the directory after each.
    with store._index() as index:
        assert index.execute("PRAGMA fullfsync").fetchall() == [(1,)]


@pytest.mark.parametrize(("device", "expected_overlap"), [("mps", 1), ("cpu", 2)])
def test_threads_that_use_metal_call_pytorch_one_at_a_time(device, expected_overlap, monkeypatch):
    monkeypatch.setattr(metal, "_is_in_use", threading.Event())
    active, overlaps, barrier = set(), [], threading.Barrier(2)

    def record_overlap(value):
        active.add(threading.get_ident())
        time.sleep(0.02)
        overlaps.append(len(active))
        active.remove(threading.get_ident())
        return value

    def call_pytorch(_):
        with metal.guard_thread():
            metal.register_device(torch.device(device))
            barrier.wait()
            torch.zeros(5).apply_(record_overlap)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(call_pytorch, range(2)))
    assert max(overlaps) == expected_overlap
