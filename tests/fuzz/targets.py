"""The decoders to fuzz, each with valid inputs to start from."""

import contextlib
import json
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from shoal.protocols.kserve import grpc_codec, http_codec
from shoal.protocols.kserve.shared_memory import Regions
from shoal.protocols.tf_serving import rest_api, rest_predict, rest_tensors
from shoal.transports.http_routes import parse_json
from shoal_cluster.backends.tensorflow.turns import Turns
from shoal_cluster.config import signatures
from shoal_cluster.core import tensor_proto
from shoal_cluster.core.errors import Code, ShoalError
from shoal_cluster.core.request import Request
from shoal_cluster.scheduling.validation import RequestValidator
from shoal_protos import kserve_pb2, serving_pb2, tensorflow_pb2
from tests.support.specs import spec_of

TYPES = {"f": "FP32", "h": "FP16", "i": "INT8", "u": "UINT64", "b": "BOOL", "s": "STRING"}
SPEC = spec_of(
    "".join(f'input {{ name: "{n}" data_type: TYPE_{t} dims: [-1, -1] optional: true }}' for n, t in TYPES.items())
    + 'output { name: "y" data_type: TYPE_FP32 dims: 1 }'
)
NO_REGIONS = Regions(Path(), allowed=False, max_input_bytes=0)
MAX_BYTES = 2**16
SEPARATOR = b"\xff||"


def check_validates_and_serializes(request):
    RequestValidator(SPEC).validate(request)
    for tensor in msgspec.msgpack.decode(msgspec.msgpack.encode(request), type=Request).inputs.values():
        assert tensor.to_array().shape == tensor.shape


def kserve_http(data):
    head, binary, raw = data.partition(SEPARATOR)
    check_validates_and_serializes(
        http_codec.decode(SPEC, head + raw, b"%d" % len(head) if binary else None, NO_REGIONS)[0]
    )


def kserve_grpc(data):
    check_validates_and_serializes(grpc_codec.decode(SPEC, kserve_pb2.InferRequest.FromString(data), NO_REGIONS)[0])


def tensor_protos(data):
    tensor = tensor_proto.decode("x", tensorflow_pb2.TensorProto.FromString(data), MAX_BYTES)
    assert tensor.to_array().shape == tensor.shape
    for typed in (False, True):
        assert tensor_proto.decode("x", tensor_proto.encode(tensor, typed=typed), 0).shape == tensor.shape


def tf_rest(data):
    body = parse_json(data, rest_api._BODY)
    if "examples" in body:
        rest_tensors.example(body["examples"])
    inputs = rest_predict.decode(body, signatures.find(SPEC, ""))
    json.loads(rest_predict.encode(inputs, by_rows="instances" in body))
    check_validates_and_serializes(Request(inputs))


def split_stream(data):
    turns = Turns(SPEC, MAX_BYTES, lambda size_bytes: None)
    for message in data.split(SEPARATOR):
        if turn := turns.add(serving_pb2.PredictRequest.FromString(message)):
            check_validates_and_serializes(turn.assemble(SPEC).request)
    turns.close()


def run(target, data):
    with contextlib.suppress(DecodeError):
        try:
            target(data)
        except ShoalError as error:
            if error.code in (Code.INTERNAL, Code.UNKNOWN):
                raise


def _proto(dtype, shape, **fields):
    return tensorflow_pb2.TensorProto(dtype=dtype, tensor_shape=tensor_proto.shape_proto(shape), **fields)


def _piece(state, axis, **inputs):
    options = {"request_state": state, "split_dimensions": dict.fromkeys(inputs, axis)}
    return serving_pb2.PredictRequest(inputs=inputs, predict_streamed_options=options).SerializeToString()


_FLOATS, _STRINGS = _proto(1, (1, 2), float_val=[1]), _proto(7, (1, 2), tensor_content=b"\1\2abc")
_VALUES = {"f": [1.5, 2], "h": [1e4, 0], "i": [-1, 2], "u": [1, 2**63], "b": [True, False], "s": ["é", {"b64": "AA=="}]}
_GRPC_INPUTS = [{"name": "s", "datatype": "BYTES", "shape": [1, 1]}, {"name": "b", "datatype": "BOOL", "shape": [1, 1]}]
SEEDS = {
    kserve_http: [
        b'{"id":"a","parameters":{"priority":1,"request_id":"-7","x":1.5},"outputs":[{"name":"y","parameters":'
        b'{"classification":2}}],"inputs":[{"name":"f","datatype":"FP32","shape":[1,2],"data":[[1,NaN]]}]}',
        b'{"inputs":[{"name":"s","datatype":"BYTES","shape":[1,2],"parameters":{"binary_data_size":9}}]}'
        + SEPARATOR
        + b"\1\0\0\0a\0\0\0\0",
    ],
    kserve_grpc: [
        kserve_pb2.InferRequest(inputs=_GRPC_INPUTS, raw_input_contents=[b"\1\0\0\0a", b"\1"]).SerializeToString(),
        kserve_pb2.InferRequest(
            inputs=[{"name": "i", "datatype": "INT8", "shape": [1, 2], "contents": {"int_contents": [1, -2]}}],
            parameters={"sequence_id": {"string_param": "a"}},
        ).SerializeToString(),
    ],
    tensor_protos: [
        proto.SerializeToString()
        for proto in (_FLOATS, _STRINGS, _proto(19, (), half_val=[1]), _proto(8, (2,), scomplex_val=[1, 2]))
    ],
    tf_rest: [
        json.dumps({"instances": [_VALUES, _VALUES]}).encode(),
        json.dumps(
            {"examples": {"a": [1.0], "b": 1, "c": "x"}, "inputs": {k: [v] for k, v in _VALUES.items()}}
        ).encode(),
    ],
    split_stream: [
        SEPARATOR.join(_piece(state, axis, f=_FLOATS, s=_STRINGS) for state in ("SPLIT", "END_SPLIT"))
        for axis in (0, 1)
    ],
}
