"""A gRPC service is a table from method path to a handler over bytes."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

from google.protobuf.message import DecodeError, Message

from shoal.transports.access import Permission
from shoal.transports.reply_budget import Share
from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import Failure
from shoal_cluster.routing.tenancy import TenantGate
from shoal_cluster.runtime.process import spawn

M = TypeVar("M", bound=Message)

MAX_DETAILS_BYTES = 2000  # Clients drop a status whose percent-encoded text passes 8 KiB.
APPLIED = "shoal-applied"
"""The trailer of each error. A broken connection has none, though it is UNAVAILABLE as a refusal is."""
RETRY_AFTER = "grpc-retry-pushback-ms"


class Call(Protocol):
    """One gRPC call, as its handler sees it.

    It may be used only on the event loop. Once it has ended, its methods do nothing.
    """

    on_cancel: Callable[[], object] | None
    forwarded: dict[str, str] | None
    gate: TenantGate | None
    applied: Applied
    """What its request has done to sequences, which any error must say from then on."""

    deadline: float
    """It is on the monotonic clock, and is infinite if the client set none."""
    sender: Hashable
    """It identifies the connection."""

    def metadata(self, key: str) -> str | None: ...

    def finish(self, payload: bytes | None = None) -> None: ...

    def abort(self, failure: Failure) -> None: ...


class StreamCall(Call, Protocol):
    """A call on which the handler can send any number of messages."""

    on_writable: Callable[[], object] | None
    """It is called whenever the client has taken something that had to wait."""
    is_between_requests: bool
    """Its handler sets it while it owes no answer. A drain ends a call that stays so."""

    @property
    def share(self) -> Share: ...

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


def failure_of(error: Exception) -> Failure:
    if isinstance(error, DecodeError):
        return Failure(Code.INVALID_ARGUMENT, f"the message is not what this method takes: {error}")
    return Failure.of(error)


def abort_with(call: Call, error: Exception) -> None:
    call.abort(failure_of(error).in_place_of(call.applied))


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
