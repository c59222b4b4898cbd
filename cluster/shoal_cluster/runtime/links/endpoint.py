"""The listening side of links."""

import asyncio
import os
import socket
import uuid

import psutil
import ray

from shoal_cluster.core.address import Address
from shoal_cluster.core.formats import FORMAT_VERSION, FormatMismatch
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.actors import private_folder
from shoal_cluster.runtime.links.channel import Receiver
from shoal_cluster.runtime.links.handshake import greet
from shoal_cluster.runtime.links.ray_calls import ActorEnd, Frames
from shoal_cluster.runtime.links.sockets import SocketChannel
from shoal_cluster.runtime.process import spawn


class Endpoint:
    """The base class of an async actor to which others open links."""

    def listen(self, receiver: Receiver, settings: Settings) -> Address:
        folder = private_folder()
        for path in folder.glob("*.sock"):  # An actor that was killed could not remove its own socket.
            if not psutil.pid_exists(int(path.name.partition("-")[0])):
                path.unlink(missing_ok=True)
        self._socket_path = folder / f"{os.getpid()}-{uuid.uuid4().hex[:8]}.sock"
        self._receiver = receiver
        self._ray_ends: dict[str, ActorEnd] = {}
        self._listener = socket.create_server(str(self._socket_path), family=socket.AF_UNIX)
        asyncio.get_running_loop().add_reader(self._listener, lambda: spawn(self._serve(self._listener.accept()[0])))
        context = ray.get_runtime_context()
        return Address(context.get_actor_name() or "", context.get_node_id(), str(self._socket_path), os.getpid())

    def stop_listening(self) -> None:
        self._socket_path.unlink(missing_ok=True)

    async def open_channel(self) -> tuple[int, str]:
        """Opens a channel over Ray calls. Returns this actor's format version and the channel's ID."""
        channel_id = uuid.uuid4().hex
        self._ray_ends[channel_id] = ActorEnd(self._receiver, lambda: self._ray_ends.pop(channel_id, None))
        return FORMAT_VERSION, channel_id

    async def exchange(self, channel_id: str, frames: Frames | None) -> Frames | None:
        end = self._ray_ends.get(channel_id)
        return await end.exchange(frames) if end else None

    async def _serve(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        try:
            await greet(connection, "a caller")
        except (OSError, FormatMismatch):  # The caller sees the same error, and logs it.
            connection.close()
        else:
            SocketChannel(connection, self._receiver)
