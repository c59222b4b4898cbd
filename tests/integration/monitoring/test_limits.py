"""Requests that are small to send and huge to hold, at a router that may grow by only 512 MiB."""

import gzip
import json

import grpc
import psutil
import pytest

from shoal_protos import serving_pb2 as pb
from tests.support.clients import Router

INFER = "/v2/models/probe/infer"


@pytest.fixture(scope="module")
def router(server):
    about = server.status()["routers"][0]
    process = psutil.Process(about["pid"])
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**29, before[1]))
    yield Router(about["http"], about["grpc"])
    process.rlimit(psutil.RLIMIT_AS, before)


def tensor(shape, data="[1]", more=""):
    return f'{{{more}"inputs": [{{"name": "x", "datatype": "FP32", "shape": {shape}, "data": {data}}}]}}'.encode()


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (INFER, lambda: bytes(65 * 2**20), "--http-max-input-size"),
        (INFER, lambda: tensor([1, 1], "[" * 100_000 + "]" * 100_000), "nested"),
        (INFER, lambda: tensor([1, 1], "[" + "[]," * 20_000_000 + "[]]"), "4194304 lists"),
        (INFER, lambda: tensor([1] * 33), "at most 32"),
        (INFER, lambda: tensor([2**40, 2**40]), "real sizes"),
        (
            INFER,
            lambda: tensor([1, 1], more=f'"parameters": {json.dumps(dict.fromkeys(range(1025), 1))},'),
            "at most 1024",
        ),
        ("/v1/models/probe:predict", lambda: b'{"inputs": %b}' % (b"[" * 40 + b"]" * 40), "32 deep"),
        ("/v1/models/loud:predict", lambda: json.dumps({"inputs": [[""] * (2**20 + 1)]}).encode(), "at most 1048576"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_http_refusals_name_the_limit(router, path, body, words):
    response = router.post(path, body())
    assert response.status_code == 400 and words in response.text
    assert router.ask("probe").ok


def test_the_size_counts_after_decompression(router):
    response = router.post(INFER, gzip.compress(bytes(2**30), 1), headers={"Content-Encoding": "gzip"})
    assert response.status_code == 400 and "--http-max-input-size" in response.text


@pytest.mark.parametrize(
    ("model", "dtype", "size", "words"),
    [("probe", "DT_FLOAT", 2**34, "--grpc-max-input-size"), ("loud", "DT_STRING", 2**25, "at most 1048576")],
)
def test_a_tensor_proto_cannot_expand_without_end(router, model, dtype, size, words):
    x = {"dtype": dtype, "tensor_shape": {"dim": [{"size": 1}, {"size": size}]}}
    request = pb.PredictRequest(model_spec={"name": model}, inputs={"x": x}).SerializeToString()
    with grpc.insecure_channel(router.grpc) as channel, pytest.raises(grpc.RpcError, match=words):
        channel.unary_unary("/tensorflow.serving.PredictionService/Predict")(request)
