"""The request, response and failure that every protocol is translated to and from."""

import enum
import hashlib
import logging
import secrets
from typing import Any, ClassVar, TypeAlias

import msgspec

from shoal_cluster.core.errors import Applied, Code, InvalidRequest, ShoalError, error_for
from shoal_cluster.core.tenants import Tenant
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.core.trace import Trace

Parameters: TypeAlias = dict[str, bool | int | float | str]
SequenceId: TypeAlias = int | str
RequestId: TypeAlias = int | str

ENCODING_ERRORS = (msgspec.MsgspecError, TypeError, OverflowError, UnicodeError, RecursionError)
"""What msgspec raises for a value that it cannot encode or decode."""

NOT_RUN = (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED)
"""The codes with which a scheduler refuses a request, and which invite its sender to try again."""

_MAYBE_APPLIED = "the request may or may not have been applied, so repeat it only with the same request_id"
_log = logging.getLogger(__name__)


class Addressing(enum.IntEnum):
    """Says what the names of a request's tensors refer to."""

    CONFIG = 0
    """They are the inputs and outputs of the model's config."""
    GRAPH = 1
    """They are tensors of a SavedModel's graph, and are not checked against the config."""
    GRAPH_ALONE = 2
    """They are tensors of a SavedModel's graph whose first axis is not a batch axis, so the request runs alone."""


class KeyOrigin(enum.IntEnum):
    """Says who chose a request's `request_id`."""

    CLIENT = 0
    DERIVED = 1
    """It derives from a key that a client chose."""
    MINTED = 2
    """The client gave no key, so Shoal made this one, or the one that it derives from."""


class Request(msgspec.Struct, array_like=True, omit_defaults=True, tag=6, gc=False):
    """One inference request, whichever protocol it came by."""

    inputs: dict[str, Tensor]
    outputs: tuple[str, ...] = ()
    """The outputs to return. An empty tuple asks for all of them."""
    id: str = ""
    """KServe's `id`, which is echoed and means nothing to the server."""
    parameters: Parameters | None = None
    priority: int = 0
    timeout_us: int = 0
    sequence_id: SequenceId = 0
    start: bool = False
    end: bool = False
    request_id: RequestId = 0
    """The key under which a retry gets the first reply. Zero or an empty string means no key."""
    by_policy: dict[str, dict[str, Tensor]] | None = None
    """Inputs that the instances under a host policy use in place of `inputs`, by the policy's name."""
    trace: Trace | None = None
    deadline: float | None = None
    """The deadline of the calls that the model makes. Between processes it is the time remaining."""
    addressing: Addressing = Addressing.CONFIG
    traceparent: str = ""
    key_origin: KeyOrigin = KeyOrigin.CLIENT
    session: str = ""
    """A digest of the handle of the session that it belongs to."""
    callers: tuple[str, ...] = ()
    """The instances that can run nothing until it has been answered."""
    number: int | None = None
    """Its `sequence_step`."""
    incidental: tuple[str, ...] = ()
    """The parameters and inputs that the server has added, which may differ in a repeat."""
    barred: bool = False
    """Whether it belongs to no one request, so that it must not reach a sequence."""
    doubted_since: float | None = None
    """When an earlier run began that may have reached a sequence. Between processes it counts from the present."""
    is_visitor: bool = False
    """Whether it comes from another correlation ID or sequence, so that its own must not keep its key for long."""
    salt: bytes = b""
    """It tells the keys of its calls from those of an earlier sequence that had the same ID and key."""
    tenant: Tenant | None = None
    may_split: bool = False
    """Whether its sender wants it run in parts, and not refused, if it has more rows than a batch."""
    sent_text: str | None = None
    """The `text` of all the responses that its reader has had from a run that was lost. This run gives the rest."""

    @property
    def is_repeatable(self) -> bool:
        """Whether its key is, or derives from, one that the client chose."""
        return bool(self.request_id) and self.key_origin is not KeyOrigin.MINTED

    @property
    def has_client_key(self) -> bool:
        return bool(self.request_id) and self.key_origin is KeyOrigin.CLIENT

    def ensure_key(self) -> None:
        if not self.request_id:
            self.request_id, self.key_origin = mint_request_id(), KeyOrigin.MINTED

    def doubt(self, since: float) -> None:
        self.doubted_since = since if self.doubted_since is None else min(since, self.doubted_since)

    def for_policy(self, policy: str) -> "Request":
        """Returns the request as an instance under a host policy sees it."""
        if not self.by_policy:
            return self
        return msgspec.structs.replace(self, inputs=self.inputs | self.by_policy.get(policy, {}), by_policy=None)

    def arrive(self, now: float, epoch_s: float) -> None:
        """Records the arrival at an instance, given that process's monotonic and wall clocks."""
        if self.deadline is not None:
            self.deadline += now
        if self.doubted_since is not None:
            self.doubted_since += now
        if self.trace:
            self.trace.batched, self.trace.transferred = self.trace.batched or epoch_s, epoch_s

    def check_types(self) -> None:
        """Raises InvalidRequest if a field has the wrong type, which it can have when a model's code has set it."""
        for field in _CHECKED_FIELDS:
            value = getattr(self, field.name)
            try:
                msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=field.type)
            except ENCODING_ERRORS as error:
                raise InvalidRequest(f"a request's {field.name} cannot be {value!a:.80}: {error}") from None


_CHECKED_FIELDS = [
    field
    for field in msgspec.structs.fields(Request)
    if field.name in ("outputs", "id", "parameters", "timeout_us", "sequence_id")
]


class Response(msgspec.Struct, array_like=True, omit_defaults=True, tag=0, gc=False):
    """One successful response. A decoupled model sends several to one request, and only the last is final."""

    outputs: dict[str, Tensor]
    parameters: Parameters | None = None
    version: int = 0
    trace: Trace | None = None
    final: bool = True
    on_acknowledge: Any = None
    """The function that `acknowledge` calls. It is never set on a response that is sent to another process."""
    stepped: bool = False
    """Whether its request has advanced a sequence."""
    called: bool = False
    """Whether a model called another for it. No cache may keep it, because nothing says which revision answered."""
    origin: dict[str, str] | None = None
    """The revisions that gave it, if it is stored as a part of a larger answer."""
    hides_failure: bool = False
    """Whether a model has given it although one of its calls had failed."""
    text: str | None = None
    """What it adds to a stream, if its model can go on from a `sent_text` and need not repeat its responses."""

    @property
    def applied(self) -> Applied:
        """What an error must say if this response cannot be passed on."""
        if not self.stepped:
            return Applied.NO
        return Applied.YES if self.final else Applied.UNKNOWN

    def acknowledge(self) -> None:
        """Tells the model that the reader has room for more. A model whose responses go unacknowledged is paused."""
        if self.on_acknowledge:
            self.on_acknowledge()


class Failure(msgspec.Struct, array_like=True, tag=1, frozen=True, gc=False):
    """The error that ends a request, as a value that can be sent to another process."""

    code: Code
    message: str
    applied: Applied = Applied.NO
    voids: bool = False
    """Whether a barred call has tried to reach a sequence, so that the batch that made it must run again singly."""
    needs_start: bool = False
    """Whether a sequence that the request leads to is not open."""
    missed: bool = False
    """Whether it has left a sequence without its step."""
    retry_after_s: float = 0
    """It is set if the request's tenant is over a limit."""
    final: ClassVar[bool] = True

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """Converts an error. One that Shoal did not raise on purpose is logged, and hidden from the client."""
        if isinstance(error, ShoalError):
            failure = cls.from_text(error.code, str(error), error.applied)
            return msgspec.structs.replace(failure, retry_after_s=error.retry_after_s)
        _log.error("a request failed", exc_info=error)
        return cls(Code.INTERNAL, "internal error; the server's log has the cause")

    @classmethod
    def from_text(cls, code: Code, text: str, applied: Applied = Applied.NO) -> "Failure":
        """Makes a failure from outside text, escaping the lone surrogates that no protocol can encode."""
        return cls(code, text.encode(errors="backslashreplace").decode(), applied)

    @classmethod
    def over_limit(cls, tenant: Tenant, limit: str, retry_after_s: float) -> "Failure":
        text = f"tenant {tenant.name!r} is at its limit of {limit}; retry in {retry_after_s:.3g} s"
        return cls(Code.RESOURCE_EXHAUSTED, text, retry_after_s=retry_after_s)

    @classmethod
    def unknown(cls, cause: str) -> "Failure":
        """Makes the failure of a request that may have taken effect."""
        text = cause if _MAYBE_APPLIED in cause else f"{cause}; {_MAYBE_APPLIED}"  # A model may quote its call's error.
        return cls(Code.UNKNOWN, text, Applied.UNKNOWN)

    def marked(self, applied: Applied) -> "Failure":
        """Returns the failure of a request that has had such an effect, with a code that does not deny it."""
        if applied in (self.applied, Applied.NO):
            return self
        if applied is Applied.UNKNOWN:
            return msgspec.structs.replace(Failure.unknown(self.message), needs_start=self.needs_start)
        return Failure(Code.INTERNAL if self.code in NOT_RUN else self.code, self.message, applied)

    def in_place_of(self, applied: Applied) -> "Failure":
        """Returns the failure to report when it keeps the result of a request from its client."""
        if self.applied is not Applied.NO or applied is not Applied.YES:
            return self.marked(max(self.applied, applied))
        text = f"the step was applied, so repeat it only with the same request_id, but it has no reply: {self.message}"
        return Failure(Code.INTERNAL, text, applied)

    @property
    def is_fault(self) -> bool:
        """Whether the model or the server may be to blame, rather than the client."""
        return self.code in (Code.INTERNAL, Code.UNKNOWN, Code.UNAVAILABLE)

    def to_error(self) -> ShoalError:
        return error_for(self.code, self.message, self.applied, self.retry_after_s)


Result: TypeAlias = Response | Failure

VOID = Failure(
    Code.FAILED_PRECONDITION,
    "a call that reaches a sequence must belong to one request; give it that request's correlation ID, or make it "
    "from execute or in a copy of its contextvars",
    voids=True,
)
OTHER_PAYLOAD = Failure(
    Code.INVALID_ARGUMENT, "this request_id or sequence_step was already used for a different request; use a new one"
)
NOT_CURRENT = Failure.unknown("its router could not confirm for too long that no other had taken it over")


def mint_request_id() -> int:
    return secrets.randbits(63) or 1


def derive_key(child: Request, model: str, parent: Request, *position: int | str) -> None:
    """Gives a pipeline's call a key that follows from its parent's, so that a retry of the parent repeats no call.

    The journal holds these keys, so the derivation must never change.
    """
    if parent.request_id:
        scope = msgspec.msgpack.encode((model, parent.session, parent.sequence_id, parent.request_id, position))
        owner = msgspec.msgpack.encode(parent.tenant.name) if parent.tenant else b""
        child.request_id = hashlib.sha256(owner + scope + parent.salt).hexdigest()[:32]
        child.key_origin = max(parent.key_origin, KeyOrigin.DERIVED)
        child.doubted_since = parent.doubted_since
        child.is_visitor = parent.is_visitor or child.sequence_id != parent.sequence_id
