"""Checkpoints written by earlier releases must always open and decide as they did. Never regenerate these files."""

import json
from pathlib import Path

import pytest

STORED = Path(__file__).parent / "stored"
DECISIONS = json.loads((STORED / "decisions.json").read_text())


@pytest.mark.parametrize("name", DECISIONS)
def test_a_released_checkpoint_restores_and_infers_the_same_holdings(client, name):
    model, expected = client.restore(STORED / name), DECISIONS[name]
    assert (model.version, model.status()["dataset_count"]) == (expected["version"], 1)
    assert model.infer(**expected["inputs"])[0] == pytest.approx(expected["holdings"], rel=1e-10)
