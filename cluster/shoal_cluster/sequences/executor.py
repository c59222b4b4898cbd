"""Runs a batch of steps on the model, and works out what to commit for each. It is used only on the model's thread."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import msgspec

from shoal_cluster.core.request import Failure, Result, SequenceId
from shoal_cluster.sequences.held import Held, Pending
from shoal_cluster.sequences.recovery import Log, Logged, RecoveryPolicy, agree, witness_of
from shoal_cluster.sequences.stored import encode_results


class Stepper(Protocol):
    """The model, as far as its state goes. A state is an object that running a step changes in place."""

    def begin(self, sequence_id: SequenceId, saved: bytes | None) -> Any:
        """Returns a new or restored state, or None if the saved state cannot be restored."""

    def save(self, sequence_id: SequenceId, state: Any) -> bytes | None: ...

    def end(self, sequence_id: SequenceId, reason: str) -> None: ...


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
                held.checkpoint, held.has_diverged = None, False
                if not pending.logged:
                    held.log = Log()
            if held.state is None:
                held.state, held.checkpoint = self._stepper.begin(held.sequence_id, held.checkpoint), None
            pending.lost = held.state is None or held.has_diverged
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
        if held.has_diverged:
            pending.lost = True
            return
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
