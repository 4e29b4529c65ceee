"""The `/v2/native/models` API, checked against reference values from the original service."""

import gzip
import hashlib
import http.client as http_client
import json
import math

import numpy as np
import pytest

import two_day_market as market
from support import GBM, MODELS_ROUTE, make_random_problem, make_scenario, wait_until
from two_day_http import INFER_REQUEST, create_two_day_model, make_batch

TOLERANCE = {"rel": 1e-12, "abs": 1e-12}
DEFAULT_CONFIG = {
    "target": "cpu",
    "precision": "f64",
    "policy_engine": "volt_time_mlp",
    "seed": 23,
    "learning_rate": 0.001,
    "premium": 0.0,
    "objective": {"kind": "squared_loss"},
    "trading_costs": [0, 0],
    "liquidation_costs": [0, 0],
    "cash_growth": [1, 1],
    "income_growth": [1, 1, 1, 1],
    "budget": {
        "compute_bytes": 2**28,
        "host_working_bytes": 2**28,
        "compute_reserve_bytes": 2**25,
        "headroom_percent": 20,
    },
    "provenance_budget_bytes": 2**20,
    "policy": {
        "time_steps": 2,
        "feature_count": 2,
        "hedge_count": 2,
        "include_previous_holdings": True,
        "hidden_width": 8,
        "batch_norm": {"enabled": False, "epsilon": 1e-5, "momentum": 0.1},
        "adam": {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8},
        "feature_affine": None,
        "action_scales": None,
        "previous_holding_scales": None,
    },
}


def test_the_default_model_matches_reference_values(http):
    created = http.post_model()
    assert created.pop("model_id") == "m"
    assert created == http.request_ok("GET", f"{MODELS_ROUTE}/m") == http.run_operation("status", ignored=1)
    assert created == {
        "schema": "volt.native_learner.v2",
        "backend": "burn",
        "policy_engine": "volt_time_mlp",
        "version": 0,
        "target": "cpu",
        "precision": "f64",
        "fusion_compiled": True,
        "fusion_active": True,
        "resident_batches": 0,
        "dataset_count": 0,
        "provenance_bytes": 2,
        "config": DEFAULT_CONFIG,
    }
    assert http.post_model("again", config=created["config"])["config"] == DEFAULT_CONFIG
    policy = http.run_operation("checkpoint")["policy"]
    assert policy["parameters"][0]["values"][:3] == [0.5791821608588353, 0.13931665050287556, -0.6834925709271287]
    assert [item["shape"] for item in policy["parameters"]] == [
        [4, 8],
        *[[1, 8]] * 3,
        [8, 8],
        *[[1, 8]] * 3,
        [8, 2],
        [1, 2],
    ] * 2
    assert policy["batch_norm"] == [{"running_mean": [0] * 8, "running_variance": [1] * 8, "batches_tracked": 0}] * 4
    assert http.run_operation("infer", **INFER_REQUEST) == {
        "version": 0,
        "holdings": pytest.approx([-0.02654802315168655, 0.0030599431777307293], **TOLERANCE),
    }


def test_the_two_day_example_matches_reference_losses(http):
    assert market.CONFIG["premium"] == pytest.approx(1.4214360926617786, **TOLERANCE)
    create_two_day_model(http)
    assert http.run_operation("evaluate", batch_id="v")["loss"] == pytest.approx(1.5379399980497497, **TOLERANCE)
    first, *_ = [http.run_operation("update", batch_id="a", expected_version=version) for version in range(30)]
    assert (first["loss_before_update"], first["gradient_l2_norm"]) == pytest.approx(
        (0.8189099807355582, 1.4294835175477554), **TOLERANCE
    )
    assert (first["version"], first["updated_parameters"], first["paths"], first["batch_id"]) == (1, 12, 64, "a")
    assert http.run_operation("evaluate", batch_id="v")["loss"] == pytest.approx(1.0866492495254767, **TOLERANCE)
    history = http.request_ok("GET", f"{MODELS_ROUTE}/m/metrics")["history"]
    assert [set(history[index]) - {"operation", "elapsed_ms", "version", "batch_sha256"} for index in (0, 1)] == [
        {"loss", "split"},
        {"loss_before_update", "gradient_l2_norm", "paths"},
    ]

    create_two_day_model(http, "alternating")
    for version in range(60):
        http.run_operation("update", "alternating", batch_id="ab"[version % 2], expected_version=version)
    assert http.run_operation("evaluate", "alternating", batch_id="v")["loss"] == pytest.approx(0.8859, abs=5e-5)


@pytest.mark.parametrize(
    ("gate", "context", "expected"),
    [
        (None, {}, [0.09491078584367732, 0.09346039939672252]),
        (
            {"sharpness": 10, "initial_trade_threshold": 0.08},
            {"force_trade_signal": [0, 0.14], "sharpen_gate": False},
            [0.07091693809285825, 0.06983321546897413],
        ),
    ],
)
def test_the_lstm_matches_reference_holdings(http, gate, context, expected):
    policy = {
        "hidden_width": 3,
        "include_wealth": True,
        "shared_lstm_reset": {"dropout_probability": 0.5, "dropout_seed": 1},
    }
    http.post_model(
        "source", config={"policy_engine": "volt_shared_lstm_reset", "policy": policy | {"small_trade_gate": gate}}
    )
    checkpoint = http.run_operation("checkpoint", "source")
    parameters = checkpoint["policy"]["parameters"]
    assert (len(parameters), parameters[2]["values"], checkpoint["policy"]["batch_norm"]) == (
        12 + bool(gate),
        [0] * 3 + [1] * 3 + [0] * 6,
        [],
    )
    cells = np.repeat([0.15, 1, 0.22, 0.12], 3).tolist()
    biases = {2: cells, 5: cells, 7: [0.18] * 3, 9: [0.18] * 3, 11: [0.04] * 2}
    for index, item in enumerate(parameters[:12]):
        item["values"] = biases.get(index) or [
            0.08 + 0.04 * math.sin(e + 0.7 * index) for e in range(len(item["values"]))
        ]
    http.post_model(checkpoint=checkpoint)
    assert http.run_operation("infer", **INFER_REQUEST | {"features": [0.1, -0.2], "wealth": [2.5]}, **context)[
        "holdings"
    ] == pytest.approx(expected, **TOLERANCE)


def test_a_checkpoint_round_trips_and_training_continues_identically(http):
    create_two_day_model(http)
    assert http.run_operation("train", batch_id="a", expected_version=0, updates=5)["version"] == 5
    assert http.post_model("copy", checkpoint=http.send_http("POST", f"{MODELS_ROUTE}/m/checkpoint")[1])["version"] == 5
    assert http.request_ok("GET", f"{MODELS_ROUTE}/copy/metrics") == {"model_id": "copy", "history": []}
    http.run_operation("upload", "copy", batch_id="a", split="train", batch=make_batch())
    for model_id in ("m", "copy"):
        http.run_operation("update", model_id, batch_id="a", expected_version=5)
    checkpoint = http.run_operation("checkpoint")
    assert checkpoint == http.run_operation("checkpoint", "copy")
    assert http.run_operation("infer", **INFER_REQUEST) == http.run_operation("infer", "copy", **INFER_REQUEST)
    assert [item["adam_step"] for item in checkpoint["policy"]["parameters"][:5]] == [6, 6, 0, 0, 6]
    assert http.request_ok("DELETE", f"{MODELS_ROUTE}/copy") == {"deleted": "copy"}
    assert http.request_ok("GET", MODELS_ROUTE) == {"models": ["m"]}


def test_datasets_and_uploads(http):
    http.post_model()
    ranges = [
        {"split": "test", "first_path": "18446744073709551000", "paths": 615},
        {"split": "train", "first_path": 0, "paths": "64"},
    ]
    normalized = [
        {"split": "train", "first_path": "0", "paths": "64"},
        {"split": "test", "first_path": "18446744073709551000", "paths": "615"},
    ]
    for name in ("gbm", "é/2"):
        reply = http.run_operation("register_dataset", dataset_id=name, partitions=ranges)
    size = len(json.dumps({"gbm": normalized, "é/2": normalized}, separators=(",", ":"), ensure_ascii=False).encode())
    assert reply == {"dataset_id": "é/2", "partitions": normalized, "provenance_bytes": size}
    assert http.run_operation("register_dataset", dataset_id="gbm", partitions=normalized)["already_registered"] is True

    batch = {
        "payoffs": [1],
        "features": [0, 1, 0.25, 0.5],
        "marks": [100, 4, 101, 5, 102.5, 6],
        "paths": 1,
        "exercise": None,
    }
    batch["provenance"] = {"first_path": 3, "dataset_id": "gbm"}
    text = '{"paths":1,"provenance":{"dataset_id":"gbm","first_path":"3"},"marks":[100.0,4.0,101.0,5.0,102.5,6.0],'
    text += '"features":[0.0,1.0,0.25,0.5],"payoffs":[1.0]}'
    for name in "aabcdef":
        reply = http.run_operation("upload", batch_id=name, split="train", batch=batch)
    assert reply["batch_sha256"] == hashlib.sha256(text.encode()).hexdigest()
    assert {"batch_id", "paths", "split", "resident_compute_bytes", "estimated_working_host_bytes"} < set(reply)
    assert http.run_operation("drop_batch", batch_id="a") == {"dropped": "a"}
    assert http.run_operation("status")["resident_batches"] == 5


def test_evaluate_returns_holdings_by_date_exercise_and_a_comparison(http, client):
    config, arrays = make_random_problem(0, extras=("exercise",))
    http.post_model(config=config)
    http.run_operation("register_dataset", dataset_id="d", partitions=market.partitions("test"))
    http.run_operation(
        "upload",
        batch_id="t",
        split="test",
        batch={"paths": 37, "provenance": {"dataset_id": "d", "first_path": 0}, **arrays},
    )
    holdings = client.model("m").evaluate("t", retain_holdings=True).holdings
    reply = http.run_operation(
        "evaluate", batch_id="t", retain_holdings=True, strategies=[{"name": "copy", "holdings": holdings}], report=True
    )
    assert reply["holdings"] == [holdings[:, date].ravel().tolist() for date in range(4)]
    assert reply["exercise"] == {name: values.tolist() for name, values in arrays["exercise"].items()}
    assert reply["pnl_reference"] == "common_terminal_bank_account_after_settlement"
    assert reply["comparison"]["strategies"][2]["path_pnl"] == pytest.approx(reply["pnl"], **TOLERANCE)
    assert "copy" in reply["report_html"]
    assert http.run_operation("evaluate", batch_id="t")["holdings"] == []


def test_jobs_and_studies(http):
    create_two_day_model(http)
    job = http.run_operation("train", batch_id="a", expected_version=0, updates=10_000_000, wait=False)
    wait_until(lambda: http.run_operation("get_job", job_id=job["job_id"])["progress"]["done"] > 0)
    assert http.request_ok("GET", "/health")["service"] == "jormungandr"
    assert (
        http.run_operation("cancel_job", job_id=job["job_id"])["version"] == http.run_operation("status")["version"] > 0
    )

    assert http.request_ok("POST", "/v2/native/price", {"scenario": make_scenario(GBM)})["book"]["numbers"][
        "value"
    ] == pytest.approx(-1.5893, abs=1e-4)
    assert (
        len(http.request_ok("POST", "/v2/native/sample", {"scenario": make_scenario(GBM), "paths": 20_000})["marks"])
        == 220_000
    )
    study = make_scenario(GBM) | {
        "objective": {"kind": "squared_loss"},
        "training": {"updates": 5},
        "assessment": {"paths": 100},
    }
    full_reply = http.request_ok("POST", "/v2/native/run_study", {"study": study, "model_id": "s"})
    summary_reply = http.request_ok(
        "POST", "/v2/native/run_study", {"study": study, "model_id": "b", "retain_paths": False}
    )
    [with_paths, *_], [without_paths, *_] = (reply["comparison"]["strategies"] for reply in (full_reply, summary_reply))
    assert (full_reply["status"]["version"], len(with_paths["path_pnl"])) == (5, 100)
    assert without_paths == {key: value for key, value in with_paths.items() if not key.startswith("path_")}
    assert "<img" in http.run_operation("report", "b")["report_html"]
    assert (
        http.run_operation("simulate", "s", batch_id="t", split="test", dataset_id="study", first_path=0, paths=9)[
            "paths"
        ]
        == 9
    )


def test_slashes_gzip_chunked_bodies_and_the_size_limit(http):
    assert len(http.request_ok("POST", f"//{MODELS_ROUTE}/?x=1", b"null")["model_id"]) == 32
    assert (
        http.send_http("POST", MODELS_ROUTE, gzip.compress(b'{"model_id":"z"}'), {"Content-Encoding": "gzip"})[1][
            "model_id"
        ]
        == "z"
    )
    connection = http_client.HTTPConnection(http.address)
    connection.request("POST", MODELS_ROUTE, iter([b'{"model_id"', b':"chunked"}']))
    assert json.load(connection.getresponse())["model_id"] == "chunked"
    connection.request("POST", MODELS_ROUTE, headers={"Content-Length": str(2**30 + 1)})
    reply = connection.getresponse()
    assert (reply.status, json.load(reply)["error"]) == (413, "request body exceeds 1073741824 compressed bytes")
    backends = http.request_ok("GET", "/v2/native/backends")
    assert backends["backends"] == [{"name": "volt_burn", "protocol": "volt.native_learner.v2"}]
    assert len(backends["operations"]) == 8


def test_the_original_service_limits_do_not_apply(http):
    for model_id in "abcde":
        http.post_model(model_id, config={"policy": {"time_steps": 400, "feature_count": 65, "hedge_count": 33}})
    http.post_model(config={"policy": {"hidden_width": 720}})
    checkpoint = http.run_operation("checkpoint")
    assert len(json.dumps(checkpoint)) > 16 << 20
    assert http.post_model("copy", checkpoint=checkpoint)["version"] == 0


def test_updates_waiting_for_a_job_cannot_starve_the_service(http):
    create_two_day_model(http)
    first = http.run_operation("update", batch_id="a", expected_version=0, request_id="u")
    job = http.run_operation("train", batch_id="a", expected_version=1, updates=10_000_000, wait=False)
    connections = [http_client.HTTPConnection(http.address, timeout=30) for _ in range(600)]
    for connection in connections:
        connection.request("POST", f"{MODELS_ROUTE}/m/update", json.dumps({"batch_id": "a", "expected_version": 1}))
    assert http.run_operation("update", batch_id="a", expected_version=0, request_id="u") == first
    assert http.run_operation("get_job", job_id=job["job_id"])["state"] == "running"
    http.request_ok("DELETE", f"{MODELS_ROUTE}/m")
    for connection in connections:
        assert json.load(connection.getresponse())["error"].startswith(("native model is busy", "'m': unknown model"))
        connection.close()
