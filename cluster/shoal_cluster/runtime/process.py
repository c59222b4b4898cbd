"""What every Shoal actor does first, and how it keeps hold of its background tasks."""

import asyncio
import ctypes
import gc
import logging
import os
import platform
from collections.abc import Coroutine
from typing import Any

from shoal_cluster.core.live_settings import LogSettings
from shoal_cluster.core.logs import apply_log_settings, start_logging

REAL_HOME_VARIABLE = "SHOAL_REAL_HOME"
YOUNG_OBJECTS = 50_000  # At Python's 700, each collection walks the requests in flight and frees nothing.
_COLLECT_EVERY_S = 10
_MALLOC_OPTIONS = {-1: 128 * 2**20, -2: 64 * 2**20, -3: 32 * 2**20}  # M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

_log = logging.getLogger(__name__)
_tasks: set[asyncio.Task[Any]] = set()


def prepare_process(role: str, logs: LogSettings) -> None:
    # An embedded Ray runs with a HOME of its own. Models expect the user's, for caches and credentials.
    if home := os.environ.get(REAL_HOME_VARIABLE):
        os.environ["HOME"] = home
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    _keep_freed_memory()
    start_logging(role)
    apply_log_settings(logs)


def collect_garbage_by_the_clock() -> None:
    """For a process that has started up, and runs no model's code.

    Few objects can hold large tensors, as those of a broken stream do, so counting objects is not enough.
    """
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)

    def collect() -> None:
        gc.collect()
        if _GLIBC:  # Small, lasting objects between large tensors would otherwise keep ever more free pages.
            _GLIBC.malloc_trim(0)
        asyncio.get_running_loop().call_later(_COLLECT_EVERY_S, collect)

    collect()


def _keep_freed_memory() -> None:
    """glibc would return each large tensor's pages to the kernel, and faulting them in again costs more than a copy."""
    if _GLIBC:
        for option, value in _MALLOC_OPTIONS.items():
            _GLIBC.mallopt(option, value)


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
