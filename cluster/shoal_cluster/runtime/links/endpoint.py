"""The actor's side of links."""

import asyncio
import contextlib
import errno
import functools
import logging
import os
import random
import secrets
import socket
import uuid
import weakref
from pathlib import Path
from typing import Any

import psutil
import ray

from shoal_cluster.core.address import Address
from shoal_cluster.core.formats import FORMAT_VERSION, FormatMismatch
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.actors import private_folder
from shoal_cluster.runtime.links import handshake
from shoal_cluster.runtime.links.channel import Channel, Receiver
from shoal_cluster.runtime.links.ray_calls import ActorEnd, Frames
from shoal_cluster.runtime.links.sockets import SocketChannel
from shoal_cluster.runtime.process import spawn

_log = logging.getLogger(__name__)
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
        self.channels: weakref.WeakSet[SocketChannel] = weakref.WeakSet()
        self._accepting = spawn(self._accept())

    def close(self) -> None:
        """Stops accepting connections. The channels that are open stay open."""
        for task in (self._accepting, *self._handshakes):
            task.cancel()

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
            self.channels.add(SocketChannel(connection, self._receiver, drop_stalled=True))


def _listen_on_path(path: str) -> socket.socket:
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


@functools.cache
def _socket_folder() -> Path:
    folder = private_folder()
    for path in folder.glob("*.sock"):  # An actor that was killed could not remove its own socket.
        if not psutil.pid_exists(int(path.name.partition("-")[0])):
            path.unlink(missing_ok=True)
    return folder


class Endpoint:
    """The base class of an async actor to which others open links, at one address or at several."""

    def __init__(self) -> None:
        self._services: dict[str, tuple[Receiver, list[Listener]]] = {}
        """By the path of each address's Unix socket."""
        self._ray_ends: dict[str, tuple[str, ActorEnd]] = {}

    def listen(self, receiver: Receiver, settings: Settings) -> Address:
        """Starts to take links on a Unix socket, on a port of the node's Ray address, and through Ray calls."""
        path = str(_socket_folder() / f"{os.getpid()}-{uuid.uuid4().hex[:8]}.sock")
        # Each address has a secret of its own, so that no caller mistakes another on a reused port for this one.
        secret, host, port = secrets.token_bytes(32), ray.util.get_node_ip_address(), 0
        listeners = [Listener(_listen_on_path(path), secret, receiver)]
        self._services[path] = receiver, listeners
        if settings.node_link == "socket":
            try:
                listening = listen_on_port(host, settings.link_port_range())
            except OSError as error:
                _log.warning(
                    "cannot listen on %s, so other nodes must use Ray calls, which are slower: %s", host, error
                )
            else:
                port = listening.getsockname()[1]
                listeners.append(Listener(listening, secret, receiver))
        context = ray.get_runtime_context()
        name = context.get_actor_name() or ""
        return Address(name, context.get_node_id(), path, os.getpid(), host, port, secret)

    def stop_listening(self, address: Address) -> list[Channel]:
        """Returns the address's channels, which stay open."""
        _, listeners = self._services.pop(address.socket_path)
        Path(address.socket_path).unlink(missing_ok=True)
        for listener in listeners:
            listener.close()
        by_ray = (end for path, end in self._ray_ends.values() if path == address.socket_path)
        return [*by_ray, *(channel for listener in listeners for channel in listener.channels)]

    async def open_channel(self, socket_path: str) -> tuple[int, str]:
        """Opens a channel over Ray calls. Returns this actor's format version, and the channel's ID if it has one."""
        if socket_path not in self._services:
            return FORMAT_VERSION, ""
        channel_id = uuid.uuid4().hex
        end = ActorEnd(self._services[socket_path][0], lambda: self._ray_ends.pop(channel_id, None))
        self._ray_ends[channel_id] = socket_path, end
        return FORMAT_VERSION, channel_id

    async def exchange(self, channel_id: str, frames: Frames | None) -> Frames | None:
        return await self._ray_ends[channel_id][1].exchange(frames) if channel_id in self._ray_ends else None
