import os
import subprocess
import sys

import pytest

import hedgerow
from support import ROOT, Service

# These must be set before the worker's modules are imported, here or in any child process.
os.environ.setdefault("HEDGEROW_CACHE_DIR", str(ROOT / ".cache"))
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """A real gateway and worker on loopback, with the example plug-in installed."""
    site = tmp_path_factory.mktemp("site")
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--target", site, ROOT / "examples/plugin"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    python_path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    with Service("--log-level", "warning", environment={"PYTHONPATH": python_path}) as instance:
        yield instance


@pytest.fixture
def client(service):
    """A client of `service`. All models are deleted after the test."""
    with hedgerow.connect(service.worker) as instance:
        yield instance
        for model_id in instance.models():
            instance.model(model_id).delete()


@pytest.fixture
def http(service, client):
    """`service` for HTTP requests. It depends on `client` so that models are deleted after the test."""
    return service
