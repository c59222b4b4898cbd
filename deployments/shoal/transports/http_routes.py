"""Finds the handler of an HTTP request, and gives handlers their JSON parsing and compression."""

import functools
import json
import re
import sys
import zlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, Self, TypeVar
from urllib.parse import unquote

import msgspec

from shoal.transports.access import Access, Permission
from shoal.transports.cors import Origins, answer_preflight
from shoal.transports.http import Encoded, ErrorBody, Exchange, too_large
from shoal.transports.offload import HEAVY_BYTES
from shoal_cluster.core.errors import Forbidden, InvalidRequest, Unsupported
from shoal_cluster.core.tensors import Buffer
from shoal_cluster.runtime.process import spawn

T = TypeVar("T")

MAX_JSON_CONTAINERS = 2**22
_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
_ACCEPTED = re.compile(rb"\b(gzip|deflate)\b(?!\s*;\s*q=0(?:\.0*)?\s*(?:,|$))")
_CACHED_TARGET_BYTES = 512


class Route(NamedTuple):
    """An HTTP method and a regular expression for the path, with the handler that answers them."""

    method: str
    pattern: str
    handler: Callable[..., object]
    """It is called with the exchange, and then the pattern's groups."""
    permission: Permission = Permission.USE
    fallback: bool = False
    """Whether this is a catch-all, which is tried last and never takes a path that another API has a route for."""
    api: str = ""
    """The name of the API that the route belongs to. `merge_routes` sets it."""
    error_body: ErrorBody | None = None
    """It is set if the route's errors have a shape of their own."""
    body: type | None = None
    """The type of its JSON body, for the API's description."""
    summary: str = ""
    for_pages: bool = False
    """Whether the pages of `--cors-origin` may call it, as it runs a model or says how to."""

    def open_to_pages(self) -> Self:
        return self._replace(for_pages=True)

    @classmethod
    def get(
        cls, pattern: str, summary: str, handler: Callable[..., object], permission: Permission = Permission.USE
    ) -> Self:
        return cls("GET", pattern, handler, permission, summary=summary)

    @classmethod
    def post(
        cls, pattern: str, summary: str, handler: Callable[..., object], permission: Permission = Permission.USE
    ) -> Self:
        return cls("POST", pattern, handler, permission, summary=summary)


_REFUSAL = Route("", "", Exchange.refuse, Permission.NONE)


class RouteTable:
    """The handler of an HTTP port, which authorizes each request and passes it to its route."""

    def __init__(
        self, routes: Iterable[Route], max_body_bytes: int, access: Access, origins: Iterable[str] = ()
    ) -> None:
        self._origins = Origins(origins)
        ordered = sorted(routes, key=lambda route: route.fallback)
        self._routes = [(route.method.encode(), re.compile(route.pattern), route) for route in ordered]
        self._access = access
        self._max_body_bytes = max_body_bytes
        self._find_cached = functools.lru_cache(4096)(self._find)

    def __call__(self, exchange: Exchange) -> None:
        find = self._find_cached if len(exchange.target) < _CACHED_TARGET_BYTES else self._find
        if b"origin" in exchange.headers and self._allow_page(exchange) and exchange.method == b"OPTIONS":
            answer_preflight(exchange)
            return
        route, groups = find(exchange.method, exchange.target)
        handler, permission, exchange.error_body = route.handler, route.permission, route.error_body
        if permission > self._access.anonymous:
            exchange.gate = self._access.require(permission, exchange.metadata("authorization"))
        elif permission is Permission.MANAGE and b"origin" in exchange.headers:
            # Browsers add this header, and any web page can make a browser post to this port.
            raise Forbidden("a web page cannot manage a server that has no admin token")
        if permission and (encoding := exchange.headers.get(b"content-encoding")):
            self._decompress_first(exchange, encoding.strip().lower(), partial(handler, exchange, *groups))
        else:
            handler(exchange, *groups)

    def _decompress_first(self, exchange: Exchange, encoding: bytes, handle: Callable[[], object]) -> None:
        def go_on(body: bytes | None) -> None:
            if body is None:
                raise too_large(self._max_body_bytes)
            exchange.body = body
            handle()

        if (body := _decompress(exchange.body, encoding, min(HEAVY_BYTES, self._max_body_bytes))) is not None:
            go_on(body)
        else:
            size_bytes = max(len(exchange.body), HEAVY_BYTES)
            exchange.decode(size_bytes, go_on, _decompress, exchange.body, encoding, self._max_body_bytes)

    def check_headers(self, exchange: Exchange) -> None:
        """Authorizes a large request before its body is read. No route that is open to everyone takes one."""
        find = self._find_cached if len(exchange.target) < _CACHED_TARGET_BYTES else self._find
        route, _ = find(exchange.method, exchange.target)
        exchange.error_body = route.error_body
        if b"origin" in exchange.headers:
            self._allow_page(exchange)
        self._access.require(max(route.permission, Permission.USE), exchange.metadata("authorization"))

    def _allow_page(self, exchange: Exchange) -> bool:
        """A browser first asks with OPTIONS, and without the page's token, whether it may send the request."""
        method = exchange.method
        if method == b"OPTIONS":
            method = exchange.headers.get(b"access-control-request-method", b"")
        return self._find(method, exchange.target)[0].for_pages and self._origins.allow(exchange)

    def _find(self, method: bytes, target: bytes) -> tuple[Route, Sequence[object]]:
        """Returns the route, and the arguments that its handler gets after the exchange."""
        text = target.decode(errors="replace")
        path = re.sub(r"^https?://[^/]*|[?#].*", "", text).rstrip("/")
        other_method: Route | None = None
        for wanted, pattern, route in self._routes:
            if match := pattern.fullmatch(path):
                if route.fallback and other_method and other_method.api != route.api:
                    continue
                if wanted == method or (wanted, method) == (b"GET", b"HEAD"):
                    return route, [unquote(group) for group in match.groups("")]
                other_method = route
        if other_method:
            return _REFUSAL, (405, f"use {other_method.method} for {path[:200]!r}")
        return _REFUSAL, (404, f"there is nothing at {path[:200] or '/'!r}")


def json_handler(method: Callable[..., Awaitable[object]]) -> Callable[..., object]:
    """Makes a handler from a coroutine that takes the body and the path's groups, and returns a value for JSON."""

    async def answer(exchange: Exchange, work: Awaitable[object]) -> None:
        try:
            value = await work
            exchange.respond(200, [] if value is None else [msgspec.json.encode(value)])
        except Exception as error:
            exchange.fail_with(error)

    def handle(exchange: Exchange, *groups: str) -> None:
        spawn(answer(exchange, method(exchange.body if exchange.method == b"POST" else b"", *groups)))

    return handle


def parse_json(text: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    # Containers are counted first, because an empty list is two bytes of JSON but sixty bytes of memory.
    if len(text) > 2 * MAX_JSON_CONTAINERS and text.count(b"[") + text.count(b"{") > MAX_JSON_CONTAINERS:
        raise InvalidRequest(f"the JSON has over {MAX_JSON_CONTAINERS} lists and objects; send flat or binary data")
    try:
        try:
            return decoder.decode(text)
        except msgspec.DecodeError:
            # Triton's JSON has NaN and Infinity, which only the standard parser accepts. It is four times slower.
            parsed: T = msgspec.convert(json.loads(text), decoder.type)
            return parsed
    except RecursionError:
        raise InvalidRequest(
            f"failed to parse the request JSON: it is nested about {sys.getrecursionlimit()} deep or more"
        ) from None
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidRequest(f"failed to parse the request JSON: {error}") from None


def accepted_encoding(exchange: Exchange) -> bytes:
    """Returns the compression that the client would take for its reply, if any."""
    accepted = exchange.headers.get(b"accept-encoding")
    return match[1] if accepted and (match := _ACCEPTED.search(accepted.lower())) else b""


def compress(encoding: bytes, body: Sequence[Buffer], header_lines: bytes) -> Encoded:
    if not encoding:
        return body, header_lines
    packed = zlib.compress(b"".join(body), level=1, wbits=_WINDOW_BITS[encoding])
    return [packed], b"%bContent-Encoding: %b\r\n" % (header_lines, encoding)


def _decompress(body: bytes, encoding: bytes, limit: int) -> bytes | None:
    """Returns None if the result would pass the limit."""
    if encoding == b"identity":
        return body
    name = encoding.decode(errors="replace")
    if encoding not in _WINDOW_BITS:
        raise Unsupported(f"Content-Encoding {name!r} is not supported; use gzip or deflate")
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        data = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidRequest(f"the body is not valid {name}: {error}") from None
    if len(data) > limit:
        return None
    if not stream.eof or stream.unused_data:
        raise InvalidRequest(f"the body is not one whole {name} stream")
    return data
