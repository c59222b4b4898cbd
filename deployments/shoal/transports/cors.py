"""Lets the web pages of named origins call some routes, by the headers of CORS."""

import re
from collections.abc import Iterable

from shoal.transports.http import Exchange

_EXPOSED = b"Inference-Header-Content-Length, Retry-After, Retry-After-Ms, Shoal-Applied, X-Should-Retry"
_HEADER_NAMES = re.compile(rb"[\w.,\- ]{0,2048}")


class Origins:
    """The origins of `--cors-origin`."""

    def __init__(self, origins: Iterable[str]) -> None:
        self._lines = {origin: _lines_for(origin) for origin in (text.rstrip("/").lower().encode() for text in origins)}

    def allow(self, exchange: Exchange) -> bool:
        """Has the answer say that the page may read it, if its origin is one of these."""
        exchange.cors_lines = self._lines.get(exchange.headers[b"origin"]) or self._lines.get(b"*", b"")
        return bool(exchange.cors_lines)


def answer_preflight(exchange: Exchange) -> None:
    asked = exchange.headers.get(b"access-control-request-headers", b"")
    lines = b"Access-Control-Allow-Methods: GET, POST\r\nAccess-Control-Max-Age: 600\r\n"
    exchange.respond(
        200, (), lines + b"Access-Control-Allow-Headers: %b\r\n" % (asked if _HEADER_NAMES.fullmatch(asked) else b"")
    )


def _lines_for(origin: bytes) -> bytes:
    return b"Access-Control-Allow-Origin: %b\r\nAccess-Control-Expose-Headers: %b\r\nVary: Origin\r\n" % (
        origin,
        _EXPOSED,
    )
