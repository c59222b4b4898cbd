"""Serves gRPC on grpcio's completion queue, at a fraction of the cost of `grpc.aio`.

This is the only module that uses grpcio's private API, so it is imported only once it is wanted, and probed before
it is used. A thread does nothing but wait for an event. The event loop then takes that event and all others that are
ready, so handlers need no locks, and a busy server rarely changes threads.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from grpc._cython import cygrpc

from shoal.transports.grpc_arrivals import Arrivals
from shoal.transports.grpc_methods import (
    CallGuard,
    Methods,
    SendBacklog,
    StreamHandler,
    Unary,
    abort_with,
    drop_stalled_readers,
    receive_timeout_error,
    server_options,
    shorten,
    trailers_of,
)
from shoal.transports.reply_budget import ReplyBudget, Share
from shoal_cluster.core.errors import Applied, Code, ShoalError
from shoal_cluster.core.header_filter import HeaderFilter
from shoal_cluster.core.request import Failure
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.process import spawn

_PENDING_ACCEPTS = 128
_CALLS_PER_TURN = 16
_EVENTS_PER_TURN = 96
_WATCH_AFTER_S = 0.01
_NO_DEADLINE_S = 1e9
_UNWATCHED_BYTES = 64 * 1024  # Any client lets this much through without reading.
_OK = (None, 0, b"")
_TIMEOUT = cygrpc.CompletionType.queue_timeout


def _ignore(event: Any) -> None:
    """Tags an operation whose completion needs no handling, and so need not wake the event loop."""


def native_credentials(credentials: Any) -> Any:
    """Returns the object that the private API takes in place of a `grpc.ServerCredentials`."""
    return credentials and credentials._credentials


class QueueServer:
    """A gRPC listener on grpcio's completion queue."""

    def __init__(
        self,
        address: str,
        methods: Methods,
        guard: CallGuard,
        settings: Settings,
        credentials: Any,
        budget: ReplyBudget,
    ) -> None:
        self.settings = settings
        self.guard = guard
        self.header_filter = HeaderFilter.of(settings.grpc_header_forward_pattern)
        self.incoming = Arrivals(settings.max_queue_bytes)
        self.budget = budget
        self._unary = {path.encode(): handler for path, handler in methods.unary.items()}
        self._streaming = {path.encode(): handler for path, handler in methods.streaming.items()}
        self._loop = asyncio.get_running_loop()
        self._queue = cygrpc.CompletionQueue()
        self._server = cygrpc.Server(tuple(server_options(settings)), False)
        self._server.register_completion_queue(self._queue)
        self.port: int = self._server.add_http2_port(address.encode(), native_credentials(credentials))
        if not self.port:
            raise OSError(f"gRPC cannot listen on {address}")
        self._queue_is_empty = threading.Lock()
        self._waiter = threading.Thread(target=self._wait_for_events, name="grpc", daemon=True)
        self._accepting = True
        self._arrivals: deque[Any] = deque()
        """The calls that have been accepted and not begun. There are at most `_PENDING_ACCEPTS`."""
        self._stopped = asyncio.Event()
        self._new_calls: set[_Call] = set()
        self._slow_calls: set[_Call] = set()
        self._sweeping = False

    @property
    def alive(self) -> bool:
        return self._waiter.is_alive() or self._stopped.is_set()

    async def start(self) -> None:
        self._server.start()
        for _ in range(_PENDING_ACCEPTS):
            self._server.request_call(self._queue, self._queue, self._arrivals.append)
        self._waiter.start()
        self._dropping = spawn(drop_stalled_readers(self.budget, self.settings))

    async def drain(self, grace_s: float) -> None:
        self._accepting = False
        self._server.shutdown(self._queue, lambda event: self._stopped.set())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stopped.wait(), grace_s)
        self._server.cancel_all_calls()
        self._dropping.cancel()

    def ended(self, call: "_Call") -> None:
        self._new_calls.discard(call)
        self._slow_calls.discard(call)

    def _wait_for_events(self) -> None:
        while self._queue_is_empty.acquire() and not self._stopped.is_set():
            # Ignored events are dropped here, unless the loop is busy with new calls. It then takes them itself,
            # because this thread would otherwise compete with it for the interpreter lock.
            while (event := self._queue.poll()).tag is _ignore and not self._new_calls:
                pass
            self._loop.call_soon_threadsafe(self._take_events, event)

    def _take_events(self, event: Any = None) -> None:
        """Handles a bounded share of the events in one turn of the event loop.

        The pause lets the requests read so far go to an instance, which works while more are read. New calls are held
        back, because their messages would otherwise queue behind all the calls that came with them.
        """
        poll, more = self._queue.poll, True
        try:
            if event is not None:
                event.tag(event)
            for _ in range(min(len(self._arrivals), _CALLS_PER_TURN)):
                self._begin_call(self._arrivals.popleft())
            for _ in range(_EVENTS_PER_TURN):
                if (event := poll(0)).completion_type == _TIMEOUT:
                    more = bool(self._arrivals)
                    break
                event.tag(event)
        finally:
            if more:
                self._loop.call_soon(self._take_events)
            else:
                self._queue_is_empty.release()

    def _begin_call(self, event: Any) -> None:
        if self._accepting:
            self._server.request_call(self._queue, self._queue, self._arrivals.append)
        if not event.success:
            return
        path = event.call_details.method
        if handler := self._unary.get(path):
            call = _Call(self, event)
            try:
                self.guard.enter(path.decode(), call)
            except ShoalError as error:
                abort_with(call, error)
                return
            call.serve(handler)
            self._new_calls.add(call)
            if not self._sweeping:
                self._sweeping = True
                self._loop.call_later(_WATCH_AFTER_S, self._watch_slow_calls)
        elif start := self._streaming.get(path):
            _StreamCall(self, event).serve_stream(start)
        else:
            _Call(self, event).abort(
                Failure(Code.UNIMPLEMENTED, f"there is no method {path.decode(errors='replace')!r}")
            )

    def _watch_slow_calls(self) -> None:
        """Watches the calls that have lasted a while. That costs an event, which most calls end too soon to need."""
        for call in self._slow_calls:
            call.watch_for_cancellation()
            call.start_receive_timeout()
        self._slow_calls, self._new_calls = self._new_calls, set()
        self._sweeping = bool(self._slow_calls)
        if self._sweeping:
            self._loop.call_later(_WATCH_AFTER_S, self._watch_slow_calls)


class _Call:
    """One unary call, which ends with a single batch of operations."""

    __slots__ = (
        *("_ended", "_event", "_handler", "_server", "_start", "_timer", "_watched"),
        *("applied", "forwarded", "metadata", "on_cancel", "sender"),
    )

    def __init__(self, server: QueueServer, event: Any) -> None:
        self._server = server
        self._event = event
        self._start = event.call.start_server_batch
        self.metadata: Callable[[str], str | None] = dict(event.invocation_metadata).get
        self.forwarded = server.header_filter.select(event.invocation_metadata) if server.header_filter else None
        self.sender: bytes = event.call.peer()
        self._handler: Unary | None = None
        self._ended = self._watched = False
        self.applied = Applied.NO
        self._timer: asyncio.TimerHandle | None = None
        self.on_cancel: Callable[[], object] | None = None

    @property
    def deadline(self) -> float:
        remaining_s: float = self._event.call_details.deadline - time.time()
        return time.monotonic() + remaining_s if remaining_s < _NO_DEADLINE_S else math.inf

    def serve(self, handler: Unary) -> None:
        self._handler = handler
        self._server.incoming.admit(self, self._read)

    def _read(self) -> None:
        self._start((cygrpc.ReceiveMessageOperation(0),), self._received)

    def watch_for_cancellation(self) -> None:
        self._watched = True
        self._start((cygrpc.ReceiveCloseOnServerOperation(0),), self._closed)

    def start_receive_timeout(self) -> None:
        if self._handler:
            loop, settings = asyncio.get_running_loop(), self._server.settings
            self._timer = loop.call_later(
                settings.receive_timeout_secs, abort_with, self, receive_timeout_error(settings)
            )

    def finish(self, payload: bytes | None = None) -> None:
        self._end(None, payload)

    def abort(self, failure: Failure) -> None:
        self._end(failure, None)

    def _received(self, event: Any) -> None:
        handler, self._handler = self._handler, None
        if self._timer:
            self._timer.cancel()
        if self._ended or not handler:
            return
        self._server.incoming.leave(self)
        if (payload := event.batch_operations[0].message()) is None:
            self.abort(Failure(Code.INVALID_ARGUMENT, "the call carried no message"))
            return
        try:
            handler(self, payload)
        except Exception as error:
            abort_with(self, error)

    def _closed(self, event: Any) -> None:
        if not self._ended:
            on_cancel = self.on_cancel
            self._leave()
            if on_cancel:
                on_cancel()

    def _end(self, failure: Failure | None, payload: bytes | None, *, headers_sent: bool = False) -> None:
        if self._ended:
            return
        self._leave()
        status = (trailers_of(failure), int(failure.code), shorten(failure.message).encode()) if failure else _OK
        operations = [cygrpc.SendStatusFromServerOperation(*status, 0)]
        if not headers_sent:
            operations.append(cygrpc.SendInitialMetadataOperation(None, 0))
        if payload is not None:
            operations.append(cygrpc.SendMessageOperation(payload, 0))
        if not self._watched:
            operations.append(cygrpc.ReceiveCloseOnServerOperation(0))
        if payload is None or len(payload) < _UNWATCHED_BYTES:
            self._start(operations, _ignore)
        else:
            share = Share(self._server.budget, self._drop)
            share.hold(len(payload))
            share.set_stalled(True)
            self._start(operations, lambda event: share.close())

    def _drop(self, reason: str) -> None:
        self._event.call.cancel(int(Code.RESOURCE_EXHAUSTED), reason)

    def _leave(self) -> None:
        self._ended, self.on_cancel = True, None
        if self._handler:
            self._handler = None
            self._server.incoming.leave(self)
        self._server.ended(self)


class _StreamCall(_Call):
    """One streaming call, which has at most one read and one write in progress, as grpcio requires."""

    def serve_stream(self, start: Callable[["_StreamCall"], StreamHandler]) -> None:
        self._unsent: deque[bytes] = deque()
        self._backlog = SendBacklog(self._server.budget, self._drop)
        self.share = self._backlog.share
        self.on_writable: Callable[[], object] | None = None
        self._writing_bytes = -1
        self._status: tuple[Failure | None] | None = None
        """How it ends once its replies have been written."""
        self._wants_input, self._reading, self._writing = True, False, True
        self.watch_for_cancellation()
        self._start((cygrpc.SendInitialMetadataOperation(None, 0),), self._written)
        try:
            self._server.guard.enter(self._event.call_details.method.decode(), self)
            self._stream = start(self)
        except Exception as error:
            abort_with(self, error)
        self._read()

    def send(self, payload: bytes) -> None:
        if not self._ended and not self._status:
            self._unsent.append(payload)
            self._backlog.add(payload)
            self._write()

    def _drop(self, reason: str) -> None:
        super()._drop(reason)
        self._closed(None)

    def when_writable(self, action: Callable[[], object]) -> None:
        self._backlog.when_writable(action)

    def set_reading(self, wanted: bool) -> None:
        self._wants_input = wanted
        self._read()

    def _end(self, failure: Failure | None, payload: bytes | None, *, headers_sent: bool = False) -> None:
        if payload is not None:
            self.send(payload)
        self._status = self._status or (failure,)
        self._write()

    def _leave(self) -> None:
        super()._leave()
        self._server.guard.leave(self)
        self._unsent.clear()
        self.share.close()
        self.on_writable = None

    def _read(self) -> None:
        held = self._ended or self._status or self._backlog.is_full
        if self._wants_input and not self._reading and not held:
            self._reading = True
            self._start((cygrpc.ReceiveMessageOperation(0),), self._received)

    def _received(self, event: Any) -> None:
        if self._ended or self._status:
            return
        try:
            if (payload := event.batch_operations[0].message()) is None:
                self._stream.half_close()
                return
            self._stream.receive(payload)
        except Exception as error:
            abort_with(self, error)
        self._reading = False
        self._read()

    def _write(self) -> None:
        if self._writing or self._ended:
            return
        if self._unsent:
            payload, self._writing = self._unsent.popleft(), True
            self._writing_bytes = len(payload)
            self.share.set_stalled(True)
            # The hint lets several messages share one system call.
            flags = cygrpc.WriteFlag.buffer_hint if self._unsent else 0
            self._start((cygrpc.SendMessageOperation(payload, flags),), self._written)
        elif self._status:
            super()._end(*self._status, None, headers_sent=True)

    def _written(self, event: Any) -> None:
        written_bytes, self._writing_bytes, self._writing = self._writing_bytes, -1, False
        self.share.set_stalled(False)
        self._write()
        if written_bytes >= 0:
            self._backlog.remove(written_bytes)
        if self.on_writable:
            self.on_writable()
        self._read()
