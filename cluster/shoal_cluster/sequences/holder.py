"""An instance's side of sequences: which ones it holds, how many steps each has run, and the latest result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from shoal_cluster.core.request import Failure, SequenceId
from shoal_cluster.scheduling.messages import Timing
from shoal_cluster.sequences.messages import Adopt, Advance, Advanced, Forget, Outcome, Work

State = TypeVar("State")


class Stepped(NamedTuple):
    """The result of running one step."""

    answer: bytes
    succeeded: bool
    saved: bytes | None
    """The new state, or None if it cannot be restored on another instance."""


class Stepper(Protocol[State]):
    """The interface through which a `Holder` runs a model. A state is an object that `step` changes in place."""

    def begin(self, sequence_id: SequenceId, saved: bytes | None) -> State | None:
        """Returns a new or restored state, or None if the saved state cannot be restored."""

    def step(self, batch: Sequence[tuple[Work, State]]) -> tuple[Sequence[Stepped | Failure], Timing]:
        """Runs a batch. A step that was refused without running has a Failure as its result."""

    def end(self, sequence_id: SequenceId, reason: str) -> None: ...


@dataclass(slots=True)
class _Held(Generic[State]):
    """A sequence's state on this instance, with the number and outcome of its latest step."""

    sequence_id: SequenceId
    state: State
    number: int
    last: Outcome | None = None


class Holder(Generic[State]):
    """Keeps an instance's sequences, and runs the steps that the home of the latest epoch sends."""

    def __init__(self, stepper: Stepper[State]) -> None:
        self._stepper = stepper
        self._epoch = 0
        self._held: dict[bytes, _Held[State]] = {}
        self._live: dict[SequenceId, bytes] = {}
        """The run that each correlation ID currently refers to in the model."""

    def handle(self, message: Adopt | Advance | Forget) -> Advanced | None:
        if message.epoch < self._epoch:
            return None
        self._epoch = message.epoch
        if isinstance(message, Advance):
            return self._advance(message.work)
        if isinstance(message, Forget):
            self._forget(message.run, message.reason)
        else:
            for run in sorted(self._held.keys() - set(message.runs)):
                self._forget(run, "moved")
        return None

    def _advance(self, batch: list[Work]) -> Advanced:
        outcomes: list[Outcome | Failure | None] = [None] * len(batch)
        todo = []
        for index, work in enumerate(batch):
            held = self._held.get(work.run)
            if held and held.last and held.number == work.number and _must_reuse(held.last, work):
                outcomes[index] = held.last
            elif held := self._prepare(work, held):
                todo.append((index, work, held))
        results, timing = self._stepper.step([(work, held.state) for _, work, held in todo]) if todo else ([], Timing())
        for (index, work, held), result in zip(todo, results, strict=True):
            if isinstance(result, Failure):
                outcomes[index] = result
                continue
            held.number = work.number
            outcomes[index] = held.last = Outcome(work.key, work.fingerprint, work.end, *result)
            if work.end:
                self._tell_model(work.run, held.sequence_id, "ended")
        return Advanced(outcomes, timing)

    def _prepare(self, work: Work, held: _Held[State] | None) -> _Held[State] | None:
        if work.state is None and work.number > 1:
            follows = held and held.number == work.number - 1 and self._live.get(work.sequence_id) == work.run
            return held if follows else None
        # The home's Forget for an earlier run under this ID may still be waiting for its commit.
        if (earlier := self._live.get(work.sequence_id, work.run)) != work.run:
            self._tell_model(earlier, work.sequence_id, "restarted")
        if (state := self._stepper.begin(work.sequence_id, work.state)) is None:
            return None
        self._live[work.sequence_id] = work.run
        held = self._held[work.run] = _Held(work.sequence_id, state, work.number - 1)
        return held

    def _forget(self, run: bytes, reason: str) -> None:
        if held := self._held.pop(run, None):
            self._tell_model(run, held.sequence_id, reason)

    def _tell_model(self, run: bytes, sequence_id: SequenceId, reason: str) -> None:
        if self._live.get(sequence_id) == run:
            del self._live[sequence_id]
            self._stepper.end(sequence_id, reason)


def _must_reuse(last: Outcome, work: Work) -> bool:
    """Returns whether the uncommitted outcome of a step that ran here must be reused instead of running `work`.

    It must be if `work` is the same step. It must also be if the model keeps its own state, because that state already
    includes the step and cannot be rolled back.
    """
    return (last.key, last.fingerprint) == (work.key, work.fingerprint) or (last.state is None and work.number > 1)
