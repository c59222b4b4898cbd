"""Serves gRPC with `grpc.aio`. It is slower than the completion queue, but uses only grpcio's public API."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any

import grpc

from shoal.transports.grpc_arrivals import Arrivals
from shoal.transports.grpc_methods import (
    CallGuard,
    Methods,
    SendBacklog,
    Streaming,
    Unary,
    abort_with,
    drop_stalled_readers,
    receive_timeout_error,
    server_options,
    shorten,
    trailers_of,
)
from shoal.transports.reply_budget import ReplyBudget
from shoal_cluster.core.errors import Applied, InvalidRequest
from shoal_cluster.core.header_filter import HeaderFilter
from shoal_cluster.core.request import Failure
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.process import spawn

_STATUSES = {status.value[0]: status for status in grpc.StatusCode}


class AioServer:
    """A gRPC listener on `grpc.aio`."""

    alive = True

    def __init__(
        self,
        address: str,
        methods: Methods,
        guard: CallGuard,
        settings: Settings,
        credentials: Any,
        budget: ReplyBudget,
    ) -> None:
        self._server = grpc.aio.server(options=server_options(settings))
        self._settings, self._guard = settings, guard
        self._header_filter = HeaderFilter.of(settings.grpc_header_forward_pattern)
        self._incoming = Arrivals(settings.max_queue_bytes)
        self._budget = budget
        served = {path: partial(self._read_one, handler) for path, handler in methods.unary.items()}
        served |= {path: partial(_read_stream, handler) for path, handler in methods.streaming.items()}
        # A unary call is served as a stream too, so that its read can have a timeout and its write can be watched.
        handlers = {
            path: grpc.stream_stream_rpc_method_handler(partial(self._serve, path, read))
            for path, read in served.items()
        }
        for path, handler in handlers.items():
            _, service, name = path.split("/")
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {name: handler})])
        server = self._server
        self.port: int = (
            server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        )

    async def start(self) -> None:
        await self._server.start()
        self._dropping = spawn(drop_stalled_readers(self._budget, self._settings))

    async def drain(self, grace_s: float) -> None:
        await self._server.stop(grace_s)
        self._dropping.cancel()

    async def _serve(
        self, path: str, read: Callable[["_Call"], Awaitable[None]], payloads: object, context: Any
    ) -> None:
        async def receive() -> None:
            try:
                self._guard.enter(path, call)
                await read(call)
            except Exception as error:
                abort_with(call, error)

        call = _Call(context, self._budget)
        call.forwarded = self._header_filter.select(context.invocation_metadata()) if self._header_filter else None
        reader = asyncio.create_task(receive())
        try:
            await call.write_replies()
        finally:
            self._guard.leave(call)
            reader.cancel()
            call.close()

    async def _read_one(self, handler: Unary, call: "_Call") -> None:
        try:
            async with asyncio.timeout(self._settings.receive_timeout_secs):
                self._incoming.admit(call, (turn := asyncio.Event()).set)
                await turn.wait()
                payload = await call.context.read()
        except TimeoutError:
            raise receive_timeout_error(self._settings) from None
        finally:
            self._incoming.leave(call)
        if payload is grpc.aio.EOF:
            raise InvalidRequest("the call carried no message")
        handler(call, payload)


class _Call:
    """One unary or streaming call, whose replies wait in a queue for the coroutine that serves it."""

    def __init__(self, context: Any, budget: ReplyBudget) -> None:
        self.context = context
        self.forwarded: dict[str, str] | None = None
        self.sender: str = context.peer()
        self._task = asyncio.current_task()
        self._outgoing: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._backlog = SendBacklog(budget, self._drop)
        self.share = self._backlog.share
        self.on_writable: Callable[[], object] | None = None
        self._wants_input = True
        self._failure: Failure | None = None
        self.applied = Applied.NO
        self.may_read = asyncio.Event()
        self.may_read.set()
        self.on_cancel: Callable[[], object] | None = None

    @property
    def deadline(self) -> float:
        remaining_s = self.context.time_remaining()
        return math.inf if remaining_s is None else monotonic() + float(remaining_s)

    def metadata(self, key: str) -> str | None:
        return next((str(value) for name, value in self.context.invocation_metadata() if name == key), None)

    def send(self, payload: bytes) -> None:
        self._outgoing.put_nowait(payload)
        self._backlog.add(payload)
        self.set_reading(self._wants_input)

    def when_writable(self, action: Callable[[], object]) -> None:
        self._backlog.when_writable(action)

    def set_reading(self, wanted: bool) -> None:
        self._wants_input = wanted
        (self.may_read.set if wanted and not self._backlog.is_full else self.may_read.clear)()

    def finish(self, payload: bytes | None = None) -> None:
        if payload is not None:
            self.send(payload)
        self._outgoing.put_nowait(None)

    def abort(self, failure: Failure) -> None:
        self._failure = self._failure or failure
        self.finish()

    async def write_replies(self) -> None:
        while (payload := await self._outgoing.get()) is not None:
            self.share.set_stalled(True)
            await self.context.write(payload)
            self.share.set_stalled(False)
            self._backlog.remove(len(payload))
            if self.on_writable:
                self.on_writable()
            self.set_reading(self._wants_input)
        self.on_cancel = None
        if failure := self._failure:
            await self.context.abort(_STATUSES[failure.code], shorten(failure.message), trailers_of(failure))

    def close(self) -> None:
        self.share.close()
        self._outgoing, self.on_writable = asyncio.Queue(), None
        if on_cancel := self.on_cancel:
            self.on_cancel = None
            on_cancel()

    def _drop(self, reason: str) -> None:
        self.close()
        if self._task:
            self._task.cancel()


async def _read_stream(start: Streaming, call: _Call) -> None:
    stream = start(call)
    while (payload := await call.context.read()) is not grpc.aio.EOF:
        stream.receive(payload)
        await call.may_read.wait()
    stream.half_close()
