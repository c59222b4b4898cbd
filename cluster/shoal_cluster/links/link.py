"""The caller's side: keeps a channel to one actor open for as long as it is wanted."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

import msgspec
import ray
from ray.exceptions import RayError

from shoal_cluster.links.channel import Address, Channel, Receiver
from shoal_cluster.links.ray_calls import CallerEnd
from shoal_cluster.links.unix import SocketChannel

_RETRY_S = 0.25


class Link:
    """`opened` and `closed` alternate. Messages in flight when a channel closes may or may not have arrived."""

    def __init__(
        self,
        address: Address,
        decoder: msgspec.msgpack.Decoder[Any],
        *,
        use_socket: bool,
        opened: Callable[[Channel], None],
        received: Callable[[Any], None],
        closed: Callable[[], None],
    ) -> None:
        self.address = address
        self.local = address.node_id == ray.get_runtime_context().get_node_id()
        self.failed = False
        """Whether it has been lost or refused, and has not come back."""
        self._use_socket = use_socket and self.local
        self._receiver = Receiver(decoder, lambda _, message: received(message), lambda _: self._lost())
        self._opened = opened
        self._closed = closed
        self._channel: Channel | None = None
        self._connecting = asyncio.create_task(self._connect(0))

    def close(self) -> None:
        self._connecting.cancel()
        if channel := self._channel:
            self._channel = None
            channel.close()
            self._closed()

    def _lost(self) -> None:
        self._channel, self.failed = None, True
        self._connecting = asyncio.create_task(self._connect(_RETRY_S))
        self._closed()

    async def _connect(self, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        while self._channel is None:
            try:
                self._channel = await self._open()
            except (OSError, RayError):
                self.failed = True
                await asyncio.sleep(_RETRY_S)
        self.failed = False
        self._opened(self._channel)

    async def _open(self) -> Channel:
        if not self._use_socket:
            actor = self.address.actor
            return CallerEnd(actor, await actor.open_channel.remote(), self._receiver)
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        try:
            connection.connect(self.address.socket_path)  # A Unix socket connects or fails at once.
        except OSError:
            connection.close()
            raise
        return SocketChannel(connection, self._receiver)
