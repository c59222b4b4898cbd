"""Serves gRPC on the router's event loop, where each socket has an `Http2Connection` and takes its turn."""

import asyncio
import fcntl
import random
import socket
import ssl
import termios
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import cast

from shoal.transports.acceptor import Acceptor
from shoal.transports.access import Access, Permission
from shoal.transports.grpc_arrivals import Arrivals
from shoal.transports.grpc_calls import Head, ServedCall, read_head
from shoal.transports.grpc_methods import Methods
from shoal.transports.http2 import WORK_PER_TURN, ErrorCode, Http2Connection
from shoal.transports.reply_budget import ReplyBudget, Share
from shoal_cluster.core.errors import Code, TooLarge
from shoal_cluster.core.header_filter import HeaderFilter
from shoal_cluster.core.request import Failure
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tensors import Buffer

_UNCOUNTED_CALLS = 256  # Their messages are likely to be in what has been read and waits for the next turn.
_UNARY_CALLS = 10_000  # One connection may have so many beside `--max-streams`. Its client holds back any more.
_UNREAD_CONTROL_BYTES = 64 * 1024
_FAREWELL_S = 5
_LINGER_S = 1


class GrpcServer(Acceptor["GrpcConnection"]):
    """The gRPC server on one port."""

    def __init__(
        self,
        listener: socket.socket,
        methods: Methods,
        access: Access,
        settings: Settings,
        tls: ssl.SSLContext | None,
        budget: ReplyBudget,
    ) -> None:
        if tls:
            tls.set_alpn_protocols(["h2"])
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        super().__init__(listener, settings, tls, budget)
        self.access = access
        self.read_head = partial(read_head, methods, HeaderFilter.of(settings.grpc_header_forward_pattern))
        self.arrivals = Arrivals(settings.max_queue_bytes)
        self.streams: dict[bool, set[ServedCall]] = {False: set(), True: set()}
        """Those that need no token, such as health watchers, count apart so that they cannot crowd out the others."""

    async def drain(self, grace_s: float) -> None:
        await super().drain(grace_s)
        for connection in list(self.connections):
            connection.transport.abort()

    def _new_connection(self) -> "GrpcConnection":
        return GrpcConnection(self)


class GrpcConnection(asyncio.BufferedProtocol):
    """One client's connection, and the host of its calls."""

    def __init__(self, server: GrpcServer) -> None:
        self._server = server
        self.settings, self.arrivals, self.budget = server.settings, server.arrivals, server.budget
        self.http2: Http2Connection[Head] = Http2Connection(
            server.read_head, partial(ServedCall, self), self.settings.max_streams + _UNARY_CALLS
        )
        self.active = self.http2.unfinished_since = monotonic()
        self._share = Share(self.budget, lambda reason: self.transport.abort())
        self._new_calls: list[ServedCall] = []
        self._unread_calls: dict[ServedCall, None] = {}
        self._is_busy = self._is_flushing_soon = self._has_turn = self._is_closing = self._is_leaving = False
        self._is_reading = True
        self._unsent_bytes = self._read_until_bytes = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        return not self.http2.streams and self.http2.is_writable

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if not self._server.admit(self):
            limit = self.settings.max_connections
            self.http2.fail(
                ErrorCode.REFUSED_STREAM, f"{limit} connections are busy; retry, or raise --max-connections"
            )
        elif age_s := self.settings.grpc_max_connection_age_secs:  # Clients that came together do not leave together.
            self._timer = self._server.loop.call_later(age_s * random.uniform(0.9, 1.1), self.wind_down)
        self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._is_busy = True  # Nothing is written any more.
        self._share.close()
        if self._timer:
            self._timer.cancel()
        self.http2.fail(ErrorCode.NO_ERROR, "")
        self.http2.output.clear()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._server.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.active = monotonic()
        if self._has_turn:  # TLS may deliver more after a pause.
            self.http2.work_left = 0
        elif nbytes < len(self._server.buffer):  # After a full read, the loop reads again before it turns to others.
            self.http2.work_left = WORK_PER_TURN
        self._work(self._server.buffer[:nbytes])

    def pause_writing(self) -> None:
        self.http2.is_writable = False
        self._unsent_bytes = self.transport.get_write_buffer_size()
        self._read_until_bytes = self._unsent_bytes + _UNREAD_CONTROL_BYTES
        self._share.set_stalled(True)
        self._share.hold(self._unsent_bytes)

    def resume_writing(self) -> None:
        self.http2.is_writable = True
        self._share.set_stalled(False)
        self._share.release(self._share.unread_bytes)
        self._server.loop.call_soon(self._resume)

    def close_if_stalled(self, since: float) -> None:
        timeout = f"did not arrive within {self.settings.receive_timeout_secs:g} s; raise --receive-timeout-secs"
        if not self.http2.is_writable:
            before, self._unsent_bytes = self._unsent_bytes, self.transport.get_write_buffer_size()
            if self._unsent_bytes < before:
                self._share.set_stalled(True)
        elif not self._has_turn and (self.http2.unfinished_since or since) < since:
            self.http2.fail(ErrorCode.ENHANCE_YOUR_CALM, f"a frame {timeout}")
        for call in cast(list[ServedCall], list(self.http2.streams.values())):
            if (call.awaited_since or since) < since:
                call.refuse(Failure(Code.DEADLINE_EXCEEDED, f"the message {timeout}"))
        self.flush()

    def wind_down(self) -> None:
        if not (self._is_leaving or self._is_closing):
            self._is_leaving = True
            self.http2.go_away()
            self._set_timer(_FAREWELL_S, self.evict)
            self.flush()
        if self._server.draining:
            for call in cast(list[ServedCall], list(self.http2.streams.values())):
                call.end_if_quiet(monotonic())

    def evict(self) -> None:
        self.http2.refuse_new_streams()
        self.flush()

    def admit(self, call: ServedCall) -> None:
        server, permission = self._server, call.head.permission
        if permission > server.access.anonymous:
            call.gate = server.access.require(permission, call.metadata("authorization"))
        if not call.head.is_stream:
            self._new_calls.append(call)
        elif len(streams := server.streams[permission is Permission.NONE]) < self.settings.max_streams:
            streams.add(call)
        else:
            raise TooLarge(f"{self.settings.max_streams} streams are open; close some or raise --max-streams")

    def release(self, call: ServedCall) -> None:
        self._server.streams[call.head.permission is Permission.NONE].discard(call)

    def read_soon(self, call: ServedCall) -> None:
        self._unread_calls[call] = None
        self._take_turn_soon()

    def flush_soon(self) -> None:
        """Joins the writes of one turn of the loop, unless no other call could add to them."""
        if not self.http2.streams:
            self.flush()
        elif not (self._is_flushing_soon or self._is_busy):
            self._is_flushing_soon = True
            self._server.loop.call_soon(self.flush)

    def flush(self) -> None:
        self._is_flushing_soon = False
        if self._is_busy:
            return
        http2, self._is_busy = self.http2, True
        try:
            while ((is_large := http2.pump()) or http2.output) and not self.transport.is_closing():
                output, http2.output = http2.output, []
                self.transport.writelines(output) if is_large else self.transport.write(b"".join(output))
        finally:
            self._is_busy = False
        if not http2.is_writable:
            self._throttle()
        if http2.is_finished and not self._is_closing:
            self._is_closing = True
            self._set_timer(_LINGER_S, self._close)
            self._throttle()

    def _work(self, data: Buffer) -> None:
        http2, self._is_busy = self.http2, True
        try:
            while self._unread_calls and http2.work_left > 0:
                del self._unread_calls[call := next(iter(self._unread_calls))]
                http2.work_left -= 1
                call.received(b"")
            http2.receive(data, self.active)
            if http2.work_left > 0 or len(self._new_calls) > _UNCOUNTED_CALLS:
                for call in self._new_calls:
                    if call.awaited_since:
                        call.note_held()
                self._new_calls.clear()
        finally:
            self._is_busy = False
        if http2.work_left <= 0:
            self._take_turn_soon()
        self.flush()

    def _take_turn_soon(self) -> None:
        if not self._has_turn:
            self._has_turn = True
            self._server.loop.call_soon(self._take_turn)
            if self.http2.work_left <= 0:
                self._throttle()

    def _take_turn(self) -> None:
        self._has_turn, self.active = False, monotonic()
        if not self.transport.is_closing():
            self.http2.work_left = WORK_PER_TURN
            self._work(b"")
            self._throttle()

    def _resume(self) -> None:
        self.flush()
        self._throttle()

    def _throttle(self) -> None:
        """A client that reads nothing is still heard, until the answers to its pings and refused calls pile up."""
        http2, transport = self.http2, self.transport
        is_unread = not http2.is_writable and transport.get_write_buffer_size() > self._read_until_bytes
        wanted = http2.work_left > 0 and not (is_unread or http2.has_failed)
        if wanted != self._is_reading and not transport.is_closing():
            self._is_reading = wanted
            (transport.resume_reading if wanted else transport.pause_reading)()

    def _close(self) -> None:
        """Waits for the client's kernel to have everything, as a late frame from it would destroy the rest."""
        if self.transport.is_closing():
            return
        unacknowledged = fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        is_delivered = self.http2.has_failed or not (any(unacknowledged) or self.transport.get_write_buffer_size())
        if is_delivered or monotonic() > self.active + self.settings.receive_timeout_secs:
            self.transport.close()
            self._set_timer(_LINGER_S, self.transport.abort)
        else:
            self._set_timer(_LINGER_S, self._close)

    def _set_timer(self, delay_s: float, action: Callable[[], object]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._server.loop.call_later(delay_s, action)
