"""Runs a scheduler, which does no I/O and reads no clock, from the event loop."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic


class Ticker:
    """Calls `advance(now)` once after any number of `wake` calls, and again at the time that `advance` returns."""

    def __init__(self, advance: Callable[[float], float]) -> None:
        self._advance = advance
        self._loop = asyncio.get_running_loop()
        self._woken = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    def wake(self) -> None:
        if not self._woken:
            self._woken = True
            self._loop.call_soon(self._run)

    def stop(self) -> None:
        self._advance = lambda now: math.inf
        if self._timer:
            self._timer.cancel()

    def wake_by(self, due: float) -> None:
        """Makes sure that `advance` is called no later than `due`."""
        # A timer that is due too early is left to fire for nothing, which is cheaper than moving it for each batch.
        if due < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer_due, self._timer = due, self._loop.call_later(due - monotonic(), self._on_timer)

    def _run(self) -> None:
        self._woken = False
        self.wake_by(self._advance(monotonic()))

    def _on_timer(self) -> None:
        self._timer_due, self._timer = math.inf, None
        self._run()
