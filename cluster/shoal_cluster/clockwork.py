"""Drives an object without I/O from the event loop."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic


class Clockwork:
    """Calls `advance(now)` once after any number of pokes, and again at the time that it returns."""

    def __init__(self, advance: Callable[[float], float]) -> None:
        self._advance = advance
        self._loop = asyncio.get_running_loop()
        self._poked = False
        self._timer: asyncio.TimerHandle | None = None
        self._wake = math.inf

    def poke(self) -> None:
        if not self._poked:
            self._poked = True
            self._loop.call_soon(self._run)

    def stop(self) -> None:
        self._advance = lambda now: math.inf

    def _run(self) -> None:
        self._poked = False
        # A timer that is early is left to fire for nothing, which is cheaper than moving it for each batch.
        if (wake := self._advance(monotonic())) < self._wake:
            if self._timer:
                self._timer.cancel()
            self._wake, self._timer = wake, self._loop.call_later(wake - monotonic(), self._ring)

    def _ring(self) -> None:
        self._wake, self._timer = math.inf, None
        self._run()
