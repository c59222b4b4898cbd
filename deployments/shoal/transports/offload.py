"""Runs heavy decoding and encoding in helper processes. A thread would not do, because parsers hold the GIL."""

import asyncio
import copyreg
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from shoal_cluster.core.errors import TooLarge, Unavailable

T = TypeVar("T")

HEAVY_BYTES = 256 * 1024
"""Work on less than this takes about 10 ms at most, and stays on the event loop."""

_HUGE_BYTES = 4 * 2**20

copyreg.pickle(memoryview, lambda view: (memoryview, (view.tobytes(),)))  # Tensors hold these.


class Helpers:
    """One helper process for huge jobs and one for the others, so that those never wait for a huge one."""

    def __init__(self) -> None:
        self.max_waiting_bytes = 512 * 2**20
        self._waiting_bytes = {False: 0, True: 0}
        self._pools: dict[bool, ProcessPoolExecutor] = {}

    async def decode(self, size_bytes: int, function: Callable[..., T], *arguments: Any) -> T:
        """Does what `run` does, but raises Unavailable if too much is waiting already."""
        waiting_bytes = self._waiting_bytes[size_bytes > _HUGE_BYTES]
        if size_bytes >= HEAVY_BYTES and waiting_bytes and waiting_bytes + size_bytes > self.max_waiting_bytes // 2:
            raise Unavailable("too much is waiting to be decoded; retry, send binary data, or raise --max-queue-bytes")
        return await self.run(size_bytes, function, *arguments)

    async def run(self, size_bytes: int, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function that works on `size_bytes` of data. It, its arguments and its result must pickle."""
        if size_bytes < HEAVY_BYTES:
            return function(*arguments)
        if (is_huge := size_bytes > _HUGE_BYTES) not in self._pools:
            self._pools[is_huge] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent)
        pool = self._pools[is_huge]
        self._waiting_bytes[is_huge] += size_bytes
        try:
            return await asyncio.wrap_future(pool.submit(function, *arguments))
        except (BrokenProcessPool, MemoryError):
            if self._pools.get(is_huge) is pool:
                self._pools.pop(is_huge).shutdown(wait=False)
            raise TooLarge("the process that converts large messages has died, probably for lack of memory") from None
        finally:
            self._waiting_bytes[is_huge] -= size_bytes


helpers = Helpers()


def _end_with_parent() -> None:
    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
