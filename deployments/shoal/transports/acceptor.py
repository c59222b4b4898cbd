"""What the HTTP and gRPC servers have in common: they accept connections, bound them, watch them and drain them."""

import abc
import asyncio
import contextlib
import socket
import ssl
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

from shoal.transports.reply_budget import ReplyBudget
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.process import spawn

_READ_BYTES = 256 * 1024
_DRAIN_CHECK_S = 0.02


class Accepted(Protocol):
    """One client's connection."""

    transport: asyncio.Transport
    active: float
    """When it was last used."""

    @property
    def is_idle(self) -> bool: ...

    def close_if_stalled(self, since: float) -> None: ...

    def wind_down(self) -> None:
        """Moves toward closing without failing a request. A drain calls it again and again."""

    def evict(self) -> None:
        """Closes it while it is idle."""


C = TypeVar("C", bound=Accepted)


class Acceptor(abc.ABC, Generic[C]):
    """The server on one port."""

    def __init__(
        self, listener: socket.socket, settings: Settings, tls: ssl.SSLContext | None, budget: ReplyBudget
    ) -> None:
        self.settings = settings
        self.budget = budget
        self.connections: set[C] = set()
        self.buffer = memoryview(bytearray(_READ_BYTES))
        """Every connection reads into it, and has done with it before the next one reads."""
        self.draining = False
        self.port: int = listener.getsockname()[1]
        self._listener = listener
        self._tls: dict[str, Any] = {"ssl": tls, "ssl_handshake_timeout": settings.receive_timeout_secs} if tls else {}

    @property
    def alive(self) -> bool:
        return self.draining or self._server.is_serving()

    async def start(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._server = await self.loop.create_server(
            self._new_connection, sock=self._listener.dup(), backlog=4096, **self._tls
        )
        self._close_stalled()

    def admit(self, connection: C) -> bool:
        """Says whether there is room for a connection. An idle one makes way, because its peer may have vanished."""
        has_room = len(self.connections) < self.settings.max_connections
        if not has_room and (idle := [other for other in self.connections if other.is_idle]):
            self.connections.remove(idlest := min(idle, key=lambda other: other.active))
            idlest.evict()
            has_room = True
        self.connections.add(connection)
        return has_room

    async def drain(self, grace_s: float) -> None:
        """Stops accepting, and answers what has been sent."""
        began, self.draining = monotonic(), True
        self._server.close()
        # Closing resets the connections that the kernel has queued for this listener, so take them first.
        queued = []
        with self._listener, contextlib.suppress(OSError):
            self._listener.setblocking(False)
            while True:
                queued.append(self._listener.accept()[0])
        for accepted in queued:
            spawn(self._serve_accepted(accepted))
        while monotonic() < began + grace_s:
            await asyncio.sleep(_DRAIN_CHECK_S)
            for connection in list(self.connections):
                connection.wind_down()
            if not self.connections:
                break

    @abc.abstractmethod
    def _new_connection(self) -> asyncio.BaseProtocol: ...

    async def _serve_accepted(self, accepted: socket.socket) -> None:
        with contextlib.suppress(OSError):  # The TLS handshake may fail.
            await self.loop.connect_accepted_socket(self._new_connection, accepted, **self._tls)

    def _close_stalled(self) -> None:
        timeout_s = self.settings.receive_timeout_secs
        for connection in list(self.connections):
            connection.close_if_stalled(monotonic() - timeout_s)
        self.budget.drop_stalled(monotonic(), timeout_s)
        self.loop.call_later(timeout_s / 4, self._close_stalled)
