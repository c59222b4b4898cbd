"""Runs a model's coroutines on one event loop, in a thread of its own."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Awaitable
from typing import Any


class ModelLoop:
    """The thread starts with the first coroutine, as most models have none."""

    @functools.cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="model-async", daemon=True).start()
        return loop

    def call(self, method: Any, *arguments: object) -> Any:
        """Calls a method that may be plain or async, and returns its result."""
        result = method(*arguments)
        if not inspect.isawaitable(result):
            return result
        return asyncio.run_coroutine_threadsafe(_awaited(result), self.loop).result()


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
