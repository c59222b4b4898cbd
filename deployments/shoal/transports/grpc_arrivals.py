"""Bounds the memory of unary gRPC messages that are still arriving.

grpcio tells neither a message's size nor how much of it has come. So a connection may send only a few messages at a
time, and the total is judged by how much the process has grown.
"""

import asyncio
import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable
from time import monotonic
from typing import Protocol

import psutil

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure
from shoal_cluster.runtime.process import return_freed_memory

_READS_PER_CONNECTION = 4
_CHECK_S = 0.01
_OVERTAKE_AFTER_S = 0.2
_CALM_S = 2
_SPARED = 2
_TOO_MUCH = "too much is arriving at once; retry, or raise --max-queue-bytes"


class ArrivingCall(Protocol):
    """A call whose message has not been read."""

    @property
    def sender(self) -> Hashable: ...

    def abort(self, failure: Failure) -> None: ...


class Arrivals:
    """Decides when each call's message is read, and which calls are refused when memory runs short."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._reading: dict[ArrivingCall, float] = {}
        """When each read began, oldest first."""
        self._reads: dict[Hashable, int] = {}
        self._waiting: dict[Hashable, deque[tuple[ArrivingCall, Callable[[], None]]]] = {}
        self._checking = False
        self._checked_at = self._slow_at = -math.inf
        self._baseline_bytes = 0
        self._process = psutil.Process()

    def admit(self, call: ArrivingCall, read: Callable[[], None]) -> None:
        """Calls `read` now or later. `leave` is due once the message has come, or the call has ended."""
        if (reads := self._reads.get(call.sender, 0)) < _READS_PER_CONNECTION:
            self._reads[call.sender], self._reading[call] = reads + 1, monotonic()
            read()
        else:
            self._waiting.setdefault(call.sender, deque()).append((call, read))
        if not self._checking:
            self._checking = True
            asyncio.get_running_loop().call_later(_CHECK_S, self._keep_checking)

    def leave(self, call: ArrivingCall) -> None:
        sender = call.sender
        if self._reading.pop(call, None) is None:
            if waiting := self._waiting.pop(sender, None):
                others = deque(entry for entry in waiting if entry[0] is not call)
                self._waiting |= {sender: others} if others else {}
            return
        if reads := self._reads.pop(sender) - 1:
            self._reads[sender] = reads
        if reads < _READS_PER_CONNECTION and sender in self._waiting:
            self._read_next(sender)
        if monotonic() > self._checked_at + _CHECK_S:  # Copying large messages out can keep the timer waiting.
            self._check()

    def _read_next(self, sender: Hashable) -> None:
        call, read = self._waiting[sender].popleft()
        if not self._waiting[sender]:
            del self._waiting[sender]
        self._reads[sender], self._reading[call] = self._reads.get(sender, 0) + 1, monotonic()
        read()

    def _keep_checking(self) -> None:
        self._check()
        self._checking = bool(self._reading)
        if self._checking:
            asyncio.get_running_loop().call_later(_CHECK_S, self._keep_checking)

    def _check(self) -> None:
        self._checked_at = now = monotonic()
        slow = list(itertools.takewhile(lambda call: self._reading[call] < now - _CHECK_S, self._reading))
        if not slow:
            return
        if now > self._slow_at + _CALM_S:
            return_freed_memory()
            self._baseline_bytes += self._grown_bytes()
        self._slow_at, grown_bytes = now, self._grown_bytes()
        if grown_bytes > self._limit_bytes and (len(slow) > _SPARED or self._waiting):
            return_freed_memory()
            if self._grown_bytes() > self._limit_bytes:
                self._shed(slow[_SPARED:])
        elif self._reading[slow[0]] < now - _OVERTAKE_AFTER_S and grown_bytes < self._limit_bytes // 4:
            for sender in list(self._waiting):  # A proxy's connection may carry some clients that are only slow.
                self._read_next(sender)

    def _grown_bytes(self) -> int:
        return int(self._process.memory_info().rss) - self._baseline_bytes

    def _shed(self, slow: list[ArrivingCall]) -> None:
        """Refuses slow messages, and the later half of the longest line of those that wait."""
        waiting = [call for call, _ in max(self._waiting.values(), key=len, default=deque())]
        self._checked_at = math.inf  # Each refusal comes back through `leave`.
        for call in [*reversed(waiting[len(waiting) // 2 :]), *slow]:
            call.abort(Failure(Code.UNAVAILABLE, _TOO_MUCH))
        self._checked_at = monotonic()
