"""A lane is the line of steps under one correlation ID. It holds at most one sequence at a time."""

import enum
from collections import deque
from typing import TYPE_CHECKING

import msgspec

from shoal_cluster.request import SequenceId
from shoal_cluster.scheduling.queue import Queued
from shoal_cluster.sequences.messages import Call, Step

if TYPE_CHECKING:
    from shoal_cluster.sequences.pool import Owner, Pool

RECOVERED = 0
"""The level in the backlog of a sequence that had a slot, above every priority."""


class Phase(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    COMMITTING = enum.auto()
    """The next step must not start yet: an instance that is two steps ahead of the backup could not be followed."""


class PendingStep(Queued, kw_only=True):
    lane: "Lane"
    call: Call
    step: Step
    crashes: int = 0
    moves: int = 0
    timed_out: bool = False
    ends_in_gap: bool = False
    """It, or the step behind it, was dropped for good, so the sequence ends when this one leaves the lane."""

    @property
    def is_running(self) -> bool:
        return self.lane.phase is Phase.RUNNING and self.lane.steps[0] is self


class Lane(Queued, kw_only=True):
    sequence_id: SequenceId
    session: str
    version: int
    unpinned: bool = False
    """Its latest START named no version."""
    steps: deque[PendingStep] = msgspec.field(default_factory=deque)
    phase: Phase = Phase.WAITING

    # The sequence, if there is one.
    run: bytes = b""
    pool: "Pool | None" = None
    count: int = 0
    state: bytes | None = None
    owner: "Owner | None" = None
    slot: int = 0
    owner_has_state: bool = False

    in_backlog: bool = False
    offered: PendingStep | None = None
    """The step that stands in the owner's queue."""


class Lanes:
    """Correlation IDs are scoped to a version, but a client that names none follows its sequence."""

    def __init__(self) -> None:
        self._lanes: dict[tuple[str] | SequenceId, list[Lane]] = {}

    def all(self) -> list[Lane]:
        return [lane for lanes in self._lanes.values() for lane in lanes]

    def of_session(self, session: str) -> Lane | None:
        return next(iter(self._lanes.get((session,), ())), None)

    def find(self, step: Step, session: str, version: int) -> Lane | None:
        lanes = self._lanes.get((session,) if session else step.sequence_id, ())
        for lane in lanes if len(lanes) < 2 or step.pinned else sorted(lanes, key=lambda lane: not lane.unpinned):
            if lane.version == version or (lane.unpinned and not step.pinned):
                return lane
        if step.pinned:
            return None
        # A START replaces a sequence on a retired version, but not one on a version that is still served.
        elsewhere = (lane for lane in lanes if not (step.start and lane.pool and lane.pool.route.current))
        return max(elsewhere, key=lambda lane: lane.version, default=None)

    def add(self, sequence_id: SequenceId, session: str, version: int) -> Lane:
        lane = Lane(sequence_id=sequence_id, session=session, version=version)
        self._lanes.setdefault((session,) if session else sequence_id, []).append(lane)
        return lane

    def remove(self, lane: Lane) -> None:
        key = (lane.session,) if lane.session else lane.sequence_id
        if lane in self._lanes.get(key, ()):
            self._lanes[key].remove(lane)
            if not self._lanes[key]:
                del self._lanes[key]
