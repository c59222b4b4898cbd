"""What routers say to a home, and what a home says to instances.

Requests, answers and states cross the home as opaque bytes: it never decodes a tensor.
"""

import math
from typing import TypeAlias

import msgspec

from shoal_cluster.request import Failure, Response, SequenceId
from shoal_cluster.scheduling.messages import Layout, Message, Timing

MINTED = b"\0"
"""Starts a key that a router made up to cover its own retries."""


class Step(Message):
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


class Claim(Message):
    """Asks for the right to run a stateless request."""


class Settle(Message):
    """The result of a claimed request. The first one for a key is the one that everybody gets."""

    answer: bytes


class Withdraw(Message):
    """The caller no longer waits. It is sent until it is answered, like any call."""

    step: Step | None
    """If that is what is withdrawn, since a home that never got the step must still learn of the gap."""


class OpenSession(Message):
    revision: str


class CloseSession(Message):
    pass


class MakeCallable(Message):
    feed: tuple[str, ...]
    fetch: tuple[str, ...]


class ReleaseCallable(Message):
    pass


class Describe(Message):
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


Answer: TypeAlias = Response | Failure | Binding | Granted
encode = msgspec.msgpack.Encoder().encode
decode_answer = msgspec.msgpack.Decoder(Answer).decode
GRANTED = encode(Granted())


class Establish(Message):
    """The model has no home. The store that gets this is asked to become it."""

    model: str


class Attach(Message):
    """A router numbers its connections, and a home heeds only the latest, so no old call can come late."""

    model: str
    router: str
    connection: int


class Calls(Message):
    """Without calls, it asks for a sign of life."""

    model: str
    router: str
    connection: int
    routes_serial: int
    calls: list[Call]
    received: list[bytes]
    """Minted keys whose answers have arrived."""
    sent: float = math.inf
    """When, at the earliest, by the home's clock."""


class Answers(Message):
    """The first one, which is empty, confirms an Attach."""

    model: str
    connection: int
    answers: list[tuple[int, bytes]]
    clock: float = 0
    """The home's, from which the router works out `Calls.sent`."""


class NotHere(Message):
    model: str
    connection: int


class Adopt(Message):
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


class Advance(Message):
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


class Advanced(Message):
    outcomes: list[Outcome | Failure | None]
    """A Failure for a step that was refused unrun. None where the instance lacks the sequence's state."""
    timing: Timing


class Forget(Message):
    epoch: int
    run: bytes
    reason: str
