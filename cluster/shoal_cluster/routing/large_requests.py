"""Runs a request that has more rows than a batch as several, and joins their responses in order.

Its parts stay with one revision and below the journal, so the whole has one key, one stored answer and one version.
"""

from collections.abc import Callable
from functools import partial

import msgspec

from shoal_cluster.core.errors import Applied, Code, InvalidRequest
from shoal_cluster.core.reply import CallbackReply, Reply
from shoal_cluster.core.request import Failure, Request, Response, Result, derive_key
from shoal_cluster.core.rows import RowCursor, join_responses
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
    answers: dict[int, tuple[int, Response]] = msgspec.field(default_factory=dict)
    hides_failure: bool = False

    def advance(self) -> None:
        """Parts that could reach a sequence run one at a time, so that they step it in order."""
        while (
            self.cursor.remaining
            and not self.reply.done
            and len(self.running) < (1 if self.reach() else self.at_once())
        ):
            if self.hides_failure and Reach.STEPS in self.reach():
                self._fail(Failure.unknown("the model went on after a failed call, so the later rows were not run"))
                return
            index, rows = len(self.running) + len(self.answers), min(self.part_rows, self.cursor.remaining)
            reply = CallbackReply(partial(self._receive, index, rows), sender=self.reply.sender, outer=self.reply)
            self.running[index] = reply
            try:
                self.submit(self._part(index, rows), reply)
            except InvalidRequest as error:
                reply.send(Failure.of(error))
            except ValueError as error:
                reply.send(Failure(Code.INVALID_ARGUMENT, f"an input's strings are malformed: {error}"))

    def cancel(self) -> None:
        while self.running:
            self.running.popitem()[1].cancel()
        self.finished(self)

    def _part(self, index: int, rows: int) -> Request:
        """The first keeps the key, so that a repeat under another `max_batch_size` cannot step a sequence anew."""
        part = msgspec.structs.replace(self.request, inputs=self.cursor.take(rows), may_split=False)
        if index:
            part.trace = None
            derive_key(part, self.model, self.request, "rows", index)
        return part

    def _receive(self, index: int, rows: int, result: Result) -> None:
        del self.running[index]
        self.effects.add(result, was_step=True)
        if isinstance(result, Failure):
            self._fail(result)
            return
        self.answers[index] = rows, result
        self.hides_failure |= result.hides_failure
        if self.running or self.cursor.remaining:
            self.advance()
        elif whole := join_responses([answer for _, answer in sorted(self.answers.items())]):
            self.finished(self)
            self.reply.send(whole)
        else:
            problem = f"the outputs of model {self.model!r} differ in shape from batch to batch, and cannot be joined"
            self._fail(Failure(Code.INVALID_ARGUMENT, f"{problem}; send at most {self.part_rows} rows"))

    def _fail(self, failure: Failure) -> None:
        self.effects.missed |= bool(self.cursor.remaining)
        is_open = self.running and Reach.CALLS in self.reach()
        applied = Applied.UNKNOWN if is_open else self.effects.applied
        self.cancel()
        self.reply.send(self.effects.explain(failure, applied) if applied else failure)
