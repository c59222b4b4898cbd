"""The one thread on which a model is loaded and run, so that the event loop stays free to answer."""

import asyncio
import concurrent.futures
import faulthandler
import logging
import os
import queue
import signal
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_log = logging.getLogger(__name__)


class ModelThread:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._limit_s = 0.0
        self.submit = self._jobs.put
        threading.Thread(target=self._work, name="model", daemon=True).start()

    def limit_jobs(self, seconds: float) -> None:
        """From now on a job that takes longer kills the process, after printing where it was.

        The kernel's alarm does it, because a hung model may hold the interpreter's lock.
        """
        faulthandler.register(signal.SIGALRM, chain=True)
        self._limit_s = seconds

    async def call(self, job: Callable[[], T]) -> T:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

        self.submit(run)
        return await asyncio.wrap_future(future)

    def _work(self) -> None:
        while True:
            job = self._jobs.get()
            signal.setitimer(signal.ITIMER_REAL, self._limit_s)
            try:
                job()
            except BaseException:
                # Someone waits for this job's answer. Dying is what makes them try elsewhere.
                _log.exception("the instance cannot go on")
                os._exit(1)
            signal.setitimer(signal.ITIMER_REAL, 0)
            del job
