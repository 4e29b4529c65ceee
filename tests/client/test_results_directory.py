"""A results directory holds one complete run, no command overwrites its inputs, and `verify` detects edited values."""

import errno
import hashlib
import json
import multiprocessing
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import hedgerow
from hedgerow import cli, outputs
from hedgerow.report import render_report
from hedgerow_protos import checkpoint_file
from study_support import make_small_study
from support import GBM, SHORT_CALL, make_scenario


def make_study(quantity):
    study = make_scenario(
        GBM, book=[SHORT_CALL | {"quantity": quantity}], hedges=[{"kind": "stock", "trading_cost": 0.002}]
    )
    return make_small_study(
        study | {"objective": {"kind": "cvar", "alpha": 0.9}}, 500, 100, updates=20, validation_paths=500
    )


@pytest.fixture(scope="module")
def stored_runs(service, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    with hedgerow.connect(service.worker) as client:
        for quantity in (-1, -1000):
            result = client.run(make_study(quantity))
            result.write(root / str(quantity))
            result.model.delete()
    return root / "-1", root / "-1000"


@pytest.fixture
def directory(stored_runs, tmp_path):
    return Path(shutil.copytree(stored_runs[0], tmp_path / "results"))


@pytest.fixture
def run_command(service, client, monkeypatch, capsys):
    """Run a command in this process, and return its exit status and error output."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["hedgerow", *map(str, arguments), "--server", service.worker])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, capsys.readouterr().err

    return run


def read_files(directory):
    return {path.name: path.read_bytes() if path.is_file() else None for path in directory.iterdir()}


def publish_copy(source, directory):
    with outputs.publish_directory(directory) as staging:
        shutil.copytree(source, staging, dirs_exist_ok=True)


def test_a_rerun_that_fails_changes_nothing(client, directory, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected, result = read_files(directory), client.run(make_study(-1000))
    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        result.write(directory)
    assert read_files(directory) == expected
    monkeypatch.undo()
    result.model.roll_back(result.model.name_version("first") and "first")
    with pytest.raises(hedgerow.StaleVersionError, match="these results are of version 20"):
        result.write(directory)
    assert read_files(directory) == expected


def publish_until_killed(source, directory, rename_count):
    def make_counter(rename):
        def count_rename(*arguments):
            nonlocal rename_count
            if (rename_count := rename_count - 1) < 0:
                os._exit(1)
            rename(*arguments)

        return count_rename

    os.rename, os.replace = make_counter(os.rename), make_counter(os.replace)
    publish_copy(source, directory)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("rename_count", range(7))
def test_a_writer_killed_at_any_step_leaves_one_complete_run(stored_runs, directory, rename_count):
    (directory / "orders.csv").write_text("the user's")
    writer = multiprocessing.get_context("fork").Process(
        target=publish_until_killed, args=(stored_runs[1], directory, rename_count)
    )
    writer.start()
    writer.join()
    assert writer.exitcode == 1
    with outputs.lock_for_reading(directory):
        assert read_files(stored_runs[rename_count > 0]).items() <= read_files(directory).items()
    publish_copy(stored_runs[0], directory)
    assert read_files(directory) == read_files(stored_runs[0]) | {"orders.csv": b"the user's"}


def test_concurrent_writers_never_expose_files_of_two_runs(stored_runs, directory):
    versions = [read_files(source) for source in stored_runs]
    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(publish_copy, source, directory) for source in stored_runs * 15]
        while not all(writer.done() for writer in writers):
            with outputs.lock_for_reading(directory):
                assert {name: content for name, content in read_files(directory).items() if content} in versions
    assert [writer.exception() for writer in writers] == [None] * 30
    assert read_files(directory) in versions


def test_every_reader_rejects_another_runs_policy(client, run_command, stored_runs, directory):
    policy = shutil.copy(stored_runs[1] / "policy.safetensors", directory)
    for arguments in (
        ["hedge", directory, "--date", 0, "--spot", 100],
        ["hedge", policy, "--date", 0, "--spot", 100],
        ["quote", directory],
        ["ledger", directory, directory / "new.csv"],
        ["export", directory, directory / "new.onnx"],
        ["run", "gbm-call", "--start-from", directory, "--out", directory],
    ):
        status, error = run_command(*arguments)
        assert (status, "is not the policy that manifest.json records" in error) == (2, True), arguments
    with pytest.raises(hedgerow.InvalidInputError, match="is not the policy"):
        client.restore(policy)


def test_no_command_overwrites_its_inputs(run_command, directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("positions.csv", "episodes.csv", "paths.npz", "market.toml"):
        Path(name).write_text("an input")
    Path("link.csv").symlink_to("positions.csv")
    Path("study.toml").write_text('files = { scenarios = "paths.npz" }')
    manifest = json.loads((directory / "manifest.json").read_text())
    (directory / "manifest.json").write_text(json.dumps(manifest | {"files": {"positions": "../positions.csv"}}))
    expected = read_files(tmp_path), read_files(directory)
    for arguments in (
        ["export", directory, "results/policy.safetensors"],
        ["export", directory / "policy.safetensors", "results/../results/manifest.json"],
        ["ledger", directory, "results/ledger.parquet"],
        ["ledger", directory, "link.csv"],
        ["hedge", directory, "--out", "positions.csv"],
        ["hedge", directory, "--prices", "episodes.csv", "--out", tmp_path / "episodes.csv"],
        ["run", "study.toml", "--out", "."],
        ["backtest", "gbm-call", "--prices", "episodes.csv", "--out", "."],
        ["calibrate", "--prices", "market.toml", "--out", "."],
    ):
        status, error = run_command(*arguments)
        assert (status, "would overwrite the input" in error) == (2, True), arguments
    assert "holds the results of `hedgerow run`" in run_command("exercise", "bermudan-put", "--out", directory)[1]
    assert (read_files(tmp_path), read_files(directory)) == expected


def rewrite_with_digests(directory, files):
    manifest = json.loads((directory / "manifest.json").read_text())
    for name, text in files.items():
        (directory / name).write_text(text)
        manifest["output_sha256"][name] = hashlib.sha256(text.encode()).hexdigest()
    (directory / "manifest.json").write_text(json.dumps(manifest))


def list_failures(client, directory):
    return [check.name for check in client.verify(directory) if not check.passed]


EDITS = {
    "difference": lambda result, delta: delta["risk"].update(difference=-1, low=-1.1, high=-0.9),
    "interval": lambda result, delta: delta["cvar"].update(high=delta["cvar"]["difference"]),
    "inflated error": lambda result, delta: delta["risk"].update(value=9, standard_error=1000),
    "removed baseline": lambda result, delta: result["comparison"]["strategies"].remove(delta),
    "removed stress": lambda result, delta: result["variations"].pop(),
    "removed warning": lambda result, delta: result["comparison"]["warnings"].clear(),
    "path count": lambda result, delta: result["comparison"].update(paths=500_000),
    "costs": lambda result, delta: result["study"]["hedges"][0].update(trading_cost=0.02),
    "updates": lambda result, delta: result["trainings"][0].update(updates=3000),
}


@pytest.mark.parametrize("edit", EDITS)
def test_verify_recomputes_each_value_of_a_consistently_edited_run(client, directory, edit):
    result = json.loads((directory / "result.json").read_text())
    if edit == "removed warning":
        study = make_study(-1)
        client.run(study | {"assessment": {"paths": 100}}).write(directory)
        result = json.loads((directory / "result.json").read_text())
    EDITS[edit](result, result["comparison"]["strategies"][2])
    html = render_report(result["comparison"], result, with_plots=False)
    rewrite_with_digests(directory, {"result.json": json.dumps(result), "report.html": html})
    assert list_failures(client, directory) == ["figures"]


def test_verify_detects_an_edited_report(client, directory):
    assert list_failures(client, directory) == []
    html = (directory / "report.html").read_text()
    rewrite_with_digests(directory, {"report.html": html.replace('id="price">', 'id="price">1')})
    assert list_failures(client, directory) == ["the report's text"]


def test_verify_compares_the_stored_weights_after_training_again(client, directory):
    assert all(check.passed for check in client.verify(directory, retrain=True))
    checkpoint = checkpoint_file.load(policy_path := directory / "policy.safetensors")
    checkpoint["parameters"][0]["values"] = -checkpoint["parameters"][0]["values"]
    checkpoint_file.save(checkpoint, policy_path)
    manifest = json.loads((directory / "manifest.json").read_text())
    manifest["output_sha256"][policy_path.name] = hashlib.sha256(policy_path.read_bytes()).hexdigest()
    (directory / "manifest.json").write_text(json.dumps(manifest))
    assert [check.name for check in client.verify(directory, retrain=True) if not check.passed] == [
        "the policy's weights"
    ]


def test_a_new_result_removes_the_optional_files_of_the_previous_one(tmp_path):
    (tmp_path / "holder.safetensors").touch()
    with outputs.publish_directory(tmp_path, ["holder.safetensors"]) as staging:
        (staging / "result.json").write_text("{}")
    assert read_files(tmp_path) == {"result.json": b"{}"}
