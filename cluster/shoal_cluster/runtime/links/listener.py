"""Accepts the sockets of an actor's links."""

import asyncio
import contextlib
import errno
import random
import socket
from typing import Any

from shoal_cluster.core.formats import FormatMismatch
from shoal_cluster.runtime.links import handshake
from shoal_cluster.runtime.links.channel import Receiver
from shoal_cluster.runtime.links.sockets import SocketChannel
from shoal_cluster.runtime.process import spawn

MAX_HANDSHAKES = 128

_BACKLOG = 1024
_ACCEPT_RETRY_S = 0.1
_UNACKNOWLEDGED_MS = 60_000


class Listener:
    """Turns each connection to a listening socket into a channel, once its peer has proved that it has the secret."""

    def __init__(self, listening: socket.socket, secret: bytes, receiver: Receiver) -> None:
        listening.setblocking(False)
        self._listening = listening
        self._secret = secret
        self._receiver = receiver
        self._handshakes: dict[asyncio.Task[Any], None] = {}
        self._accepting = spawn(self._accept())

    def close(self) -> None:
        """Stops accepting connections. The channels that are open stay open."""
        self._accepting.cancel()

    async def _accept(self) -> None:
        with self._listening:
            while True:
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(self._listening)
                except OSError:  # The process may be out of descriptors for a moment.
                    await asyncio.sleep(_ACCEPT_RETRY_S)
                    continue
                # A real caller needs milliseconds, so dropping the oldest keeps stalled peers from locking it out.
                if len(self._handshakes) >= MAX_HANDSHAKES:
                    del self._handshakes[oldest := next(iter(self._handshakes))]
                    oldest.cancel()
                task = spawn(self._admit(connection))
                self._handshakes[task] = None
                task.add_done_callback(lambda done: self._handshakes.pop(done, None))
                await asyncio.sleep(0)

    async def _admit(self, connection: socket.socket) -> None:
        # Nothing is logged, so that strangers cannot fill the log. A real caller sees the error too, and logs it.
        with contextlib.suppress(OSError, FormatMismatch):
            connection = await handshake.as_actor(connection, self._secret)
            if connection.family != socket.AF_UNIX and hasattr(socket, "TCP_USER_TIMEOUT"):
                # Replies to a caller that has vanished would otherwise be kept for a quarter of an hour.
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)
            SocketChannel(connection, self._receiver, drop_stalled=True)


def listen_on_path(path: str) -> socket.socket:
    return socket.create_server(path, family=socket.AF_UNIX, backlog=_BACKLOG)


def listen_on_port(host: str, ports: range) -> socket.socket:
    """Listens on any free port of a range. Raises OSError if there is none."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in random.sample(ports, len(ports)):  # Actors that start together then seldom try the same port.
        try:
            return socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(f"every port from {ports[0]} to {ports[-1]} is in use; widen --link-ports")
