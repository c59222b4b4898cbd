"""A router's records of the steps that it has accepted, and of the sequences that they belong to."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, SequenceId
from shoal_cluster.scheduling.queue import Entry
from shoal_cluster.sequences.journal import Row
from shoal_cluster.sequences.messages import Step

if TYPE_CHECKING:
    from shoal_cluster.sequences.pool import Pool, Target


class Call(Entry, kw_only=True):
    """One entry of a sequence's queue: a client's step, a gap where one was dropped, or a move to another instance."""

    step: Step
    queue: "SequenceQueue"
    pool: "Pool | None" = None
    """The revision that validated the step, and that a new sequence will run on."""
    pin: int = 0
    """The version that the client named, or 0."""
    reply: Reply | None = None
    repeatable: bool = False
    """Whether its key is, or derives from, one that the client chose."""
    streamed_in: bool = False
    """Whether it came on a stream, so that later steps may be on their way."""
    otherwise: Callable[[], None] | None = None
    """Serves the request in another way if it turns out to belong to no sequence."""
    gap: str = ""
    """The reason for which the sequence ends here, unless the step turns out to have been applied."""
    failure: Failure | None = None
    """What it gets if it has not been applied. Once this is set, the step is never run again."""
    target: "Target | None" = None
    sent: float = 0
    checked: float = 0
    """When its key was last known to be unused."""
    started: bool = False
    responses: int = 0
    """How many of its responses the client has had."""
    crashes: int = 0
    moves: int = 0


class SequenceQueue(Entry, kw_only=True):
    """The calls that wait under one correlation ID or session, and where its sequence was last known to be."""

    scope: bytes
    sequence_id: SequenceId
    is_session: bool
    calls: deque[Call] = msgspec.field(default_factory=deque)
    row: Row = msgspec.field(default_factory=lambda: Row(0))
    row_for: int | None = None
    """The pin of the steps that `row` is good for, or None if it must be looked up."""
    owner: "Target | None" = None
    disowned: str = ""
    """A token that its own instance has said it does not hold."""
    asking: bool = False
    backlog: "Pool | None" = None

    def head(self) -> Call | None:
        """Returns the first call that holds up the others. A decoupled step does not once it has started."""
        for call in self.calls:
            if not call.started:
                return call
        return None
