"""The calling side of links, which keeps a channel open to each actor that the routing table lists."""

import asyncio
import logging
import math
import socket
import struct
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

import msgspec
import ray
from ray.exceptions import RayError

from shoal_cluster.core.address import Address
from shoal_cluster.core.formats import FormatMismatch, require_version
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.actors import find_actor
from shoal_cluster.runtime.links import handshake
from shoal_cluster.runtime.links.channel import Channel, Poller, Receiver
from shoal_cluster.runtime.links.ray_calls import CallerEnd
from shoal_cluster.runtime.links.sockets import SocketChannel
from shoal_cluster.runtime.process import spawn
from shoal_cluster.scheduling.messages import Pong

RETRY_PORT_S = 5.0
"""How often a link that has fallen back to Ray calls tries the port again."""

_RETRY_S = 0.25
_CONNECT_S = 1.5
_QUIET_S = 1.0
_RAY_CALL_S = 10
_RAY_ANSWERS = 3
_UNSTABLE_S = 10
_PAUSE_S = 1
_PAUSE_POLL_S = 0.002
_log = logging.getLogger(__name__)


@dataclass
class LinkPool:
    """The links to a set of actors. Each callback takes the actor's name first.

    For one actor, `opened` and `closed` alternate. Messages that were on their way when a channel closed may or may
    not have arrived. `received` also gets a `Pong` now and then while a large frame is on its way.
    """

    decoder: msgspec.msgpack.Decoder[Any]
    settings: Settings
    opened: Callable[[str, Channel], None]
    received: Callable[[str, Any], None]
    closed: Callable[[str], None]
    wake: Callable[[], None] = lambda: None
    """Called with every event, so that the scheduler acts on it."""
    pause: Callable[[str, bool], bool] | None = None
    """Holds back or resumes new work for an actor, and returns whether no work is left on its channel.

    Without it, a link that has fallen back to Ray calls keeps them until they break.
    """
    poller: Poller | None = None
    links: "dict[str, Link]" = field(default_factory=dict)
    has_fallen_back: bool = False
    """Whether any link ever has."""

    def update(self, addresses: Mapping[str, Address]) -> None:
        """Opens links to the actors that are new, and closes the links to those that are gone."""
        for name, link in list(self.links.items()):
            if addresses.get(name) != link.address:
                self.links.pop(name).close()
        for name, address in addresses.items():
            if name not in self.links:
                self.links[name] = Link(self, name, address)

    def fallbacks(self) -> dict[str, str]:
        """Returns, for each actor that is reached by Ray calls because its port is not, the reason."""
        return {name: link.fallback for name, link in self.links.items() if link.fallback}


class Link:
    """Keeps one channel to one actor open: a socket where that works, and otherwise Ray calls."""

    def __init__(self, pool: LinkPool, name: str, address: Address) -> None:
        self.address = address
        self.local = address.node_id == ray.get_runtime_context().get_node_id()
        self.failed = False
        """Whether the channel was lost or refused, and has not come back."""
        self.fallback = ""
        """Why Ray calls stand in for the port, if they do."""
        self._pool = pool
        self._name = name
        progressed = partial(self._received, None, Pong())
        self._receiver = Receiver(pool.decoder, self._received, self._lost, progressed, pool.poller)
        # The handle is fetched now, because looking it up needs the head, which may be down when it is wanted.
        self._actor = None if self.local else self._find_actor()
        self._channel: Channel | None = None
        self._lost_port_at = -math.inf
        self._task = spawn(self._connect(0, ""))
        """It opens a channel, or looks after the one that is open."""

    def close(self) -> None:
        self._task.cancel()
        if self._actor:
            self._actor.cancel()
        self._drop_channel()

    def _received(self, channel: Channel | None, message: Any) -> None:
        self._pool.wake()
        self._pool.received(self._name, message)

    def _lost(self, channel: Channel) -> None:
        if channel is not self._channel:
            return
        trouble = ""
        if isinstance(channel, _TcpChannel):
            if monotonic() < self._lost_port_at + _UNSTABLE_S:
                trouble = "its connections keep breaking"
            self._lost_port_at = monotonic()
        self.failed = True
        self._start(self._connect(_RETRY_S, trouble))
        self._drop_channel()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._task.cancel()
        self._task = spawn(work)

    def _drop_channel(self) -> None:
        if channel := self._channel:
            self._channel = None
            channel.close()
            self._pool.wake()
            self._pool.closed(self._name)

    def _use(self, channel: Channel, trouble: str = "") -> None:
        """Replaces the channel. `trouble` says what is wrong with the port, if Ray calls stand in for it."""
        self._drop_channel()
        port = f"{self.address.host}:{self.address.port}" if self.address.port else self.address.host
        self._pool.has_fallen_back |= bool(trouble)
        if trouble and not self.fallback:
            _log.warning("%s is reached by Ray calls, which are slower, because of %s: %s", self._name, port, trouble)
        elif self.fallback and not trouble:
            _log.info("%s is reached on %s again", self._name, port)
        self._channel, self.failed, self.fallback = channel, False, trouble and f"{port}: {trouble}"
        if isinstance(channel, _TcpChannel):
            self._start(self._watch_port(channel))
        elif trouble and self.address.port and self._pool.pause:
            self._start(self._return_to_port(partial(self._pool.pause, self._name)))
        self._pool.wake()
        self._pool.opened(self._name, channel)

    async def _connect(self, delay_s: float, trouble: str) -> None:
        await asyncio.sleep(delay_s)
        while True:
            try:
                self._use(*await self._open(trouble))
                return
            except FormatMismatch as error:
                self.failed = True
                _log.error("%s", error)
                return
            except (OSError, RayError):
                self.failed, trouble = True, ""
                await asyncio.sleep(_RETRY_S)

    async def _open(self, trouble: str) -> tuple[Channel, str]:
        settings = self._pool.settings
        if (settings.local_link if self.local else settings.node_link) == "ray":
            return await self._open_ray_calls(), ""
        if self.local:
            return SocketChannel(await self._dial(socket.AF_UNIX, self.address.socket_path), self._receiver), ""
        if not trouble:
            try:
                return _TcpChannel(await self._dial_port(), self._receiver), ""
            except OSError as error:
                trouble = str(error) or "it does not answer"
        return await self._open_ray_calls(), trouble

    async def _dial_port(self) -> socket.socket:
        host, port = self.address.host, self.address.port
        if not port:
            raise ConnectionRefusedError("it listens on no port")
        try:
            return await self._dial(socket.AF_INET6 if ":" in host else socket.AF_INET, (host, port))
        except FormatMismatch as error:  # The peer has proved nothing yet, so it may not be the actor at all.
            raise ConnectionError(str(error)) from None

    async def _dial(self, family: socket.AddressFamily, target: str | tuple[str, int]) -> socket.socket:
        connection = socket.socket(family)
        try:
            connection.setblocking(False)
            if family == socket.AF_UNIX:
                connection.connect(target)  # A Unix socket connects or fails at once.
            else:
                # Closing then discards what is unsent, which the kernel would deliver whenever a cut network heals.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                await asyncio.wait_for(asyncio.get_running_loop().sock_connect(connection, target), _CONNECT_S)
        except BaseException:
            connection.close()
            raise
        return await handshake.as_caller(connection, self.address.secret, self.address.host, f"actor {self._name}")

    def _find_actor(self) -> asyncio.Task[Any]:
        return spawn(asyncio.to_thread(find_actor, self._pool.settings.name, self.address.actor_name))

    async def _open_ray_calls(self) -> Channel:
        if self._actor is None or (self._actor.done() and (self._actor.exception() or not self._actor.result())):
            self._actor = self._find_actor()
        async with asyncio.timeout(_RAY_CALL_S):
            if (actor := await asyncio.shield(self._actor)) is None:
                raise ConnectionRefusedError
            version, channel_id = await actor.open_channel.remote(self.address.socket_path)
        require_version(version, f"actor {self._name}")
        if not channel_id:
            raise ConnectionRefusedError
        return CallerEnd(actor, channel_id, self._receiver)

    async def _watch_port(self, channel: "_TcpChannel") -> None:
        """Falls back to Ray calls if the actor answers those but not its socket, as when packets are dropped.

        An actor that answers neither is paused or busy, and its socket is kept.
        """
        while True:
            await channel.used.wait()
            await asyncio.sleep(_QUIET_S / 2)
            channel.used.clear()
            reads = channel.reads
            channel.probe()
            await asyncio.sleep(_QUIET_S)
            answers = 0
            while channel.reads == reads:
                try:
                    fallback = await self._open_ray_calls()
                except (OSError, RayError):
                    answers = 0
                else:
                    # One answer may have slipped through between two calls of a model that hold the GIL.
                    if (answers := answers + 1) >= _RAY_ANSWERS and channel.reads == reads:
                        self._use(fallback, "it has stopped answering")
                        return
                    fallback.close()
                await asyncio.sleep(_QUIET_S / 2)

    async def _return_to_port(self, pause: Callable[[bool], bool]) -> None:
        """Goes back to the socket at a moment when the Ray calls carry no work, so that no request is retried."""
        while True:
            await asyncio.sleep(RETRY_PORT_S)
            try:
                channel = _TcpChannel(await self._dial_port(), self._receiver)
            except OSError:
                continue
            try:
                give_up_at = monotonic() + _PAUSE_S
                while not (idle := pause(True)) and monotonic() < give_up_at:
                    await asyncio.sleep(_PAUSE_POLL_S)
                pause(False)
                if idle and channel.is_open:
                    self._use(channel)
                    return
            finally:
                if self._channel is not channel:
                    channel.close()


class _TcpChannel(SocketChannel):
    """A channel to another node, which notes when it is used, so that it is watched only then."""

    def __init__(self, connection: socket.socket, receiver: Receiver) -> None:
        super().__init__(connection, receiver)
        self.used = asyncio.Event()

    def send(self, message: object, *, more: bool = False) -> None:
        if not self.used.is_set():
            self._loop.call_soon_threadsafe(self.used.set)
        SocketChannel.send(self, message, more=more)
