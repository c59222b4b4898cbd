"""KServe v2 through the stock clients."""

import asyncio
import json
import queue

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
import tritonclient.http.aio
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shoal_cluster.core.tensors import DTYPES
from tests.support.clients import ONE, error_of, facts, infer, inputs_for

X = np.array([[1, 3, 2]], np.float32)


def module_of(client):
    return tritonclient.grpc if isinstance(client, tritonclient.grpc.InferenceServerClient) else tritonclient.http


def as_json(client, method, *arguments):
    options = {"as_json": True} if module_of(client) is tritonclient.grpc else {}
    return getattr(client, method)(*arguments, **options)


def sample(datatype):
    if datatype == "BYTES":
        return np.array([[b"", "héllo".encode()], [b"a\0", b"b"]], object)
    dtype = DTYPES[datatype]
    limits = [np.iinfo(dtype).min, np.iinfo(dtype).max] if dtype.kind in "iu" else [-1.5, 0.1]
    return np.array([limits, [0, 1]], dtype)


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("scale", "1")
    assert not client.is_model_ready("nope") and not client.is_model_ready("scale", "3")
    assert "binary_tensor_data" in as_json(client, "get_server_metadata")["extensions"]
    metadata = as_json(client, "get_model_metadata", "negate")
    assert (metadata["platform"], metadata["versions"]) == ("onnxruntime_onnx", ["1"])
    assert [(t["name"], t["datatype"], list(map(int, t["shape"]))) for t in metadata["inputs"]] == [
        ("x", "FP32", [-1, 2])
    ]


def test_config_has_the_filled_in_values_and_plain_numbers(server, grpc_client):
    config = server.http_client().get_model_config("probe")
    assert config["input"][0]["dims"] == [-1]
    assert config["dynamic_batching"]["preferred_batch_size"] == [8]
    assert config["dynamic_batching"]["priority_queue_policy"]["3"]["timeout_action"] == "REJECT"
    assert (config["batch_input"], "sequence_batching" in config) == ([], False)
    assert grpc_client.get_model_config("probe").config.instance_group[0].name == "probe_0"


def test_repository_index_and_control_mode(client):
    index = as_json(client, "get_model_repository_index")
    entries = index["models"] if isinstance(index, dict) else index
    assert {"name": "scale", "version": "2", "state": "READY"} in entries
    status, message = error_of(client.load_model, "scale")
    assert status in ("503", "UNAVAILABLE") and "explicit model load / unload is not allowed" in message


@pytest.mark.parametrize("datatype", DTYPES)
def test_every_type_makes_the_round_trip(client, datatype):
    array, wanted = sample(datatype), [module_of(client).InferRequestedOutput(f"out_{datatype}")]
    result = infer(client, "echo", {datatype: array}, outputs=wanted).as_numpy(f"out_{datatype}")
    assert (result.dtype, result.tolist()) == (array.dtype, array.tolist())


@pytest.mark.parametrize("datatype", [name for name in DTYPES if name not in ("FP16", "BF16")])
def test_json_tensors(server, datatype):
    array, name = sample(datatype), f"out_{datatype}"
    inputs = inputs_for(tritonclient.http, {datatype: array}, binary_data=False)
    result = server.http_client().infer("echo", inputs, outputs=[tritonclient.http.InferRequestedOutput(name, False)])
    values = result.as_numpy(name)
    assert [v.encode() if datatype == "BYTES" else v for v in values.flat] == list(array.flat)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_large_and_compressed_tensors(server, grpc_client, algorithm):
    x = np.arange(1_500_000, dtype=np.float32)[None]
    both_ways = {"request_compression_algorithm": algorithm, "response_compression_algorithm": algorithm}
    assert (infer(server.http_client(), "scale", {"x": x}, **both_ways).as_numpy("y") == 2 * x).all()
    assert (infer(grpc_client, "scale", {"x": x}, compression_algorithm=algorithm).as_numpy("y") == 2 * x).all()


def test_versions_ids_and_parameters(client):
    assert infer(client, "scale", {"x": X}).as_numpy("y").tolist() == (2 * X).tolist()
    assert infer(client, "scale", {"x": X}, model_version="1").as_numpy("y").tolist() == X.tolist()
    parameters = {"text": "é", "number": -3, "switch": True}
    result = infer(client, "probe", {"x": X}, parameters=parameters, request_id="mine", priority=1)
    response = result.get_response()
    assert (response["id"] if isinstance(response, dict) else response.id) == "mine"
    assert json.loads(facts(result)["asked"]) == parameters


def test_classification(client):
    outputs = [module_of(client).InferRequestedOutput("y", class_count=2)]
    result = infer(client, "scale", {"x": X}, outputs=outputs)
    assert result.as_numpy("y").tolist() == [[b"6.000000:1:bee", b"4.000000:2:cat"]]


@pytest.mark.parametrize(
    ("model", "arrays", "options", "statuses", "fragment"),
    [
        ("nope", {"x": X}, {}, "404 NOT_FOUND", "Request for unknown model"),
        ("scale", {"x": X}, {"model_version": "9"}, "404 NOT_FOUND", "Request for unknown model"),
        ("negate", {"x": X}, {}, "400 INVALID_ARGUMENT", "unexpected shape for input 'x'"),
        ("scale", {"x": X.astype(np.int32)}, {}, "400 INVALID_ARGUMENT", "expects 'FP32'"),
        ("scale", {"z": X}, {}, "400 INVALID_ARGUMENT", "its inputs are ['x']"),
        ("scale", {}, {}, "400 INVALID_ARGUMENT", "missing required input(s) ['x']"),
        ("scale", {"x": X.repeat(9, 0)}, {}, "400 INVALID_ARGUMENT", "batch-size must be <= 8"),
        ("probe", {"x": X}, {"parameters": {"raise": True}}, "500 INTERNAL", "ValueError: boom"),
        ("probe", {"x": X}, {"parameters": {"wrong_type": True}}, "500 INTERNAL", "as INT64[1,3]"),
        ("probe", {"x": X}, {"parameters": {"refuse": True}}, "400 INVALID_ARGUMENT", "no"),
    ],
)
def test_errors_have_tritons_status_and_harm_no_later_request(client, model, arrays, options, statuses, fragment):
    status, message = error_of(infer, client, model, arrays, **options)
    assert status in statuses.split() and fragment in message
    assert infer(client, "probe", {"x": X}).as_numpy("y").tolist() == X.tolist()


def test_statistics_count_rows_batches_and_failures(client, server):
    before = server.statistics("negate")
    infer(client, "negate", {"x": np.ones((3, 2), np.float32)})
    error_of(infer, client, "negate", {"x": X})
    (after,) = as_json(client, "get_inference_statistics", "negate")["model_stats"]
    assert int(after["inference_count"]) == before["inference_count"] + 3
    assert int(after["execution_count"]) == before["execution_count"] + 1
    assert int(after["inference_stats"]["fail"]["count"]) == before["inference_stats"]["fail"]["count"] + 1
    assert 3 in [int(batches["batch_size"]) for batches in after["batch_stats"]]


@pytest.mark.parametrize("module", [tritonclient.http.aio, tritonclient.grpc.aio])
def test_asyncio_clients(server, module):
    async def main():
        async with module.InferenceServerClient(server.http if "http" in module.__name__ else server.grpc) as client:
            calls = [client.infer("scale", inputs_for(module, {"x": ONE * n})) for n in range(50)]
            return [result.as_numpy("y").item() for result in await asyncio.gather(*calls)]

    assert asyncio.run(main()) == list(range(0, 100, 2))


def test_a_stream_answers_in_order_and_survives_errors(grpc_client):
    replies, inputs = queue.Queue(), inputs_for(tritonclient.grpc, {"x": ONE})
    grpc_client.start_stream(lambda result, error: replies.put(error or result))
    grpc_client.async_stream_infer("probe", inputs, request_id="slow", parameters={"sleep": 0.1})
    grpc_client.async_stream_infer("nope", inputs)
    for number in range(300):
        grpc_client.async_stream_infer("scale", inputs, request_id=str(number))
    grpc_client.stop_stream()
    slow, error, *rest = replies.queue
    assert "unknown model" in error.message()
    assert [result.get_response().id for result in (slow, *rest)] == ["slow", *map(str, range(300))]
    assert facts(slow)["triton_final_response"] is True


def test_a_stream_can_ask_for_errors_as_statuses(grpc_client):
    replies = queue.Queue()
    grpc_client.start_stream(lambda result, error: replies.put(error), headers={"triton_grpc_error": "true"})
    grpc_client.async_stream_infer("nope", inputs_for(tritonclient.grpc, {"x": ONE}))
    assert replies.get(timeout=30).status() == "StatusCode.NOT_FOUND"


def test_grpc_health_garbage_and_unknown_methods(server):
    with grpc.insecure_channel(server.grpc) as channel:
        health, asked = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        assert health.Check(asked).status == next(health.Watch(asked)).status == health_pb2.HealthCheckResponse.SERVING
        for method, code in (("ModelInfer", "INVALID_ARGUMENT"), ("Nope", "UNIMPLEMENTED")):
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(f"/inference.GRPCInferenceService/{method}")(b"\xff\xff")
            assert caught.value.code().name == code
