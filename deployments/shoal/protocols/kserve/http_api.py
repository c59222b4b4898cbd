"""Serves the routes under /v2."""

import math
from functools import partial
from typing import Any

import msgspec

from shoal.protocols.context import ApiContext
from shoal.protocols.kserve import http_codec, management, uploads
from shoal.protocols.kserve.generate import EventStream, OneResponse, generate
from shoal.protocols.kserve.output_options import OutputOptions
from shoal.protocols.kserve.shared_memory import Region, Regions
from shoal.protocols.parameters import apply_metadata
from shoal.transports.access import Permission
from shoal.transports.api import Api
from shoal.transports.http import Encoded, Exchange
from shoal.transports.http_routes import Route, accepted_encoding, compress, json_handler, parse_json
from shoal.transports.offload import HEAVY_BYTES, helpers
from shoal_cluster.config.document import config_to_json, to_json
from shoal_cluster.config.spec import ModelSpec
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


def _succeed(exchange: Exchange) -> None:
    exchange.respond(200)


class KServeHttpApi(Api):
    """The HTTP routes of KServe v2 and of Triton's extensions."""

    def __init__(self, context: ApiContext) -> None:
        self._gateway = context.gateway
        self._controller = context.controller
        self._regions = Regions.of(context.gateway.settings, context.folder)

    def routes(self) -> list[Route]:
        get, post, anyone, admin = Route.get, Route.post, Permission.NONE, Permission.MANAGE
        repository, regions, traces = (
            "/v2/repository",
            "/v2/systemsharedmemory",
            "/v2(?:/models/([^/]+))?/trace/setting",
        )
        once, in_events = (partial(generate, self._gateway, kind) for kind in (OneResponse, EventStream))
        inference = [
            post(f"{_MODEL}/infer", "Runs a model on tensors, in KServe's format, or on files", self._infer),
            post(f"{_MODEL}/generate", "Runs a model on a flat JSON object, or on files", once),
            post(f"{_MODEL}/generate_stream", "Streams a model's responses as events", in_events),
            get("/v2/health/live", "Succeeds while the router runs", _succeed, anyone),
            get("/v2/health/ready", "Succeeds while the server is ready", self._ready, anyone),
            get(_MODEL, "Describes a model", json_handler(self._metadata)),
            get(f"{_MODEL}/ready", "Succeeds while a model is ready", self._model_ready),
        ]
        return [
            get("/v2/models/stats", "Gives the counts and times of all requests", json_handler(self._statistics)),
            *map(Route.open_to_pages, inference),
            get("/v2", "Describes the server", json_handler(self._server_metadata)),
            get(f"{_MODEL}/config", "Gives a model's completed config", json_handler(self._config)),
            get(f"{_MODEL}/stats", "Gives the counts and times of a model's requests", json_handler(self._statistics)),
            post(f"{repository}/index", "Lists the models in the repositories", json_handler(self._index)),
            post(f"{repository}/models/([^/]+)/load", "Loads or reloads a model", json_handler(self._load), admin),
            post(f"{repository}/models/([^/]+)/unload", "Unloads a model", json_handler(self._unload), admin),
            get(f"{regions}{_REGION}/status", "Lists shared memory", json_handler(self._region_status), admin),
            post(f"{regions}/region/([^/]+)/register", "Registers shared memory", json_handler(self._register), admin),
            post(f"{regions}{_REGION}/unregister", "Forgets shared memory", json_handler(self._unregister), admin),
            get(traces, "Gives the trace settings", json_handler(self._traces), admin),
            post(traces, "Changes the trace settings", json_handler(self._traces), admin),
            get("/v2/logging", "Gives the log settings", json_handler(self._logs), admin),
            post("/v2/logging", "Changes the log settings", json_handler(self._logs), admin),
            # No CUDA region can be registered, but clients list and clear them even when they use none.
            get("/v2/cudasharedmemory/status", "Gives an empty list", lambda exchange: exchange.respond(200, [b"[]"])),
            post("/v2/cudasharedmemory/unregister", "Does nothing", _succeed),
            Route("POST", "/v2/cudasharedmemory/.*", lambda exchange: exchange.fail(_NO_CUDA), fallback=True),
        ]

    def _infer(self, exchange: Exchange, model: str, version: str) -> None:
        served, body = self._gateway.resolve(model, version), exchange.body
        require_one_response(served.spec, "HTTP end point")
        header_length = exchange.headers.get(b"inference-header-content-length")
        is_upload = uploads.is_upload(exchange)
        if not is_upload and (
            len(body) < HEAVY_BYTES or http_codec.json_length(header_length, len(body)) < HEAVY_BYTES
        ):
            self._submit(exchange, served, version, http_codec.decode(served.spec, body, header_length, self._regions))
            return

        def submit(decoded: tuple[Request, OutputOptions]) -> None:
            latest = self._gateway.resolve(model, version)  # It may have been replaced.
            self._submit(exchange, latest, version, decoded)

        if is_upload:
            exchange.decode(
                len(body), submit, _decode_upload, served.spec, body, exchange.headers.get(b"content-type", b"")
            )
        else:
            exchange.decode(len(body), submit, http_codec.decode, served.spec, body, header_length, self._regions)

    def _submit(
        self, exchange: Exchange, served: ServedModel, version: str, decoded: tuple[Request, OutputOptions]
    ) -> None:
        request, options = decoded
        apply_metadata(request, exchange, served)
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
        return await management.trace_settings(self._controller, model, parse_json(body or b"{}", _CHANGES))

    async def _logs(self, body: bytes) -> object:
        return await management.log_settings(self._controller, parse_json(body or b"{}", _CHANGES))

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


def _decode_upload(spec: ModelSpec, body: bytes, content_type: bytes) -> tuple[Request, OutputOptions]:
    request = uploads.decode(spec, body, content_type)
    return request, OutputOptions(spec, request.id)


def _encode(response: Response, options: OutputOptions, encoding: bytes) -> Encoded:
    return compress(encoding, *http_codec.encode(response, options))


def _wants_only_ready(body: bytes) -> bool:
    return parse_json(body or b"{}", _REPOSITORY_BODY).ready
