"""An HTTP load generator that uses little enough CPU to share a machine with the server."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import TypeAlias, cast
from urllib.parse import urlsplit

import httptools
import msgspec

from shoal_cluster.core.errors import Unavailable
from shoal_cluster.core.request import Parameters
from shoal_cluster.core.tensors import Tensor

Answer: TypeAlias = tuple[int, bytes]
Check: TypeAlias = Callable[[bytes, Answer], object]
"""It is given each request and its answer, and raises if the answer is wrong."""


def inference_request(
    path: str, inputs: Mapping[str, Tensor], parameters: Parameters, headers: Mapping[str, str] | None = None
) -> bytes:
    """Returns a whole HTTP request, with binary tensors both ways."""
    described = [
        {"name": name, "datatype": t.datatype, "shape": t.shape, "parameters": {"binary_data_size": len(t.data)}}
        for name, t in inputs.items()
    ]
    head = msgspec.json.encode({"inputs": described, "parameters": {"binary_data_output": True, **parameters}})
    body = b"".join([head, *(tensor.data for tensor in inputs.values())])
    fields = {
        "Host": "shoal",
        "Content-Length": len(body),
        "Inference-Header-Content-Length": len(head),
        **(headers or {}),
    }
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode() + body


class HttpConnection(asyncio.Protocol):
    """An HTTP client connection that has one request in flight at a time."""

    @classmethod
    async def open(cls, url: str, tls: ssl.SSLContext | None = None) -> "HttpConnection":
        parts = urlsplit(url)
        port = parts.port or (443 if tls else 80)
        try:
            return (await asyncio.get_running_loop().create_connection(cls, parts.hostname or "", port, ssl=tls))[1]
        except OSError as error:
            raise Unavailable(f"cannot connect to {url}: {error}") from None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpResponseParser(self)
        self._answered: asyncio.Future[Answer] | None = None
        self._body: list[bytes] = []
        self.close = transport.close

    async def ask(self, request: bytes) -> Answer:
        self._answered = asyncio.get_running_loop().create_future()
        if self._transport.is_closing():
            self.connection_lost(None)
        else:
            self._transport.write(request)
        return await self._answered

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, piece: bytes) -> None:
        self._body.append(piece)

    def on_message_complete(self) -> None:
        if self._answered and not self._answered.done():
            self._answered.set_result((self._parser.get_status_code(), b"".join(self._body)))
        self._body.clear()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._answered and not self._answered.done():
            self._answered.set_exception(Unavailable("the server closed the connection"))


async def closed_loop(
    url: str, clients: list[Iterator[bytes]], check: Check, tls: ssl.SSLContext | None = None
) -> tuple[list[float], float]:
    """Runs clients that each send a request once their last is answered. Returns the latencies and the duration."""
    latencies: list[float] = []

    async def run(connection: HttpConnection, requests: Iterator[bytes]) -> None:
        for request in requests:
            sent = perf_counter()
            answer = await connection.ask(request)
            latencies.append(perf_counter() - sent)
            check(request, answer)

    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(contextlib.closing(await HttpConnection.open(url, tls))) for _ in clients]
        began = perf_counter()
        await asyncio.gather(*map(run, connections, clients))
        return latencies, perf_counter() - began


def for_seconds(requests: Iterator[bytes], seconds: float) -> Iterator[bytes]:
    ends = perf_counter() + seconds
    for request in requests:
        yield request
        if perf_counter() >= ends:
            return
