"""Decodes and encodes inference over HTTP, where tensors are in the JSON or follow it as raw bytes."""

import math
from typing import Any

import msgspec

from shoal.protocols.kserve import elements
from shoal.protocols.kserve.output_options import OutputOptions
from shoal.protocols.kserve.shared_memory import Regions
from shoal.protocols.parameters import apply_parameters, check_tensor_count, count, text
from shoal.transports.http import JSON
from shoal.transports.http_routes import parse_json
from shoal.transports.offload import HEAVY_BYTES
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.request import Request, Response
from shoal_cluster.core.tensors import DTYPES, Buffer, Tensor, element_count, pack_strings, show_shape

_BINARY = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"


class _Input(msgspec.Struct, gc=False):
    """One input in the JSON of an inference request."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any = None
    parameters: dict[str, Any] | None = None


class _Output(msgspec.Struct, gc=False):
    """One requested output in the JSON of an inference request."""

    name: str
    parameters: dict[str, Any] | None = None


class _Body(msgspec.Struct, gc=False):
    """The JSON of an inference request."""

    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


_BODY = msgspec.json.Decoder(_Body)


def decode(
    spec: ModelSpec, body: bytes, header_length: bytes | None, regions: Regions
) -> tuple[Request, OutputOptions]:
    json_bytes = len(body) if header_length is None else json_length(header_length, len(body))
    if header_length is not None and not json_bytes:
        return Request(_only_input(spec, body)), OutputOptions(spec, all_binary=True)
    parsed = parse_json(body[:json_bytes], _BODY)
    if json_bytes >= HEAVY_BYTES:  # A helper must not hand the router something that is slow even to take.
        check_tensor_count(len(parsed.inputs) + len(parsed.outputs or ()))
        for entry in parsed.inputs:
            element_count(entry.name, entry.shape)
    request, options = Request(_inputs(parsed.inputs, memoryview(body)[json_bytes:], regions)), OutputOptions(spec)
    if parsed.id:
        request.id = options.id = text("id", parsed.id)
    if parsed.parameters:
        apply_parameters(request, parsed.parameters)
        options.all_binary, options.traced = parsed.parameters.get("binary_data_output", False), bool(request.trace)
    if parsed.outputs:
        request.outputs = tuple({output.name: None for output in parsed.outputs})
        for output in parsed.outputs:
            if output.parameters:
                options.add_output(output.name, output.parameters, regions)
    return request, options


def encode(response: Response, options: OutputOptions) -> tuple[list[Buffer], bytes]:
    """Returns the pieces of the body, and its header lines."""
    outputs: list[dict[str, object]] = []
    raw: list[Buffer] = []
    for name, produced in response.outputs.items():
        tensor = options.prepare(name, produced)
        output: dict[str, object] = {"name": name, "datatype": tensor.datatype, "shape": tensor.shape}
        outputs.append(output)
        if name in options.shared_memory:
            continue
        if options.binary.get(name, options.all_binary):
            output["parameters"] = {"binary_data_size": len(tensor.data)}
            raw.append(tensor.data)
        else:
            output["data"] = elements.to_json(name, tensor)
    body: dict[str, object] = {"id": options.id} if options.id else {}
    body["model_name"], body["model_version"] = options.spec.name, str(response.version)
    if parameters := options.parameters_of(response):
        body["parameters"] = parameters
    body["outputs"] = outputs
    head = msgspec.json.encode(body)
    return [head, *raw], _BINARY % len(head) if raw else JSON


def json_length(header: bytes | None, body_bytes: int) -> int:
    if header is None:
        return body_bytes
    if not header.strip().isdigit() or len(header) > 20 or int(header) > body_bytes:
        raise InvalidRequest(
            f"Inference-Header-Content-Length must be the length of the JSON part, at most {body_bytes} here"
        )
    return int(header)


def _inputs(entries: list[_Input], raw: memoryview, regions: Regions) -> dict[str, Tensor]:
    inputs = {}
    for entry in entries:
        name, size, shared = entry.name, None, None
        if name in inputs:
            raise InvalidRequest(f"input {name!r} is given twice; send it once")
        if entry.parameters:
            size, shared = entry.parameters.get("binary_data_size"), regions.read(name, entry.parameters)
        if shared is not None and size is None and entry.data is None:
            inputs[name] = Tensor(entry.datatype, entry.shape, shared)
        elif shared is not None:
            raise InvalidRequest(f"input {name!r} is in shared memory, so it takes neither data nor binary_data_size")
        elif size is None and type(entry.data) is list:
            inputs[name] = elements.from_json(name, entry.datatype, entry.shape, entry.data)
        elif size is None or entry.data is not None:
            raise InvalidRequest(f"input {name!r} needs either a list as its data, or a binary_data_size")
        elif count("binary_data_size", size) > len(raw):
            raise InvalidRequest(
                f"input {name!r} has a binary_data_size of {size} but {len(raw)} bytes are left; "
                "check the sizes and Inference-Header-Content-Length"
            )
        else:
            inputs[name], raw = Tensor(entry.datatype, entry.shape, raw[:size]), raw[size:]
    if raw:
        raise InvalidRequest(f"{len(raw)} bytes of the body belong to no input; check each binary_data_size")
    return inputs


def _only_input(spec: ModelSpec, body: bytes) -> dict[str, Tensor]:
    """Decodes a body with a header length of 0, which is one row of the model's only input."""
    if len(spec.inputs) != 1:
        raise InvalidRequest(f"a body without JSON needs a model with one input, and {spec.name!r} has more")
    ((name, wanted),) = spec.inputs.items()
    shape = (1, *wanted.shape[1:]) if spec.max_batch_size else wanted.shape
    if shape.count(-1) > 1 or (wanted.datatype == "BYTES" and set(shape) != {1}):
        raise InvalidRequest(f"the shape {show_shape(shape)} of input {name!r} cannot be told from bytes alone")
    if wanted.datatype == "BYTES":
        return {name: Tensor("BYTES", shape, pack_strings([body]))}
    free = len(body) // (abs(math.prod(shape)) * DTYPES[wanted.datatype].itemsize)
    return {name: Tensor(wanted.datatype, tuple(free if size == -1 else size for size in shape), body)}
