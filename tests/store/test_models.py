"""Versions, partitions, jobs and checkpoints, through the Python client."""

import copy
import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hedgerow
from hedgerow import InvalidInputError
from support import GBM, OBJECTIVES, attach_batch, flatten_parameters, make_random_problem, make_scenario, wait_until

PARTITIONS = [
    {"split": split, "first_path": 100 * index, "paths": 100}
    for index, split in enumerate(("train", "validation", "test"))
]
LSTM = {"shared_lstm_reset": {"dropout_probability": 0.5, "dropout_seed": 3}, "small_trade_gate": {"sharpness": 20}}
CONFIG, ARRAYS = make_random_problem(0)


@pytest.fixture
def model(client):
    model = client.create_model(CONFIG)
    model.register_dataset("d", PARTITIONS)
    for partition in PARTITIONS:
        model.upload(
            partition["split"], partition["split"], dataset_id="d", first_path=partition["first_path"], **ARRAYS
        )
    return model


def get_state(model):
    checkpoint = model.checkpoint()
    return model.status(), [
        flatten_parameters(checkpoint, part).tobytes() for part in ("values", "first_moment", "second_moment")
    ]


def replace_element(name, index, value):
    array = ARRAYS[name].copy()
    array[index] = value
    return {name: array}


def upload_batch(model, first_path=0, split="train", **changes):
    return model.upload("new", split, dataset_id="d", first_path=first_path, **ARRAYS | changes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda m: upload_batch(m, **replace_element("marks", (3, 2, 1), np.nan)),
            r"batch.marks\[3, 2, 1\]: must be finite",
        ),
        (
            lambda m: upload_batch(m, **replace_element("marks", (5, 0, 0), -1)),
            r"batch.marks\[5, 0, 0\]: must not be negative",
        ),
        (
            lambda m: upload_batch(m, **replace_element("features", (0, 1, 2), np.inf)),
            r"batch.features\[0, 1, 2\]: must be finite",
        ),
        (
            lambda m: upload_batch(m, payoffs=np.ma.masked_greater(ARRAYS["payoffs"], 0.5)),
            r"batch.payoffs\[\d+\]: must be finite",
        ),
        (
            lambda m: upload_batch(m, marks=ARRAYS["marks"].transpose(0, 2, 1)),
            r"batch.marks: must have shape \[37, 5, 2\], not \[37, 2, 5\]",
        ),
        (lambda m: upload_batch(m, features=None), "batch.features: is required"),
        (lambda m: upload_batch(m, marks=ARRAYS["marks"].astype(str)), "batch.marks: invalid type"),
        (lambda m: upload_batch(m, cash_incme=0), "batch.cash_incme: unknown field; did you mean 'cash_income'"),
        (lambda m: upload_batch(m, tradable=np.full((37, 4, 2), 0.5)), r"batch.tradable\[0, 0, 0\]: must be 0 or 1"),
        (
            lambda m: upload_batch(m, exercise={"settlement_step": [5] * 37, "settlement_amounts": [0] * 37}),
            "from 0 to 4",
        ),
        (
            lambda m: upload_batch(m, first_path=80),
            r"first_path: the train range \[80, 117\) is not within one train partition",
        ),
        (lambda m: upload_batch(m, first_path=0, split="test"), "not within one test partition"),
        (
            lambda m: m.register_dataset("e", [PARTITIONS[0], PARTITIONS[1] | {"first_path": 99}]),
            r"partitions\[1\]: .* overlaps",
        ),
        (lambda m: m.register_dataset("d", PARTITIONS[:2]), "dataset_id: 'd' is already registered differently"),
        (lambda m: m.update("validation"), "batch_id: must name a train batch"),
        (lambda m: m.train("test"), "batch_id: must name a train batch"),
        (lambda m: m.train("train", validation_batch_id="test"), "validation_batch_id: must name a validation batch"),
        (lambda m: m.train("train", updates=0), "updates: must be greater than or equal to 1"),
        (lambda m: m.train("train", update=5), "update: unknown field; did you mean 'updates'"),
        (lambda m: m.infer(4, [0, 0, 0], [0, 0]), "step: must be from 0 to 3"),
        (lambda m: m.infer(0, [[0, np.nan, 0]], [[0, 0]]), r"features\[0, 1\]: must be finite"),
        (lambda m: m.infer(0, [0, 0, 0], [0, 0], wealth=1), "wealth: must be left out"),
        (lambda m: m.evaluate("test", holdings={"policy": np.zeros((37, 4, 2))}), r"strategies\[0\].name"),
        (
            lambda m: m.evaluate("test", holdings={"mine": np.zeros((37, 5, 2))}),
            r"strategies\[0\].holdings: must have shape",
        ),
    ],
)
def test_bad_input_names_its_field_and_changes_nothing(model, call, message):
    before = get_state(model)
    with pytest.raises(InvalidInputError, match=message):
        call(model)
    assert get_state(model) == before


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"trading_cost": [0, 0]}, "config.trading_cost: unknown field; did you mean 'trading_costs'"),
        ({"policy": {"adam": {"beta": 1}}}, "config.policy.adam.beta: unknown field"),
        ({"objective": {"kind": "squared_loss", "alpha": 0.5}}, "config.objective.alpha: unknown field"),
        ({"objective": {"kind": "cvar"}}, "config.objective.alpha: is required"),
        ({"objective": {"kind": "cvar", "alpha": 95}}, "config.objective.alpha: must be less than 1, not 95"),
        ({"trading_costs": [0.1]}, "config.trading_costs: must have 2 values"),
        ({"trading_costs": []}, "config.trading_costs: must not be empty"),
        ({"trading_costs": [0, -1]}, r"config.trading_costs\[1\]: must be greater than or equal to 0"),
        ({"learning_rate": 0}, "config.learning_rate: must be greater than 0"),
        ({"premium": float("nan")}, "config.premium: must be a finite number"),
        ({"policy": {"time_steps": 0}}, "config.policy.time_steps: must be greater"),
    ],
)
def test_a_bad_configuration_names_its_field(client, config, message):
    with pytest.raises(InvalidInputError, match=message):
        client.create_model(config)
    assert client.models() == []


def test_a_request_that_exceeds_memory_is_rejected_quickly(client):
    with pytest.raises(hedgerow.HedgerowError, match=r"config\.policy: needs .* GiB of memory"):
        client.create_model({"policy": {"time_steps": 100_000, "hidden_width": 4096}})
    with pytest.raises(hedgerow.HedgerowError, match=r"paths: needs .* GiB of memory"):
        client.sample(make_scenario(GBM), 10**13)


def test_fit_errors_index_the_callers_arrays_and_leave_no_model(client):
    for path in (0, 17, 36):
        with pytest.raises(InvalidInputError, match=rf"^marks\[{path}, 1, 0\]: must be finite"):
            client.fit(**ARRAYS | replace_element("marks", (path, 1, 0), np.nan), validation_share=0.5)
    with pytest.raises(InvalidInputError, match=r"payoffs: must have shape \[37\], not \[37, 1\]"):
        client.fit(**ARRAYS | {"payoffs": ARRAYS["payoffs"][:, None]})
    with pytest.raises(InvalidInputError, match="features: must have 4 dates"):
        client.fit(**ARRAYS | {"features": ARRAYS["marks"]})
    assert client.models() == []


def test_an_overflow_fails_the_update_and_changes_nothing(model):
    upload_batch(model, payoffs=np.full(37, 1e200))
    before = get_state(model)
    for call in (model.update, model.train, model.evaluate):
        with pytest.raises(hedgerow.HedgerowError, match="not finite"):
            call("new")
    assert get_state(model) == before


@pytest.mark.parametrize("precision", ["f32", "f64"])
@pytest.mark.parametrize(("engine", "policy"), [("volt_time_mlp", {}), ("volt_shared_lstm_reset", LSTM)])
def test_train_equals_single_updates_and_a_restored_model_continues_bit_for_bit(
    client, tmp_path, engine, policy, precision
):
    config, arrays = make_random_problem(1, paths=300, **policy)
    config |= {"policy_engine": engine, "precision": precision, "objective": OBJECTIVES[2]}
    uninterrupted, stepwise = (attach_batch(client.create_model(config), arrays) for _ in range(2))
    assert uninterrupted.train("train", updates=25)["version"] == 25
    for version in range(25):
        if version in (8, 16):
            stepwise.save(file := tmp_path / ("a.json" if version == 8 else "a.safetensors"))
            stepwise = attach_batch(client.restore(file), arrays)
        stepwise.update("train", expected_version=version)
    assert get_state(uninterrupted)[1] == get_state(stepwise)[1]
    assert (
        uninterrupted.checkpoint()["parameters"][0]["adam_steps"]
        == stepwise.checkpoint()["parameters"][0]["adam_steps"]
    )


def test_each_tensor_keeps_its_own_adam_step_and_the_gate_threshold_stays_positive(client):
    config, arrays = make_random_problem(1, **LSTM)
    source = attach_batch(client.create_model(config | {"policy_engine": "volt_shared_lstm_reset"}), arrays)
    source.train("train", updates=9)
    checkpoint = source.checkpoint()
    checkpoint["parameters"][0]["adam_steps"] = [1]
    checkpoint["parameters"][12] |= {"first_moment": np.array([[1e3]]), "second_moment": np.array([[1.0]])}
    edited = attach_batch(client.restore(checkpoint), arrays)
    start = checkpoint["parameters"][0]["values"]
    edited.update("train")
    first, *_, threshold = edited.checkpoint()["parameters"]
    expected = 0.001 * first["first_moment"] / (1 - 0.9**2) / ((first["second_moment"] / (1 - 0.999**2)) ** 0.5 + 1e-8)
    np.testing.assert_allclose(start - first["values"], expected, atol=1e-15)
    assert (first["adam_steps"], threshold["adam_steps"], threshold["values"]) == ([2], [10], 0)


def test_a_corrupt_or_foreign_checkpoint_is_rejected(client, model, tmp_path):
    model.save(file := tmp_path / "policy.safetensors")
    original = file.read_bytes()
    for content, message in (
        (original[:-9], "is not a whole Hedgerow checkpoint"),
        (original[:-1] + bytes([original[-1] ^ 1]), "do not match their checksum"),
        (original.replace(b'format_version\\":1', b'format_version\\":9'), "format version 9"),
        (b"\x80\x04pickle", "is not a whole Hedgerow checkpoint"),
    ):
        file.write_bytes(content)
        with pytest.raises(InvalidInputError, match=message):
            client.restore(file)
    assert client.models() == [model.id]


def test_of_eight_racing_actors_each_version_has_one_winner_and_the_order_replays(client):
    batches = [make_random_problem(actor)[1] for actor in range(8)]
    raced, replayed, winners = client.create_model(CONFIG), client.create_model(CONFIG), []

    def run_actor(actor):
        attach_batch(raced, batches[actor], str(actor))
        version = 0
        for _ in range(40):
            try:
                winners.append((version := raced.update(str(actor), expected_version=version)["version"], actor))
            except hedgerow.StaleVersionError as stale:
                assert stale.current_version > version  # noqa: PT017
                version = stale.current_version

    with ThreadPoolExecutor(8) as actors:
        list(actors.map(run_actor, range(8)))
    assert [version for version, _ in sorted(winners)] == list(range(1, raced.version + 1))
    assert len(winners) < 320
    for _, actor in sorted(winners):
        attach_batch(replayed, batches[actor], str(actor)).update(str(actor))
    assert get_state(raced)[1] == get_state(replayed)[1]


def test_retries_are_safe(client, model):
    with ThreadPoolExecutor(4) as callers:
        replies = list(callers.map(lambda _: model.update("train", expected_version=0, request_id="u"), range(4)))
    jobs = [model.train("train", expected_version=1, updates=5, request_id="t") for _ in range(2)]
    assert replies == [replies[0]] * 4
    assert jobs[0] == jobs[1]
    assert model.version == 6
    with pytest.raises(InvalidInputError, match="request_id: 'u' was already used"):
        model.update("train", request_id="u")
    assert client.create_model(request_id=model.id).id == client.create_model(request_id=model.id).id

    client.create_model(model_id="gone", request_id=f"{model.id} gone").delete()
    client.create_model({"seed": 9}, model_id="gone")
    with pytest.raises(InvalidInputError, match="has since been deleted"):
        client.create_model(model_id="gone", request_id=f"{model.id} gone")

    first = upload_batch(model)
    assert upload_batch(model) == first
    assert first["batch_sha256"] == hashlib.sha256(b"".join(array.tobytes() for array in ARRAYS.values())).hexdigest()
    with pytest.raises(InvalidInputError, match="other content"):
        upload_batch(model, **replace_element("payoffs", 0, 9))


def test_reads_answer_during_a_job_which_commits_once_when_cancelled(model):
    before = model.infer(0, [1, 2, 3], [0, 0])
    job = model.start_training("train", updates=10_000_000)
    wait_until(lambda: job.status()["progress"]["done"] > 0)
    assert (model.version, job.status()["state"], model.evaluate("test").version) == (0, "running", 0)
    np.testing.assert_array_equal(model.infer(0, [1, 2, 3], [0, 0]), before)
    with pytest.raises(hedgerow.HedgerowError, match=f"job {job.id} is running"):
        model.start_training("train")
    ended = job.cancel()
    assert ended["state"] == "cancelled"
    assert 0 < ended["version"] == ended["training"]["updates"] == model.version
    assert job.cancel() == job.wait() == ended


def test_a_job_keeps_the_best_weights_on_validation(model):
    model.upload("other", "validation", dataset_id="d", first_path=150, **make_random_problem(9)[1])
    training = model.train("train", validation_batch_id="other", updates=2000)["training"]
    best = min(training["curve"], key=lambda point: point["validation_loss"])
    assert 0 < best["updates"] == training["best_update"] < 2000 == model.version
    assert model.evaluate("other").loss == training["validation_loss"] == best["validation_loss"]
    assert model.checkpoint()["parameters"][0]["adam_steps"] == [best["updates"]] * 4


def test_a_restored_dataset_simulates_new_paths_from_its_scenario(client):
    study = make_scenario(GBM, rate=0.03)
    sample = client.sample(study, 500, seed=4, first_path=2**50)
    model = client.create_model(sample.config | {"policy_engine": "auto", "premium": 1.65})
    partitions = [
        {"split": "train", "first_path": 0, "paths": 2**50},
        {"split": "test", "first_path": 2**50, "paths": 500},
    ]
    with pytest.raises(InvalidInputError, match="needs a model whose cash_growth"):
        model.register_dataset("d", partitions, study=make_scenario(GBM))
    model.register_dataset("d", partitions, study=study, seed=4)
    model = client.restore(model.checkpoint())
    model.simulate("test", "test", dataset_id="d", first_path=2**50, paths=500)
    untrained = model.evaluate("test").loss
    model.train(dataset_id="d", updates=300, passes=1)
    assert model.evaluate("test").loss < 0.1 * untrained
    np.testing.assert_allclose(model.evaluate("test").pnl, model.assess(**sample.arrays).pnl, atol=1e-12)


def test_large_arrays_round_trip_and_a_configured_row_limit_is_enforced(client):
    config, arrays = make_random_problem(0, paths=200_000)
    model = attach_batch(client.create_model(config), arrays | {"marks": np.asfortranarray(arrays["marks"])})
    holdings = model.evaluate("train", retain_holdings=True).holdings
    features = np.tile(arrays["features"][:, 0], (9, 1))
    np.testing.assert_allclose(
        model.infer(0, features, np.zeros((len(features), 2)))[-200_000:], holdings[:, 0], atol=1e-12
    )
    assert "max_batch_rows" not in model.config["policy"] | model.config["budget"]

    limited = copy.deepcopy(config)
    limited["policy"]["max_batch_rows"] = 36
    with pytest.raises(InvalidInputError, match=r"37 paths exceed policy\.max_batch_rows"):
        attach_batch(client.create_model(limited), ARRAYS)


def test_a_comparison_warns_of_few_tail_paths_training_paths_and_drift(client, model):
    warnings = model.evaluate("train", compare=True, level=0.99).comparison.fields["warnings"]
    assert ["training may have seen" in warnings[0], "Only 0.37 paths" in warnings[1]] == [True, True]
    sample = client.sample(make_scenario(GBM | {"drift": 0.9}, observe=["spot"]), 5000)
    with pytest.warns(match="let a policy speculate"):
        model = client.fit(**sample.arrays, updates=100)
    path_warning, policy_warning = model.assess(**sample.arrays).comparison.fields["warnings"]
    assert "let a policy speculate" in path_warning
    assert "have a drift" in policy_warning
