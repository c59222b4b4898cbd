"""Runs a batch of steps on the model, and works out what to commit for each. It is used only on the model's thread."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import msgspec

from shoal_cluster.core.request import Failure, Result, SequenceId
from shoal_cluster.scheduling.messages import Timing
from shoal_cluster.scheduling.queue import Entry
from shoal_cluster.sequences.journal import KEPT_STEPS, Claim, Write
from shoal_cluster.sequences.messages import Step
from shoal_cluster.sequences.recovery import Log, Logged, RecoveryPolicy, agree, witness_of
from shoal_cluster.sequences.routers import Router
from shoal_cluster.sequences.stored import encode_results


class Stepper(Protocol):
    """The model, as far as its state goes. A state is an object that running a step changes in place."""

    def begin(self, sequence_id: SequenceId, saved: bytes | None) -> Any:
        """Returns a new or restored state, or None if the saved state cannot be restored."""

    def save(self, sequence_id: SequenceId, state: Any) -> bytes | None: ...

    def end(self, sequence_id: SequenceId, reason: str) -> None: ...


@dataclass(slots=True, eq=False)
class Held:
    """A sequence in one of an instance's slots."""

    claim: Claim
    sequence_id: SequenceId
    is_session: bool
    slot: int
    router: Router
    """The router that sent its latest step."""
    steps: deque["Pending"] = field(default_factory=deque)
    """The steps that have not started. Those to replay come first."""
    started_steps: list["Pending"] = field(default_factory=list)
    """The steps that have started and are not committed. Only a decoupled model has several."""
    finished: deque["Pending"] = field(default_factory=deque)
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
    is_failing: bool = False
    """Whether the model has failed its latest step."""
    strikes: int = 0
    """How many of its replays have begun without finishing."""
    calling_since: float | None = None
    """When a step that was not committed first called another sequence."""
    quiet_since: float = math.inf
    """When its latest step ended, if that came from a calling model."""
    written: float = 0
    keys: OrderedDict[bytes, float] = field(default_factory=OrderedDict)
    """The keys that the journal may have for it, and when each was written."""
    kept_keys: int = KEPT_STEPS
    """How many of those are remembered beyond the retry window."""
    unwritten: tuple[bytes, bytes, bytes] = (b"", b"", b"")
    """The key, fingerprint and answer of the latest step that was answered without a write."""
    idle_confirmed: bool = False
    gone: str = ""
    """Why the instance no longer holds it."""

    # These fields belong to the executor while a step runs.
    state: Any = None
    checkpoint: bytes | None = None
    log: Log = field(default_factory=Log)


class Pending(Entry, kw_only=True):
    """A step at an instance, from its arrival until it is committed."""

    held: Held
    step: Step
    router: Router | None = None
    """Whom to answer. It is None for a replay, and once the step has been answered."""
    logged: Logged | None = None
    """The record that it replays."""
    starts: bool = False
    start_count: int = 0
    """Its sequence's `starts_taken` when it began."""
    number: int = 0
    doubted_since: float | None = None
    """When an earlier run first called another sequence."""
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


class Job(msgspec.Struct):
    """The model's next turn: the sequences to tell it that it has lost, and then a batch."""

    endings: list[Held]
    steps: list[Pending]


class Executor:
    """Prepares the state of each step in a job, and turns the step's results into its answer and its record."""

    def __init__(self, stepper: Stepper, policy: RecoveryPolicy) -> None:
        self._stepper = stepper
        self._policy = policy

    def prepare(self, job: Job) -> list[Pending]:
        """Returns the steps that can run. The others are marked as lost."""
        for held in job.endings:
            self._end(held, held.gone)
        for pending in job.steps:
            held = pending.held
            if pending.starts:
                self._end(held, "restarted")
                held.checkpoint = None
                if not pending.logged:
                    held.log = Log()
            if held.state is None:
                held.state, held.checkpoint = self._stepper.begin(held.sequence_id, held.checkpoint), None
                pending.lost = held.state is None
        return [pending for pending in job.steps if not pending.lost]

    def refuse(self, pending: Pending, failure: Failure) -> None:
        """Concludes a step that the model never saw."""
        pending.failure, pending.lost = failure, bool(pending.logged)
        pending.tainted = pending.starts  # The model has already let go of the earlier state.

    def discard(self, pending: Pending, failure: Failure | None, *, tainted: bool) -> None:
        """Concludes a step that has run but commits nothing. Without a failure, it runs again alone."""
        pending.failure, pending.void = failure, failure is None
        pending.lost = bool(pending.logged) and pending.alone
        pending.tainted = tainted or pending.starts or bool(pending.logged)

    def conclude(
        self, pending: Pending, results: Sequence[Result], compute_s: float, cut: Failure | None = None
    ) -> None:
        """`cut` is what a repeat gets if `results` are not all that the step would have given."""
        held, step = pending.held, pending.step
        held.log.compute_s += compute_s
        if pending.logged:
            pending.lost = not agree(pending.logged.witness, results)
            return
        held.is_failing = isinstance(results[-1], Failure)
        pending.answer = encode_results([cut] if cut else results)
        pending.final = pending.answer if len(results) == 1 and not cut else encode_results(results[-1:])
        pending.replayable &= not cut
        if not step.end and not held.gone:
            logged = (lambda: Logged(step.request, step.layout, witness_of(results))) if pending.replayable else None
            save = partial(self._stepper.save, held.sequence_id, held.state)
            pending.record, pending.truncate = held.log.record(self._policy, logged, save)
        pending.recoverable = held.log.recoverable

    def _end(self, held: Held, reason: str) -> None:
        if held.state is not None:
            held.state = None
            self._stepper.end(held.sequence_id, reason)
