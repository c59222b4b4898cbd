"""HTTP/1.1 on httptools. To save a task and a future for each request, a handler is a plain function."""

import asyncio
import socket
import ssl
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import cast

import httptools

from shoal.transports.acceptor import Acceptor
from shoal.transports.http import STATUS_LINES, Exchange, Handler, Outgoing, too_large
from shoal.transports.reply_budget import MIN_COUNTED_BYTES, ReplyBudget, Share
from shoal_cluster.core.errors import ShoalError, Unavailable
from shoal_cluster.core.header_filter import HeaderFilter
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tensors import Buffer
from shoal_cluster.scheduling.ordering import ReorderBuffer, Reservation

_MAX_HEAD_BYTES = 64 * 1024
_MAX_PIPELINED = 64
_LAST_REQUEST_S = 1
_STALLED_S = 1
_GUESSED_REPLY_BYTES = 16 * 2**20


class HttpServer(Acceptor["AcceptedConnection"]):
    """The HTTP server on one port."""

    def __init__(
        self,
        listener: socket.socket,
        handler: Handler,
        check_headers: Handler,
        settings: Settings,
        tls: ssl.SSLContext | None,
        budget: ReplyBudget,
    ) -> None:
        super().__init__(listener, settings, tls, budget)
        self.handler = handler
        self.check_headers = check_headers
        """It is called before a large body is read, and may raise so that the body is not kept."""
        self.header_filter = HeaderFilter.of(settings.http_header_forward_pattern)
        self.max_body_bytes = settings.http_max_input_size
        self.arriving_bytes = 0
        """The total size of the request bodies that are still arriving."""
        self.uploads: dict[AcceptedConnection, int] = {}

    def note_upload(self, connection: "AcceptedConnection", size_bytes: int) -> None:
        """Records how much of a body has come. Past the limit, stalled uploads are refused, and then the largest."""
        self.arriving_bytes += size_bytes - self.uploads.pop(connection, 0)
        if size_bytes:
            self.uploads[connection] = size_bytes
        if size_bytes and self.arriving_bytes > self.settings.max_queue_bytes and len(self.uploads) > 1:
            stalled_at = monotonic() - _STALLED_S
            max(self.uploads, key=lambda c: (c.active < stalled_at, self.uploads[c])).refuse_upload()
            self.note_upload(connection, self.uploads.get(connection, 0))

    def _new_connection(self) -> "AcceptedConnection":
        return AcceptedConnection(self)


class AcceptedConnection(asyncio.BufferedProtocol):
    """One client's HTTP connection, which parses its requests and writes their responses in order."""

    def __init__(self, server: HttpServer) -> None:
        self._server = server
        self._header_lines: dict[bytes, bytes] = {}
        self.on_header = self._header_lines.__setitem__  # The parser then runs no Python code for a header.
        self._parser = httptools.HttpRequestParser(self)
        self.replies: ReorderBuffer[Outgoing] = ReorderBuffer(self._write)
        self.unanswered: set[Exchange] = set()
        self.active = self._began = monotonic()
        self._receiving = False
        self._exchange: Exchange | None = None
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []
        self._size = self._header_bytes = self._unsent_bytes = self._buffered_bytes = 0
        self._reading = self._writable = True
        self.share = Share(server.budget, lambda reason: self.transport.abort(), _GUESSED_REPLY_BYTES)
        self._waiting: deque[Exchange] = deque()
        """The pipelined requests that have arrived and not started."""
        self._pauses = 0
        self._held: list[tuple[Reservation[Outgoing], Callable[[], object]]] = []

    @property
    def is_idle(self) -> bool:
        return not self._receiving and not self.replies

    def close_if_stalled(self, since: float) -> None:
        """Times a request from its first byte, so that a slow sender cannot hold a connection for ever."""
        unsent, self._unsent_bytes = self._unsent_bytes, self.transport.get_write_buffer_size()
        if unsent != self._unsent_bytes:
            self.active = monotonic()
            self.share.set_stalled(not self._writable)
        if not self._writable and self.active < since:
            self.transport.abort()
        elif self._reading and self._began < since and (self._receiving or not self._target):
            seconds = self._server.settings.receive_timeout_secs
            self._close_with_error(
                408, f"the request did not arrive within {seconds:g} s; raise --receive-timeout-secs"
            )

    def wind_down(self) -> None:
        """A connection that was in use a moment ago may have its next request on the way. Its reply will close it."""
        if self.is_idle and monotonic() > self.active + _LAST_REQUEST_S:
            self.transport.close()

    def evict(self) -> None:
        self.transport.close()

    def hold(self, place: Reservation[Outgoing], action: Callable[[], object]) -> None:
        """Calls `action` once the socket has room and nothing is buffered for the response at `place`."""
        if self._writable and not place.items:
            action()
        else:
            self._held.append((place, action))

    def pause_requests(self, paused: bool) -> None:
        self._pauses += 1 if paused else -1
        self._throttle()

    def refuse_upload(self) -> None:
        self._server.note_upload(self, 0)
        error = Unavailable("too much is arriving at once; retry, or raise --max-queue-bytes")
        waiting, self._waiting = self._waiting, deque()
        if self._exchange:
            self._refuse_body(self._exchange, error)
        for exchange in waiting:
            exchange.body = b""
            exchange.fail_with(error)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if not self._server.admit(self):
            limit = self._server.settings.max_connections
            self._close_with_error(503, f"{limit} connections are busy; retry, or raise --max-connections")

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._server.note_upload(self, 0)
        self.share.close()
        self._waiting.clear()
        self._body, self.replies = [], ReorderBuffer(self._write)
        abandoned, self.unanswered = self.unanswered, set()
        for exchange in abandoned:
            if exchange.on_hangup:
                exchange.on_hangup()

    def pause_writing(self) -> None:
        self._writable, self.active = False, monotonic()
        self.share.set_stalled(True)
        self._throttle()

    def resume_writing(self) -> None:
        self._writable, self.active = True, monotonic()
        self.share.set_stalled(False)
        self._count_written(0)
        self._throttle()
        self._release_held()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._server.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._parse(self._server.buffer[:nbytes])

    def _parse(self, data: Buffer) -> None:
        self.active = monotonic()
        progress = self._receiving and (self._exchange, self._size, self._began)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(bytes(data[upgrade.args[0] :]))
        except httptools.HttpParserError as error:
            self._close_with_error(400, f"this is not valid HTTP/1.1: {error}; gRPC has a port of its own")
        else:
            if not progress or not self._receiving or progress != (self._exchange, self._size, self._began):
                self._header_bytes = 0
            elif (total := self._header_bytes + len(data)) > _MAX_HEAD_BYTES:
                self._close_with_error(431, f"the headers or trailers are larger than {_MAX_HEAD_BYTES} bytes")
            else:
                self._header_bytes = total
            if self._body or self._waiting or self._server.uploads:
                self._note_bodies()

    def on_message_begin(self) -> None:
        self._receiving, self._target, self._size = True, b"", 0
        self._header_lines.clear()
        self._began = self.active

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_headers_complete(self) -> None:
        self._headers = {name.lower(): value for name, value in self._header_lines.items()}
        if self._parser.should_upgrade():
            return
        exchange = self._exchange = Exchange(self, self._parser.get_method(), self._target, self._headers)
        exchange.keep_alive, self._size = self._parser.should_keep_alive(), 0
        if header_filter := self._server.header_filter:
            lines = self._header_lines.items()
            exchange.forwarded = header_filter.select(
                (n.decode(), value.decode(errors="replace")) for n, value in lines
            )
        try:
            length = int(self._headers.get(b"content-length", 0))
            if length > _MAX_HEAD_BYTES or b"transfer-encoding" in self._headers:
                self._server.check_headers(exchange)
            if length > self._server.max_body_bytes:
                raise too_large(self._server.max_body_bytes)
        except ShoalError as error:
            self._refuse_body(exchange, error)
            return
        if b"expect" in self._headers and len(self.replies) == 1:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, piece: bytes) -> None:
        self._size += len(piece)
        if self._size <= self._server.max_body_bytes:
            self._body.append(piece)
        elif self._exchange in self.unanswered:
            self._refuse_body(self._exchange, too_large(self._server.max_body_bytes))

    def on_message_complete(self) -> None:
        exchange, body = self._exchange, self._body
        self._exchange, self._body, self._receiving = None, [], False
        if exchange is None:
            return
        if exchange not in self.unanswered:
            if not exchange.keep_alive and not self.replies:
                self.transport.close()
            return
        exchange.body = b"".join(body)
        if len(self.unanswered) == 1 and not self.share.unread_bytes:
            self._start(exchange)
        else:
            self._waiting.append(exchange)
            self._throttle()

    def _note_bodies(self) -> None:
        waiting_bytes = sum(len(exchange.body) for exchange in self._waiting)
        self._server.note_upload(self, waiting_bytes + (self._size if self._body else 0))

    def _start(self, exchange: Exchange) -> None:
        try:
            self._server.handler(exchange)
        except Exception as error:
            exchange.fail_with(error)
        exchange.body = b""

    def _start_waiting(self) -> None:
        self._pauses += 1  # A request that is answered at once comes back here.
        while self._waiting and self._pauses == 1 and not self.transport.is_closing():
            computing = len(self.unanswered) - len(self._waiting) - (self._exchange in self.unanswered)
            if computing >= _MAX_PIPELINED or not self.share.has_room(computing):
                break
            self._start(self._waiting.popleft())
        self._pauses -= 1
        if self in self._server.uploads and not self._waiting:
            self._note_bodies()

    def _refuse_body(self, exchange: Exchange, error: ShoalError) -> None:
        """Fails a request and discards the rest of its body. A client that is cut off would never see the error."""
        self._body, self._size, exchange.keep_alive = [], self._server.max_body_bytes + 1, False
        exchange.fail_with(error)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parses a request again without its Upgrade header, which makes the parser skip the body.

        Java and `curl --http2` send that header to offer HTTP/2.
        """
        method, headers = self._parser.get_method(), self._headers
        if headers.pop(b"upgrade", None) is None:
            self._close_with_error(405, "CONNECT is not served")
            return
        lines = b"".join(b"%b: %b\r\n" % header for header in headers.items())
        self._parser = httptools.HttpRequestParser(self)
        self._parse(b"%b %b HTTP/1.1\r\n%b\r\n%b" % (method, self._target, lines, rest))

    def _close_with_error(self, status: int, message: str) -> None:
        exchange = self._exchange or Exchange(self, b"", b"", {})
        self._exchange, self._receiving, exchange.keep_alive = None, False, False
        exchange.refuse(status, message)
        if not self.replies:
            self.transport.close()

    def _write(self, message: Outgoing) -> None:
        if self.transport.is_closing():
            return
        if isinstance(message, bytes):
            self.transport.write(message)
            self._count_written(len(message))
            self._release_held()
            return
        status, header_lines, body, size_bytes, exchange = message
        last = not exchange.keep_alive or (self._server.draining and not self.replies and not self._receiving)
        if status:
            fields = (STATUS_LINES[status], header_lines, size_bytes, b"close" if last else b"keep-alive")
            head = b"%b%bContent-Length: %d\r\nConnection: %b\r\n\r\n" % fields
            if exchange.method == b"HEAD":
                self.transport.write(head)
            elif size_bytes < MIN_COUNTED_BYTES:  # The loop writes one buffer with less ado.
                self.transport.write(b"".join((head, *body)))
            else:
                self.transport.writelines([head, *body])
        else:
            self.transport.write(b"0\r\n\r\n")
        self.active = monotonic()
        if size_bytes >= MIN_COUNTED_BYTES:
            self._count_written(size_bytes)
        if last and exchange is not self._exchange:
            self.transport.close()
        elif not self._reading:
            self._throttle()

    def _count_written(self, size_bytes: int) -> None:
        """What has been written stays in the share until the socket has taken it."""
        self._buffered_bytes += size_bytes
        if self._writable:
            self.share.release(self._buffered_bytes)
            self._buffered_bytes = 0

    def _release_held(self) -> None:
        held, self._held = self._held, []
        for place, action in held:
            self.hold(place, action)

    def _throttle(self) -> None:
        self._start_waiting()
        wanted = self._writable and not self._waiting and len(self.replies) <= _MAX_PIPELINED
        if wanted != self._reading and not self.transport.is_closing():
            self._reading, self._began = wanted, monotonic()
            (self.transport.resume_reading if wanted else self.transport.pause_reading)()
