"""The decoders to fuzz, each with valid inputs to start from."""

import contextlib
import json
import struct
from pathlib import Path
from unittest import mock

import msgspec
from google.protobuf.message import DecodeError

from shoal.protocols import large_fields
from shoal.protocols.kserve import grpc_codec, http_codec
from shoal.protocols.kserve.shared_memory import Regions
from shoal.protocols.tf_serving import rest_api, rest_tensors, serving_api
from shoal.transports import http2
from shoal.transports.http_routes import parse_json
from shoal_cluster.backends.tensorflow.turns import TurnAssembler
from shoal_cluster.config import signatures
from shoal_cluster.core import tensor_proto
from shoal_cluster.core.errors import Code, ShoalError
from shoal_cluster.core.request import Request
from shoal_cluster.runtime.links import frames
from shoal_cluster.runtime.links.frames import FrameReader, FrameTooLarge
from shoal_cluster.scheduling.validation import RequestValidator
from shoal_protos import kserve_pb2, serving_pb2, tensorflow_pb2
from tests.support.http2 import OPENING, Echoing, frame, frames_in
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
    message, views = grpc_codec.parse(data)
    request = grpc_codec.decode(SPEC, message, views, NO_REGIONS)[0]
    if form := grpc_codec.form_of(data, message, request):
        for other in (data, data[:-1] + b"\1", data[::-1], data.replace(b"\1", b"\2")):
            if filled := form.fill(other):
                assert filled == grpc_codec.decode(SPEC, *grpc_codec.parse(other), NO_REGIONS)[0]
    check_validates_and_serializes(request)


def check_parses_as_protobuf_does(kind, paths, data):
    """Every field at `paths` counts as large here. Protobuf's own parse of the whole message is the oracle."""
    outcomes = []
    for parse in (lambda: (kind.FromString(data), {}), lambda: large_fields.parse(kind, data, paths, min_bytes=1)):
        try:
            outcomes.append(
                kind.FromString(large_fields.serialize(*parse(), paths)).SerializeToString(deterministic=True)
            )
        except DecodeError:
            outcomes.append(None)
    assert outcomes[0] == outcomes[1]


def large_kserve_fields(data):
    check_parses_as_protobuf_does(kserve_pb2.InferRequest, grpc_codec.RAW_INPUTS, data)


def large_predict_fields(data):
    check_parses_as_protobuf_does(serving_pb2.PredictRequest, serving_api.LARGE_INPUTS, data)


def link_frames(data):
    """The same frames come out of a stream wherever it is cut. Huge frames are refused."""
    outcomes = []
    for pieces in ([data], [data[: len(data) // 3], data[len(data) // 3 :]], [bytes([byte]) for byte in data]):
        reader = FrameReader()
        with contextlib.suppress(FrameTooLarge), mock.patch.object(frames, "MAX_FRAME_BYTES", MAX_BYTES):
            outcomes.append([list(map(bytes, frame)) for piece in pieces for frame in reader.feed(piece)])
    assert outcomes in ([], outcomes[:1] * 3)


def http2_frames(data):
    """A connection passes on the same requests wherever its bytes are cut, and closes each stream once."""
    outcomes = []
    for pieces in ([data], [data[: len(data) // 3], data[len(data) // 3 :]], [bytes([byte]) for byte in data]):
        server = Echoing()
        output = b"".join(map(server.feed, [OPENING, *pieces]))
        outcomes.append((server.has_failed, [stream.fields for stream in server.opened]))
        server.fail(http2.ErrorCode.NO_ERROR, "")
        assert all(stream.closings == 1 for stream in server.opened)
        assert sum(9 + len(payload) for *_, payload in frames_in(output)) == len(output)
    assert outcomes == outcomes[:1] * 3


def tensor_protos(data):
    tensor = tensor_proto.decode("x", tensorflow_pb2.TensorProto.FromString(data), MAX_BYTES)
    assert tensor.to_array().shape == tensor.shape
    for typed in (False, True):
        assert tensor_proto.decode("x", tensor_proto.encode(tensor, typed=typed), 0).shape == tensor.shape


def tf_rest(data):
    body = parse_json(data, rest_api._BODY)
    if "examples" in body:
        rest_tensors.example(body["examples"])
    inputs = rest_api.decode_predict(body, signatures.find(SPEC, ""))
    json.loads(rest_api.encode_predict(inputs, by_rows="instances" in body))
    check_validates_and_serializes(Request(inputs))


def split_stream(data):
    turns = TurnAssembler(SPEC, MAX_BYTES, lambda size_bytes: None)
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
    large_kserve_fields: [
        kserve_pb2.InferRequest(
            id="a", inputs=_GRPC_INPUTS, raw_input_contents=[b"x" * 130, b"", b"yz"]
        ).SerializeToString()
        + b"\x78\x96\1\x7d1234\x7912345678\x3a\1w"  # These are unknown fields of each wire type, and one more input.
    ],
    large_predict_fields: [
        serving_pb2.PredictRequest(
            inputs={"a": _proto(4, (130,), tensor_content=b"x" * 130), "b": _FLOATS}, output_filter=["y"]
        ).SerializeToString(deterministic=True)
        * 2
    ],
    link_frames: [frames.frame_of(b"abc") + struct.pack("<QH2Q", 2, 2, 0, 3) + b"dexyz" + frames.frame_of(b"")],
    http2_frames: [
        frame(http2.HEADERS, 0x28, 1, b"\1" + bytes(5) + b"\x83\x86\x84\0")
        + frame(http2.CONTINUATION, 4, 1, b"\x40\1x\1y")
        + frame(http2.HEADERS, 4, 3, b"\x83\x86\x84\xbe")
        + frame(http2.SETTINGS, 0, 0, b"\0\4\0\0\0\2")
        + frame(http2.DATA, 9, 1, b"\2abc\0\0")
        + frame(http2.WINDOW_UPDATE, 0, 1, b"\0\0\0\1")
        + frame(http2.PING, 0, 0, bytes(8))
        + frame(http2.RST_STREAM, 0, 3, bytes(4))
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
