"""Checks that a gRPC transport works with the installed grpcio, by serving a few real calls on loopback."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any, TypeAlias

import grpc

from shoal.transports.access import Access
from shoal.transports.grpc_methods import Call, CallGuard, GrpcServer, Methods, StreamCall
from shoal.transports.reply_budget import ReplyBudget
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tokens import Tokens
from shoal_cluster.scheduling.budget import MemoryBudget

Transport: TypeAlias = Callable[[str, Methods, CallGuard, Settings, Any, ReplyBudget], GrpcServer]

_TIMEOUT_S = 10  # The calls take milliseconds. A busy machine must not be mistaken for a broken transport.
_MESSAGES = [b"first", b"second", b"third"]  # Three are the fewest that make a transport buffer a write.


def probe(transport: Transport) -> None:
    """Raises whatever went wrong. The probe has an event loop of its own, so the caller's may be running."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, _serve_and_call(transport)).result()


async def _serve_and_call(transport: Transport) -> None:
    loop = asyncio.get_running_loop()
    errors: list[BaseException] = []
    methods = Methods({"/probe/Unary": _describe_call}, {"/probe/Stream": _Echo})
    guard, budget = CallGuard(methods, Access(Tokens()), 1), ReplyBudget(MemoryBudget(0, 2**30).replies)
    server = transport("127.0.0.1:0", methods, guard, Settings(grpc_port=0), None, budget)
    await server.start()
    try:
        with grpc.insecure_channel(f"127.0.0.1:{server.port}", [("grpc.enable_http_proxy", 0)]) as channel:

            def fail(_: object, context: dict[str, Any]) -> None:
                """Ends the client's wait at once when one of the transport's callbacks raises."""
                errors.append(context.get("exception") or RuntimeError(context["message"]))
                channel.close()

            loop.set_exception_handler(fail)
            await asyncio.to_thread(_make_calls, channel)
    except Exception as error:
        errors.append(error)
    await server.drain(0 if errors else _TIMEOUT_S)
    if errors:
        raise errors[0]


def _make_calls(channel: Any) -> None:
    reply = channel.unary_unary("/probe/Unary")(b"payload", metadata=[("key", "value")], timeout=_TIMEOUT_S)
    _expect("a unary call", reply, b"payload value True")
    replies = channel.stream_stream("/probe/Stream")(iter(_MESSAGES), timeout=_TIMEOUT_S)
    _expect("a stream", list(replies), _MESSAGES)
    refused = channel.unary_unary("/probe/Missing").future(b"", timeout=_TIMEOUT_S)
    _expect("a call to an unknown method", refused.code(), grpc.StatusCode.UNIMPLEMENTED)


def _expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise RuntimeError(f"{what} gave {found!r}, not {expected!r}")


def _describe_call(call: Call, payload: bytes) -> None:
    has_deadline = 0 < call.deadline - monotonic() < 2 * _TIMEOUT_S
    call.finish(payload + f" {call.metadata('key')} {has_deadline}".encode())


class _Echo:
    """A stream handler that sends every message back once the client has sent its last."""

    def __init__(self, call: StreamCall) -> None:
        self._call = call
        self._received: list[bytes] = []

    def receive(self, payload: bytes) -> None:
        self._received.append(payload)

    def half_close(self) -> None:
        for payload in self._received:
            self._call.send(payload)
        self._call.finish()
