"""Serves the gRPC and KubeRay health checks, and the calls of the `shoal` command."""

import asyncio
import ipaddress
import json
from functools import partial

import msgspec
from google.protobuf.empty_pb2 import Empty
from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct
from google.protobuf.wrappers_pb2 import StringValue

from shoal.protocols.context import ApiContext
from shoal.transports import http_routes
from shoal.transports.access import Permission
from shoal.transports.api import Api
from shoal.transports.grpc_methods import Call, Methods, Rpc, StreamCall, bytes_handler
from shoal.transports.http import Exchange
from shoal.transports.http_routes import Route, json_handler
from shoal_cluster.core.errors import Forbidden, NotFound
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.tenancy import TenantGate
from shoal_cluster.runtime.process import spawn
from shoal_protos.health_pb2 import CheckRequest, CheckResponse
from shoal_protos.kserve_pb2 import ModelRef

_SERVICES = ("", "inference.GRPCInferenceService")
_WATCH_EVERY_S = 0.25
_ANY = msgspec.json.Decoder(dict[str, object])


class AdminApi(Api):
    """The routes and methods for health checks, status, releases and stopping the server."""

    def __init__(self, context: ApiContext) -> None:
        self._gateway = context.gateway
        self._controller = context.controller

    def routes(self) -> list[Route]:
        model, admin = "/shoal/models/([^/]+)", Permission.MANAGE
        return [
            Route.get("/-/healthz", "Succeeds while the router takes traffic", self._healthz, Permission.NONE),
            Route.get("/shoal/status", "Describes the whole cluster", self._status_over_http),
            Route.post("/shoal/stop", "Stops the server", self._stop, admin),
            Route.post(f"{model}/traffic", "Splits requests among versions", json_handler(self._split), admin),
            Route.post(f"{model}/rollback", "Returns to the previous revision", json_handler(self._roll_back), admin),
        ]

    def methods(self) -> Methods:
        watch = partial(_HealthWatch, self._gateway)
        health = Methods.of(
            "grpc.health.v1.Health",
            Rpc.of("Check", CheckRequest, CheckResponse, self._check, Permission.NONE),
            Rpc("Watch", CheckRequest, CheckResponse, watch, Permission.NONE, sends_stream=True),
        )
        return health | Methods.of(
            "shoal.Operations",
            Rpc("Status", Empty, StringValue, bytes_handler(self._status_over_grpc)),
            Rpc.of("Capacity", ModelRef, StringValue, self._capacity),
            Rpc.of("Traffic", Struct, Empty, self._split_over_grpc, Permission.MANAGE),
            Rpc.of("Rollback", StringValue, Empty, self._roll_back_over_grpc, Permission.MANAGE),
        )

    def _healthz(self, exchange: Exchange) -> None:
        """Ignores the models, so that one broken model does not take every router out of the Kubernetes Service."""
        status, text = (503, b"draining") if self._gateway.stopping else (200, b"success")
        exchange.respond(status, [text], b"Content-Type: text/plain\r\n")

    def _stop(self, exchange: Exchange) -> None:
        if not ipaddress.ip_address(exchange.peer).is_loopback:
            raise Forbidden("a server can be stopped only from a machine that one of its routers runs on")
        http_routes.json_handler(lambda body: self._controller.stop_server())(exchange)

    async def _split(self, body: bytes, model: str) -> None:
        await self._controller.split(model, http_routes.parse_json(body or b"{}", _ANY))

    async def _roll_back(self, body: bytes, model: str) -> None:
        await self._controller.roll_back(model)

    async def _split_over_grpc(self, request: Struct) -> Empty:
        fields = MessageToDict(request)
        await self._controller.split(str(fields.get("model", "")), fields.get("weights", {}))
        return Empty()

    async def _roll_back_over_grpc(self, request: StringValue) -> Empty:
        await self._controller.roll_back(request.value)
        return Empty()

    async def _status(self, gate: TenantGate | None) -> object:
        """A tenant sees only its own counts."""
        status = await self._controller.status()
        if gate:
            status["tenants"] = [entry for entry in status["tenants"] if entry["name"] == gate.rules.tenant.name]
        return status

    def _status_over_http(self, exchange: Exchange) -> None:
        json_handler(lambda body: self._status(exchange.gate))(exchange)

    async def _status_over_grpc(self, call: Call, payload: bytes) -> bytes:
        return StringValue(value=json.dumps(await self._status(call.gate))).SerializeToString()

    async def _capacity(self, request: ModelRef) -> StringValue:
        return StringValue(value=msgspec.json.encode(self._gateway.capacity_of(request.name, request.version)).decode())

    async def _check(self, request: CheckRequest) -> CheckResponse:
        if request.service not in _SERVICES:
            raise NotFound(f"there is no service {request.service!r}")
        return _health(self._gateway, request.service)


class _HealthWatch:
    """One gRPC Health/Watch call, which is sent the status whenever that changes."""

    def __init__(self, gateway: Gateway, call: StreamCall) -> None:
        self._gateway = gateway
        self._call = call

    def receive(self, payload: bytes) -> None:
        self._call.set_reading(False)
        self._call.on_cancel = spawn(self._report(CheckRequest.FromString(payload).service)).cancel

    def half_close(self) -> None:
        if not self._call.on_cancel:
            self._call.finish()

    async def _report(self, service: str) -> None:
        sent = None
        while True:
            if (health := _health(self._gateway, service)) != sent:
                self._call.send((sent := health).SerializeToString())
            if self._gateway.stopping:
                self._call.finish()
                return
            await asyncio.sleep(_WATCH_EVERY_S)


def _health(gateway: Gateway, service: str) -> CheckResponse:
    if service not in _SERVICES:
        return CheckResponse(status=CheckResponse.SERVICE_UNKNOWN)
    return CheckResponse(status=CheckResponse.SERVING if gateway.is_ready() else CheckResponse.NOT_SERVING)
