"""The inference token gets orders and decisions over gRPC and HTTP, but no term of the book or the study."""

import json
import re

import pytest

import hedgerow
from hedgerow.connection import Connection, Credentials
from study_support import make_small_study
from support import GBM, MODELS_ROUTE, Service, make_scenario

FULL_TOKEN, INFERENCE_TOKEN = "full-token-0123456789", "inference-token-0123456789"
ROUTES = {"Hedge": "hedge", "DecideExercise": "decide_exercise", "GetModel": "status"}
PUT = {"kind": "american", "right": "put", "strike": 97.25, "quantity": -731}
CALL = {"kind": "american", "right": "call", "strike": 103.75, "quantity": -419}
BOOK, PREMIUM = [PUT, CALL], 612.5
STATE = {"date": 2, "underlyings": [{"spot": 100}], "holdings": {"stock": 0}, "wealth": 600}


@pytest.fixture(scope="module")
def token_service():
    tokens = {"HEDGEROW_TOKEN": FULL_TOKEN, "HEDGEROW_INFERENCE_TOKEN": INFERENCE_TOKEN}
    with (
        Service("--ephemeral", "--log-level", "warning", environment=tokens) as service,
        hedgerow.connect(service.worker, token=FULL_TOKEN) as client,
    ):
        study = make_scenario(GBM, book=BOOK, dates=4) | {"objective": {"kind": "squared_loss"}, "premium": PREMIUM}
        client.run(make_small_study(study, 100, updates=1, validation_paths=256), model_id="book")
        holder = dict.fromkeys(("training_paths", "lower_paths", "outer_paths", "inner_paths"), 64)
        option = make_scenario(GBM, book=[PUT | {"kind": "bermudan", "exercise_dates": [3, 7]}])
        option["holder"] = holder | {"method": "longstaff_schwartz"}
        client.connection.call("ValueExercise", {"scenario": option, "model_id": "holder"})
        yield service


@pytest.fixture(params=["grpc", "http"])
def send_request(request, token_service):
    """A function that returns the reply's fields, or the error message under `error`."""

    def send(token, rpc, model_id, fields):
        if request.param == "http":
            headers = {"Authorization": f"Bearer {token}"}
            return token_service.send_http("POST", f"{MODELS_ROUTE}/{model_id}/{ROUTES[rpc]}", fields, headers)[1]
        connection = Connection(token_service.worker, Credentials(token))
        with connection.channel:
            try:
                reply = connection.call(rpc, fields | {"model_id": model_id})
            except hedgerow.HedgerowError as error:
                return {"error": str(error)}
        return reply.get("status", reply)

    return send


def test_every_mismatched_book_gets_the_same_error(send_request):
    books = [
        [PUT],  # For the full token, the missing call counts as exercised.
        [PUT | {"quantity": 0}],
        [PUT | {"quantity": -1}],
        [PUT | {"strike": 50}],
        [PUT, CALL | {"quantity": -1}],
        [*BOOK, CALL | {"strike": 50}],
    ]
    [error] = {send_request(INFERENCE_TOKEN, "Hedge", "book", STATE | {"book": book}).get("error") for book in books}
    assert "book: must have all the unexpired positions" in error
    assert not re.search(r"\d", error)
    assert "orders" in send_request(INFERENCE_TOKEN, "Hedge", "book", STATE | {"book": BOOK})
    assert "orders" in send_request(FULL_TOKEN, "Hedge", "book", STATE | {"book": books[0]})
    assert "training had -731" in send_request(FULL_TOKEN, "Hedge", "book", STATE | {"book": books[2]})["error"]


def test_fields_that_select_positions_need_the_full_token(send_request):
    [error] = {send_request(INFERENCE_TOKEN, "Hedge", "book", STATE | {"exercised": [i]}).get("error") for i in (1, 2)}
    assert "exercised: needs the full token" in error
    assert "orders" in send_request(FULL_TOKEN, "Hedge", "book", STATE | {"exercised": [1]})
    underlying = {"spot": 100, "quotes": [{"right": "put", "strike": 95, "years": 0.1, "volatility": 0.2}]}
    reply = send_request(INFERENCE_TOKEN, "Hedge", "book", STATE | {"underlyings": [underlying]})
    assert "underlyings[0].quotes: needs the full token" in reply["error"]


@pytest.mark.parametrize(
    ("rpc", "model_id", "fields", "field", "detail"),
    [
        ("Hedge", "book", STATE | {"wealth": None}, "wealth", "612.5"),
        ("Hedge", "book", STATE | {"date": 9}, "date", "on date 3"),
        ("Hedge", "book", STATE | {"terms": {"strike": 1}}, "terms", "has no family"),
        ("Hedge", "book", STATE | {"underlyings": [{"name": "x", "spot": 1}]}, "underlyings[0].name", "one of stock"),
        ("DecideExercise", "holder", {"date": 1, "spots": [90]}, "date", "3, 7, 10"),
    ],
)
def test_an_error_names_the_field_and_only_the_full_token_gets_the_details(
    send_request, rpc, model_id, fields, field, detail
):
    assert detail in send_request(FULL_TOKEN, rpc, model_id, fields)["error"]
    error = send_request(INFERENCE_TOKEN, rpc, model_id, fields)["error"]
    assert f"{field}: " in error
    assert detail not in error


def test_orders_omit_features_and_training_ranges(send_request):
    state = STATE | {"underlyings": [{"spot": 60}]}
    full, redacted = (send_request(token, "Hedge", "book", state) for token in (FULL_TOKEN, INFERENCE_TOKEN))
    assert full["features"]["book value"] == pytest.approx(731 * 37.25, rel=1e-3)
    assert "training saw" in full["warnings"][0]
    assert (redacted["orders"], redacted["outside_training"], redacted["features"]) == (full["orders"], True, {})
    [warning] = redacted["warnings"]
    assert not re.search(r"\d", warning)


def test_an_exercise_decision_omits_the_payoff(send_request):
    fields = {"date": 3, "spots": [60]}
    full, redacted = (
        send_request(token, "DecideExercise", "holder", fields) for token in (FULL_TOKEN, INFERENCE_TOKEN)
    )
    assert list(full["payoff"]) == [37.25]
    assert redacted["exercise"] == full["exercise"]
    assert not redacted.keys() & {"payoff", "continuation"}


def test_the_status_has_the_dimensions_but_no_setting_of_the_study(send_request):
    full, redacted = (send_request(token, "GetModel", "book", {}) for token in (FULL_TOKEN, INFERENCE_TOKEN))
    assert full["config"]["premium"] == PREMIUM
    assert redacted["config"]["policy"]["feature_count"] == full["config"]["policy"]["feature_count"]
    assert not re.search(r"\d\.\d|squared_loss", json.dumps(redacted))
    assert redacted["provenance_bytes"] == 0
