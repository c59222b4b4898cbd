"""The messages between a router and an instance of a stateful model.

They also exchange `Ping` and `Pong`, and `Part`, `Credit` and `Drop` with a step's ticket as the batch's number.
"""

import enum

import msgspec

from shoal_cluster.core.request import Failure, SequenceId
from shoal_cluster.core.tenants import Tenant
from shoal_cluster.scheduling.messages import Backlog, Layout, Message, Timing
from shoal_cluster.scheduling.routing_table import JournalInfo
from shoal_cluster.sequences.answers import STEP_KEY
from shoal_cluster.sequences.journal import Claim

RECOVERED = 0
"""The backlog level of a sequence that has lost its slot. It comes before every priority."""


class Hello(Message, tag=20):
    """A router's first message on a channel. It is repeated when the journal moves."""

    router: str
    connection: int
    """A message that was held up on an earlier connection is ignored."""
    is_driver: bool
    """Whether the router's clients end with it."""
    serial: int
    journal: JournalInfo | None


class Placement(msgspec.Struct, array_like=True, gc=False):
    """Asks an instance to give a sequence a slot, and to claim it."""

    claim: Claim
    sequence_id: SequenceId
    is_session: bool
    was_taken: bool = False
    """Whether its last owner may be alive, so that an unfinished replay is no sign of a crash."""


class Step(msgspec.Struct, array_like=True, gc=False):
    """One step of the sequence that the instance holds under `token`."""

    request: bytes
    """Without a request nothing runs, but the sequence is recovered and the key is looked up."""
    key: bytes = b""
    fingerprint: bytes = b""
    start: bool = False
    end: bool = False
    priority: int = 0
    layout: Layout = ()
    ticket: int = 0
    """It identifies this transmission in the answer. A resend has a new one."""
    token: str = ""
    placement: Placement | None = None
    unchecked: bool = False
    """Whether the router validated the request against another revision."""
    again: bool = False
    """Whether an earlier transmission may have been applied."""
    alone: bool = False
    """Whether it may have killed an instance, or spoiled a batch."""
    number: int | None = None
    blocks: bool = False
    """Whether the instance of a calling model can run nothing until it has been answered."""
    is_visitor: bool = False
    tenant: Tenant | None = None
    hands_on: bool = False
    """Whether the owner should let the sequence go to another instance, unless it is busy with a step of it."""

    def follows(self, *, start: bool, end: bool) -> bool:
        """Says whether its receipt would be an earlier sequence's, after a START or an END that is still streaming."""
        return (start and self.key.startswith(STEP_KEY)) or (end and self.start)


class Calls(Message, tag=21):
    """What a router has for an instance after one turn of its event loop."""

    steps: list[Step] = msgspec.field(default_factory=list)
    withdrawn: list[int] = msgspec.field(default_factory=list)
    """The tickets of steps that should be dropped, unless they have started."""
    gone: list[tuple[str, str]] = msgspec.field(default_factory=list)
    """The tokens of sequences that have ended or moved, each with the reason."""
    backlog: Backlog = msgspec.field(default_factory=Backlog)
    sent: float = 0
    """The earliest time, by the instance's clock, at which this message can have been sent."""


class Outcome(enum.IntEnum):
    """What became of a step at an instance."""

    APPLIED = 0
    REPEATED = 1
    """Its key or its number had an answer already."""
    REFUSED = 2
    """It was not committed, or its failure says that nobody can tell. It has none if the router withdrew it."""
    VOID = 3
    """It ran in a batch that committed nothing, and must run again alone."""
    STARTED = 4
    """It belongs to a decoupled model, and the next step may be sent before it is answered."""
    RETRY = 5
    """It came too late, found no slot or lost the claim."""
    NOT_OWNER = 6
    FENCED = 7
    """It ran, but the instance has lost the sequence since."""


class Answer(msgspec.Struct, array_like=True, gc=False):
    """An instance's answer to one step."""

    ticket: int
    outcome: Outcome
    data: bytes = b""
    position: int = 0
    """The position that the sequence's row has reached."""
    failure: Failure | None = None


class Slots(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """An instance's slots, as one router may use them."""

    offered: int = 0
    used: int = 0
    waiting_elsewhere: int = 0
    """The size of the other routers' backlogs."""
    placements: int = 0
    """How many of this router's placements on this connection these figures allow for."""
    stalled: bool = False
    """Whether a slot's sequence has gone quiet whose steps come from a calling model."""
    last_level_elsewhere: int = 0
    """The level of the least urgent sequence in the other routers' backlogs."""


class Answers(Message, tag=22):
    """What an instance has for a router. The first one confirms the `Hello`."""

    groups: list[tuple[Timing | None, list[Answer]]]
    """The answers, with the timing of the batch in which they ran."""
    slots: Slots
    claimed: list[bytes]
    """The scopes that have just got a slot. Only a router with a backlog is told, as it may wait for one of them."""
    clock: float


class Running(Message, tag=23):
    """Says which of a router's steps are in the running batch. It answers a `Ping`, and precedes a suspect's batch."""

    tickets: list[int]
