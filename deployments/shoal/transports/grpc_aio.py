"""Serves gRPC with `grpc.aio`. It is slower than the completion queue, but uses only grpcio's public API."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from functools import partial
from time import monotonic
from typing import Any

import grpc

from shoal.transports.grpc_methods import (
    ANSWERED,
    CallGuard,
    Methods,
    SendBacklog,
    Streaming,
    Unary,
    abort_with,
    receive_timeout_error,
    server_options,
    shorten,
)
from shoal_cluster.core.errors import Code, InvalidRequest
from shoal_cluster.core.settings import Settings

_STATUSES = {status.value[0]: status for status in grpc.StatusCode}


class AioServer:
    """A gRPC listener on `grpc.aio`."""

    alive = True

    def __init__(self, address: str, methods: Methods, guard: CallGuard, settings: Settings, credentials: Any) -> None:
        self._server = grpc.aio.server(options=server_options(settings))
        handlers = {
            path: grpc.stream_unary_rpc_method_handler(partial(_serve_unary, settings, guard, path, handler))
            for path, handler in methods.unary.items()
        } | {
            path: grpc.stream_stream_rpc_method_handler(partial(_serve_stream, guard, path, handler))
            for path, handler in methods.streaming.items()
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

    async def drain(self, grace_s: float) -> None:
        await self._server.stop(grace_s)


class _Call:
    """One unary or streaming call, whose replies wait in a queue for the coroutine that serves it."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._outgoing: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._backlog = SendBacklog()
        self._wants_input = True
        self._status: tuple[Code, str] | None = None
        self.may_read = asyncio.Event()
        self.may_read.set()
        self.on_cancel: Callable[[], object] | None = None

    @property
    def deadline(self) -> float:
        remaining_s = self._context.time_remaining()
        return math.inf if remaining_s is None else monotonic() + float(remaining_s)

    def metadata(self, key: str) -> str | None:
        return next((str(value) for name, value in self._context.invocation_metadata() if name == key), None)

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

    def abort(self, code: Code, message: str) -> None:
        self._status = self._status or (code, shorten(message))
        self.finish()

    async def outgoing(self) -> AsyncIterator[bytes]:
        while (payload := await self._outgoing.get()) is not None:
            self._backlog.remove(payload)
            self.set_reading(self._wants_input)
            yield payload
        self.on_cancel = None
        if self._status:
            await self._context.abort(_STATUSES[self._status[0]], self._status[1], ANSWERED)

    def cancel_if_unfinished(self) -> None:
        if self.on_cancel:
            self.on_cancel()


async def _serve_unary(
    settings: Settings, guard: CallGuard, path: str, handler: Unary, payloads: object, context: Any
) -> bytes:
    """Serves a unary call as a stream of one message, so that the wait for that message can have a timeout."""
    call = _Call(context)
    try:
        guard.enter(path, call)
        async with asyncio.timeout(settings.receive_timeout_secs):
            payload = await context.read()
        if payload is grpc.aio.EOF:
            raise InvalidRequest("the call carried no message")
        handler(call, payload)
    except TimeoutError:
        abort_with(call, receive_timeout_error(settings))
    except Exception as error:
        abort_with(call, error)
    try:
        return b"".join([reply async for reply in call.outgoing()])
    finally:
        call.cancel_if_unfinished()


async def _serve_stream(
    guard: CallGuard, path: str, start: Streaming, payloads: AsyncIterator[bytes], context: Any
) -> None:
    async def read() -> None:
        try:
            guard.enter(path, call)
            stream = start(call)
            async for payload in payloads:
                stream.receive(payload)
                await call.may_read.wait()
            stream.half_close()
        except Exception as error:
            abort_with(call, error)

    call = _Call(context)
    reader = asyncio.create_task(read())
    try:
        async for reply in call.outgoing():
            await context.write(reply)
    finally:
        guard.leave(call)
        reader.cancel()
        call.cancel_if_unfinished()
