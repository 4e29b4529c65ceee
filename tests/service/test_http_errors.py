"""Error statuses and messages of the `/v2/native/models` API."""

import pytest

from support import MODELS_ROUTE
from two_day_http import INFER_REQUEST, create_two_day_model, make_batch


def restore_edited_checkpoint(http, edit):
    checkpoint = http.run_operation("checkpoint")
    edit(checkpoint)
    return http.send_http("POST", MODELS_ROUTE, {"checkpoint": checkpoint})


@pytest.mark.parametrize(
    "edit",
    [
        lambda c: c.update(schema="other"),
        lambda c: c.update(extra=1),
        lambda c: c["policy"].update(precision="f32"),
        lambda c: c["policy"]["config"].update(hidden_width=9),
        lambda c: c["policy"]["parameters"].pop(),
        lambda c: c["policy"]["parameters"][10].update(shape=[8, 4]),
        lambda c: c["policy"]["parameters"][0].update(adam_step=1),
        lambda c: c["policy"]["parameters"][1].update(first_moment=[1] * 8),
        lambda c: c["policy"]["parameters"][1].update(second_moment=[-1] * 8),
        lambda c: c["datasets"].update(d=[{"split": "train", "first_path": "0", "paths": "0"}]),
    ],
)
def test_an_invalid_checkpoint_is_rejected(http, edit):
    http.post_model()
    status, reply = restore_edited_checkpoint(http, edit)
    assert status == 400
    assert reply["error"].startswith("invalid input: incompatible native checkpoint: checkpoint.")


def test_an_invalid_tensor_is_reported_by_its_json_path(http):
    http.post_model()
    _, reply = restore_edited_checkpoint(http, lambda c: c["policy"]["parameters"][14].update(second_moment=[-1] * 64))
    assert "checkpoint.policy.parameters[14].second_moment: must not be negative" in reply["error"]


def make_dataset_request(*pairs):
    return {
        "dataset_id": "e",
        "partitions": [{"split": "train", "first_path": first, "paths": paths} for first, paths in pairs],
    }


def make_upload_request(**overrides):
    return {"batch_id": "new", "split": "train", "batch": make_batch(**overrides)}


INVALID_REQUESTS = [
    ("", {"models": 1}, "unsupported native model fields: models"),
    ("", {"model_id": "a b"}, "invalid native model_id"),
    ("", {"backend": "other"}, "native backend is not configured by the service administrator"),
    ("", {"config": {}, "checkpoint": {}}, "supply config or checkpoint, rather than both"),
    ("", {"model_id": "m"}, "native model already exists or model capacity is exhausted: model_id: 'm' already exists"),
    ("", b"{", "invalid JSON: "),
    ("", b'{"config":{"premium":NaN}}', "invalid JSON: "),
    ("", b"[]", "request body must be a JSON object"),
    ("", b'{"config":{"seed":' + b"[" * 1000 + b"]" * 1000 + b"}}", "config.seed: invalid type: expected a whole"),
    ("", b"[" * 2000 + b"]" * 2000, "invalid JSON: "),
    ("", {"config": {"cash_growth": []}}, "invalid input: invalid learning rate, premium, cost or growth arrays"),
    ("", {"config": {"policy": {"time_steps": 90_000, "hedge_count": 100}}}, "invalid input: policy dimensions exceed"),
    (
        "/m/evaluate",
        {"batch_id": "v", "strategies": [{"name": "x", "holdings": [1e155] * 256}]},
        "invalid input: nonfinite evaluation",
    ),
    ("", {"config": {"seed": 1.0}}, "config.seed: invalid type"),
    ("", {"config": {"precision": "f16"}}, "config.precision: unknown variant"),
    ("", {"config": {"policy": {"adam": {"rate": 1}}}}, "config.policy.adam.rate: unknown field"),
    (
        "",
        {"config": {"cash_growth": [1]}},
        "invalid input: invalid learning rate, premium, cost or growth arrays: config.cash_growth",
    ),
    (
        "",
        {"config": {"policy": {"shared_lstm_reset": {}}}},
        "invalid input: native policy engine/config mismatch or BatchNorm enabled",
    ),
    (
        "",
        {"config": {"policy": {"hedge_count": 0}}},
        "invalid input: policy dimensions exceed supported positive bounds",
    ),
    ("", {"config": {"objective": {"kind": "cvar", "alpha": 1}}}, "invalid input: invalid CVaR confidence"),
    (
        "",
        {"config": {"objective": {"kind": "entropic", "risk_aversion": 0}}},
        "invalid input: invalid entropic risk aversion",
    ),
    ("", {"config": {"target": {"cuda": {"index": 99}}}}, "unsupported configuration: "),
    ("/nobody/fly", {}, "unsupported native operation"),
    ("/m/status", {"op": "update"}, "native transport identity and operation are service-owned"),
    ("/m/update", {"batch_id": "a"}, "missing field: expected_version"),
    (
        "/m/update",
        {"batch_id": "x", "expected_version": 1},
        "invalid input: stale expected_version; query status before retry",
    ),
    ("/m/update", {"batch_id": "x", "expected_version": 0}, "invalid input: unknown batch_id"),
    ("/m/update", {"batch_id": "v", "expected_version": 0}, "invalid input: updates require a train batch"),
    ("/m/drop_batch", {"batch_id": "x"}, "invalid input: unknown batch_id"),
    (
        "/m/register_dataset",
        make_dataset_request(),
        "invalid input: dataset identity and nonempty partitions are required",
    ),
    (
        "/m/register_dataset",
        make_dataset_request((0, 5), (4, 5)),
        "invalid input: dataset partitions must be nonempty and disjoint",
    ),
    ("/m/register_dataset", make_dataset_request((2**64 - 5, 5)), "invalid input: dataset path range overflow"),
    (
        "/m/register_dataset",
        make_dataset_request((0, 5)) | {"dataset_id": "gbm"},
        "invalid input: registered dataset partitions are immutable",
    ),
    ("/m/upload", make_upload_request(seed=5) | {"batch_id": "a"}, "invalid input: batch_id must be new and bounded"),
    ("/m/upload", make_upload_request() | {"batch_id": "é" * 65}, "invalid input: batch_id must be new and bounded"),
    (
        "/m/upload",
        make_upload_request(provenance={"dataset_id": "x", "first_path": 0}),
        "invalid input: register dataset partitions before upload",
    ),
    (
        "/m/upload",
        make_upload_request(first_path=1),
        "invalid input: batch range must stay within its registered split partition",
    ),
    (
        "/m/upload",
        make_upload_request(payoffs=[1]),
        "invalid input: invalid hedge batch shapes/values/source: batch.payoffs",
    ),
    ("/m/upload", make_upload_request(payoffs=[True] * 64), "batch.payoffs[0]: invalid type"),
    ("/m/upload", make_upload_request(paths="64"), "batch.paths: invalid type"),
    (
        "/m/upload",
        make_upload_request(force_trade_signal=[0] * 256),
        "invalid input: invalid forced-trade episode observations",
    ),
    (
        "/m/upload",
        make_upload_request(exercise={"settlement_step": [1] * 64, "settlement_amounts": [1] * 64}),
        "invalid input: exercise settlement requires",
    ),
    ("/m/upload", make_upload_request(cash_income=[]), "invalid input: invalid per-interval cash income"),
    (
        "/m/upload",
        make_upload_request(initial_wealth=[1]),
        "invalid input: initial wealth must be finite and match path count",
    ),
    (
        "/m/evaluate",
        {"batch_id": "v", "sharpen_gate": False},
        "invalid input: sharpen override requires small-trade rule",
    ),
    ("/m/infer", INFER_REQUEST | {"paths": 2}, "invalid input: invalid inference shapes/values: features"),
    (
        "/m/infer",
        INFER_REQUEST | {"wealth": [1]},
        "invalid input: inference wealth must match include_wealth and paths",
    ),
    ("/m/infer", INFER_REQUEST | {"step": 2}, "invalid input: policy decision step is out of range"),
    (
        "/m/infer",
        INFER_REQUEST | {"force_trade_signal": [0, 0]},
        "invalid input: small-trade context requires configured rule",
    ),
]


def test_invalid_requests_get_the_fixed_prefixes_and_change_no_state(http):
    create_two_day_model(http)
    before = http.run_operation("status"), http.run_operation("checkpoint")
    for route, body, text in INVALID_REQUESTS:
        status, reply = http.send_http("POST", MODELS_ROUTE + route, body)
        assert (status, reply["ok"], reply["error"][: len(text)]) == (400, False, text)
        assert reply.get("current_version") == (0 if "stale" in text else None)
        assert "detail" not in reply
    assert (http.run_operation("status"), http.run_operation("checkpoint")) == before
    assert http.request_ok("GET", MODELS_ROUTE)["models"] == ["m"]


@pytest.mark.parametrize(
    ("method", "route", "headers", "status", "text"),
    [
        ("GET", f"{MODELS_ROUTE}/nobody", {}, 404, "'nobody'"),
        ("POST", f"{MODELS_ROUTE}/%6d/update", {}, 404, "'%6d'"),
        ("GET", "/v2/other", {}, 404, "not found"),
        ("PUT", MODELS_ROUTE, {}, 404, "not found"),
        ("POST", MODELS_ROUTE, {"Content-Encoding": "br"}, 400, "unsupported Content-Encoding"),
        ("POST", MODELS_ROUTE, {"Content-Encoding": "gzip"}, 400, "invalid gzip request body"),
        ("POST", MODELS_ROUTE, {"Origin": "https://example.com"}, 403, "requests from web pages"),
        ("POST", MODELS_ROUTE, {"Origin": "null"}, 403, "requests from web pages"),
        ("GET", "/", {"Host": "[", "User-Agent": "Mozilla/5.0"}, 403, "requests from web pages"),
        ("GET", MODELS_ROUTE, {"Host": "example.com", "User-Agent": "Mozilla/5.0"}, 403, "requests from web pages"),
    ],
)
def test_bad_routes_encodings_and_origins_are_rejected(http, method, route, headers, status, text):
    http.post_model()
    actual_status, reply = http.send_http(method, route, b'{"x":1}', headers)
    assert (actual_status, reply["error"][: len(text)]) == (status, text)
