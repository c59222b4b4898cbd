"""What a request's HTTP headers or gRPC metadata add to it, in every protocol."""

from collections.abc import Callable
from typing import Protocol

from shoal.protocols.parameters import apply_idempotency_key
from shoal_cluster.core.request import Request

_TRACEPARENT_CHARACTERS = 55


class Origin(Protocol):
    """An HTTP exchange or a gRPC call."""

    @property
    def deadline(self) -> float: ...

    @property
    def metadata(self) -> Callable[[str], str | None]: ...


def apply_metadata(request: Request, origin: Origin, *, keyed: bool = True) -> None:
    """A stream is not `keyed`, because one key cannot stand for all its requests."""
    if keyed and (key := origin.metadata("idempotency-key")):
        apply_idempotency_key(request, key)
    if (parent := origin.metadata("traceparent")) and parent.isascii():
        request.traceparent = parent[:_TRACEPARENT_CHARACTERS]
