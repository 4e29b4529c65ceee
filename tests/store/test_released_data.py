"""Results and a state directory that commit 4c24b95 wrote still open, verify and give the same orders."""

import json
import tarfile
from pathlib import Path

import pytest

import hedgerow

ARCHIVE = Path(__file__).parent / "stored/4c24b95.tar.xz"


@pytest.fixture
def expected(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def get_targets(model, arguments):
    return [order["target"] for order in model.hedge(**arguments).fields["orders"]]


@pytest.mark.parametrize("name", ["desk/results", "surplus", "unbounded-wealth", "american", "family"])
def test_released_results_verify_and_give_the_same_orders(client, expected, name):
    assert [check for check in client.verify(name) if not check.passed or "NOT CHECKED" in check.detail] == []
    case = expected["results"][name]
    model = client.restore(f"{name}/policy.safetensors")
    assert get_targets(model, case["hedge"]) == pytest.approx(case["targets"], rel=1e-5)


def test_a_released_state_directory_loads_completely(expected):
    with hedgerow.local("state") as client:
        model, case = client.model("own-paths"), expected["results"]["surplus"]
        assert (client.models(), model.version) == (expected["state"]["models"], expected["state"]["version"])
        assert model.evaluate("train").loss == pytest.approx(expected["state"]["loss"], rel=1e-9)
        assert model.status()["named_versions"] == [{"name": "first", "version": 5}]
        assert get_targets(client.model("surplus"), case["hedge"]) == pytest.approx(case["targets"], rel=1e-5)
