"""A gRPC service is a table from method path to a handler over bytes. Either transport serves it."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

from google.protobuf.message import DecodeError, Message

from shoal.transports.access import Access, Permission
from shoal.transports.reply_budget import ReplyBudget, Share
from shoal_cluster.core.errors import Applied, Code, DeadlineExceeded, TooLarge
from shoal_cluster.core.request import Failure
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.process import spawn

M = TypeVar("M", bound=Message)

MAX_DETAILS_BYTES = 2000  # Clients drop a status whose percent-encoded text passes 8 KiB.
_MAX_UNSENT_BYTES = 4 * 2**20
_MESSAGE_OVERHEAD_BYTES = 256  # This estimates the memory that a queued message takes beyond its payload.
_GUESSED_REPLY_BYTES = 256 * 1024
_WINDOW_BYTES = 2**20
_NEVER_MS = 2**31 - 1

APPLIED = "shoal-applied"
"""The trailer of each error. A broken connection has none, though it is UNAVAILABLE as a refusal is."""


class Call(Protocol):
    """One gRPC call, as its handler sees it.

    It may be used only on the event loop. Once it has ended, its methods do nothing.
    """

    on_cancel: Callable[[], object] | None
    forwarded: dict[str, str] | None
    applied: Applied
    """What its request has done to sequences, which any error must say from then on."""

    @property
    def deadline(self) -> float:
        """Returns the deadline on the monotonic clock, or infinity if the client set none."""

    @property
    def metadata(self) -> Callable[[str], str | None]: ...

    @property
    def sender(self) -> Hashable:
        """Identifies its connection."""

    def finish(self, payload: bytes | None = None) -> None: ...

    def abort(self, failure: Failure) -> None: ...


class StreamCall(Call, Protocol):
    """A call on which the handler can send any number of messages."""

    share: Share
    on_writable: Callable[[], object] | None
    """It is called whenever the client has taken a message."""

    def send(self, payload: bytes) -> None:
        """Queues a message. The transport stops reading requests while too many replies wait to be written."""

    def when_writable(self, action: Callable[[], object]) -> None:
        """Calls `action` as soon as the replies that wait to be written are within their bound."""

    def set_reading(self, wanted: bool) -> None: ...


class StreamHandler(Protocol):
    """The handler of one streaming call, which receives the client's messages in order."""

    def receive(self, payload: bytes) -> None: ...

    def half_close(self) -> None: ...


Unary: TypeAlias = Callable[[Call, bytes], None]
Streaming: TypeAlias = Callable[[StreamCall], StreamHandler]


class Rpc(NamedTuple):
    """The declaration of one method, from which it is served and described."""

    name: str
    request: type[Message]
    response: type[Message]
    handler: Any
    """It is `Streaming` if the method sends a stream, and otherwise `Unary`."""
    permission: Permission = Permission.USE
    takes_stream: bool = False
    sends_stream: bool = False

    @classmethod
    def of(
        cls,
        name: str,
        request: type[M],
        response: type[Message],
        method: Callable[[M], Awaitable[Message]],
        permission: Permission = Permission.USE,
    ) -> Self:
        """Declares a unary method whose handler is a coroutine from one message to another."""

        async def answer(call: Call, payload: bytes) -> bytes:
            return (await method(request.FromString(payload))).SerializeToString()

        return cls(name, request, response, bytes_handler(answer), permission)


@dataclass
class Methods:
    """A table of gRPC handlers by method path. Tables are merged with `|`."""

    unary: dict[str, Unary] = field(default_factory=dict)
    streaming: dict[str, Streaming] = field(default_factory=dict)
    permissions: dict[str, Permission] = field(default_factory=dict)
    """The permission that each method needs. A method that is not listed needs USE."""
    services: dict[str, Sequence[Rpc]] = field(default_factory=dict)

    @classmethod
    def of(cls, service: str, *rpcs: Rpc) -> Self:
        methods = cls(services={service: rpcs})
        for rpc in rpcs:
            path = f"/{service}/{rpc.name}"
            (methods.streaming if rpc.sends_stream else methods.unary)[path] = rpc.handler
            methods.permissions[path] = rpc.permission
        return methods

    def __or__(self, other: "Methods") -> "Methods":
        handlers = (self.unary | other.unary, self.streaming | other.streaming)
        return Methods(*handlers, self.permissions | other.permissions, self.services | other.services)


class CallGuard:
    """The check of a call's token and of the limit on open streams, made before any message is read."""

    def __init__(self, methods: Methods, access: Access, max_streams: int) -> None:
        self._methods = methods
        self._access = access
        self._max_streams = max_streams
        # Streams that need no token (health watchers) are counted apart, so that they cannot crowd out the others.
        self._streams: dict[bool, set[Call]] = {False: set(), True: set()}

    def enter(self, path: str, call: Call) -> None:
        """Admits the call, or raises the ShoalError with which it must be refused."""
        permission = self._methods.permissions.get(path, Permission.USE)
        if permission > self._access.anonymous:
            self._access.require(permission, call.metadata("authorization"))
        if path in self._methods.streaming:
            if len(streams := self._streams[permission is Permission.NONE]) >= self._max_streams:
                raise TooLarge(f"{self._max_streams} streams are open; close some or raise --max-streams")
            streams.add(call)

    def leave(self, stream: Call) -> None:
        for streams in self._streams.values():
            streams.discard(stream)


def receive_timeout_error(settings: Settings) -> DeadlineExceeded:
    return DeadlineExceeded(
        f"the message did not arrive within {settings.receive_timeout_secs:g} s; raise --receive-timeout-secs"
    )


class SendBacklog:
    """The size of the replies that wait to be written to one stream's client."""

    def __init__(self, budget: ReplyBudget, on_drop: Callable[[str], object]) -> None:
        self.share = Share(budget, on_drop, _GUESSED_REPLY_BYTES)
        self._bytes = 0
        self._waiting: list[Callable[[], object]] = []

    @property
    def is_full(self) -> bool:
        return self._bytes > _MAX_UNSENT_BYTES

    def add(self, payload: bytes) -> None:
        self._bytes += len(payload) + _MESSAGE_OVERHEAD_BYTES
        self.share.hold(len(payload) + _MESSAGE_OVERHEAD_BYTES)

    def remove(self, size_bytes: int) -> None:
        """Records that the client has taken a message."""
        self._bytes -= size_bytes + _MESSAGE_OVERHEAD_BYTES
        self.share.release(size_bytes + _MESSAGE_OVERHEAD_BYTES)
        while self._waiting and not self.is_full:
            self._waiting.pop()()

    def when_writable(self, action: Callable[[], object]) -> None:
        if self.is_full:
            self._waiting.append(action)
        else:
            action()


class GrpcServer(Protocol):
    """A gRPC listener, as both transports implement it."""

    port: int

    @property
    def alive(self) -> bool: ...

    async def start(self) -> None: ...

    async def drain(self, grace_s: float) -> None:
        """Stops accepting, and cancels the calls that are still open after the grace period."""


async def drop_stalled_readers(budget: ReplyBudget, settings: Settings) -> None:
    while True:
        await asyncio.sleep(settings.receive_timeout_secs / 4)
        budget.drop_stalled(monotonic() - settings.receive_timeout_secs)


def server_options(settings: Settings) -> list[tuple[str, int]]:
    return [
        ("grpc.so_reuseport", int(settings.grpc_port != 0)),
        ("grpc.max_receive_message_length", settings.grpc_max_input_size),
        ("grpc.max_send_message_length", -1),
        # The open calls of a connection that reaches this age still run to their end.
        ("grpc.max_connection_age_ms", int(settings.grpc_max_connection_age_secs * 1e3) or _NEVER_MS),
        ("grpc.enable_channelz", 0),
        # A client may send this much of a message before it is read. By default that grows with the bandwidth.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
        ("grpc.http2.max_frame_size", _WINDOW_BYTES),
        # Clients that ping often, to notice a frozen router, would otherwise be disconnected for it.
        ("grpc.http2.max_ping_strikes", 0),
        # grpcio cancels calls at random once 1,000 wait to be accepted. The models' queues bound the load instead.
        ("grpc.server.max_pending_requests", 100_000),
        ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ]


def failure_of(error: Exception) -> Failure:
    if isinstance(error, DecodeError):
        return Failure(Code.INVALID_ARGUMENT, f"the message is not what this method takes: {error}")
    return Failure.of(error)


def abort_with(call: Call, error: Exception) -> None:
    call.abort(failure_of(error).in_place_of(call.applied))


def trailers_of(failure: Failure) -> tuple[tuple[str, str]]:
    return ((APPLIED, str(failure.applied)),)


def shorten(message: str) -> str:
    return message.encode()[:MAX_DETAILS_BYTES].decode(errors="ignore")


def bytes_handler(method: Callable[[Call, bytes], Awaitable[bytes]]) -> Unary:
    """Returns a unary handler that runs `method` as a task, which is cancelled if the client cancels the call."""

    async def answer(call: Call, payload: bytes) -> None:
        try:
            call.finish(await method(call, payload))
        except Exception as error:
            abort_with(call, error)

    def handle(call: Call, payload: bytes) -> None:
        call.on_cancel = spawn(answer(call, payload)).cancel

    return handle
