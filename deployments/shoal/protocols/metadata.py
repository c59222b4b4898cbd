"""Applies HTTP headers and gRPC metadata to a request, in the same way for every protocol."""

import re
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from shoal.protocols.parameters import apply_idempotency_key
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.header_filter import CREDENTIALS
from shoal_cluster.core.request import KeyOrigin, Request
from shoal_cluster.routing.scope import Asker

MINTED_KEY = "shoal-minted-key"
"""The key that Shoal's client makes up for a call of one request, and the milliseconds since any attempt in doubt.

It serves only to derive the keys of any steps, so it costs a stateless request nothing.
"""

_MINTED = re.compile(r"([1-9][0-9]{0,18})(?: ([0-9]{1,12}))?")
_TRACEPARENT_CHARACTERS = 55


class Origin(Asker, Protocol):
    """The HTTP exchange or gRPC call on which a request arrived."""

    @property
    def deadline(self) -> float: ...

    @property
    def metadata(self) -> Callable[[str], str | None]: ...

    @property
    def forwarded(self) -> dict[str, str] | None:
        """The headers that the server's pattern selects."""


def apply_metadata(request: Request, origin: Origin, *, keyed: bool = True) -> None:
    """Sets the key, trace parent and forwarded headers. A stream passes `keyed=False`: its requests share no key."""
    if origin.forwarded:  # A header wins, because a proxy may have set it in order to be trusted.
        request.parameters = (request.parameters or {}) | origin.forwarded
        request.incidental = tuple(name for name in origin.forwarded if name.lower() not in CREDENTIALS)
    if keyed and (key := origin.metadata("idempotency-key")):
        apply_idempotency_key(request, key)
    if (minted := origin.metadata(MINTED_KEY)) and not request.request_id:
        _apply_minted_key(request, minted)
    if (parent := origin.metadata("traceparent")) and parent.isascii():
        request.traceparent = parent[:_TRACEPARENT_CHARACTERS]


def _apply_minted_key(request: Request, header: str) -> None:
    if not (match := _MINTED.fullmatch(header)):
        raise InvalidRequest(f"the header {MINTED_KEY} is for Shoal's own client; send an Idempotency-Key")
    request.request_id, request.key_origin = int(match[1]), KeyOrigin.MINTED
    if match[2]:
        request.doubt(monotonic() - int(match[2]) / 1e3)
