"""Applies HTTP headers and gRPC metadata to a request, in the same way for every protocol."""

from collections.abc import Callable, Hashable
from typing import Protocol

from shoal.protocols.parameters import apply_idempotency_key
from shoal_cluster.core.request import Request

_TRACEPARENT_CHARACTERS = 55


class Origin(Protocol):
    """The HTTP exchange or gRPC call on which a request arrived."""

    @property
    def deadline(self) -> float: ...

    @property
    def metadata(self) -> Callable[[str], str | None]: ...

    @property
    def forwarded(self) -> dict[str, str] | None:
        """The headers that the server's pattern selects."""

    @property
    def sender(self) -> Hashable: ...


def apply_metadata(request: Request, origin: Origin, *, keyed: bool = True) -> None:
    """Sets the key, trace parent and forwarded headers. A stream passes `keyed=False`: its requests share no key."""
    if origin.forwarded:  # A header wins, because a proxy may have set it in order to be trusted.
        request.parameters = (request.parameters or {}) | origin.forwarded
    if keyed and (key := origin.metadata("idempotency-key")):
        apply_idempotency_key(request, key)
    if (parent := origin.metadata("traceparent")) and parent.isascii():
        request.traceparent = parent[:_TRACEPARENT_CHARACTERS]
