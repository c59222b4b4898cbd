"""The messages between routers and a home, and between a home and instances.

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
"""The prefix of a key that a router generated for a request without one, so that it can resend the call safely."""


class Step(Message, tag=20):
    """Asks the home to run one step of a sequence."""

    revision: str
    """The revision that the router validated the step against, and that a new sequence will run on."""
    pinned: bool
    """Whether the client named the version."""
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
    """Reports the result of a claimed request. Every waiter gets the first result that arrives for the key."""

    answer: bytes


class Withdraw(Message, tag=23):
    """Tells the home that the caller no longer waits. Like any call, it is resent until it is answered."""

    step: Step | None
    """The withdrawn step, if the call was one. A home that never got the step must still learn of the gap."""


class OpenSession(Message, tag=24):
    """Opens a session on a revision of the model."""

    revision: str


class CloseSession(Message, tag=25):
    """Closes a session, which releases its callables and ends its sequence."""


class MakeCallable(Message, tag=26):
    """Creates a callable in a session, with the names of its feeds and fetches."""

    feed: tuple[str, ...]
    fetch: tuple[str, ...]


class ReleaseCallable(Message, tag=27):
    """Deletes one of a session's callables."""


class Describe(Message, tag=28):
    """Asks for the binding of a session or a callable."""


Operation: TypeAlias = (
    Step | Claim | Settle | Withdraw | OpenSession | CloseSession | MakeCallable | ReleaseCallable | Describe
)


class Call(msgspec.Struct, array_like=True, gc=False):
    """One operation from a router, with the key that identifies its retries."""

    number: int
    key: bytes
    fingerprint: bytes
    operation: Operation
    session: str = ""
    callable: int | None = None


class Binding(msgspec.Struct, array_like=True, frozen=True, tag=2):
    """The revision that a session is bound to and, for a callable, its handle, feeds and fetches."""

    revision: str
    callable: int = 0
    feed: tuple[str, ...] = ()
    fetch: tuple[str, ...] = ()


class Granted(msgspec.Struct, array_like=True, tag=3):
    """Tells a router that it holds the claim and should run the request."""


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
    """Asks a store to become the home of a model that has none."""

    model: str


class Attach(Message, tag=30):
    """Opens a router's numbered connection to a home.

    The home accepts calls only on the latest connection, so a delayed call from an earlier one is never applied.
    """

    model: str
    router: str
    connection: int


class Calls(Message, tag=31):
    """A router's calls to a home, in order. An empty one is a heartbeat, which the home answers."""

    model: str
    router: str
    connection: int
    table_serial: int
    calls: list[Call]
    received: list[bytes]
    """The minted keys whose answers have arrived, and whose receipts the home may therefore discard."""
    sent: float = math.inf
    """The earliest time, by the home's clock, at which this message can have been sent."""


class Answers(Message, tag=32):
    """A home's answers to a router's calls, by call number. The first message is empty and confirms the Attach."""

    model: str
    connection: int
    answers: list[tuple[int, bytes]]
    clock: float = 0
    """The home's time, from which the router computes `Calls.sent`."""


class NotHere(Message, tag=33):
    """Tells a router that this connection is not served, so it must find the home and resend its calls."""

    model: str
    connection: int


class Adopt(Message, tag=34):
    """A home's first message to an instance, which ignores the homes of earlier epochs from then on."""

    epoch: int
    runs: list[bytes]
    """The sequences that the instance should still hold."""


class Work(msgspec.Struct, array_like=True, gc=False):
    """One step of a batch that a home sends to an instance."""

    run: bytes
    """Identifies one sequence from START to END. A correlation ID cannot, because it may be reused."""
    sequence_id: SequenceId
    number: int
    """The step's position in its sequence, counted from 1."""
    slot: int
    key: bytes
    fingerprint: bytes
    end: bool
    request: bytes
    state: bytes | None
    """The saved state to restore first. It is None if there is none, or if the instance already has it."""
    unchecked: bool
    """Whether the router validated the request against another revision."""


class Advance(Message, tag=35):
    """Asks an instance to run a batch of steps."""

    epoch: int
    work: list[Work]


class Outcome(msgspec.Struct, array_like=True, tag=4, gc=False):
    """The result of a step that an instance ran.

    Its key differs from the requested one if the instance had already run another step at that position for an earlier
    home.
    """

    key: bytes
    fingerprint: bytes
    end: bool
    answer: bytes
    succeeded: bool
    state: bytes | None


class Advanced(Message, tag=36):
    """An instance's reply to an Advance, with one entry for each step."""

    outcomes: list[Outcome | Failure | None]
    """An entry is a Failure if the step was refused without running, and None if the instance lacks the state."""
    timing: Timing


class Forget(Message, tag=37):
    """Tells an instance to discard a sequence, and gives the reason to pass to the model."""

    epoch: int
    run: bytes
    reason: str
