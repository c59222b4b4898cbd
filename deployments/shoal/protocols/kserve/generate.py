"""Triton's generate routes, where the request and each response are flat JSON objects."""

import math
from typing import Any

import msgspec

from shoal.protocols.kserve import elements, uploads
from shoal.protocols.kserve.output_options import OutputOptions
from shoal.protocols.parameters import apply_metadata, apply_parameters, text
from shoal.transports.http import EVENTS, JSON, Exchange, applied_field, applied_header, status_of
from shoal.transports.http_routes import parse_json
from shoal_cluster.config.spec import ModelSpec, TensorSpec
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, Request, Response, Result
from shoal_cluster.core.tensors import Tensor, size_of
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.scope import Scope

_BODY = msgspec.json.Decoder(dict[str, Any])
_ONE_RESPONSE = "generate expects model to produce exactly 1 response"


class _GenerateReply(Reply):
    """Encodes each response of a generate call as one flat JSON object."""

    exchange: Exchange
    spec: ModelSpec
    id: str

    def is_empty(self, response: Response) -> bool:
        """Says whether it is the response with which a decoupled model only ends its stream."""
        return self.spec.decoupled and not response.outputs


def _encode(model: str, echoed_id: str, response: Response) -> tuple[list[bytes], bytes]:
    body: dict[str, object] = {"id": echoed_id} if echoed_id else {}
    body |= {"model_name": model, "model_version": str(response.version), **(response.parameters or {})}
    for name, tensor in response.outputs.items():
        values = elements.to_json(name, tensor)
        body[name] = msgspec.Raw(bytes(values)[1:-1]) if math.prod(tensor.shape) == 1 else values
    return [msgspec.json.encode(body)], JSON


class OneResponse(_GenerateReply):
    """Answers `generate`, which needs the model to send exactly one response."""

    response: Response | None = None

    def write(self, result: Result) -> None:
        if isinstance(result, Failure):
            self.exchange.fail(result)
            return
        if not self.is_empty(result):
            if self.response:
                raise InvalidRequest(f"{_ONE_RESPONSE}, use generate_stream for this model")
            self.response = Response(result.outputs, result.parameters, result.version)
        if not result.final:
            result.acknowledge()
        elif self.response:
            self.exchange.applied = result.applied
            self.exchange.respond_with(size_of(self.response.outputs), _encode, self.spec.name, self.id, self.response)
        else:
            raise InvalidRequest(f"{_ONE_RESPONSE}, and the model sent none")


class EventStream(_GenerateReply):
    """Answers `generate_stream` with a server-sent event for each response."""

    def write(self, result: Result) -> None:
        exchange = self.exchange
        if isinstance(result, Failure):
            event = b"data: %b\n\n" % msgspec.json.encode({"error": result.message} | applied_field(result))
            if not exchange.streaming:  # The first result decides the HTTP status.
                exchange.respond(status_of(result), [event], EVENTS + applied_header(result))
            exchange.stream(EVENTS, event)
        elif not self.is_empty(result):
            exchange.stream(EVENTS, b"data: %b\n\n" % _encode(self.spec.name, self.id, result)[0][0])
        if isinstance(result, Response) and not result.final:
            exchange.when_writable(result.acknowledge)
        else:
            exchange.stream(EVENTS, None)


def generate(gateway: Gateway, kind: type[_GenerateReply], exchange: Exchange, model: str, version: str) -> None:
    def submit(request: Request) -> None:
        served = gateway.resolve(model, version)
        stream = served.spec.inputs.get("stream")
        if kind is OneResponse and stream and stream.optional and stream.datatype == "BOOL":
            request.inputs.setdefault("stream", _tensor("stream", stream, False))
        apply_metadata(request, exchange, served)
        if request.sequence_id:
            OutputOptions(served.spec).require_json_forms(())
        reply = kind(exchange, served.spec, request.id, sender=exchange.sender)
        exchange.on_hangup = reply.cancel
        if kind is EventStream:
            exchange.expect_events()
        gateway.submit(served, request, reply, math.inf, Scope(bool(version)))

    spec, body = gateway.resolve(model, version).spec, exchange.body
    if uploads.is_upload(exchange):
        exchange.decode(len(body), submit, uploads.decode, spec, body, exchange.headers.get(b"content-type", b""))
    else:
        exchange.decode(len(body), submit, _decode, spec, body)


def _decode(spec: ModelSpec, data: bytes) -> Request:
    body = parse_json(data, _BODY)
    if not isinstance(nested := body.pop("parameters", {}), dict):
        raise InvalidRequest("parameters must be a JSON object")
    fields = body | nested
    inputs = {name: _tensor(name, wanted, fields.pop(name)) for name, wanted in spec.inputs.items() if name in fields}
    request = Request(inputs, id=text("id", str(fields.pop("id", ""))))
    apply_parameters(request, fields)
    return request


def _tensor(name: str, wanted: TensorSpec, value: Any) -> Tensor:
    """Builds an input from a flat list. Its last variable dimension fits the values, and any others are 1."""
    values = value if isinstance(value, list) else [value]
    shape = list(map(abs, wanted.shape))
    if free := [axis for axis, size in enumerate(wanted.shape) if size == -1]:
        shape[free[-1]] = len(values) // math.prod(shape)
    return elements.from_json(name, wanted.datatype, tuple(shape), values)
