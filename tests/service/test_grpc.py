"""The worker through raw gRPC stubs and the Node.js client, and the example scripts."""

import json
import re
import subprocess
import sys

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import two_day_market as market
from hedgerow_protos.v1 import service_pb2 as pb
from support import ROOT, attach_batch, find_program, make_random_problem


def test_health_and_reflection(client):
    channel = client.connection.channel
    assert (
        health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
        == health_pb2.HealthCheckResponse.SERVING
    )
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "hedgerow.v1.HedgerowService" in database.get_services()
    assert database.FindFileContainingSymbol("hedgerow.v1.InferRequest").name == "hedgerow/v1/service.proto"


def test_chunks_of_any_size_are_concatenated_and_a_wrong_total_is_rejected(client):
    config, arrays = make_random_problem(0)
    model, content = attach_batch(client.create_model(config), arrays), arrays["marks"].tobytes()
    batch = {
        "paths": 37,
        "provenance": {"dataset_id": "train", "first_path": 0},
        "marks": {"shape": [37, 5, 2], "streamed": True},
    }
    batch |= {"features": {"data": arrays["features"].tobytes()}, "payoffs": {"values": arrays["payoffs"]}}

    def upload_chunks(*chunks):
        first = pb.UploadBatchRequest(model_id=model.id, batch_id="raw", split="SPLIT_TRAIN", batch=batch)
        return client.connection.stubs["UploadBatch"](
            iter([first, *(pb.UploadBatchRequest(chunk=chunk) for chunk in chunks)])
        )

    for chunks in ([content[:-1]], [content + b"x"], [content, b"x"]):
        with pytest.raises(grpc.RpcError, match="chunks") as error_info:
            upload_chunks(*chunks)
        assert error_info.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert upload_chunks(content[:5], content[5:]).batch.batch_sha256 == model.evaluate("train").fields["batch_sha256"]
    np.testing.assert_array_equal(model.evaluate("raw").pnl, model.evaluate("train").pnl)


def test_an_oversized_message_is_rejected_with_the_limit(client):
    with pytest.raises(grpc.RpcError, match="67108864"):
        client.connection.stubs["Infer"](pb.InferRequest(features={"data": bytes(65 << 20)}))


def test_a_malformed_message_is_an_invalid_argument(client):
    for name, content in (("Infer", b"\xff\xff"), ("UploadBatch", iter([b"\x0a\x01\xff"]))):
        with pytest.raises(grpc.RpcError, match="not a valid message") as error_info:
            client.connection.stubs[name](content)
        assert error_info.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_the_node_client_runs_the_whole_workflow(service, client):
    output = subprocess.check_output([find_program("node"), "workflow.js", service.worker], cwd=ROOT / "clients/node")
    result = json.loads(output)
    assert (result["version"], result["staleCode"]) == (301, grpc.StatusCode.ABORTED.value[0])
    assert result["risks"]["policy"] < 0.5 * result["risks"]["no hedge"]
    assert 0.4 < result["holdings"][0] == result["holdings"][1] < 0.6
    assert client.models() == []


@pytest.mark.parametrize("interface", ["http", "client"])
def test_the_examples_print_the_expected_results(service, client, interface):
    def run_example(name):
        address = service.url if interface == "http" else service.worker
        return subprocess.check_output(
            [sys.executable, ROOT / f"examples/{interface}_{name}.py", address], text=True
        ).splitlines()

    loss, holdings, restored_holdings = run_example("workflow")
    assert float(loss.split()[-1]) == pytest.approx(1.0866492495254767, rel=1e-12)
    assert holdings == restored_holdings
    summary_line, versions_line = run_example("two_actors")
    version, loss = re.fullmatch(r"version (\d+), validation loss: (.+)", summary_line).groups()
    first_actor_versions = json.loads(versions_line.removeprefix("actor 0 made the versions "))
    assert (int(version), len(first_actor_versions)) == (60, 30)

    replay = client.create_model(market.CONFIG)
    replay.register_dataset("gbm", market.partitions("train", "train", "validation"))
    for index, (split, seed) in enumerate([("train", 123), ("train", 124), ("validation", 999)]):
        replay.upload(str(index), split, dataset_id="gbm", first_path=64 * index, **market.arrays(seed))
    untrained_loss = replay.evaluate("2").loss
    for version in range(1, 61):
        replay.update("0" if version in first_actor_versions else "1")
    assert float(loss) == replay.evaluate("2").loss < untrained_loss
