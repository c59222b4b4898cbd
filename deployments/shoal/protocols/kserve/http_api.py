"""Serves the routes under /v2."""

import math
from functools import partial
from typing import Any

import msgspec

from shoal.protocols.context import ApiContext
from shoal.protocols.kserve import http_codec, management, settings_api
from shoal.protocols.kserve.generate import EventStream, OneResponse, generate
from shoal.protocols.kserve.output_options import OutputOptions
from shoal.protocols.kserve.shared_memory import Region, Regions
from shoal.protocols.metadata import apply_metadata
from shoal.transports.access import Permission
from shoal.transports.api import Api
from shoal.transports.http import Encoded, Exchange
from shoal.transports.http_routes import Route, accepted_encoding, compress, json_handler, parse_json
from shoal.transports.offload import HEAVY_BYTES, helpers
from shoal_cluster.config.document import config_to_json, to_json
from shoal_cluster.core.errors import Code
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, Request, Response, Result
from shoal_cluster.routing.gateway import require_one_response
from shoal_cluster.routing.scope import Scope
from shoal_cluster.routing.served_model import ServedModel

_MODEL = r"/v2/models/([^/]+)(?:/versions/([^/]+))?"
_REGION = r"(?:/region/([^/]+))?"
_LIGHT_BYTES = 1024
_NO_CUDA = Failure(Code.UNIMPLEMENTED, "CUDA shared memory is not supported; use system shared memory")


class _RepositoryBody(msgspec.Struct):
    """The body of a repository index, load or unload request."""

    ready: bool = False
    parameters: dict[str, Any] = {}


_REGISTRATION = msgspec.json.Decoder(Region)
_CHANGES = msgspec.json.Decoder(dict[str, Any])
_REPOSITORY_BODY = msgspec.json.Decoder(_RepositoryBody)


class KServeHttpApi(Api):
    """The HTTP routes of KServe v2 and of Triton's extensions."""

    def __init__(self, context: ApiContext) -> None:
        self._gateway = context.gateway
        self._controller = context.controller
        self._regions = Regions.of(context.gateway.settings, context.folder)

    def routes(self) -> list[Route]:
        return [
            Route("POST", f"{_MODEL}/infer", self._infer),
            Route("GET", "/v2/health/live", lambda exchange: exchange.respond(200), Permission.NONE),
            Route("GET", "/v2/health/ready", self._ready, Permission.NONE),
            Route("GET", "/v2", json_handler(self._server_metadata)),
            Route("GET", "/v2/models/stats", json_handler(self._statistics)),
            Route("GET", _MODEL, json_handler(self._metadata)),
            Route("GET", f"{_MODEL}/ready", self._model_ready),
            Route("GET", f"{_MODEL}/config", json_handler(self._config)),
            Route("GET", f"{_MODEL}/stats", json_handler(self._statistics)),
            Route("POST", "/v2/repository/index", json_handler(self._index)),
            Route("POST", "/v2/repository/models/([^/]+)/load", json_handler(self._load), Permission.MANAGE),
            Route("POST", "/v2/repository/models/([^/]+)/unload", json_handler(self._unload), Permission.MANAGE),
            Route("POST", f"{_MODEL}/generate", partial(generate, self._gateway, OneResponse)),
            Route("POST", f"{_MODEL}/generate_stream", partial(generate, self._gateway, EventStream)),
            Route(
                "GET", f"/v2/systemsharedmemory{_REGION}/status", json_handler(self._region_status), Permission.MANAGE
            ),
            Route(
                "POST",
                "/v2/systemsharedmemory/region/([^/]+)/register",
                json_handler(self._register),
                Permission.MANAGE,
            ),
            Route(
                "POST", f"/v2/systemsharedmemory{_REGION}/unregister", json_handler(self._unregister), Permission.MANAGE
            ),
            *(
                Route(method, pattern, json_handler(handler), Permission.MANAGE)
                for method in ("GET", "POST")
                for pattern, handler in (
                    ("/v2(?:/models/([^/]+))?/trace/setting", self._traces),
                    ("/v2/logging", self._logs),
                )
            ),
            # No CUDA region can be registered, but clients list and clear them even when they use none.
            Route("GET", "/v2/cudasharedmemory/status", lambda exchange: exchange.respond(200, [b"[]"])),
            Route("POST", "/v2/cudasharedmemory/unregister", lambda exchange: exchange.respond(200)),
            Route("POST", "/v2/cudasharedmemory/.*", lambda exchange: exchange.fail(_NO_CUDA), fallback=True),
        ]

    def _infer(self, exchange: Exchange, model: str, version: str) -> None:
        served, body = self._gateway.resolve(model, version), exchange.body
        require_one_response(served.spec, "HTTP end point")
        header_length = exchange.headers.get(b"inference-header-content-length")
        if len(body) < HEAVY_BYTES or http_codec.json_length(header_length, len(body)) < HEAVY_BYTES:
            self._submit(exchange, served, version, http_codec.decode(served.spec, body, header_length, self._regions))
            return

        def submit(decoded: tuple[Request, OutputOptions]) -> None:
            self._submit(
                exchange, self._gateway.resolve(model, version), version, decoded
            )  # It may have been replaced.

        exchange.decode(len(body), submit, http_codec.decode, served.spec, body, header_length, self._regions)

    def _submit(
        self, exchange: Exchange, served: ServedModel, version: str, decoded: tuple[Request, OutputOptions]
    ) -> None:
        request, options = decoded
        apply_metadata(request, exchange)
        if request.sequence_id:
            options.require_json_forms(request.outputs)
        reply = _InferReply(exchange, options, sender=exchange.sender)
        exchange.on_hangup = reply.cancel
        self._gateway.submit(served, request, reply, math.inf, Scope(bool(version)))

    def _ready(self, exchange: Exchange) -> None:
        exchange.respond(200 if self._gateway.is_ready() else 503 if self._gateway.stopping else 400)

    def _model_ready(self, exchange: Exchange, model: str, version: str) -> None:
        exchange.respond(200 if self._gateway.model_is_ready(model, version) else 400)

    async def _server_metadata(self, body: bytes) -> object:
        return to_json(management.server_metadata(self._gateway.settings))

    async def _metadata(self, body: bytes, model: str, version: str) -> object:
        return to_json(management.model_metadata(self._gateway, model, version))

    async def _config(self, body: bytes, model: str, version: str) -> object:
        return config_to_json(self._gateway.resolve(model, version).spec.config)

    async def _statistics(self, body: bytes, model: str = "", version: str = "") -> object:
        return to_json(await management.statistics(self._controller, model, version))

    async def _index(self, body: bytes) -> object:
        entries = await self._controller.index(only_ready=await helpers.decode(len(body), _wants_only_ready, body))
        return [{key: value for key, value in msgspec.structs.asdict(entry).items() if value} for entry in entries]

    async def _load(self, body: bytes, model: str) -> None:
        await management.load(
            self._controller, self._gateway.settings, model, parse_json(body or b"{}", _REPOSITORY_BODY).parameters
        )

    async def _unload(self, body: bytes, model: str) -> None:
        await management.unload(self._controller, model, parse_json(body or b"{}", _REPOSITORY_BODY).parameters)

    async def _traces(self, body: bytes, model: str) -> object:
        return await settings_api.trace_settings(self._controller, model, parse_json(body or b"{}", _CHANGES))

    async def _logs(self, body: bytes) -> object:
        return await settings_api.log_settings(self._controller, parse_json(body or b"{}", _CHANGES))

    async def _region_status(self, body: bytes, name: str) -> object:
        return self._regions.status(name)

    async def _register(self, body: bytes, name: str) -> None:
        self._regions.register(msgspec.structs.replace(parse_json(body, _REGISTRATION), name=name))

    async def _unregister(self, body: bytes, name: str) -> None:
        self._regions.unregister(name)


class _InferReply(Reply):
    """Writes the result of an inference request as an HTTP response."""

    exchange: Exchange
    options: OutputOptions

    def write(self, result: Result) -> None:
        if isinstance(result, Failure):
            self.exchange.fail(result)
            return
        exchange, options, work_bytes = self.exchange, self.options, 0
        encoding = accepted_encoding(exchange) if b"accept-encoding" in exchange.headers else b""
        for name, tensor in result.outputs.items():
            if len(tensor.data) >= _LIGHT_BYTES and (encoding or options.needs_converting(name)):
                work_bytes += len(tensor.data)
        if encoding or work_bytes:
            exchange.applied = result.applied
            exchange.respond_with(work_bytes, _encode, result, options, encoding)
        else:
            exchange.respond(200, *http_codec.encode(result, options))


def _encode(response: Response, options: OutputOptions, encoding: bytes) -> Encoded:
    return compress(encoding, *http_codec.encode(response, options))


def _wants_only_ready(body: bytes) -> bool:
    return parse_json(body or b"{}", _REPOSITORY_BODY).ready
