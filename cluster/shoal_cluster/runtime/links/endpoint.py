"""The actor's side of links."""

import logging
import os
import secrets
import uuid

import psutil
import ray

from shoal_cluster.core.address import Address
from shoal_cluster.core.formats import FORMAT_VERSION
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.actors import private_folder
from shoal_cluster.runtime.links.channel import Receiver
from shoal_cluster.runtime.links.listener import Listener, listen_on_path, listen_on_port
from shoal_cluster.runtime.links.ray_calls import ActorEnd, Frames

_log = logging.getLogger(__name__)


class Endpoint:
    """The base class of an async actor to which others open links."""

    def listen(self, receiver: Receiver, settings: Settings) -> Address:
        """Starts to take links on a Unix socket, on a port of the node's Ray address, and through Ray calls."""
        folder = private_folder()
        for path in folder.glob("*.sock"):  # An actor that was killed could not remove its own socket.
            if not psutil.pid_exists(int(path.name.partition("-")[0])):
                path.unlink(missing_ok=True)
        self._socket_path = folder / f"{os.getpid()}-{uuid.uuid4().hex[:8]}.sock"
        self._receiver = receiver
        self._ray_ends: dict[str, ActorEnd] = {}
        # Each actor has a secret of its own, so that no caller mistakes another actor on a reused port for this one.
        secret, host, port = secrets.token_bytes(32), ray.util.get_node_ip_address(), 0
        self._listeners = [Listener(listen_on_path(str(self._socket_path)), secret, receiver)]
        if settings.node_link == "socket":
            try:
                listening = listen_on_port(host, settings.link_port_range())
            except OSError as error:
                _log.warning(
                    "cannot listen on %s, so other nodes must use Ray calls, which are slower: %s", host, error
                )
            else:
                port = listening.getsockname()[1]
                self._listeners.append(Listener(listening, secret, receiver))
        context = ray.get_runtime_context()
        name = context.get_actor_name() or ""
        return Address(name, context.get_node_id(), str(self._socket_path), os.getpid(), host, port, secret)

    def stop_listening(self) -> None:
        self._socket_path.unlink(missing_ok=True)
        for listener in self._listeners:
            listener.close()

    async def open_channel(self) -> tuple[int, str]:
        """Opens a channel over Ray calls. Returns this actor's format version and the channel's ID."""
        channel_id = uuid.uuid4().hex
        self._ray_ends[channel_id] = ActorEnd(self._receiver, lambda: self._ray_ends.pop(channel_id, None))
        return FORMAT_VERSION, channel_id

    async def exchange(self, channel_id: str, frames: Frames | None) -> Frames | None:
        end = self._ray_ends.get(channel_id)
        return await end.exchange(frames) if end else None
