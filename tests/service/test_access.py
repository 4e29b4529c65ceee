"""An ephemeral service with tokens, TLS and a memory limit."""

import json
import os
import ssl
import subprocess
from pathlib import Path

import grpc
import numpy as np
import pytest
import trustme

import hedgerow
from hedgerow.connection import Connection, Credentials
from hedgerow_gateway.operations import OPERATIONS
from hedgerow_protos.access import Tokens
from hedgerow_protos.errors import SchemaError
from hedgerow_protos.settings import Settings
from hedgerow_protos.transport import SERVICE
from support import CLI_COMMAND, MODELS_ROUTE, ROOT, Service, attach_batch, find_program, open_browser_page

FULL_TOKEN, INFERENCE_TOKEN = "full-token-0123456789", "inference-token-0123456789"
INFERENCE_RPCS = {"Describe", "ListModels", "GetModel", "GetTelemetry", "Infer", "Hedge", "DecideExercise"}


@pytest.fixture(scope="module")
def secure_service(tmp_path_factory):
    directory, authority, ssl_context = tmp_path_factory.mktemp("tls"), trustme.CA(), ssl.create_default_context()
    authority.configure_trust(ssl_context)
    authority.cert_pem.write_to_path(directory / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := directory / "server.pem")
    (directory / "inference").write_text(f"{INFERENCE_TOKEN}\n")
    options = ["--tls-cert", pem, "--tls-key", pem, "--inference-token-file", directory / "inference", "--ephemeral"]
    with (
        (directory / "log").open("w") as log,
        Service(
            *options, "--max-memory", 0.8, environment={"HEDGEROW_TOKEN": FULL_TOKEN}, log=log, tls=ssl_context
        ) as service,
    ):
        service.ca, service.log = directory / "ca.pem", directory / "log"
        service.client = hedgerow.connect(service.worker, token=FULL_TOKEN, tls=service.ca)
        service.client.create_model(model_id="m")
        yield service


def make_auth_header(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


@pytest.mark.parametrize("token", [None, FULL_TOKEN[:-1], INFERENCE_TOKEN])
def test_every_rpc_and_route_requires_a_valid_token(secure_service, token):
    connection = Connection(secure_service.worker, Credentials(token, secure_service.ca))
    for method in SERVICE.methods:
        try:
            reason = connection.call(method.name, {}) and None
        except hedgerow.HedgerowError as error:
            reason = error.reason
        if token == INFERENCE_TOKEN and method.name in INFERENCE_RPCS:
            assert reason not in ("forbidden", "unauthenticated")
        else:
            assert reason == ("forbidden" if token == INFERENCE_TOKEN else "unauthenticated"), method.name
    for operation in OPERATIONS:
        status, _ = secure_service.send_http(
            operation.method, operation.route.format(model_id="m"), None, make_auth_header(token)
        )
        if operation.name == "health" or (token == INFERENCE_TOKEN and operation.rpc in INFERENCE_RPCS):
            assert status in (200, 400)
        else:
            assert status == (403 if token == INFERENCE_TOKEN else 401), operation.name
    assert secure_service.client.models() == ["m"]


def test_the_inference_token_infers_tls_is_required_and_no_state_is_stored(secure_service):
    with hedgerow.connect(secure_service.worker, token=INFERENCE_TOKEN, tls=secure_service.ca) as client:
        assert client.model("m").decide(0, [0, 1], [0, 0]).version == 0
    assert secure_service.send_http("GET", "/metrics")[0] == 401
    for tls, message in ((False, "cannot be reached"), (True, "cannot be reached over TLS")):
        with pytest.raises(hedgerow.UnavailableError, match=message):
            hedgerow.connect(secure_service.worker, token=FULL_TOKEN, tls=tls)
    assert (secure_service.client.describe()["durable"], list(Path(secure_service.state_directory.name).iterdir())) == (
        False,
        [],
    )


def test_the_node_client_accepts_a_token_and_a_ca_certificate(secure_service):
    script = f"""import {{ Hedgerow }} from "./client.js"; import fs from "node:fs";
        const client = new Hedgerow("{secure_service.worker}", {{ tls: fs.readFileSync(process.env.CA) }});
        console.log((await client.call("ListModels", {{}})).models.join()); client.close();"""
    environment = os.environ | {"HEDGEROW_TOKEN": FULL_TOKEN, "CA": str(secure_service.ca)}
    command = [find_program("node"), "--input-type=module", "--eval", script]
    assert subprocess.check_output(command, cwd=ROOT / "clients/node", env=environment) == b"m\n"


def test_the_dashboard_prompts_for_the_token(secure_service):
    with open_browser_page(ignore_https_errors=True) as page:
        page.goto(secure_service.url)
        for token, expected_text in ((INFERENCE_TOKEN, "for inference only"), (FULL_TOKEN, "volt_time_mlp")):
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Sign in").click()
            page.get_by_text(expected_text).wait_for()


def test_uploads_fail_at_the_memory_limit_and_deletion_frees_memory(secure_service):
    arrays = {"marks": np.ones((150_000, 3, 2)), "features": np.ones((150_000, 2, 2)), "payoffs": np.ones(150_000)}
    model = secure_service.client.create_model()
    with pytest.raises(hedgerow.HedgerowError, match=r"--max-memory is 0\.8 GiB"):
        [attach_batch(model, arrays, str(index)) for index in range(70)]
    assert secure_service.worker_process.memory_info().rss < 0.83 * 2**30
    assert secure_service.client.model("m").decide(0, [0, 1], [0, 0]).version == 0
    model.delete()
    attach_batch(secure_service.client.create_model(), arrays).delete()


def test_logs_are_json_lines_without_tokens(secure_service):
    with pytest.raises(grpc.RpcError):
        secure_service.client.connection.stubs["DeleteModel"](b'\x0a\x04a"\nb')
    secure_service.send_http("POST", f"{MODELS_ROUTE}/m/update", {}, make_auth_header(INFERENCE_TOKEN))
    text = secure_service.log.read_text()
    lines = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    for expected in (
        {"service": "worker", "call": "CreateModel", "model_id": "m", "outcome": "ok"},
        {"service": "worker", "call": "DeleteModel", "model_id": 'a"\nb', "outcome": "unknown_model"},
        {"service": "gateway", "operation": "update", "status": 403, "caller": "127.0.0.1"},
    ):
        assert any(expected.items() <= line.items() for line in lines)
    assert "token-0123" not in text


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "hedge.example"])
def test_a_non_loopback_host_requires_a_token(host):
    with pytest.raises(SchemaError, match="beyond loopback, which needs a token"):
        Tokens.from_settings(Settings(host=host))


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["worker"], {"HEDGEROW_TOKEN": "short"}, "16 to 256"),
        (["serve"], {"HEDGEROW_INFERENCE_TOKEN": INFERENCE_TOKEN}, "needs a different, full token"),
        (["serve", "--tls-cert", __file__, "--tls-key", __file__], {}, "must be a PEM certificate"),
    ],
)
def test_unsafe_settings_fail_at_startup(arguments, variables, message):
    command = [*CLI_COMMAND, *arguments, "--ephemeral", "--grpc-port", "0"]
    run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=60)
    assert (run.returncode > 0, message in run.stderr, "Traceback" in run.stderr) == (True, True, False)
