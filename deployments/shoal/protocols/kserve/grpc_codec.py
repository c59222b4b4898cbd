"""Decodes inference requests from protobuf messages, and encodes their responses."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from shoal.protocols import large_fields
from shoal.protocols.kserve import elements
from shoal.protocols.kserve.output_options import OutputOptions
from shoal.protocols.kserve.shared_memory import Regions
from shoal.protocols.large_fields import Views
from shoal.protocols.parameters import MAX_TENSORS, WrongType, apply_parameters, check_tensor_count
from shoal.transports.offload import HEAVY_BYTES
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.request import Parameters, Request, Response
from shoal_cluster.core.tensors import LARGE_BYTES, Buffer, Shape, Tensor, element_count
from shoal_protos import kserve_pb2 as pb

POLICY = "shoal.host_policy"
"""The parameter that marks an input as the buffer for the instances under one host policy."""

RAW_INPUTS = {pb.InferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER: None}
_CONTENTS = {
    "BOOL": "bool_contents",
    "INT8": "int_contents",
    "INT16": "int_contents",
    "INT32": "int_contents",
    "INT64": "int64_contents",
    "UINT8": "uint_contents",
    "UINT16": "uint_contents",
    "UINT32": "uint_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
_MAX_FORM_BYTES = 4096
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


class Form(NamedTuple):
    """A plain request without its data. Clients send the same few again and again, so parsing each once is enough."""

    model: str
    version: str
    outputs: tuple[str, ...]
    inputs: list[tuple[str, str, Shape, int, bytes, int]]
    """Each has its name, datatype and shape, where the bytes before its data begin, those bytes, and its size."""

    def fill(self, payload: Buffer) -> Request | None:
        """Returns None if a payload of the same size differs in more than its data."""
        inputs, view = {}, memoryview(payload)
        for name, datatype, shape, at, before, size in self.inputs:
            start = at + len(before)
            if bytes(payload[at:start]) != before:
                return None
            inputs[name] = Tensor(datatype, shape, (payload if size < LARGE_BYTES else view)[start : start + size])
        return Request(inputs, self.outputs)


def form_of(payload: Buffer, message: pb.InferRequest, request: Request) -> Form | None:
    """Returns None for a request that has an ID or parameters, or does not end with the raw data of all its inputs."""
    if message.id or message.parameters or not 0 < len(request.inputs) == len(message.raw_input_contents):
        return None
    if any(entry.parameters for entry in message.inputs) or any(entry.parameters for entry in message.outputs):
        return None
    tensors = list(request.inputs.values())
    tags = [large_fields.tag_of(pb.InferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER, len(t.data)) for t in tensors]
    head_bytes = len(payload) - sum(map(len, tags)) - sum(len(tensor.data) for tensor in tensors)
    if not 0 < head_bytes <= _MAX_FORM_BYTES:
        return None
    head = bytes(payload[:head_bytes])
    try:
        if pb.InferRequest.FromString(head).raw_input_contents:
            return None
    except DecodeError:
        return None
    form, at = Form(message.model_name, message.model_version, request.outputs, []), 0
    for name, tensor, before in zip(request.inputs, tensors, [head + tags[0], *tags[1:]], strict=True):
        form.inputs.append((name, tensor.datatype, tensor.shape, at, before, len(tensor.data)))
        at += len(before) + len(tensor.data)
    return form if form.fill(payload) else None


def parse(payload: bytes) -> tuple[pb.InferRequest, Views]:
    return large_fields.parse(pb.InferRequest, payload, RAW_INPUTS)


def is_heavy(payload: bytes) -> bool:
    """Says whether a request should go through `with_raw_inputs`, in a helper, before it is parsed."""
    return len(payload) >= HEAVY_BYTES and len(large_fields.cut(payload, RAW_INPUTS)[0]) >= HEAVY_BYTES


def with_raw_inputs(payload: bytes) -> tuple[str, bytes | InvalidRequest]:
    """Returns a request's ID, and an equal request that is quick to decode or the reason why there is none."""
    message = pb.InferRequest.FromString(payload)
    message.DiscardUnknownFields()
    try:
        check_tensor_count(max(len(message.inputs) + len(message.outputs), len(message.raw_input_contents)))
        parameters = [
            message.parameters,
            *(t.parameters for t in message.inputs),
            *(t.parameters for t in message.outputs),
        ]
        if sum(map(len, parameters)) > MAX_TENSORS:
            raise InvalidRequest(f"the request and its tensors have over {MAX_TENSORS} parameters; send fewer")
        is_raw = bool(message.raw_input_contents)
        for entry in message.inputs:
            element_count(entry.name, tuple(entry.shape))
            if not is_raw and "shared_memory_region" not in entry.parameters:
                message.raw_input_contents.append(bytes(_from_contents(entry).data))
                entry.ClearField("contents")
            elif entry.contents.ListFields():
                raise _given_twice(entry.name)
    except InvalidRequest as error:
        return message.id, error
    return message.id, message.SerializeToString()


def decode(spec: ModelSpec, message: pb.InferRequest, views: Views, regions: Regions) -> tuple[Request, OutputOptions]:
    request, options = Request({}, id=message.id), OutputOptions(spec, message.id)
    entries = message.inputs[:]  # Slicing is far quicker than iterating.
    raw: Sequence[Buffer] = message.raw_input_contents[:]
    if views:
        raw = [views.get(data, data) for data in map(bytes, raw)]
    is_raw, position = bool(raw), 0
    for entry in entries:
        name, inputs = entry.name, request.inputs
        data: Buffer | None = None
        if entry.parameters:
            parameters = values_of(entry.parameters)
            data = regions.read(name, parameters)
            if policy := parameters.get(POLICY):
                request.by_policy = request.by_policy or {}
                inputs = request.by_policy.setdefault(str(policy), {})
        if name in inputs:
            raise InvalidRequest(f"input {name!r} is given twice; send it once")
        if data is None and is_raw:
            data, position = raw[position] if position < len(raw) else b"", position + 1
        if data is None:
            inputs[name] = _from_contents(entry)
        elif entry.HasField("contents") and entry.contents.ListFields():
            raise _given_twice(name)
        else:
            inputs[name] = Tensor(entry.datatype, tuple(entry.shape[:]), data)
    if position != len(raw):
        raise InvalidRequest(f"there are {position} inputs but {len(raw)} raw_input_contents; send one for each")
    if message.parameters:
        try:
            apply_parameters(request, values_of(message.parameters))
        except WrongType as error:
            raise InvalidRequest(error.over_grpc) from None
        options.traced = bool(request.trace)
    if outputs := message.outputs[:]:
        request.outputs = tuple({output.name: None for output in outputs})
        for output in outputs:
            if output.parameters:
                options.add_output(output.name, values_of(output.parameters), regions)
    return request, options


def encode(response: Response, options: OutputOptions) -> bytes:
    return b"".join(_pieces(response, options, None))


def encode_for_stream(response: Response, options: OutputOptions) -> bytes:
    pieces = _pieces(response, options, response.final)
    tag = large_fields.tag_of(pb.StreamResponse.INFER_RESPONSE_FIELD_NUMBER, sum(map(len, pieces)))
    return b"".join([tag, *pieces])


def _pieces(response: Response, options: OutputOptions, final: bool | None) -> list[Buffer]:
    """Serialized messages merge when they are joined. So what repeats is serialized once, and data is copied once."""
    pieces: list[Buffer] = [_model_fields(options.spec.name, response.version, final)]
    for name, produced in response.outputs.items():
        tensor = options.prepare(name, produced)
        pieces += _output_fields(name, tensor.datatype, tensor.shape, len(tensor.data)), tensor.data
    if (parameters := options.parameters_of(response)) or options.id:
        message = pb.InferResponse(id=options.id)
        set_parameters(message, parameters or {})
        pieces.append(message.SerializeToString())
    return pieces


@functools.lru_cache(1024)
def _model_fields(model: str, version: int, final: bool | None) -> bytes:
    message = pb.InferResponse(model_name=model, model_version=str(version))
    if final is not None:
        set_parameters(message, {"triton_final_response": final})
    return message.SerializeToString()


@functools.lru_cache(4096)
def _output_fields(name: str, datatype: str, shape: Shape, size_bytes: int) -> bytes:
    """Returns all that stands before an output's raw data."""
    message = pb.InferResponse(outputs=[pb.Tensor(name=name, datatype=datatype, shape=shape)])
    tag = large_fields.tag_of(pb.InferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, size_bytes)
    return message.SerializeToString() + tag


def set_parameters(message: pb.InferRequest | pb.InferResponse, parameters: Parameters) -> None:
    for name, value in parameters.items():
        if (field := _PARAMETER_FIELDS.get(type(value))) is None:
            raise InvalidRequest(f"parameter {name!r} must be a bool, an int, a float or a str")
        setattr(message.parameters[name], "uint64_param" if type(value) is int and value >= 2**63 else field, value)


def values_of(parameters: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name in parameters:
        parameter = parameters[name]
        choice = parameter.WhichOneof("parameter_choice")
        values[name] = getattr(parameter, choice) if choice else None
    return values


def _given_twice(name: str) -> InvalidRequest:
    return InvalidRequest(f"input {name!r} has contents beside raw bytes or shared memory; use only one")


def _from_contents(entry: pb.Tensor) -> Tensor:
    if (field := _CONTENTS.get(entry.datatype)) is None:
        raise elements.no_list_form(entry.name, entry.datatype)
    if any(used.name != field for used, _ in entry.contents.ListFields()):
        raise InvalidRequest(f"input {entry.name!r} is {entry.datatype}; put its values in {field} and nowhere else")
    return elements.from_values(entry.name, entry.datatype, tuple(entry.shape), getattr(entry.contents, field))
