"""Runs a request that has more rows than a batch as several, and joins their responses in order.

Its parts stay with one revision and below the journal, so the whole has one key, one stored answer and one version.
"""

from collections.abc import Callable
from functools import partial

import msgspec

from shoal_cluster.core.errors import Code, InvalidRequest
from shoal_cluster.core.reply import CallbackReply, Lot, Reply
from shoal_cluster.core.request import Failure, Request, Response, Result, derive_key
from shoal_cluster.core.rows import RowCursor, join_responses
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.scheduling.effects import Effects, Reach
from shoal_cluster.scheduling.queue import Entry


class LargeRequest(Entry, kw_only=True):
    """Sends its parts only as earlier ones are answered, so that they fill neither the queue nor its levels."""

    model: str
    request: Request
    reply: Reply
    part_rows: int
    submit: Callable[[Request, Reply], object]
    """Validates and queues a part."""
    at_once: Callable[[], int]
    reach: Callable[[], Reach]
    finished: Callable[["LargeRequest"], object]
    cursor: RowCursor
    effects: Effects = msgspec.field(default_factory=Effects)
    running: dict[int, Reply] = msgspec.field(default_factory=dict)
    unanswered: dict[int, dict[str, Tensor]] = msgspec.field(default_factory=dict)
    """The inputs of each part that has been taken from the cursor and has no answer."""
    answers: dict[int, tuple[int, Response]] = msgspec.field(default_factory=dict)
    lot: Lot = msgspec.field(default_factory=Lot)
    """It keeps each step of an ensemble to one revision."""
    is_serial: bool = False
    """Whether a part may reach a sequence. Parts that run at once are barred, so that its steps come in order."""

    def advance(self) -> None:
        while not self.reply.done and (self.cursor.remaining or len(self.unanswered) > len(self.running)):
            self.is_serial |= bool(self.reach() & ~Reach.UNTRIED)
            is_alone = self.is_serial or Reach.UNTRIED in self.reach()
            if len(self.running) >= (1 if is_alone else self.at_once()):
                return
            try:
                self._send(self._next_index(), is_barred=not is_alone)
            except InvalidRequest as error:
                self._fail(Failure.of(error))

    def cancel(self) -> None:
        while self.running:
            self.running.popitem()[1].cancel()
        self.finished(self)

    def _next_index(self) -> int:
        if waiting := self.unanswered.keys() - self.running.keys():
            return min(waiting)
        index = len(self.unanswered) + len(self.answers)
        try:
            self.unanswered[index] = self.cursor.take(min(self.part_rows, self.cursor.remaining))
        except ValueError as error:
            raise InvalidRequest(f"an input's strings are malformed: {error}") from None
        return index

    def _send(self, index: int, *, is_barred: bool) -> None:
        part = msgspec.structs.replace(self.request, inputs=dict(self.unanswered[index]), may_split=False)
        part.barred |= is_barred
        if index:
            part.trace = None
            derive_key(part, self.model, self.request, "rows", index)
        receive = partial(self._receive, index, is_barred)
        self.running[index] = CallbackReply(receive, sender=self.reply.sender, outer=self.reply, lot=self.lot)
        self.submit(part, self.running[index])

    def _receive(self, index: int, was_barred: bool, result: Result) -> None:
        del self.running[index]
        if was_barred and isinstance(result, Failure) and result.voids:
            self.is_serial = True
            self.advance()
            return
        self.effects.add(result, was_step=True)
        if isinstance(result, Failure):
            self._fail(result)
            return
        self.answers[index] = next(iter(self.unanswered.pop(index).values())).shape[0], result
        if self.unanswered or self.cursor.remaining:
            self.advance()
        elif self.lot.is_mixed:
            problem = f"a step of model {self.model!r} changed in the middle of this request"
            remedy = "" if self.effects.applied else "; send it again, with a new key if it has one"
            self._fail(Failure(Code.UNAVAILABLE, problem + remedy))
        elif whole := join_responses([answer for _, answer in sorted(self.answers.items())]):
            self.finished(self)
            self.reply.send(whole)
        else:
            problem = f"the outputs of model {self.model!r} differ in shape from batch to batch, and cannot be joined"
            self._fail(Failure(Code.INVALID_ARGUMENT, f"{problem}; send at most {self.part_rows} rows"))

    def _fail(self, failure: Failure) -> None:
        self.effects.missed |= bool(self.cursor.remaining or len(self.unanswered) > 1)
        applied = self.effects.applied
        self.cancel()
        self.reply.send(self.effects.explain(failure, applied) if applied else failure)
