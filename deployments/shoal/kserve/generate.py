"""Triton's generate routes: a flat JSON object in, and one out for each response."""

import math
from typing import Any

import msgspec

from shoal.kserve import elements
from shoal.kserve.parameters import apply_parameters, text
from shoal.metadata import apply_metadata
from shoal.transports.http import Exchange
from shoal.transports.http_routes import parse_json
from shoal_cluster.config.spec import ModelSpec, TensorSpec
from shoal_cluster.errors import InvalidRequest, ShoalError
from shoal_cluster.request import Failure, Piece, Request, Response, Result
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.homes import Scope
from shoal_cluster.tensors import Tensor

_BODY = msgspec.json.Decoder(dict[str, Any])
_EVENTS = b"Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\n"


class Generation:
    def __init__(self, gateway: Gateway, exchange: Exchange, model: str, version: str, *, streaming: bool) -> None:
        route = gateway.resolve(model, version)
        request = _decode(route.spec, parse_json(exchange.body, _BODY))
        apply_metadata(request, exchange)
        self._exchange, self._spec, self._id = exchange, route.spec, request.id
        self._only: bytes | None = None
        reply = self._stream if streaming else self._gather
        exchange.on_hangup = gateway.submit(route, request, reply, math.inf, Scope(bool(version)))

    def _gather(self, result: Result) -> None:
        body = self._encode(result)
        if isinstance(body, bytes) and self._only is not None:
            body = Failure.of(InvalidRequest("generate expects exactly 1 response; use generate_stream for this model"))
        if isinstance(body, Failure):
            self._exchange.fail(body.code, body.message)
            self._cancel()
        elif isinstance(result, Piece):
            self._only = body or self._only
            result.taken()
        elif body := body or self._only:
            self._exchange.respond(200, [body])
        else:
            self._exchange.fail_with(InvalidRequest("generate expects exactly 1 response, and the model sent none"))

    def _stream(self, result: Result) -> None:
        exchange, body = self._exchange, self._encode(result)
        if isinstance(body, Failure) and not exchange.streaming:  # The first response decides the status.
            exchange.fail(body.code, body.message)
        elif body:
            event = msgspec.json.encode({"error": body.message}) if isinstance(body, Failure) else body
            exchange.stream(_EVENTS, b"data: %b\n\n" % event)
        if isinstance(result, Piece) and not isinstance(body, Failure):
            exchange.when_writable(result.taken)
        else:
            exchange.stream(_EVENTS, None)
            self._cancel()

    def _cancel(self) -> None:
        cancel, self._exchange.on_hangup = self._exchange.on_hangup, None
        if cancel:
            cancel()

    def _encode(self, result: Result) -> bytes | Failure | None:
        if not isinstance(result, Response):
            return result
        if self._spec.decoupled and not result.outputs:
            return None
        body: dict[str, object] = {"id": self._id} if self._id else {}
        body |= {"model_name": self._spec.name, "model_version": str(result.version), **(result.parameters or {})}
        try:
            for name, tensor in result.outputs.items():
                values = elements.to_json(name, tensor)
                body[name] = msgspec.Raw(bytes(values)[1:-1]) if math.prod(tensor.shape) == 1 else values
        except ShoalError as error:
            return Failure.of(error)
        return msgspec.json.encode(body)


def _decode(spec: ModelSpec, body: dict[str, Any]) -> Request:
    if not isinstance(nested := body.pop("parameters", {}), dict):
        raise InvalidRequest("parameters must be a JSON object")
    fields = body | nested
    inputs = {name: _tensor(name, wanted, fields.pop(name)) for name, wanted in spec.inputs.items() if name in fields}
    request = Request(inputs, id=text("id", str(fields.pop("id", ""))))
    apply_parameters(request, fields)
    return request


def _tensor(name: str, wanted: TensorSpec, value: Any) -> Tensor:
    """The last free size takes what the fixed ones leave, and other free sizes are 1."""
    values = value if isinstance(value, list) else [value]
    shape = list(map(abs, wanted.shape))
    if free := [axis for axis, size in enumerate(wanted.shape) if size == -1]:
        shape[free[-1]] = len(values) // math.prod(shape)
    return elements.from_json(name, wanted.datatype, tuple(shape), values)
