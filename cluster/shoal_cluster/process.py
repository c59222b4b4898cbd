"""What every Shoal actor does first, and how it keeps hold of its background tasks."""

import asyncio
import logging
import os
from collections.abc import Coroutine
from typing import Any

REAL_HOME_VARIABLE = "SHOAL_REAL_HOME"

_log = logging.getLogger(__name__)
_tasks: set[asyncio.Task[Any]] = set()


def prepare_process() -> None:
    # An embedded Ray runs with a HOME of its own. Models expect the user's, for caches and credentials.
    if home := os.environ.get(REAL_HOME_VARIABLE):
        os.environ["HOME"] = home
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    for name in ("shoal", "shoal_cluster"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)


def spawn(work: Coroutine[Any, Any, object]) -> asyncio.Task[Any]:
    """Starts a task that is not collected while it runs, and whose failure is logged."""
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[Any]) -> None:
    _tasks.discard(task)
    if not task.cancelled() and (error := task.exception()):
        _log.error("%s failed", task.get_coro(), exc_info=error)


class Signal:
    """Wakes everyone who waits, each time."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def fire(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                await self._event.wait()
        except TimeoutError:
            pass
