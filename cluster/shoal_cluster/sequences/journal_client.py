"""Gathers one model's journal operations into batches, and sends them again when the connection breaks."""

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure
from shoal_cluster.core.settings import Settings
from shoal_cluster.sequences.journal import MAX_BATCH_BYTES, Batch, Operation, Results, trimmed

Send: TypeAlias = Callable[[Any], None]
Done: TypeAlias = Callable[[Any, float], None]
"""Takes an operation's result, or a Failure, and the time. An operation that failed may still take effect."""


def patience_s(settings: Settings) -> float:
    """Returns how long to wait for a peer. It is well below the retry window, so that a resend finds its key."""
    return min(settings.instance_wait_secs, settings.retry_window_secs / 2)


def limits_of(settings: Settings) -> tuple[int, int]:
    """Returns the `window_ms` and `max_bytes` of a batch."""
    return math.ceil(settings.retry_window_secs * 1e3), settings.retry_bytes


class JournalClient:
    """One model's operations on the journal, which are applied and answered in the order of the calls."""

    def __init__(self, model: str, settings: Settings) -> None:
        self._model = model
        self._limits = limits_of(settings)
        self._patience_s = patience_s(settings)
        self._numbers = itertools.count()
        self._operations: list[Operation] = []
        self._callbacks: list[Done] = []
        self._unanswered: dict[int, tuple[Batch, list[Done], float]] = {}
        self._send: Send | None = None
        self.wake: Callable[[], None] = lambda: None
        """Called when an operation waits for `advance`."""
        self.full = False
        """Whether the model had no room for another key at the latest answer."""
        self.crowded = False
        """Whether the journal was nearly full at the latest answer."""
        self.trouble = ""
        """Why the journal cannot be reached, if that is known."""
        self.progressed_at = -math.inf
        """When a large batch was last seen to move. The wait for every answer starts again then."""

    def call(self, operation: Operation, done: Done = lambda result, now: None) -> None:
        self._operations.append(operation)
        self._callbacks.append(done)
        self.wake()

    def connected(self, send: Send | None) -> None:
        """Takes a new connection, or None when the last one has broken."""
        self._send = send
        if send:
            for batch, _, _ in self._unanswered.values():
                send(batch)

    def receive(self, message: Results, now: float) -> None:
        if message.error:
            self._fail(message.number, message.error, now)
        elif entry := self._unanswered.pop(message.number, None):
            self.full, self.crowded = message.full, message.crowded
            for done, result in zip(entry[1], message.results, strict=True):
                done(result, now)

    def advance(self, now: float) -> float:
        """Sends the operations that have gathered. Call it after everything else that happens at this time."""
        while self._unanswered and now >= self._next_deadline():
            self._fail(next(iter(self._unanswered)), f"cannot be reached: {self.trouble or 'it does not answer'}", now)
        if self._operations:
            batch = trimmed(Batch(self._model, next(self._numbers), *self._limits, self._operations), MAX_BATCH_BYTES)
            self._unanswered[batch.number] = (batch, self._callbacks, now)
            self._operations, self._callbacks = [], []
            if self._send:
                self._send(batch)
        return self._next_deadline() if self._unanswered else math.inf

    def _next_deadline(self) -> float:
        sent_at = next(iter(self._unanswered.values()))[2]
        return max(sent_at, self.progressed_at) + self._patience_s

    def _fail(self, number: int, problem: str, now: float) -> None:
        if entry := self._unanswered.pop(number, None):
            failure = Failure(Code.UNAVAILABLE, f"the journal of sequences and retries {problem}")
            for done in entry[1]:
                done(failure, now)
