"""The actor's side: takes channels of both kinds."""

import asyncio
import os
import socket
import stat
import uuid
from pathlib import Path

import psutil
import ray

from shoal_cluster.links.channel import Address, Receiver
from shoal_cluster.links.ray_calls import ActorEnd, Parcel
from shoal_cluster.links.unix import SocketChannel


def private_folder() -> Path:
    """A folder on this node that only the server's user can open."""
    folder = Path(ray.get_runtime_context().get_temp_dir(), f"shoal-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) != 0o700:
        raise PermissionError(f"{folder} is open to other users; remove it")
    return folder


class Endpoint:
    """The base of an async actor that others `connect` to."""

    def listen(self, receiver: Receiver) -> Address:
        folder = private_folder()
        for path in folder.glob("*.sock"):  # A killed actor cannot remove its own.
            if not psutil.pid_exists(int(path.name.partition("-")[0])):
                path.unlink(missing_ok=True)
        self._socket_path = folder / f"{os.getpid()}-{uuid.uuid4().hex[:8]}.sock"
        self._receiver = receiver
        self._ray_ends: dict[str, ActorEnd] = {}
        self._listener = socket.create_server(str(self._socket_path), family=socket.AF_UNIX)
        asyncio.get_running_loop().add_reader(self._listener, self._accept)
        context = ray.get_runtime_context()
        return Address(context.current_actor, context.get_node_id(), str(self._socket_path), os.getpid())

    def stop_listening(self) -> None:
        self._socket_path.unlink(missing_ok=True)

    async def open_channel(self) -> str:
        channel_id = uuid.uuid4().hex
        self._ray_ends[channel_id] = ActorEnd(self._receiver, lambda: self._ray_ends.pop(channel_id, None))
        return channel_id

    async def exchange(self, channel_id: str, parcel: Parcel | None) -> Parcel | None:
        end = self._ray_ends.get(channel_id)
        return await end.exchange(parcel) if end else None

    def _accept(self) -> None:
        SocketChannel(self._listener.accept()[0], self._receiver)
