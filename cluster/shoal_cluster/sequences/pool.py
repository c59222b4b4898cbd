"""A router's records of one stateful revision: its instances, its sequences, and their waiting steps."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, SequenceId
from shoal_cluster.scheduling.blame import NOTICE_S, Blamable
from shoal_cluster.scheduling.delivered import Delivered
from shoal_cluster.scheduling.instance_link import InstanceLink
from shoal_cluster.scheduling.offers import Announcer, backlog_of
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import Entry, PriorityQueue
from shoal_cluster.scheduling.routing_table import RevisionInfo
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.suspects import MAX_REFUSED, REFUSED_FOR_S
from shoal_cluster.scheduling.traffic import Outcomes
from shoal_cluster.sequences.journal import Found, Holder, Row, row_of_step
from shoal_cluster.sequences.messages import Calls, Slots, Step
from shoal_cluster.sequences.quota import Opening
from shoal_cluster.sequences.ways import Ways

_CLOCK_ERROR_S = 0.005
_CROWDED_S = 2
_BETWEEN_MOVES_S = 0.1  # An instance counts a sequence until it hears that it has moved.


class StepCall(Blamable, kw_only=True):
    """One entry of a sequence's queue: a client's step, a gap where one was dropped, or a move to another instance."""

    step: Step
    queue: "SequenceQueue"
    pool: "Pool | None" = None
    """The revision that validated the step, and that a new sequence will run on."""
    pin: int = 0
    """The version that the client named, or 0."""
    version: int = 0
    """The version that a START will run on."""
    reply: Reply | None = None
    repeatable: bool = False
    """Whether its key is, or derives from, one that the client chose, or it has a number."""
    takes_one_response: bool = False
    """Whether its sender has found a revision that does not stream, and could not read a stream."""
    otherwise: Callable[[Found | None, float], None] | None = None
    """Serves the request in another way if it turns out to belong to no sequence. It takes the latest lookup."""
    gap: str = ""
    """The reason for which the sequence ends here, unless the step turns out to have been applied."""
    follows_cancelled: bool = False
    """Whether it was already waiting when a step before it was cancelled."""
    failure: Failure | None = None
    """What it gets if it has not been applied. Once this is set, the step is never run again."""
    target: "OwnerLink | None" = None
    sent: float = 0
    checked: float = 0
    """When its key was last known to be unused."""
    is_dated: bool = False
    """Whether `checked` comes from the journal, and not only from when the step was sent."""
    known_position: int = 0
    """How far its sequence was known to have come when it was last sent, or its START was answered."""
    started: bool = False
    overtaken: bool = False
    """Whether the calls behind it have gone ahead while it streamed, so that it could not run again in order."""
    responses: Delivered | None = None
    """The responses that the client has had."""
    moves: int = 0
    follows_a_call: bool = False
    """Whether an earlier attempt at this START may have called another sequence."""
    has_begun_elsewhere: bool = False
    """Whether a stateless revision may have had this START, under other keys."""
    opening: Opening | None = None
    """It is set once its tenant's limit has let its sequence in."""

    @property
    def is_evictable(self) -> bool:
        return not (self.target or self.step.again)

    @property
    def identity(self) -> tuple[bytes, bytes, bytes]:
        return self.queue.scope, self.step.key, self.step.fingerprint

    @property
    def has_own_row(self) -> bool:
        """A row of another pin stands in only until a START, at any router, opens the call's own."""
        return self.queue.is_session or self.queue.row.pin == self.pin

    @property
    def could_reset_unnoticed(self) -> bool:
        """Whether it is a START that a client may have sent twice, and whose later steps would not show that."""
        step = self.step
        return bool(self.reply) and step.start and not step.end and self.repeatable and step.number is None

    def belongs_before(self, row: Row, asked: float, now: float) -> bool:
        """Says whether the row's sequence began too late to be this step's. It was read between `asked` and `now`."""
        if self.step.start or self.queue.is_session or not (self.reply or self.gap):
            return False
        if self.known_position >= row.start_position or row.age_ms / 1e3 < -_CLOCK_ERROR_S:
            return False
        # A step that may have been applied is given up even if the two times cannot be told apart.
        read_at = now + _CLOCK_ERROR_S if self.step.again and self.known_position else asked - _CLOCK_ERROR_S
        return read_at - row.age_ms / 1e3 > self.arrived

    def note_unused(self, asked: float) -> None:
        """A lookup is as old as its question, because its answer may have been held up."""
        self.checked, self.is_dated = max(self.checked, asked), True

    def note_if_applied(self, found: Found) -> None:
        """Keeps a repeat from running, even if its key has gone when its turn comes."""
        if found.receipt and found.receipt.applied and not self.target:
            self.step.again, self.checked = True, -math.inf

    def note_if_begun(self, window_s: float, noted: Found | Failure, now: float) -> None:
        if isinstance(noted, Found):
            self.has_begun_elsewhere = Ways.read(self.queue.scope, noted, []).has_begun(self.step.fingerprint, window_s)

    def row_among(self, rows: list[Row]) -> Row:
        """A START takes the place of an open sequence on its version, whatever that one's START named."""
        if not self.step.start:
            return row_of_step(rows, self.pin)
        own = next((row for row in rows if row.pin == self.pin), None) or Row(self.pin)
        on_version = (row for row in rows if not row.reason and Holder.parse(row.holder).version == self.version)
        return next(on_version, own) if own.reason else own


class SequenceQueue(Entry, kw_only=True):
    """The calls that wait under one correlation ID or session, and where its sequence was last known to be."""

    scope: bytes
    sequence_id: SequenceId
    is_session: bool
    calls: deque[StepCall] = msgspec.field(default_factory=deque)
    row: Row = msgspec.field(default_factory=lambda: Row(0))
    row_for: int | None = None
    """The pin of the steps that `row` is good for, or None if it must be looked up."""
    token_since: float = 0
    """When a lookup first gave the row's token."""
    generation: int = -1
    """The journal's, when `row` was read."""
    owner: "OwnerLink | None" = None
    disowned: str = ""
    """A token that its own instance has said it does not hold."""
    asking: bool = False
    backlog: "Pool | None" = None

    def head(self) -> StepCall | None:
        """Returns the first call that holds up the others. A decoupled step does not once it has started."""
        for call in self.calls:
            if not call.started:
                return call
        return None


@dataclass(slots=True, eq=False, kw_only=True)
class OwnerLink(InstanceLink):
    """One instance of a stateful model."""

    pool: "Pool"
    down_since: float
    """When its channel broke, or when it entered the routing table. It is infinite while the channel works."""
    connection: int = 0
    clock_ahead_s: float = 0
    slots: Slots = field(default_factory=Slots)
    placements: int = 0
    calls: dict[int, StepCall] = field(default_factory=dict)
    """The unanswered calls, by ticket."""
    running: list[int] | None = None
    """The tickets that it last said were running."""
    running_since: float = 0
    answered_at: float = 0
    queues: dict[SequenceQueue, None] = field(default_factory=dict)
    outbox: Calls | None = None
    crowded_until: float = 0
    """Until when its steps are taken to wait longer than the autoscaler's target."""

    @property
    def is_up(self) -> bool:
        return self.down_since == math.inf

    @property
    def is_draining(self) -> bool:
        return self.name in self.pool.info.draining

    @property
    def unconfirmed(self) -> int:
        return self.placements - self.slots.placements

    @property
    def sequences(self) -> int:
        return self.slots.used + self.unconfirmed

    @property
    def free_slots(self) -> int:
        usable = self.is_up and not self.silent and not self.is_draining
        return max(self.slots.offered - self.unconfirmed, 0) if usable else 0

    def is_running(self, call: StepCall) -> bool:
        """It names its running steps only when it is pinged. A stream that has not responded may lack room."""
        if call.started or call.responses:
            return True
        return not self.pool.decoupled if self.running is None else call.step.ticket in self.running

    def note_wait(self, seconds: float, now: float) -> None:
        if seconds > self.pool.target_wait_s:
            self.crowded_until = now + seconds + _CROWDED_S

    def outgoing(self) -> Calls:
        if self.outbox is None:
            self.outbox = self.pool.unflushed[self] = Calls()
        return self.outbox


class Pool:
    """The instances of one revision, and this router's part of its backlog."""

    def __init__(self, info: RevisionInfo, counts: Counts) -> None:
        spec = info.spec()
        self.info = info
        self.counts = counts
        self.decoupled = spec.decoupled
        self.sequence_id_bits = spec.sequence_id_bits
        self.outcomes = Outcomes()
        self.time_limit_s = spec.options.max_execution_secs
        self.policy = BatchPolicy.of(spec)
        self.idle_s = spec.config.sequence_batching.max_sequence_idle_microseconds / 1e6
        self.target_wait_s = spec.options.target_queue_ms / 1e3
        self.moved_at = -math.inf
        self.targets: dict[str, OwnerLink] = {}
        self.backlog: PriorityQueue[SequenceQueue] = PriorityQueue(self.policy)
        self.unflushed: dict[OwnerLink, Calls] = {}
        # A replay takes time, and loses the sequence of a model that is not deterministic.
        self._moves_freely = info.movable and spec.options.recovery != "replay"
        self._max_backlog = spec.options.max_backlog
        self._announcer = Announcer()
        self._blamed: dict[tuple[bytes, bytes, bytes], tuple[Failure, float]] = {}
        """The steps that have killed instances, each with its failure and the time until which a repeat gets that."""

    def least_loaded(self) -> OwnerLink | None:
        """Returns the available instance with the fewest sequences, which spreads them evenly."""
        available = (target for target in self.targets.values() if target.free_slots)
        return min(available, key=lambda target: target.sequences, default=None)

    def would_balance(self, owner: OwnerLink, now: float) -> bool:
        """Says whether an instance should give a sequence to one that has fewer, as a new one has."""
        if not (self._moves_freely and self.info.current) or now < self.moved_at + _BETWEEN_MOVES_S:
            return False
        other = self.least_loaded()
        return other is not None and owner.sequences > other.sequences + 1

    def holds_back(self, call: StepCall, now: float) -> bool:
        """Says whether a step that may have killed an instance must wait for that one's replacement.

        After a kill from outside, the first retry does not wait, because every busy sequence would stall.
        """
        if any(t.connection and not t.is_up and now < t.down_since + NOTICE_S for t in self.targets.values()):
            return True
        return self.info.restarting and (self.info.crashed or self.info.is_investigating or call.crashes > 1)

    def remember_if_blamed(self, call: StepCall, now: float) -> None:
        if call.failure and call.repeatable:
            self._blamed[call.identity] = call.failure, now + REFUSED_FOR_S
            self._blamed = dict(list(self._blamed.items())[-MAX_REFUSED:])

    def spare_instances_from(self, call: StepCall, now: float) -> None:
        """Keeps the repeat of such a step from running. Its owner still says whether it has been applied."""
        failure, until = self._blamed.get(call.identity, (None, 0)) if self._blamed else (None, 0)
        if failure and now < until:
            call.failure, call.checked = failure, now
            call.step.request, call.step.again = b"", True

    @property
    def is_stalled(self) -> bool:
        return any(target.is_up and target.slots.stalled for target in self.targets.values())

    def backlog_is_full(self, level: int) -> bool:
        """Less urgent sequences at other routers cannot be displaced from here, so they keep nothing out."""
        heard = (target.slots for target in self.targets.values() if target.is_up)
        elsewhere = max((slots.waiting_elsewhere for slots in heard if slots.last_level_elsewhere <= level), default=0)
        return self.backlog.rows + elsewhere >= self._max_backlog

    def start_behind(self, level: int) -> StepCall | None:
        """Returns the START that a full backlog gives up for one of a given level."""
        if not self.backlog.rows or (last := self.backlog.least_urgent()).level <= level:
            return None
        call = last.head()
        return call if call and call.step.start and call.is_evictable else None

    def flush(self, now: float) -> float:
        """Sends what has gathered, and tells every instance of a change in the backlog. Returns when to repeat that."""
        head = self.backlog.most_urgent() if self.backlog.rows else None
        if self._announcer.has_news(self.backlog.rows, head, now):
            for target in self.targets.values():
                target.outgoing()
        backlog = backlog_of(self.backlog.rows, head, now)
        if head:
            backlog.last_level = self.backlog.least_urgent().level
        while self.unflushed:
            target, calls = self.unflushed.popitem()
            target.outbox, calls.backlog, calls.sent = None, backlog, now + target.clock_ahead_s
            if target.is_up:
                target.send(calls)
        return self._announcer.due
