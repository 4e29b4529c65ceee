"""Generated requests cause no 500 status, and responses conform to the OpenAPI document."""

import hypothesis
import numpy as np
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from hedgerow_gateway.operations import OPERATIONS
from support import GBM, MODELS_ROUTE, SHORT_CALL, attach_batch, make_random_problem, make_scenario

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
    checks.negative_data_rejection,
]
SMALL_STUDY = make_scenario(GBM) | {
    "objective": {"kind": "squared_loss"},
    "training": {"updates": 2, "validation_paths": 50},
    "assessment": {"paths": 50},
}
EXERCISABLE = make_scenario(GBM, book=[SHORT_CALL | {"kind": "american"}], dates=2) | {
    "holder": {"updates": 1, "training_paths": 50, "lower_paths": 50, "outer_paths": 2, "inner_paths": 2}
}
PRICES = (100 * np.exp(np.random.default_rng(0).normal(0, 0.01, 300).cumsum())).tolist()
CONFIG, ARRAYS = make_random_problem(0)
VALID_BODIES = {
    "create": {"config": {"policy_engine": "auto"}},
    "register_dataset": {"dataset_id": "e", "partitions": [{"split": "test", "first_path": 0, "paths": 5}]},
    "upload": {
        "batch_id": "more",
        "split": "train",
        "batch": {"paths": 37, "provenance": {"dataset_id": "train", "first_path": 0}}
        | {k: v.tolist() for k, v in ARRAYS.items()},
    },
    "drop_batch": {"batch_id": "train"},
    "update": {"batch_id": "train", "expected_version": 0},
    "train": {"batch_id": "train", "expected_version": 0, "updates": 3},
    "evaluate": {"batch_id": "train", "compare": True, "retain_holdings": True},
    "infer": {"step": 0, "paths": 1, "features": [0, 0, 0], "previous_holdings": [0, 0]},
    "sample": {"scenario": make_scenario(GBM), "paths": 2, "classical_hedges": True},
    "price": {"scenario": make_scenario(GBM, book=[SHORT_CALL, SHORT_CALL | {"kind": "asian"}]), "paths": 50},
    "run_study": {"study": SMALL_STUDY},
    "quote": {"paths": 50, "compare": True, "retain_pnl": True},
    "hedge": {"date": 0, "underlyings": [{"spot": 100}]},
    "get_ledger": {"paths": 2},
    "value_exercise": {"scenario": EXERCISABLE},
    "decide_exercise": {"date": 1, "spots": [90]},
    "calibrate": {"histories": [{"prices": PRICES}]},
    "backtest": {"study": SMALL_STUDY, "prices": PRICES, "first": 280},
    **{name: {"name": "first", "expected_version": 0} for name in ("name_version", "roll_back")},
    "drop_version": {"name": "first"},
}
FAMILY = SMALL_STUDY | {"family": [{"vary": "strike", "low": 90, "high": 110}]}
# These require a job or a dataset, and other tests cover them.
WITHOUT_VALID_BODY = ("simulate", "get_job", "cancel_job", "cancel")


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.name)
def test_the_gateway_conforms_to_its_openapi_document(http, client, operation):
    if operation.name == "decide_exercise":
        client.value_exercise(EXERCISABLE, model_id="m")
    elif operation.name in ("quote", "hedge", "get_ledger", "report"):
        client.run(FAMILY, model_id="m")
    else:
        attach_batch(client.create_model(CONFIG, model_id="m"), ARRAYS).name_version("first")
    endpoint = schemathesis.openapi.from_url(f"{http.url}/openapi.json")[operation.route][operation.method]
    path_parameters = {"model_id": "m"} if operation.route.startswith(f"{MODELS_ROUTE}/") else {}

    if operation.name not in WITHOUT_VALID_BODY:
        body = (
            {"body": VALID_BODIES.get(operation.name, {}), "media_type": "application/json"}
            if operation.method == "POST"
            else {}
        )
        assert (
            endpoint.Case(path_parameters=path_parameters, **body).call_and_validate(checks=CHECKS).status_code == 200
        )

    modes = list(schemathesis.GenerationMode) if operation.method == "POST" else [schemathesis.GenerationMode.POSITIVE]

    @hypothesis.settings(
        max_examples=12,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(
        hypothesis.strategies.one_of([endpoint.as_strategy(mode, path_parameters=path_parameters) for mode in modes])
    )
    def check_generated_request(case):
        case.call_and_validate(checks=CHECKS, timeout=60)

    check_generated_request()
