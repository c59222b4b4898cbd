"""Opens a router's HTTP, gRPC and metrics ports, and drains them when it stops."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Sequence
from pathlib import Path

from shoal.transports import ports
from shoal.transports.access import Access, Permission
from shoal.transports.api import Api, merge_methods, merge_routes
from shoal.transports.grpc_reflection import reflection_of
from shoal.transports.grpc_server import GrpcServer
from shoal.transports.http_routes import Route, RouteTable
from shoal.transports.http_server import HttpServer
from shoal.transports.offload import helpers
from shoal.transports.reply_budget import ReplyBudget
from shoal.transports.tls import Tls
from shoal_cluster.core.settings import Settings
from shoal_cluster.scheduling.budget import Account

_log = logging.getLogger(__name__)


class Listeners:
    """The servers on one router's ports, each under its name: "http", "grpc" or "metrics"."""

    def __init__(
        self,
        settings: Settings,
        access: Access,
        folder: Path,
        apis: Sequence[Api],
        metrics_routes: list[Route],
        replies: Account,
    ) -> None:
        """`folder` holds the locks through which the routers on this machine share their ports."""
        self._settings = settings
        self._access = access
        self._budget = ReplyBudget(replies)
        helpers.max_waiting_bytes = settings.max_queue_bytes
        self._routes = merge_routes(apis)
        self._methods = merge_methods(apis)
        self._metrics_routes = metrics_routes
        self._tls = Tls(settings.tls_cert, settings.tls_key, settings.tls_client_ca) if settings.tls_cert else None
        self._claims = ports.PortClaims(folder)
        self._servers: dict[str, HttpServer | GrpcServer] = {}

    async def start(self) -> dict[str, str]:
        """Starts the listeners that the settings allow, and returns the address of each."""
        addresses = {}
        for name, address, port in self._settings.listeners():
            with self._claims.claiming(name, address, port):
                server = self._servers[name] = self._make_server(name, address, port)
                await server.start()
            addresses[name] = ports.host_and_port(address, server.port)
            if name != "metrics":
                self._warn_if_open(address, addresses[name])
        return addresses

    def dead(self) -> list[str]:
        """Returns the names of the listeners that have stopped without being drained."""
        return [name for name, server in self._servers.items() if not server.alive]

    def are_shared(self) -> bool:
        """Says whether another router listens on every one of the ports."""
        return self._claims.are_shared()

    async def drain(self) -> None:
        """Stops accepting connections, answers the accepted requests and releases the ports."""
        await asyncio.gather(*(server.drain(self._settings.exit_timeout_secs) for server in self._servers.values()))
        self._claims.release()

    def _warn_if_open(self, address: str, shown: str) -> None:
        is_local = all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(address or "0", 0))
        if not is_local and self._access.anonymous > Permission.NONE and not self._settings.tls_client_ca:
            _log.warning("anyone who can reach %s can use the models; set --token-file or SHOAL_TOKEN", shown)

    def _make_server(self, name: str, address: str, port: int) -> HttpServer | GrpcServer:
        settings, listener = self._settings, ports.listen(address, port, shared=port != 0)
        tls = self._tls.context(server=True) if self._tls and name != "metrics" else None
        if name == "grpc":
            methods = self._methods | reflection_of(self._methods)
            return GrpcServer(listener, methods, self._access, settings, tls, self._budget)
        routes = self._routes if name == "http" else self._metrics_routes
        table = RouteTable(routes, settings.http_max_input_size, self._access, settings.cors_origin)
        return HttpServer(listener, table, table.check_headers, settings, tls, self._budget)
