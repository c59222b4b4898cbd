"""Inference requests and responses as protobuf messages."""

from collections.abc import Mapping
from typing import Any

from shoal.kserve import elements
from shoal.kserve.classification import classes_asked, classify, refuse_shared_memory
from shoal.kserve.parameters import apply_parameters
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.errors import InvalidRequest
from shoal_cluster.request import Parameters, Request, Response
from shoal_cluster.tensors import Tensor
from shoal_protos import kserve_pb2 as pb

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
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def decode(spec: ModelSpec, message: pb.InferRequest) -> tuple[Request, dict[str, int]]:
    """The request, and how many classes it wants of each output."""
    entries, raw = message.inputs[:], message.raw_input_contents[:]  # Slicing is far quicker than iterating.
    if raw and len(raw) != len(entries):
        for entry in entries:
            refuse_shared_memory(entry.parameters)
        raise InvalidRequest(f"there are {len(entries)} inputs but {len(raw)} raw_input_contents; send one for each")
    inputs = {}
    for index, entry in enumerate(entries):
        if not raw:
            inputs[entry.name] = _from_contents(entry)
        elif entry.HasField("contents") and entry.contents.ListFields():
            raise InvalidRequest(f"input {entry.name!r} has contents beside raw_input_contents; use only one")
        else:
            inputs[entry.name] = Tensor(entry.datatype, tuple(entry.shape[:]), raw[index])
    if len(inputs) != len(entries):
        raise InvalidRequest("an input is given twice; send each once")
    request, classes = Request(inputs, id=message.id), {}
    if message.parameters:
        apply_parameters(request, values_of(message.parameters))
    if message.outputs:
        classes = {
            output.name: classes_asked(spec, output.name, values_of(output.parameters)) if output.parameters else 0
            for output in message.outputs
        }
        request.outputs = tuple(classes)
    return request, classes


def encode(message: pb.InferResponse, spec: ModelSpec, response: Response, classes: dict[str, int]) -> None:
    message.model_name, message.model_version = spec.name, str(response.version)
    add, raw = message.outputs.add, message.raw_output_contents
    for name, tensor in response.outputs.items():
        if top := classes.get(name):
            tensor = classify(spec, name, tensor, top)
        add(name=name, datatype=tensor.datatype, shape=tensor.shape)
        raw.append(bytes(tensor.data))
    if response.parameters:
        set_parameters(message, response.parameters)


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


def _from_contents(entry: pb.Tensor) -> Tensor:
    refuse_shared_memory(entry.parameters)
    if (field := _CONTENTS.get(entry.datatype)) is None:
        raise elements.no_list_form(entry.name, entry.datatype)
    if any(used.name != field for used, _ in entry.contents.ListFields()):
        raise InvalidRequest(f"input {entry.name!r} is {entry.datatype}; put its values in {field} and nowhere else")
    return elements.from_values(entry.name, entry.datatype, tuple(entry.shape), getattr(entry.contents, field))
