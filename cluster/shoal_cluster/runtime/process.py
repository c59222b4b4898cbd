"""The setup that every Shoal actor runs first, and helpers for its background tasks."""

import asyncio
import ctypes
import gc
import logging
import os
import platform
import resource
from collections.abc import Coroutine
from typing import Any

from shoal_cluster.core.live_settings import LogSettings
from shoal_cluster.core.logs import apply_log_settings, start_logging

REAL_HOME_VARIABLE = "SHOAL_REAL_HOME"
YOUNG_OBJECTS = 50_000  # At Python's default of 700, collections scan the requests in flight and free nothing.
_COLLECT_EVERY_S = 10
# These stop glibc from returning each freed tensor's pages, as faulting them in again costs more than a copy.
_MALLOC_OPTIONS = {-1: 128 * 2**20, -2: 64 * 2**20, -3: 32 * 2**20}  # M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD
_SHARED_MALLOC_OPTIONS = {-1: 2**20, -2: 2**17, -3: 2**20}  # A model that goes to sleep must give its memory back.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

_log = logging.getLogger(__name__)
_tasks: set[asyncio.Task[Any]] = set()


def prepare_process(role: str, logs: LogSettings, *, is_shared: bool = False) -> None:
    # An embedded Ray runs with a HOME of its own. Models expect the user's, for caches and credentials.
    if home := os.environ.get(REAL_HOME_VARIABLE):
        os.environ["HOME"] = home
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    _tune_malloc(_SHARED_MALLOC_OPTIONS if is_shared else _MALLOC_OPTIONS)
    # A thousand models need a descriptor or several each.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    start_logging(role)
    apply_log_settings(logs)


def start_periodic_gc() -> None:
    """Collects garbage on a timer. Call it after startup, in a process that runs no model's code.

    Python triggers a collection by counting objects, but a few objects, such as those of a broken stream, can hold
    large tensors.
    """
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)

    def collect() -> None:
        gc.collect()
        return_freed_memory()
        asyncio.get_running_loop().call_later(_COLLECT_EVERY_S, collect)

    collect()


def return_freed_memory() -> None:
    """Without this, small long-lived objects between freed tensors keep the heap growing."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def _tune_malloc(options: dict[int, int]) -> None:
    if _GLIBC:
        for option, value in options.items():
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
    """A reusable event that wakes all of its current waiters each time it fires."""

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
