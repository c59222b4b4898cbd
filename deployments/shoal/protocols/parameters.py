"""Applies parameters, HTTP headers and gRPC metadata to a request, in the same way for every protocol.

The reserved parameters set fields of the request, and the rest go to the model.
"""

import re
from collections.abc import Callable, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from shoal_cluster.core.errors import InvalidRequest, Unsupported
from shoal_cluster.core.header_filter import CREDENTIALS
from shoal_cluster.core.request import KeyOrigin, Request
from shoal_cluster.core.trace import Trace
from shoal_cluster.routing.scope import Asker
from shoal_cluster.routing.tenancy import TenantGate

if TYPE_CHECKING:  # It needs Ray, which a client does not.
    from shoal_cluster.routing.served_model import ServedModel

MAX_ID_BYTES = 128
MAX_PARAMETERS = 1024
MAX_TENSORS = 16_384

_INT64 = range(-(2**63), 2**63)
_UINT64 = range(2**64)
_READ_BY_CODECS = ("binary_data_output", "triton_enable_empty_final_response")
MINTED_KEY = "shoal-minted-key"
"""The key that Shoal's client makes up for a call of one request, and the milliseconds since any attempt in doubt.

It serves only to derive the keys of any steps, so it costs a stateless request nothing.
"""

SPLIT_ROWS = "shoal-split-rows"

_MINTED = re.compile(r"([1-9][0-9]{0,18})(?: ([0-9]{1,12}))?")
_TRACEPARENT_CHARACTERS = 55


class WrongType(InvalidRequest):
    """A parameter's value has the wrong type. Triton words that differently over HTTP and gRPC."""

    over_grpc = ""

    @classmethod
    def of(cls, name: str, expected: str, opening: str = "") -> "WrongType":
        error = cls(f"{opening or f'Unable to parse {name!r}: it must be'} {expected}")
        error.over_grpc = f"invalid value type for {name!r} parameter, expected {expected}"
        return error


def apply_parameters(request: Request, parameters: Mapping[str, Any]) -> None:
    if len(parameters) > MAX_PARAMETERS:
        raise InvalidRequest(f"the request has {len(parameters)} parameters; send at most {MAX_PARAMETERS}")
    custom = {}
    for name, value in parameters.items():
        if name == "sequence_id":
            request.sequence_id = _sequence_id(value)
        elif name == "sequence_start":
            request.start = flag(name, value)
        elif name == "sequence_end":
            request.end = flag(name, value)
        elif name == "sequence_step":
            request.number = count(name, value)
        elif name == "priority":
            request.priority = count(name, value)
        elif name == "timeout":
            request.timeout_us = count(name, value)
        elif name == "request_id":
            request.request_id = _request_id(value)
        elif name == "shoal.trace":
            request.trace = Trace() if flag(name, value) else None
        elif name in _READ_BY_CODECS:
            flag(name, value)
        elif name.startswith("triton_"):
            raise InvalidRequest(
                f"parameter keys starting with 'triton_' are reserved for Triton usage; rename {name!r}"
            )
        elif name.startswith("shoal.") or name == "headers":
            raise InvalidRequest(f"parameter {name!r} has a reserved name; choose another")
        elif type(value) in (bool, float) or (type(value) is int and value in _INT64):
            custom[text("a parameter's name", name)] = value
        elif type(value) is str:
            custom[text("a parameter's name", name)] = text(f"parameter {name!r}", value)
        else:
            raise WrongType.of(
                name, "a bool, an int64, a number or a string", f"parameter {name!r} has invalid type. It should be"
            )
    request.parameters = custom or None
    if request.number is not None and not request.sequence_id:
        raise InvalidRequest("sequence_step counts the steps of a sequence; send a sequence_id with it")
    if request.start and request.number not in (None, 0, 1):
        raise InvalidRequest(f"sequence_step counts from the START, so give that 0 or 1 and not {request.number}")


def apply_idempotency_key(request: Request, key: str) -> None:
    """Sets `request_id` from the Idempotency-Key header. The header 42 and the number 42 are the same key."""
    key = key.strip().removeprefix('"').removesuffix('"')
    request_id = _request_id(key)
    if request_id and request.request_id and request_id != request.request_id:
        raise InvalidRequest("the Idempotency-Key header and the request_id parameter differ; send only one")
    request.request_id = request_id or request.request_id


def check_tensor_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise InvalidRequest(f"the request names {count} tensors; send at most {MAX_TENSORS}")


def flag(name: str, value: object) -> bool:
    if type(value) is not bool:
        raise WrongType.of(name, "true or false")
    return value


def count(name: str, value: object) -> int:
    if type(value) is not int or value not in _UINT64:
        raise WrongType.of(name, "a whole number from 0 to 2^64-1")
    return value


def text(what: str, value: str) -> str:
    """Returns the value unless it has a lone surrogate, which JSON can carry but UTF-8 cannot."""
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"{what} is not valid Unicode") from None
    return value


def _sequence_id(value: object) -> int | str:
    if type(value) is str:
        if len(text("sequence_id", value).encode()) > MAX_ID_BYTES:
            raise Unsupported(f"a sequence_id may be at most {MAX_ID_BYTES} bytes long")
        return value
    # gRPC clients send IDs from 2^63 up as negative numbers.
    return value % 2**64 if type(value) is int and value in _INT64 else count("sequence_id", value)


def _request_id(value: object) -> int | str:
    if type(value) is int and value in _INT64:
        return value
    if type(value) is not str or len(text("request_id", value).encode()) > MAX_ID_BYTES:
        raise InvalidRequest(f"request_id must be an int64, or a string of at most {MAX_ID_BYTES} bytes")
    digits = value.removeprefix("-")
    is_number = digits.isascii() and digits.isdigit() and str(int(value)) == value and int(value) in _INT64
    return int(value) if is_number else value


class Origin(Asker, Protocol):
    """The HTTP exchange or gRPC call on which a request arrived."""

    @property
    def deadline(self) -> float: ...

    @property
    def metadata(self) -> Callable[[str], str | None]: ...

    @property
    def forwarded(self) -> dict[str, str] | None:
        """The headers that the server's pattern selects."""

    @property
    def gate(self) -> TenantGate | None: ...


def apply_metadata(request: Request, origin: Origin, served: "ServedModel", *, keyed: bool = True) -> None:
    """Sets the tenant, key, trace parent and forwarded headers. Call it once for each request of a client.

    A stream passes `keyed=False`, as its requests share no key.
    """
    if origin.gate:
        request.tenant = origin.gate.admit(served, monotonic())
    if origin.forwarded:  # A header wins, because a proxy may have set it in order to be trusted.
        request.parameters = (request.parameters or {}) | origin.forwarded
        request.incidental = tuple(name for name in origin.forwarded if name.lower() not in CREDENTIALS)
    if keyed and (key := origin.metadata("idempotency-key")):
        apply_idempotency_key(request, key)
    if (minted := origin.metadata(MINTED_KEY)) and not request.request_id:
        _apply_minted_key(request, minted)
    request.may_split = origin.metadata(SPLIT_ROWS) == "true"
    if (parent := origin.metadata("traceparent")) and parent.isascii():
        request.traceparent = parent[:_TRACEPARENT_CHARACTERS]


def _apply_minted_key(request: Request, header: str) -> None:
    if not (match := _MINTED.fullmatch(header)):
        raise InvalidRequest(f"the header {MINTED_KEY} is for Shoal's own client; send an Idempotency-Key")
    request.request_id, request.key_origin = int(match[1]), KeyOrigin.MINTED
    if match[2]:
        request.doubt(monotonic() - int(match[2]) / 1e3)
