"""Checkpoints record their feature names and schema version, and a mismatch is rejected before any order."""

import copy
import shutil

import pytest

from hedgerow import InvalidInputError
from hedgerow_worker.errors import RequestError
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.learning.config import Config
from hedgerow_worker.pricing.exercise.stopping_problem import list_holder_features
from hedgerow_worker.store.datasets import Dataset
from hedgerow_worker.store.registry import Registry
from hedgerow_worker.store.snapshot import Snapshot
from hedgerow_worker.store.state_directory import StateDirectory
from support import GBM, SHORT_CALL, make_scenario

PARTITIONS = [{"split": "train", "first_path": 0, "paths": 100}]
SCENARIO = {"market": {"dates": 3, "underlyings": [GBM]}, "book": [SHORT_CALL], "observe": ["spot", "time"]}


def get_schema(checkpoint):
    return checkpoint["datasets"][0].get("feature_schema")


def replace_schema(checkpoint, schema):
    checkpoint = copy.deepcopy(checkpoint)
    checkpoint["datasets"][0]["feature_schema"] = schema
    return checkpoint


@pytest.fixture
def model(client):
    model = client.create_model(client.sample(SCENARIO, 2).config)
    model.register_dataset("d", PARTITIONS, study=SCENARIO)
    return model


@pytest.mark.parametrize("file_name", ["model.safetensors", "model.json"])
def test_the_schema_survives_restore_and_registration_stays_idempotent(client, model, tmp_path, file_name):
    model.save(tmp_path / file_name)
    restored = client.restore(tmp_path / file_name)
    assert restored.register_dataset("d", PARTITIONS, study=SCENARIO)["already_registered"]
    assert get_schema(restored.checkpoint()) == {"version": 1, "names": client.sample(SCENARIO, 2).feature_names}


def test_a_checkpoint_without_a_schema_is_accepted(client, model):
    restored = client.restore(replace_schema(model.checkpoint(), None))
    assert restored.register_dataset("d", PARTITIONS, study=SCENARIO)["already_registered"]
    assert restored.simulate("b", "train", dataset_id="d", first_path=0, paths=2)["paths"] == 2


def test_an_unknown_schema_version_is_rejected_on_restore(client, model):
    checkpoint = model.checkpoint()
    with pytest.raises(InvalidInputError, match=r"datasets\[0\]\.feature_schema\.version: is 2, but"):
        client.restore(replace_schema(checkpoint, get_schema(checkpoint) | {"version": 2}))


def test_a_policy_with_reordered_features_gives_no_orders(client):
    settings = {"objective": {"kind": "squared_loss"}, "training": {"updates": 2}, "assessment": {"paths": 200}}
    result = client.run(SCENARIO | settings)
    checkpoint, names = result.model.checkpoint(), result.fields["feature_names"]
    assert get_schema(checkpoint) == {"version": 1, "names": names}
    assert client.restore(checkpoint).hedge(date=0, spot=100).fields["orders"]
    restored = client.restore(replace_schema(checkpoint, {"version": 1, "names": names[::-1]}))
    with pytest.raises(InvalidInputError, match=rf"names\[0\]: is '{names[-1]}' in the checkpoint, .* '{names[0]}'"):
        restored.hedge(date=0, spot=100)


def test_a_holder_with_other_features_gives_no_decision(client):
    put = {"kind": "american", "right": "put", "strike": 100, "quantity": -1}
    study = make_scenario(GBM, book=[put], dates=2) | {"holder": {"method": "longstaff_schwartz"}}
    checkpoint = client.value_exercise(study).holder.checkpoint()
    assert get_schema(checkpoint) == {"version": 1, "names": ["level", "intrinsic value"]}
    assert client.restore(checkpoint).decide_exercise(1, [[120]]).exercise.tolist() == [False]
    restored = client.restore(replace_schema(checkpoint, {"version": 1, "names": ["level"]}))
    with pytest.raises(InvalidInputError, match=r"names\[1\]: is None in the checkpoint, .* 'intrinsic value'"):
        restored.decide_exercise(1, [[120]])


def test_a_holder_of_a_maximum_names_each_column():
    market = {"dates": 2, "underlyings": [GBM | {"name": name} for name in "AB"]}
    option = {"kind": "max", "right": "call", "strike": 100, "quantity": -1, "exercise_dates": [1, 2]}
    names = list_holder_features(Scenario.parse({"market": market, "book": [option]}))
    assert names == ["level", "intrinsic value", "rank statistic 0", "A spot", "B spot"]


def test_the_state_directory_keeps_the_schema_and_loading_builds_no_sampler(tmp_path, monkeypatch):
    dataset = Dataset.from_fields({"dataset_id": "d", "partitions": PARTITIONS, "scenario": SCENARIO})
    config = Config.from_fields(dataset.sampler.build_config_fields())
    Registry(StateDirectory(tmp_path / "live")).create("m", lambda: Snapshot.from_config(config)).register_dataset(
        dataset
    )
    with monkeypatch.context() as patch:
        patch.delattr("hedgerow_worker.store.datasets.Sampler")
        registry = Registry(StateDirectory(shutil.copytree(tmp_path / "live", tmp_path / "copy")))
        loaded = registry.get("m").snapshot.datasets["d"]
    assert list(loaded.feature_schema.names) == dataset.sampler.feature_names
    with pytest.raises(RequestError, match=r"names\[0\]: is 'other' in the checkpoint"):
        loaded.with_feature_names(["other"]).require_compatible(config)
