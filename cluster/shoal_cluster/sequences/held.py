"""What an instance keeps of each of its sequences, and of their steps."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shoal_cluster.core.request import Failure, SequenceId
from shoal_cluster.scheduling.messages import Timing
from shoal_cluster.scheduling.queue import Entry
from shoal_cluster.sequences.answers import ROUTER_KEY, STEP_KEY
from shoal_cluster.sequences.journal import KEPT_STEPS, Claim, Claimed, Write
from shoal_cluster.sequences.messages import Step
from shoal_cluster.sequences.recovery import Checkpoint, Log, Logged, decode_record
from shoal_cluster.sequences.routers import RouterLink

_MAX_STRIKES = 3


@dataclass(slots=True, eq=False)
class Held:
    """A sequence in one of an instance's slots."""

    claim: Claim
    sequence_id: SequenceId
    is_session: bool
    slot: int
    router: RouterLink
    """The router that sent its latest step."""
    steps: deque["Pending"] = field(default_factory=deque)
    """The steps that have not started. Those to replay come first."""
    started_steps: list["Pending"] = field(default_factory=list)
    """The steps that have started and are not committed. Only a decoupled model has several."""
    finished: deque["Pending"] = field(default_factory=deque)
    early_end: "Pending | None" = None
    """An END that has finished, and waits for earlier steps whose answers could not be stored after it."""
    offered: "Pending | None" = None
    """The step that waits for a batch."""
    calls: int = 0
    """How many of its journal operations are under way."""
    writes: deque[tuple[Write, Callable[[bool, float], None]]] = field(default_factory=deque)
    """They are made one at a time, as each follows the position of the last."""
    position: int = 0
    started: bool = False
    ordinal: int = 0
    """The journal's count of its steps."""
    number: int = 0
    """The `sequence_step` of its latest committed step."""
    starts_taken: int = 0
    """How many STARTs it has given the model. A decoupled model may finish steps in any order, even across them."""
    starts_committed: int = 0
    """How many of those have been committed, or have had one of their later steps committed."""
    began_at: float = -math.inf
    """When its latest START took effect here."""
    began_by: RouterLink | None = None
    is_failing: bool = False
    """Whether the model has failed its latest step."""
    strikes: int = 0
    """How many of its replays have begun without finishing."""
    calling_since: float | None = None
    """When a step that was not committed first called another sequence."""
    calling_step: tuple[bytes, bytes] = (b"", b"")
    """The key and the fingerprint of that step."""
    quiet_since: float = math.inf
    """When its latest step ended, if that came from a calling model."""
    claimed_at: float = 0
    """From then on `keys` has been complete."""
    written: float = 0
    keys: OrderedDict[bytes, float] = field(default_factory=OrderedDict)
    """The keys that the journal may have for it, and when each was written."""
    kept_keys: int = KEPT_STEPS
    """How many of those are remembered beyond the retry window."""
    gone: str = ""
    """Why the instance no longer holds it."""

    # These fields belong to the executor while a step runs.
    state: Any = None
    checkpoint: bytes | None = None
    log: Log = field(default_factory=Log)
    has_diverged: bool = False
    """Whether a call of a replayed step has failed after that step's result was checked."""

    def recover(self, claimed: Claimed, now: float, *, is_visible: bool) -> bool:
        """Takes what the journal has, and queues the steps to replay. Returns whether that is all that is needed."""
        row = claimed.row
        self.position, self.started, self.written = row.position, row.started, now
        self.ordinal, self.number, self.claimed_at = row.steps, row.number, now
        if row.calling_ms is not None:
            self.calling_since = now - row.calling_ms / 1e3
            self.calling_step = row.calling_key, row.calling_fingerprint
        self.keys.update(dict.fromkeys(claimed.keys, now))
        self.kept_keys += len(claimed.keys)  # Any of them may be among the latest, as they come in no order.
        try:
            records = list(map(decode_record, claimed.records))
        except ValueError:
            records = []
        # A release may have taken a model's state for visible that this one does not.
        is_partial = not is_visible and any(isinstance(record, Checkpoint) for record in records)
        if self.started and (is_partial or self.strikes >= _MAX_STRIKES or not (records and row.recoverable)):
            return False
        for record in reversed(records):
            if isinstance(record, Checkpoint):
                self.checkpoint = record.state
                continue
            # A replay waits for no queue delay, and shares no batch with a live step or, if it failed, with any.
            replay = Pending(held=self, step=Step(record.request), logged=record, starts=record is records[0])
            replay.alone = bool(self.strikes) or not isinstance(record.witness, list)
            replay.layout, replay.arrived = (None, self.claim.token if replay.alone else record.layout), -math.inf
            self.steps.appendleft(replay)
            self.log.size_bytes += len(record.request)
        return True

    @property
    def is_idle(self) -> bool:
        return not (self.calls or self.steps or self.started_steps)

    @property
    def latest_number(self) -> int:
        """The `sequence_step` of the latest step that the model has been given."""
        if not self.started_steps:
            return self.number
        numbers = [pending.number for pending in self.started_steps if pending.start_count == self.starts_taken]
        return max(*numbers, self.number if self.starts_committed == self.starts_taken else 0, 0)

    def started_as(self, step: Step) -> "Pending | None":
        """Returns the started step that this one repeats. A number belongs to the latest sequence."""
        same = (other for other in self.started_steps if other.step.key == step.key)
        is_number = step.key.startswith(STEP_KEY)
        return next((other for other in same if not is_number or other.start_count == self.starts_taken), None)

    def may_precede_start(self, pending: "Pending") -> bool:
        """Says whether a step may have been on its way since before a START that came through another router."""
        return pending.sent < self.began_at and pending.router is not self.began_by and not pending.step.start

    def may_have_forgotten(self, pending: "Pending", trusted_s: float, now: float) -> bool:
        """Says whether a step's key may have expired since its router sent it, which allowed `trusted_s` for that."""
        limit, step = pending.sent + trusted_s, pending.step
        return now > limit and (pending.was_known or step.key in self.keys or (step.again and self.claimed_at > limit))

    def would_overtake(self, step: Step) -> bool:
        """Says whether another step than this one has called a sequence, and was then cut short."""
        if not self.calling_since or self.started_steps:
            return False
        key, fingerprint = self.calling_step
        return step.key != key or (key.startswith((ROUTER_KEY, STEP_KEY)) and step.fingerprint != fingerprint)

    def begin(self, pending: "Pending") -> None:
        """Numbers a step that the model is about to run."""
        pending.starts |= not pending.logged and (pending.step.start or not self.started)
        first = 1 if pending.step.number is None else pending.step.number
        pending.number, pending.doubted_since = first if pending.starts else self.latest_number + 1, self.calling_since
        self.starts_taken += pending.starts and not pending.logged
        self.started, pending.start_count = True, self.starts_taken
        for earlier in self.started_steps:
            earlier.was_followed = pending.follows_open_step = True
            earlier.replayable = pending.replayable = False
        self.started_steps.append(pending)

    def count(self, pending: "Pending") -> int:
        """Notes that a step is being committed, and returns the number that the sequence has then reached."""
        if pending.start_count > self.starts_committed:
            self.starts_committed, self.number = pending.start_count, pending.number
        elif pending.start_count == self.starts_committed:
            self.number = max(self.number, pending.number)
        return self.number


class Pending(Entry, kw_only=True):
    """A step at an instance, from its arrival until it is committed."""

    held: Held
    step: Step
    router: RouterLink | None = None
    """Whom to answer. It is None for a replay, and once the step has been answered."""
    sent: float = math.inf
    """The earliest time at which its router can have sent it."""
    logged: Logged | None = None
    """The record that it replays."""
    starts: bool = False
    start_count: int = 0
    """Its sequence's `starts_taken` when it began."""
    number: int = 0
    was_followed: bool = False
    """Whether a later step has begun, whose answer may count on it."""
    follows_open_step: bool = False
    """Whether it began before an earlier step was committed."""
    has_strayed: bool = False
    """Whether it is about to stream a response after a failed call, so that it must never run again."""
    doubted_since: float | None = None
    """When an earlier run first called another sequence."""
    was_known: bool = False
    """Whether its sequence had its key when it arrived."""
    looked_up: bool = False
    fenced: bool = False
    abandoned: bool = False
    """Whether the reader of its responses has left."""
    replayable: bool = True
    """It is False if the step had effects beyond its own sequence, or depended on its timing."""
    repeats: tuple["Pending", ...] = ()
    """The repeats that wait for a decoupled step to finish."""

    # These fields are the result.
    timing: Timing | None = None
    answer: bytes = b""
    final: bytes = b""
    """The part of the answer that has not been streamed."""
    record: bytes = b""
    truncate: bool = False
    recoverable: bool = True
    failure: Failure | None = None
    """What it gets in place of a commit."""
    void: bool = False
    """Whether it must run again alone."""
    tainted: bool = False
    """Whether it has changed a state that it will not commit, so that the sequence must be restored."""
    lost: bool = False
