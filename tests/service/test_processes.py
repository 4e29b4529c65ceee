"""Process startup, shutdown and crash recovery."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml

import hedgerow
from support import CLI_COMMAND, MODELS_ROUTE, ROOT, Service, attach_batch, make_random_problem, wait_until


def has_exited(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def is_listening(pid):
    return any(connection.status == "LISTEN" for connection in psutil.Process(pid).net_connections())


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_worker_outlives_an_interrupted_or_killed_run(tmp_path, signal_number, status):
    with subprocess.Popen([*CLI_COMMAND, "run", "heston-call"], cwd=tmp_path, stderr=subprocess.PIPE) as run:
        assert run.stderr.read(5)
        [worker] = psutil.Process(run.pid).children()
        run.send_signal(signal_number)
        assert b"Traceback" not in run.stderr.read()
        assert run.wait(20) == status
    wait_until(lambda: has_exited(worker), 10)
    assert not list(tmp_path.iterdir())


def test_a_dead_worker_is_reported_and_restarted_and_sigterm_drains(tmp_path):
    config, arrays = make_random_problem(0)
    with Service("--state-dir", tmp_path) as service, hedgerow.connect(service.worker) as client:
        model = attach_batch(client.create_model(config, model_id="kept"), arrays)
        first = model.update("train", expected_version=0, request_id="u")
        job = model.start_training("train", updates=10_000_000)
        service.worker_process.kill()
        status, reply = service.send_http("GET", f"{MODELS_ROUTE}/kept")
        assert (status, reply["error"][:29], reply["retry_safe"]) == (503, "native learner is unavailable", True)
        with pytest.raises(hedgerow.UnavailableError, match="a retry is safe"):
            model.status()
        assert "hedgerow_gateway_worker_up 0.0" in service.get_metrics()
        wait_until(lambda: service.send_http("GET", "/health")[0] == 200)

        assert service.run_operation("update", "kept", batch_id="train", expected_version=0, request_id="u") == first
        wait_until(lambda: service.run_operation("get_job", "kept", job_id=job.id)["progress"]["done"] > 0)
        version = service.run_operation("cancel_job", "kept", job_id=job.id)["version"]
        service.run_operation("update", "kept", batch_id="train", expected_version=version)
        assert "hedgerow_gateway_worker_restarts_total 1.0" in service.get_metrics()
        assert len(list(tmp_path.glob("models/*/*.log"))) == 1

        worker, body = service.worker_process, json.dumps({"batch_id": "train"}).encode()
        in_flight = http.client.HTTPConnection(service.address)
        in_flight.request("POST", f"{MODELS_ROUTE}/kept/evaluate", body[:5], {"Content-Length": str(len(body))})
        service.request_ok("GET", "/health")
        service.process.terminate()
        wait_until(lambda: not is_listening(service.process.pid))
        in_flight.send(body[5:])
        assert json.load(in_flight.getresponse())["version"] == version + 1
        assert service.process.wait(20) == 0
    assert has_exited(worker)
    assert not list(tmp_path.glob("models/*/*.log"))


def test_acknowledged_writes_survive_random_kills():
    command = [sys.executable, "-m", "benchmarks.kills", "--kills", "2", "--seed", "3"]
    assert "nothing was lost" in subprocess.check_output(command, cwd=ROOT, text=True, timeout=300)


def test_servers_listen_on_loopback_and_a_second_worker_cannot_share_a_port(service):
    gateway = psutil.Process(service.process.pid)
    listening = [
        connection
        for process in (gateway, *gateway.children())
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    ]
    assert {connection.laddr.ip.removeprefix("::ffff:") for connection in listening} == {"127.0.0.1"}
    second = subprocess.run(
        [*CLI_COMMAND, "worker", "--ephemeral", "--grpc-port", service.worker.split(":")[1]],
        capture_output=True,
        text=True,
    )
    assert (second.returncode, "is another worker using it" in second.stderr) == (1, True)


def test_deleting_a_model_stops_its_job_and_frees_its_memory_and_its_files(service, client):
    worker, models_path = service.worker_process, Path(service.state_directory.name, "models")
    arrays = {
        "marks": np.ones((3_000_000, 3, 2)),
        "features": np.ones((3_000_000, 2, 2)),
        "payoffs": np.ones(3_000_000),
    }
    model = attach_batch(client.create_model(), arrays)
    job = model.start_training("train", updates=10_000_000, batch_paths=64)
    wait_until(lambda: job.status()["progress"]["done"] > 0)
    rss_with_batch = worker.memory_info().rss
    assert sum(file.stat().st_size for file in models_path.rglob("*")) > 200e6
    model.delete()
    assert not list(models_path.iterdir())
    wait_until(lambda: worker.memory_info().rss < rss_with_batch - 200e6, 10)


def test_the_compose_file_runs_as_two_processes(tmp_path, monkeypatch):
    """Uses the file's commands, environments and health checks, with free loopback ports and local directories."""
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    assert all(port.startswith("127.0.0.1:") for service in services.values() for port in service["ports"])
    assert {service["user"] for service in services.values()} == {"1000"}
    (tmp_path / "tokens").mkdir()
    substitutions = {"0.0.0.0": "127.0.0.1", "50051": "0", "8080": "0", "${HEDGEROW_TOKEN:-}": ""}
    substitutions |= {"${HEDGEROW_INFERENCE_TOKEN:-}": "", "/state/cache": os.environ["HEDGEROW_CACHE_DIR"]}

    def substitute(argument):
        return substitutions.get(argument, f"{tmp_path}{argument}" if argument.startswith("/") else argument)

    def get_launch_settings(name):
        environment = {key: substitute(value) for key, value in services[name]["environment"].items()}
        return [*map(substitute, services[name]["command"].split())], environment

    def run_health_check(name, address):
        _, _, *arguments = services[name]["healthcheck"]["test"]
        arguments = [re.sub(r"127\.0\.0\.1:\d+", address, argument) for argument in arguments]
        return subprocess.run([sys.executable, *arguments], capture_output=True).returncode

    command, environment = get_launch_settings("worker")
    with subprocess.Popen([*CLI_COMMAND, *command], stdout=subprocess.PIPE, env=os.environ | environment) as worker:
        try:
            address = substitutions["worker:50051"] = worker.stdout.readline().split()[-1].decode()
            command, environment = get_launch_settings("gateway")
            with Service(*command[1:], environment=environment) as gateway:
                assert (run_health_check("worker", address), run_health_check("gateway", gateway.address)) == (0, 0)
                token = (tmp_path / "tokens/full").read_text().strip()
                assert gateway.send_http("POST", MODELS_ROUTE)[0] == 401
                assert (
                    gateway.send_http("POST", MODELS_ROUTE, {"model_id": "m"}, {"Authorization": f"Bearer {token}"})[0]
                    == 200
                )
                monkeypatch.setenv("HEDGEROW_TOKEN", token)
                assert hedgerow.connect(address).models() == ["m"]
                assert psutil.Process(gateway.process.pid).children() == []
        finally:
            worker.terminate()
    assert (worker.returncode, (tmp_path / "tokens/full").stat().st_mode & 0o777) == (0, 0o600)
    assert run_health_check("worker", address) == 1
    with pytest.raises(hedgerow.UnavailableError, match="cannot be reached"):
        hedgerow.connect(address)


def test_the_client_installs_alone_and_needs_no_torch(service, tmp_path):
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--target", tmp_path, ROOT / "clients/python"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    assert {path.name for path in tmp_path.iterdir() if "-" not in path.name} == {"bin", "hedgerow", "hedgerow_protos"}
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'numba', 'scipy', 'aiohttp', 'pydantic']))\n"
        "import hedgerow, hedgerow.report\n"
        f"print(hedgerow.__file__, hedgerow.connect({service.worker!r}).price('gbm-call')['book']['numbers']['value'])"
    )
    location, value = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    assert location.startswith(str(tmp_path))
    assert float(value) == pytest.approx(-2.2871506, abs=1e-6)
