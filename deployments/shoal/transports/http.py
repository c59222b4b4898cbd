"""An HTTP request as its handler sees it."""

import asyncio
import http
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import msgspec

from shoal.transports.offload import HEAVY_BYTES, helpers
from shoal.transports.reply_budget import MIN_COUNTED_BYTES, Share
from shoal_cluster.core.errors import Applied, Code, InvalidRequest
from shoal_cluster.core.request import Failure
from shoal_cluster.core.tensors import Buffer
from shoal_cluster.routing.tenancy import TenantGate
from shoal_cluster.runtime.process import spawn
from shoal_cluster.scheduling.ordering import ReorderBuffer, Reservation

T = TypeVar("T")

JSON = b"Content-Type: application/json\r\n"
EVENTS = b"Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\n"
_KEEP_ALIVE = b": keep-alive\n\n"
KEEP_ALIVE_S = 5
"""A stream of events that has sent nothing for one or two of these sends a comment, so that no proxy cuts it."""
FIRST_EVENT_S = 20
"""How long a stream's status waits for its first event. After that it is 200, and an error comes as an event."""

STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in http.HTTPStatus}
STATUS_LINES[499] = b"HTTP/1.1 499 Client Closed Request\r\n"
STATUSES = {
    Code.UNAUTHENTICATED: 401,
    Code.NOT_FOUND: 404,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.PERMISSION_DENIED: 403,
    Code.ABORTED: 409,
    Code.INTERNAL: 500,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}

Encoded: TypeAlias = tuple[Sequence[Buffer], bytes]
"""The pieces of a body, and its header lines."""
ErrorBody: TypeAlias = Callable[[int, str], object]
"""Gives an error's JSON from its status and its message."""
Outgoing: TypeAlias = tuple[int, bytes, Sequence[Buffer], int, "Exchange"] | bytes
"""A tuple is a whole response or, with status 0, the end of a streamed one. Bytes are part of a streamed one."""


class ClientConnection(Protocol):
    """The parts of an HTTP connection that an exchange uses."""

    transport: asyncio.Transport
    replies: ReorderBuffer[Outgoing]
    unanswered: "set[Exchange]"
    share: Share

    def pause_requests(self, paused: bool) -> None:
        """Holds back or resumes the requests that follow the current one."""

    def hold(self, place: Reservation[Outgoing], action: Callable[[], object]) -> None: ...


class Exchange:
    """One HTTP request, with the methods that answer it exactly once."""

    __slots__ = (
        "_connection",
        "_place",
        "_timer",
        "_was_quiet",
        "applied",
        "body",
        "cors_lines",
        "error_body",
        "forwarded",
        "gate",
        "headers",
        "keep_alive",
        "method",
        "on_hangup",
        "sender",
        "streaming",
        "target",
    )
    deadline = math.inf

    def __init__(self, connection: ClientConnection, method: bytes, target: bytes, headers: dict[bytes, bytes]) -> None:
        self._connection = connection
        self._place = connection.replies.reserve()
        self.method = method
        self.target = target
        self.headers = headers
        """The names are in lower case."""
        self.sender = id(connection)
        self.forwarded: dict[str, str] | None = None
        self.gate: TenantGate | None = None
        self.body = self.cors_lines = b""
        self.applied = Applied.NO
        """What the request has done to sequences, which any error must say from then on."""
        self.error_body: ErrorBody | None = None
        self.keep_alive = self.streaming = False
        self.on_hangup: Callable[[], object] | None = None
        connection.unanswered.add(self)

    @property
    def peer(self) -> str:
        return str(self._connection.transport.get_extra_info("peername")[0])

    def decode(self, size_bytes: int, then: Callable[[T], object], function: Callable[..., T], *arguments: Any) -> None:
        """Passes a function's result to `then`. Heavy work goes to a helper, and later requests wait their turn."""
        if size_bytes < HEAVY_BYTES:
            then(function(*arguments))
            return

        async def in_helper() -> None:
            try:
                then(await helpers.decode(size_bytes, function, *arguments))
            except Exception as error:
                self.fail_with(error)
            finally:
                self.body = b""
                self._connection.pause_requests(False)

        self._connection.pause_requests(True)
        self.on_hangup = spawn(in_helper()).cancel

    async def encode(self, size_bytes: int, function: Callable[..., T], *arguments: Any) -> T:
        """Runs a function that encodes a reply. While that waits for a helper, it counts as unread."""
        self._connection.share.hold(size_bytes)
        try:
            return await helpers.run(size_bytes, function, *arguments)
        finally:
            self._connection.share.release(size_bytes)

    def respond_with(self, size_bytes: int, function: Callable[..., Encoded], *arguments: Any) -> None:
        """Responds with status 200 and what a function encodes."""
        if size_bytes < HEAVY_BYTES:
            self.respond(200, *function(*arguments))
            return

        async def in_helper() -> None:
            try:
                self.respond(200, *await self.encode(size_bytes, function, *arguments))
            except Exception as error:
                self.fail_with(error)

        self.on_hangup = spawn(in_helper()).cancel

    def metadata(self, key: str) -> str | None:
        value = self.headers.get(key.encode())
        return value.decode(errors="surrogateescape") if value else None

    def respond(self, status: int, body: Sequence[Buffer] = (), header_lines: bytes = JSON) -> None:
        if self in self._connection.unanswered:
            self._connection.unanswered.remove(self)
            self.on_hangup = None  # It refers back to this exchange, and the cycle would wait for the collector.
            share = self._connection.share
            share.expected_bytes = size_bytes = sum(map(len, body))
            if size_bytes >= MIN_COUNTED_BYTES:
                share.hold(size_bytes)
            self._connection.replies.settle(
                self._place, (status, header_lines + self.cors_lines, body, size_bytes, self)
            )

    def expect_events(self) -> None:
        """Has keep-alives sent even if the first event is long in coming. Call it before `stream`."""
        self.body = b""  # The timer keeps the exchange alive.
        self._timer = asyncio.get_running_loop().call_later(FIRST_EVENT_S, self.stream, EVENTS, _KEEP_ALIVE)

    def stream(self, header_lines: bytes, chunk: bytes | None) -> None:
        """Sends a chunk of a response whose status is 200. None ends it."""
        if self not in self._connection.unanswered:
            return
        if not self.streaming:
            self.streaming = True
            self._timer.cancel()
            head = b"%b%bTransfer-Encoding: chunked\r\n\r\n" % (STATUS_LINES[200], header_lines + self.cors_lines)
            self._connection.share.hold(len(head))
            self._connection.replies.add(self._place, head)
            self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_S, self._send_keep_alives)
        self._was_quiet = False
        if chunk is None:
            self._timer.cancel()
            self.respond(0)
        else:
            self._connection.share.hold(len(framed := b"%x\r\n%b\r\n" % (len(chunk), chunk)))
            self._connection.replies.add(self._place, framed)

    def _send_keep_alives(self) -> None:
        if self not in self._connection.unanswered:
            return
        # A comment would look like progress of a reader that has stalled.
        if self._was_quiet and not (self._place.items or self._connection.transport.get_write_buffer_size()):
            self.stream(EVENTS, _KEEP_ALIVE)
        self._was_quiet = True
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_S, self._send_keep_alives)

    def when_writable(self, action: Callable[[], object]) -> None:
        """Calls `action` once the client has taken most of what was streamed."""
        self._connection.hold(self._place, action)

    def fail(self, failure: Failure, statuses: Mapping[Code, int] = STATUSES, header_lines: bytes = b"") -> None:
        failure = failure.in_place_of(self.applied)
        if wait_s := failure.retry_after_s:  # OpenAI's clients prefer the second.
            header_lines += b"Retry-After: %d\r\nRetry-After-Ms: %d\r\n" % (math.ceil(wait_s), math.ceil(wait_s * 1e3))
        self.refuse(status_of(failure, statuses), failure.message, applied_header(failure) + header_lines)

    def refuse(self, status: int, message: str, header_lines: bytes = b"") -> None:
        """Responds with an error in JSON."""
        challenge = b"WWW-Authenticate: Bearer\r\n" if status == 401 else b""
        body = self.error_body(status, message) if self.error_body else {"error": message}
        self.respond(status, [msgspec.json.encode(body)], JSON + challenge + header_lines)

    def fail_with(self, error: Exception) -> None:
        self.fail(Failure.of(error))


Handler: TypeAlias = Callable[[Exchange], None]


def status_of(failure: Failure, statuses: Mapping[Code, int] = STATUSES) -> int:
    # A 4xx would tell the client that the request had no effect, so one that may have been applied gets 500.
    return 500 if failure.applied is Applied.UNKNOWN else statuses.get(failure.code, 400)


def applied_field(failure: Failure) -> dict[str, str]:
    """Returns what an error in a stream of events says in place of the header."""
    return {"applied": str(failure.applied)} if failure.applied else {}


def applied_header(failure: Failure) -> bytes:
    return f"Shoal-Applied: {failure.applied}\r\n".encode()


def too_large(limit: int) -> InvalidRequest:
    return InvalidRequest(
        f"the request exceeds the maximum allowed size of {limit} bytes; send less or raise --http-max-input-size"
    )
