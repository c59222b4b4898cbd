"""What routers say to a home, and what a home says to instances.

Requests, answers and states cross the home as opaque bytes: it never decodes a tensor.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import msgspec

from shoal_cluster.core.request import ENCODING_ERRORS, Failure, RequestId, Response, Result, SequenceId
from shoal_cluster.scheduling.messages import Layout, Message, Timing, wrong_type

MINTED = b"\0"
"""Starts a key that a router made up to cover its own retries."""


class Step(Message, tag=20):
    revision: str
    """What the router checked it against, and what a new sequence will run on."""
    pinned: bool
    """The client named the version."""
    sequence_id: SequenceId
    start: bool
    end: bool
    priority: int
    timeout_s: float
    layout: Layout
    request: bytes


class Claim(Message, tag=21):
    """Asks for the right to run a stateless request."""


class Settle(Message, tag=22):
    """The result of a claimed request. The first one for a key is the one that everybody gets."""

    answer: bytes


class Withdraw(Message, tag=23):
    """The caller no longer waits. It is sent until it is answered, like any call."""

    step: Step | None
    """If that is what is withdrawn, since a home that never got the step must still learn of the gap."""


class OpenSession(Message, tag=24):
    revision: str


class CloseSession(Message, tag=25):
    pass


class MakeCallable(Message, tag=26):
    feed: tuple[str, ...]
    fetch: tuple[str, ...]


class ReleaseCallable(Message, tag=27):
    pass


class Describe(Message, tag=28):
    pass


Operation: TypeAlias = (
    Step | Claim | Settle | Withdraw | OpenSession | CloseSession | MakeCallable | ReleaseCallable | Describe
)


class Call(msgspec.Struct, array_like=True, gc=False):
    number: int
    key: bytes
    fingerprint: bytes
    operation: Operation
    session: str = ""
    callable: int | None = None


class Binding(msgspec.Struct, array_like=True, frozen=True, tag=2):
    """What a session's handle, or a callable's, stands for."""

    revision: str
    callable: int = 0
    feed: tuple[str, ...] = ()
    fetch: tuple[str, ...] = ()


class Granted(msgspec.Struct, array_like=True, tag=3):
    pass


class Responses(msgspec.Struct, array_like=True, tag=5):
    """All the responses of a decoupled model to one request, stored as one answer."""

    responses: list[Response]


Answer: TypeAlias = Response | Failure | Responses | Binding | Granted
encode = msgspec.msgpack.Encoder().encode
GRANTED = encode(Granted())
_decode_answer = msgspec.msgpack.Decoder(Answer).decode
_encode_sorted = msgspec.msgpack.Encoder(order="sorted").encode


def encode_results(results: Sequence[Result]) -> bytes:
    """Encodes all of a request's results as one answer. If the last is a failure, the answer is that alone."""
    last = results[-1]
    try:
        return encode(last if len(results) == 1 or isinstance(last, Failure) else Responses(cast(Any, results)))
    except ENCODING_ERRORS as error:
        return encode(wrong_type(error))


def decode_answer(data: bytes) -> Answer:
    try:
        answer: Answer = _decode_answer(data)
    except msgspec.ValidationError as error:
        return wrong_type(error)
    return answer


def key_of(request_id: RequestId, within: object) -> bytes:
    """Returns the key of a `request_id` within a sequence or a session, or an empty key if there is no ID."""
    return encode((within, request_id)) if request_id else b""


def fingerprint_of(*payload: object) -> bytes:
    """Returns a digest that tells a retry from a different request with the same key."""
    return hashlib.sha256(_encode_sorted(payload)).digest()[:16]


class Establish(Message, tag=29):
    """The model has no home. The store that gets this is asked to become it."""

    model: str


class Attach(Message, tag=30):
    """A router numbers its connections, and a home heeds only the latest, so no old call can come late."""

    model: str
    router: str
    connection: int


class Calls(Message, tag=31):
    """Without calls, it asks for a sign of life."""

    model: str
    router: str
    connection: int
    table_serial: int
    calls: list[Call]
    received: list[bytes]
    """Minted keys whose answers have arrived."""
    sent: float = math.inf
    """When, at the earliest, by the home's clock."""


class Answers(Message, tag=32):
    """The first one, which is empty, confirms an Attach."""

    model: str
    connection: int
    answers: list[tuple[int, bytes]]
    clock: float = 0
    """The home's, from which the router works out `Calls.sent`."""


class NotHere(Message, tag=33):
    model: str
    connection: int


class Adopt(Message, tag=34):
    """A home's first word to an instance, which ignores the homes of earlier epochs from then on."""

    epoch: int
    runs: list[bytes]
    """The sequences that the instance should still hold."""


class Work(msgspec.Struct, array_like=True, gc=False):
    run: bytes
    """Names one sequence from START to END, as its correlation ID, which may be used again, cannot."""
    sequence_id: SequenceId
    number: int
    """From 1."""
    slot: int
    key: bytes
    fingerprint: bytes
    end: bool
    request: bytes
    state: bytes | None
    """Unless the instance is known to have it."""
    unchecked: bool
    """The router checked it against another revision."""


class Advance(Message, tag=35):
    epoch: int
    work: list[Work]


class Outcome(msgspec.Struct, array_like=True, tag=4, gc=False):
    """The key may be another than the one asked for, if the instance had run that step for an earlier home."""

    key: bytes
    fingerprint: bytes
    end: bool
    answer: bytes
    succeeded: bool
    state: bytes | None


class Advanced(Message, tag=36):
    outcomes: list[Outcome | Failure | None]
    """A Failure for a step that was refused unrun. None where the instance lacks the sequence's state."""
    timing: Timing


class Forget(Message, tag=37):
    epoch: int
    run: bytes
    reason: str
