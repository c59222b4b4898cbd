"""Runs the controller's background work, which no exception may end."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from shoal_cluster.core.errors import ShoalError

_LONGEST_SLEEP_S = 1
_log = logging.getLogger(__name__)


class Attempts:
    """Runs one kind of work again and again, and logs its failures. One that only repeats the last is not logged."""

    def __init__(self, description: str, work: Callable[[], Awaitable[object]]) -> None:
        self._description = description
        self._work = work
        self._last_failure = ""

    async def run(self) -> bool:
        """Returns whether the work succeeded. Only the cancellation of the calling task is passed on."""
        try:
            await self._work()
        except BaseException as error:  # A library may raise SystemExit, or a CancelledError of its own.
            if isinstance(error, GeneratorExit) or ((task := asyncio.current_task()) and task.cancelling()):
                raise
            if repr(error) != self._last_failure:
                self._last_failure = repr(error)
                traceback = None if isinstance(error, ShoalError) else error
                _log.warning("%s failed, and will be tried again: %s", self._description, error, exc_info=traceback)
            return False
        self._last_failure = ""
        return True


async def repeat(description: str, work: Callable[[], Awaitable[object]], period_s: Callable[[], float]) -> None:
    """Does the work once in each period until it is cancelled. The period may change, and 0 suspends the work."""
    attempts, done_at = Attempts(description, work), time.monotonic()
    while True:
        remaining_s = done_at + period_s() - time.monotonic()
        if period_s() and remaining_s <= 0:
            await attempts.run()
            done_at = time.monotonic()
        else:
            await asyncio.sleep(min(remaining_s, _LONGEST_SLEEP_S) if period_s() else _LONGEST_SLEEP_S)
