"""Built-in studies give the samples, features, prices and Greeks that `tests/pinning.py` recorded."""

import json
from pathlib import Path

import pytest

from pinning import compute_model_outputs, list_changes

EXPECTED = json.loads(Path(__file__).with_name("pinned_outputs.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_built_in_study_keeps_its_outputs(client, name):
    # The tolerance allows for rounding differences between processors.
    assert list(list_changes(EXPECTED[name], compute_model_outputs(client, name), tolerance=1e-7)) == []
