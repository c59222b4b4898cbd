import contextlib
import json
import math
from pathlib import Path

import msgspec
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.protocols.kserve import grpc_codec, http_codec
from shoal.protocols.kserve.output_options import OutputOptions, classify
from shoal.protocols.kserve.shared_memory import Regions
from shoal_cluster.core.errors import InvalidRequest, Unsupported
from shoal_cluster.core.request import Request, Response
from shoal_cluster.core.tensors import DTYPES, Tensor
from shoal_cluster.scheduling.validation import RequestValidator
from shoal_protos import kserve_pb2 as pb
from tests.support.specs import spec_of

NO_REGIONS = Regions(Path(), allowed=False, max_input_bytes=0)


def spec_for(datatype):
    tensor = f"data_type: TYPE_{datatype.replace('BYTES', 'STRING')} dims: -1"
    return spec_of(f'max_batch_size: 2 input {{ name: "x" {tensor} }} output {{ name: "y" {tensor} }}')


def accept(datatype, body, raw=None):
    text = body if isinstance(body, bytes) else json.dumps(body).encode()
    spec = spec_for(datatype)
    request, _ = http_codec.decode(spec, text + (raw or b""), None if raw is None else b"%d" % len(text), NO_REGIONS)
    RequestValidator(spec).validate(request)
    return request


def body(datatype, data=None, shape=(1, 1), **more):
    return {"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data, **more}]}


@pytest.mark.parametrize(
    ("datatype", "data"),
    [
        ("INT8", [300]),
        ("INT8", [1.5]),
        ("INT8", [True]),
        ("UINT8", [-1]),
        ("UINT64", [2**64]),
        ("INT32", ["1"]),
        ("FP32", [None]),
        ("FP32", [1e39]),
        ("FP32", [10**400]),
        ("BOOL", [1]),
        ("BYTES", [1]),
        ("BYTES", ["\ud800"]),
        ("FP16", [1.0]),
        ("FP32", [1, 2]),
        ("FP32", [[1], 2]),
        ("FP32", 1),
    ],
)
def test_nothing_is_cast_silently_and_the_message_names_the_tensor(datatype, data):
    with pytest.raises(InvalidRequest, match="input 'x'"):
        accept(datatype, body(datatype, data))


def test_json_as_people_write_it():
    text = json.dumps(body("FP32", [[1, 2.0], [math.inf, math.nan]], [2, 2]), indent=1).replace("\n", "\r\n")
    array = accept("FP32", text.encode("utf-8-sig")).inputs["x"].to_array()
    np.testing.assert_array_equal(array, [[1, 2], [math.inf, math.nan]])


def test_nan_and_infinity_are_written_as_triton_writes_them():
    response = Response({"y": Tensor.from_array(np.array([[math.nan, -math.inf, 0.5]], np.float32))})
    (head,), _ = http_codec.encode(response, OutputOptions(spec_for("FP32")))
    assert b"[NaN, -Infinity, 0.5]" in head


@pytest.mark.parametrize(
    ("datatype", "shape", "raw", "size", "complaint"),
    [
        ("FP32", [1, 2], bytes(4), 4, "Expected 8, got 4"),
        ("FP32", [1, 2**38], bytes(4), 4, "byte size mismatch"),
        ("FP32", [1, 2**62], b"", 0, "real sizes"),
        ("FP32", [1, -1], b"", 0, "real sizes"),
        ("FP32", [0, 1], b"", 0, "at least 1"),
        ("FP32", [3, 1], bytes(12), 12, "batch-size must be <= 2"),
        ("FP32", [1], bytes(4), 4, "unexpected shape for input 'x'"),
        ("FP32", [1, 1], bytes(4), 8, "4 bytes are left"),
        ("FP32", [1, 1], bytes(8), 4, "belong to no input"),
        ("BOOL", [1, 1], b"\2", 1, "only 0 and 1"),
        ("BYTES", [1, 1], b"\xff\xff\xff\xffa", 5, "runs past the end"),
        ("BYTES", [1, 1], bytes(8), 8, "got more"),
        ("BYTES", [1, 2**20], bytes(8), 8, "got 2"),
        ("BYTES", [1, 2**38], bytes(8), 8, "at most 1048576"),
    ],
)
def test_a_declared_shape_is_checked_against_the_bytes(datatype, shape, raw, size, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        accept(datatype, body(datatype, shape=shape, parameters={"binary_data_size": size}), raw)


def test_content_is_checked_even_when_the_same_sizes_passed_before():
    validator = RequestValidator(spec_for("BOOL"))
    validator.validate(Request({"x": Tensor("BOOL", (1, 1), b"\1")}))
    with pytest.raises(InvalidRequest):
        validator.validate(Request({"x": Tensor("BOOL", (1, 1), b"\2")}))


@pytest.mark.parametrize(
    "parameters",
    [
        {"priority": -1},
        {"timeout": "1"},
        {"sequence_start": 1},
        {"triton_x": 1},
        {"a": [1]},
        {"a": 2**63},
        {"request_id": 1.5},
    ],
)
def test_bad_parameters_are_refused_by_name(parameters):
    with pytest.raises(InvalidRequest, match=next(iter(parameters))):
        accept("FP32", body("FP32", [1]) | {"parameters": parameters})


def test_grpc_typed_contents_are_range_checked():
    def decode(**contents):
        tensor = pb.Tensor(name="x", datatype="INT8", shape=[1, 1], contents=contents)
        return grpc_codec.decode(spec_for("INT8"), pb.InferRequest(inputs=[tensor]), {}, NO_REGIONS)[0]

    assert decode(int_contents=[-128]).inputs["x"].to_array().tolist() == [[-128]]
    for contents in ({"int_contents": [300]}, {"fp32_contents": [1]}, {}):
        with pytest.raises(InvalidRequest, match="input 'x'"):
            decode(**contents)


def test_classification_puts_the_best_first_with_its_label():
    spec = spec_of("max_batch_size: 2", labels={"y": ["ant", "bee"]})
    floats = classify(spec, "y", Tensor.from_array(np.array([[0.125, 0.875, 0.5]], np.float32)), 9)
    assert floats.to_array().tolist() == [[b"0.875000:1:bee", b"0.500000:2", b"0.125000:0:ant"]]
    integers = classify(spec, "y", Tensor.from_array(np.array([[-128, 127], [0, 0]], np.int8)), 1)
    assert integers.to_array().tolist() == [[b"127:1:bee"], [b"0:0:ant"]]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=3),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)
NAMES = st.sampled_from(["priority", "timeout", "sequence_id", "request_id", "binary_data_size", "classification", "a"])
PARAMETERS = st.dictionaries(NAMES, VALUES, max_size=2)
FUZZ = settings(max_examples=400, derandomize=True, deadline=None, database=None)


def must_travel(request):
    """A validated request is batched with other clients' requests, so it must not be able to fail later."""
    for tensor in msgspec.msgpack.decode(msgspec.msgpack.encode(request), type=Request).inputs.values():
        assert tensor.to_array().shape == tensor.shape


@FUZZ
@given(st.sampled_from(list(DTYPES)), VALUES, st.just([1, 1]) | VALUES, PARAMETERS, PARAMETERS, st.none() | VALUES)
def test_any_json_is_accepted_or_refused_cleanly(datatype, data, shape, own, parameters, echoed):
    extra = {"parameters": parameters, "id": echoed, "outputs": [{"name": "y", "parameters": own}]}
    with contextlib.suppress(InvalidRequest, Unsupported):
        must_travel(accept(datatype, body(datatype, [data], shape, parameters=own) | extra))


@FUZZ
@given(st.sampled_from(list(DTYPES)), st.binary(max_size=8), st.integers(0, 30), st.binary(max_size=2))
def test_any_damaged_message_is_accepted_or_refused_cleanly(datatype, raw, at, damage):
    tensor = pb.Tensor(name="x", datatype=datatype, shape=[1, 1])
    data, spec = pb.InferRequest(inputs=[tensor], raw_input_contents=[raw]).SerializeToString(), spec_for(datatype)
    with contextlib.suppress(InvalidRequest, DecodeError):
        request, _ = grpc_codec.decode(
            spec, *grpc_codec.parse(data[:at] + damage + data[at + len(damage) :]), NO_REGIONS
        )
        RequestValidator(spec).validate(request)
        must_travel(request)


@pytest.mark.parametrize("size", [3, 40_000])
def test_a_form_fits_only_requests_that_differ_from_its_own_in_their_data(size):
    def payload(value, name="x", **fields):
        inputs = [{"name": each, "datatype": "INT8", "shape": [1, size]} for each in (name, "z")]
        raw = [bytes([value]) * size, bytes(size)]
        return pb.InferRequest(model_name="m", inputs=inputs, raw_input_contents=raw, **fields).SerializeToString()

    def parsed(data):
        message, views = grpc_codec.parse(data)
        return message, grpc_codec.decode(spec_for("INT8"), message, views, NO_REGIONS)[0]

    form = grpc_codec.form_of(payload(1), *parsed(payload(1)))
    assert form.fill(payload(2)) == form.fill(memoryview(payload(2))) == parsed(payload(2))[1] != parsed(payload(1))[1]
    assert form.fill(payload(1, "y")) is None
    late_name = payload(1) + pb.InferRequest(model_name="n").SerializeToString()
    for odd in (payload(1, id="a"), payload(1, parameters={"priority": {"int64_param": 1}}), late_name):
        assert grpc_codec.form_of(odd, *parsed(odd)) is None
