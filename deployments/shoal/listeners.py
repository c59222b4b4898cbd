"""Puts every protocol on the router's ports."""

import asyncio

import ray

from shoal.kserve.grpc_api import GrpcApi
from shoal.kserve.http_api import HttpApi
from shoal.kserve.shared_memory import Regions
from shoal.operations import Operations
from shoal.tensorflow.master_api import MasterApi
from shoal.tensorflow.rest_api import RestApi
from shoal.tensorflow.serving_api import ServingApi
from shoal.transports import ports
from shoal.transports.grpc_aio import AioServer
from shoal.transports.grpc_handover import hand_over
from shoal.transports.grpc_methods import GrpcServer, server_options
from shoal.transports.grpc_queue import QueueServer
from shoal.transports.http import HttpServer
from shoal.transports.http_routes import RouteTable
from shoal_cluster.links.endpoint import private_folder
from shoal_cluster.routing.gateway import Gateway


class Listeners:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._settings = gateway.settings
        self._operations = Operations(gateway)
        self._servers: dict[str, HttpServer | GrpcServer] = {}
        host = f"{ray.get_runtime_context().get_session_name()}-{ray.util.get_node_ip_address()}"
        folder, settings = private_folder() / f"{host}-{gateway.settings.name}", gateway.settings
        self._claims = ports.PortClaims(folder)
        self._regions = Regions(folder / "regions", settings.allow_client_shm, settings.max_queue_bytes)

    async def start(self) -> dict[str, str]:
        """Returns the address of each protocol."""
        settings, addresses = self._settings, {}
        for protocol, allowed, address, port, make in (
            ("http", settings.allow_http, settings.http_address, settings.http_port, self._http),
            ("grpc", settings.allow_grpc, settings.grpc_address, settings.grpc_port, self._grpc),
        ):
            if allowed:
                with self._claims.claiming(protocol, address, port):
                    server = self._servers[protocol] = make(address, port)
                    await server.start()
                addresses[protocol] = ports.host_and_port(address, server.port)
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

    def _http(self, address: str, port: int) -> HttpServer | GrpcServer:
        limit = self._settings.http_max_input_size
        apis = (HttpApi(self._gateway, self._regions), RestApi(self._gateway), self._operations)
        table = RouteTable([route for api in apis for route in api.routes()], limit)
        return HttpServer(ports.listen(address, port, shared=port != 0), table, limit)

    def _grpc(self, address: str, port: int) -> HttpServer | GrpcServer:
        methods = (
            GrpcApi(self._gateway, self._regions).methods()
            | ServingApi(self._gateway).methods()
            | MasterApi(self._gateway).methods()
            | self._operations.methods()
        )
        options = server_options(
            self._settings.grpc_max_input_size, self._settings.grpc_max_connection_age_secs, shared_port=port != 0
        )
        transport = QueueServer if self._settings.grpc_transport == "queue" else AioServer
        return transport(ports.host_and_port(address, port), methods, options)
