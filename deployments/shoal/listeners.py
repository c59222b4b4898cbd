"""Puts every protocol on the router's ports."""

import asyncio
import ipaddress
import logging
import socket

import ray

from shoal.monitoring.metrics import Metrics
from shoal.monitoring.page import page_routes
from shoal.protocols.admin.api import AdminApi
from shoal.protocols.kserve.grpc_api import GrpcApi
from shoal.protocols.kserve.http_api import HttpApi
from shoal.protocols.kserve.shared_memory import Regions
from shoal.protocols.tf_serving.master_api import MasterApi
from shoal.protocols.tf_serving.rest_api import RestApi
from shoal.protocols.tf_serving.serving_api import ServingApi
from shoal.transports import ports
from shoal.transports.access import Access, Right
from shoal.transports.grpc_handover import hand_over
from shoal.transports.grpc_methods import CallGuard, GrpcServer
from shoal.transports.grpc_reflection import reflection_of
from shoal.transports.grpc_server import make_grpc_server
from shoal.transports.http_routes import Route, RouteTable
from shoal.transports.http_server import HttpServer
from shoal.transports.tls import Tls
from shoal_cluster.controller.client import ControllerClient
from shoal_cluster.core.tokens import Tokens
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.runtime.actors import private_folder

_log = logging.getLogger(__name__)


class Listeners:
    def __init__(self, gateway: Gateway, tokens: Tokens) -> None:
        settings = self._settings = gateway.settings
        self._gateway = gateway
        self._access = Access(tokens)
        self._tls = Tls(settings.tls_cert, settings.tls_key, settings.tls_client_ca) if settings.tls_cert else None
        self._controller = ControllerClient(gateway)
        self._admin = AdminApi(gateway, self._controller)
        self._servers: dict[str, HttpServer | GrpcServer] = {}
        host = f"{ray.get_runtime_context().get_session_name()}-{ray.util.get_node_ip_address()}"
        folder = private_folder() / f"{host}-{settings.name}"
        self._claims = ports.PortClaims(folder)
        self._regions = Regions(folder / "regions", settings.allow_client_shm, settings.max_queue_bytes)

    async def start(self) -> dict[str, str]:
        """Returns the address of each protocol."""
        makers, addresses = {"http": self._http, "grpc": self._grpc, "metrics": self._metrics}, {}
        for protocol, address, port in self._settings.listeners():
            with self._claims.claiming(protocol, address, port):
                server = self._servers[protocol] = makers[protocol](address, port)
                await server.start()
            addresses[protocol] = ports.host_and_port(address, server.port)
            if protocol != "metrics":
                self._warn_if_open(address, addresses[protocol])
        return addresses

    def dead(self) -> list[str]:
        return [protocol for protocol, server in self._servers.items() if not server.alive]

    async def drain(self) -> None:
        await asyncio.gather(*map(self._drain, self._servers))
        self._claims.release()

    async def _drain(self, protocol: str) -> None:
        server, max_age_s = self._servers[protocol], self._settings.grpc_max_connection_age_secs
        if protocol == "grpc" and max_age_s:
            await hand_over(server.port, max_age_s)
        await server.drain(self._settings.exit_timeout_secs)

    def _warn_if_open(self, address: str, shown: str) -> None:
        is_local = all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(address or "0", 0))
        if not is_local and self._access.free > Right.NONE and not self._settings.tls_client_ca:
            _log.warning("anyone who can reach %s can use the models; set --token-file or SHOAL_TOKEN", shown)

    def _http(self, address: str, port: int) -> HttpServer | GrpcServer:
        apis = (
            HttpApi(self._gateway, self._controller, self._regions),
            RestApi(self._gateway, self._controller),
            self._admin,
        )
        return self._serve(
            [*(route for api in apis for route in api.routes()), *page_routes()], address, port, self._tls
        )

    def _metrics(self, address: str, port: int) -> HttpServer | GrpcServer:
        return self._serve(Metrics(self._controller).routes(), address, port, None)

    def _serve(self, routes: list[Route], address: str, port: int, tls: Tls | None) -> HttpServer:
        table = RouteTable(routes, self._settings.http_max_input_size, self._access)
        context = tls.context(server=True) if tls else None
        return HttpServer(ports.listen(address, port, shared=port != 0), table, table.screen, self._settings, context)

    def _grpc(self, address: str, port: int) -> HttpServer | GrpcServer:
        methods = (
            GrpcApi(self._gateway, self._controller, self._regions).methods()
            | ServingApi(self._gateway, self._controller).methods()
            | MasterApi(self._gateway, self._access).methods()
            | self._admin.methods()
        )
        credentials = self._tls.grpc_credentials(server=True) if self._tls else None
        methods |= reflection_of(methods)
        guard = CallGuard(methods, self._access, self._settings.max_streams)
        return make_grpc_server(ports.host_and_port(address, port), methods, guard, self._settings, credentials)
