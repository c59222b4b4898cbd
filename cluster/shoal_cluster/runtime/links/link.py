"""The calling side of links, which keeps a channel open to each actor that the routing table lists."""

import asyncio
import logging
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import ray
from ray.exceptions import RayError

from shoal_cluster.core.address import Address
from shoal_cluster.core.formats import FormatMismatch, require_version
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.actors import find_actor
from shoal_cluster.runtime.links.channel import Channel, Receiver
from shoal_cluster.runtime.links.handshake import greet
from shoal_cluster.runtime.links.ray_calls import CallerEnd
from shoal_cluster.runtime.links.sockets import SocketChannel

_RETRY_S = 0.25
_log = logging.getLogger(__name__)


@dataclass
class LinkPool:
    """The links to a set of actors. Each callback takes the actor's name first.

    For one actor, `opened` and `closed` alternate. Messages that were on their way when a channel closed may or may
    not have arrived.
    """

    decoder: msgspec.msgpack.Decoder[Any]
    settings: Settings
    opened: Callable[[str, Channel], None]
    received: Callable[[str, Any], None]
    closed: Callable[[str], None]
    wake: Callable[[], None]
    """Called with every event, so that the scheduler acts on it."""
    links: "dict[str, Link]" = field(default_factory=dict)

    def update(self, addresses: Mapping[str, Address]) -> None:
        """Opens links to the actors that are new, and closes the links to those that are gone."""
        for name, link in list(self.links.items()):
            if addresses.get(name) != link.address:
                self.links.pop(name).close()
        for name, address in addresses.items():
            if name not in self.links:
                self.links[name] = Link(self, name, address)


class Link:
    """Keeps one channel to one actor open, and opens another whenever it breaks."""

    def __init__(self, pool: LinkPool, name: str, address: Address) -> None:
        self.address = address
        self.local = address.node_id == ray.get_runtime_context().get_node_id()
        self.failed = False
        """Whether the channel was lost or refused, and has not come back."""
        self._pool = pool
        self._name = name
        self._receiver = Receiver(pool.decoder, self._received, self._lost)
        self._actor: Any = None
        self._channel: Channel | None = None
        self._connecting = asyncio.create_task(self._connect(0))

    def close(self) -> None:
        self._connecting.cancel()
        if channel := self._channel:
            self._channel = None
            channel.close()
            self._pool.wake()
            self._pool.closed(self._name)

    def _received(self, channel: Channel, message: Any) -> None:
        self._pool.wake()
        self._pool.received(self._name, message)

    def _lost(self, channel: Channel) -> None:
        self._channel, self.failed = None, True
        self._connecting = asyncio.create_task(self._connect(_RETRY_S))
        self._pool.wake()
        self._pool.closed(self._name)

    async def _connect(self, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        while self._channel is None:
            try:
                use_socket = self.local and self._pool.settings.local_link == "socket"
                self._channel = await (self._open_socket() if use_socket else self._open_ray_calls())
            except FormatMismatch as error:
                self.failed = True
                _log.error("%s", error)
                return
            except (OSError, RayError):
                self.failed = True
                await asyncio.sleep(_RETRY_S)
        self.failed = False
        self._pool.wake()
        self._pool.opened(self._name, self._channel)

    async def _open_socket(self) -> Channel:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.setblocking(False)
            connection.connect(self.address.socket_path)  # A Unix socket connects or fails at once.
            await greet(connection, f"actor {self._name}")
        except BaseException:
            connection.close()
            raise
        return SocketChannel(connection, self._receiver)

    async def _open_ray_calls(self) -> Channel:
        # The handle is kept, because looking it up needs the head, which may be down by the next attempt.
        self._actor = self._actor or await asyncio.to_thread(
            find_actor, self._pool.settings.name, self.address.actor_name
        )
        if self._actor is None:
            raise ConnectionRefusedError
        version, channel_id = await self._actor.open_channel.remote()
        require_version(version, f"actor {self._name}")
        return CallerEnd(self._actor, channel_id, self._receiver)
