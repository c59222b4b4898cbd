"""The one thread on which a model is loaded and run.

While the model is idle, this thread also waits on the instance's sockets, so that a request runs on the thread that
read it. While a job takes long, the event loop reads them instead, so that pings are answered, cancellations arrive and
the next batch is staged.
"""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import logging
import os
import selectors
import signal
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import TypeVar

from shoal_cluster.instance import main_thread

T = TypeVar("T")

_SLOW_JOB_S = 0.002  # If recent jobs took this long, the loop reads from the start of the next.
_CHECK_S = 0.025  # A job that is unexpectedly slow is noticed within two of these.
_IDLE_CHECKS = 8

_log = logging.getLogger(__name__)
TIME_LIMIT_SIGNAL = signal.SIGRTMAX - 1
"""It has no meaning to other code, so SIGALRM and the interval timers are left to the model."""

_SIGEV_THREAD_ID = 4
_EVENT = struct.Struct("Piii44x")  # struct sigevent
_TIMES = struct.Struct("llll")  # struct itimerspec


class _Watchdog:
    """Has the kernel end the process when a job takes too long, because a model that hangs may hold the GIL.

    Its POSIX timer signals the thread that made it, so that the stack which is recorded is that thread's.
    """

    def __init__(self) -> None:
        library = ctypes.PyDLL("librt.so.1", use_errno=True)
        self._timer = ctypes.c_void_p()
        self._set = partial(ctypes.PyDLL("librt.so.1").timer_settime, self._timer, 0)
        self.arm = self.disarm = partial(self._set, _TIMES.pack(0, 0, 0, 0), None)
        event = _EVENT.pack(0, TIME_LIMIT_SIGNAL, _SIGEV_THREAD_ID, threading.get_native_id())
        if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.delete = partial(library.timer_delete, self._timer)

    def set_limit(self, seconds: float) -> None:
        self.arm = partial(self._set, _TIMES.pack(0, 0, int(seconds), int(seconds % 1 * 1e9)), None)


class ModelThread:
    """Runs jobs one at a time, and reads the instance's sockets between them."""

    def __init__(self, *, is_shared: bool = False) -> None:
        """With `is_shared`, its process goes on without it after `stop`."""
        self._loop = asyncio.get_running_loop()
        self._has_stopped = False
        self._jobs: deque[Callable[[], None]] = deque()
        self._sockets = selectors.DefaultSelector()
        self._reading = threading.Lock()  # The thread that holds it is the one that reads the sockets.
        self._waiting = self._checking = self._loop_reads = False
        self._running = 0
        """The number of the job that is running, or 0 between jobs."""
        self._started = 0
        self._wakeups, self._wake = socket.socketpair()
        self._wake.setblocking(False)
        self.add_reader(self._wakeups.fileno(), lambda: self._wakeups.recv(4096))
        main_thread.start(self._work, for_good=not is_shared)

    def submit(self, job: Callable[[], None]) -> None:
        """Queues a job, from any thread. If the job raises, the process ends."""
        self._jobs.append(job)
        if self._waiting:
            self._waiting = False
            with contextlib.suppress(OSError):  # It may have stopped since.
                self._wake.send(b"\0")

    async def stop(self) -> None:
        """Ends the thread after the jobs that are queued. Its other sockets must have been closed."""

        def last_job() -> None:
            self._has_stopped = True

        await self.call(last_job)
        if self._loop_reads:
            self._loop.remove_reader(self._sockets.fileno())
        self._loop_reads = True  # Nothing starts to read any more.
        for resource in (self._sockets, self._wakeups, self._wake):
            resource.close()
        self._jobs.clear()

    def submit_later(self, delay_s: float, job: Callable[[], None]) -> None:
        self._loop.call_soon_threadsafe(self._loop.call_later, delay_s, self.submit, job)

    async def call(self, job: Callable[[], T]) -> T:
        """Runs a job, and returns its result or raises its error."""
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

        self.submit(run)
        return await asyncio.wrap_future(future)

    def limit_jobs(self, seconds: float) -> None:
        """Makes any later job that takes longer kill the process."""
        self.submit(lambda: self._watchdog.set_limit(seconds))

    @contextlib.contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Gives a part of a job that has no time limit one of its own."""
        self._watchdog.set_limit(seconds)
        self._watchdog.arm()
        try:
            yield
        finally:
            self._watchdog.set_limit(0)
            self._watchdog.disarm()

    def restart_clock(self) -> None:
        """Gives the running job its whole time limit again."""
        self._watchdog.arm()

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Lets a job wait for something without using up its time limit."""
        self._watchdog.disarm()
        try:
            yield
        finally:
            self._watchdog.arm()

    def read_meanwhile(self) -> None:
        """Has the loop read the sockets from now on, for a job that is about to wait for a message."""
        self._loop.call_soon_threadsafe(self._start_reading_on_loop)

    def add_reader(self, fd: int, callback: Callable[[], object]) -> None:
        self._sockets.register(fd, selectors.EVENT_READ, callback)

    def remove_reader(self, fd: int) -> None:
        self._sockets.unregister(fd)

    def _work(self) -> None:
        typical_s = 0.0
        try:
            self._watchdog = _Watchdog()
            while not self._has_stopped:
                with self._reading:
                    self._waiting = True
                    ready = self._sockets.select(0 if self._jobs else None)
                    self._waiting = False
                    for key, _ in ready:
                        key.data()
                if self._jobs:
                    typical_s += (self._run_next_job(expect_slow=typical_s > _SLOW_JOB_S) - typical_s) / 4
            self._watchdog.delete()
        except BaseException:
            # Someone waits for the job's answer, and only the death of this process makes them try elsewhere.
            _log.exception("the instance cannot go on")
            os._exit(1)

    def _run_next_job(self, *, expect_slow: bool) -> float:
        """Returns how long the job took."""
        self._running = self._started = self._started + 1
        if expect_slow and not self._loop_reads:
            self.read_meanwhile()
        if not self._checking:
            self._checking = True
            self._loop.call_soon_threadsafe(self._check, 0, 0)
        began = monotonic()
        self._watchdog.arm()
        self._jobs.popleft()()
        self._watchdog.disarm()
        self._running = 0
        return monotonic() - began

    def _check(self, started: int, idle_checks: int) -> None:
        """Runs on the loop while jobs keep coming, and takes over the sockets if one job lasts from check to check."""
        if started == self._running != 0:
            self._start_reading_on_loop()
        idle_checks = idle_checks + 1 if started == self._started and not self._running else 0
        if idle_checks >= _IDLE_CHECKS:
            self._checking = False
            if not self._running:  # Otherwise a job has started just now, and may have seen the flag still set.
                return
            self._checking = True
        self._loop.call_later(_CHECK_S, self._check, self._started, idle_checks)

    def _start_reading_on_loop(self) -> None:
        if not self._loop_reads:
            self._loop_reads = True
            self._loop.add_reader(self._sockets.fileno(), self._read_on_loop)

    def _read_on_loop(self) -> None:
        if self._running and self._reading.acquire(blocking=False):
            try:
                for key, _ in self._sockets.select(0):
                    key.data()
            finally:
                self._reading.release()
        else:
            self._loop_reads = False
            self._loop.remove_reader(self._sockets.fileno())
