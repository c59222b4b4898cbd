"""Bounds the memory of the gRPC messages that are still arriving, by the windows that their calls are given.

A call holds what it has received and not yet handed on, and what its client may still send of the current message. A
message that is larger than one window gets more only while half of the limit is free, or if it is the one favoured
message, so that some message can always be finished. Past the whole limit, calls are refused.
"""

import asyncio
from collections import Counter
from collections.abc import Hashable
from typing import Protocol

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure

_CHECK_S = 1
_LEAST_PROGRESS_BYTES = 64 * 1024
_TOO_MUCH = Failure(Code.UNAVAILABLE, "too much is arriving at once; retry, or raise --max-queue-bytes")


class ArrivingCall(Protocol):
    """A call that holds a part of a message."""

    sender: Hashable
    arrived_bytes: int
    """How much of its current message has come."""

    def refuse(self, failure: Failure) -> None: ...

    def read_soon(self) -> None: ...


class Arrivals:
    """The arriving messages of one port."""

    def __init__(self, limit_bytes: int) -> None:
        self.used_bytes = 0
        self._limit_bytes = limit_bytes
        self._held: dict[Hashable, dict[ArrivingCall, int]] = {}
        self._by_sender: Counter[Hashable] = Counter()
        self._growing: dict[ArrivingCall, int] = {}
        """The calls that have been given more than one window, and how much each had at the latest check."""
        self._waiting: dict[ArrivingCall, None] = {}
        self._favoured: ArrivingCall | None = None
        self._is_checking = False

    @property
    def is_roomy(self) -> bool:
        return self.used_bytes < self._limit_bytes // 8

    def note(self, call: ArrivingCall, size_bytes: int) -> None:
        """Records what a call holds now. That may have this or another call refused."""
        held = self._held.setdefault(call.sender, {})
        change = size_bytes - held.get(call, 0)
        self.used_bytes += change
        self._by_sender[call.sender] += change
        held[call] = size_bytes
        if not size_bytes:
            del held[call]
        if not held:
            del self._held[call.sender], self._by_sender[call.sender]
        while change > 0 and self._is_over_limit():
            greedy = max(self._held, key=self._by_sender.__getitem__)
            next(reversed(self._held[greedy])).refuse(_TOO_MUCH)

    def may_grow(self, call: ArrivingCall, size_bytes: int) -> bool:
        """Says whether a call may ask for so much more. If not, it is told when to try again."""
        if self.used_bytes + size_bytes > self._limit_bytes // 2:
            self._favoured = self._favoured or call
            if self._favoured is not call:
                self._growing.pop(call, None)
                self._waiting[call] = None
                self._check_soon()
                return False
        self._growing.setdefault(call, -_LEAST_PROGRESS_BYTES)
        return True

    def leave(self, call: ArrivingCall) -> None:
        """Hears that a large message has come, or never will."""
        self._growing.pop(call, None)
        self._waiting.pop(call, None)
        if self._favoured is call:
            self._favoured = None
        self._wake_waiting()

    def _is_over_limit(self) -> bool:
        """One message is allowed at any size."""
        if self.used_bytes <= self._limit_bytes or (len(self._held) == 1 and len(*self._held.values()) == 1):
            return False
        favoured = self._favoured
        favoured_bytes = self._held.get(favoured.sender, {}).get(favoured, 0) if favoured else 0
        return self.used_bytes - favoured_bytes > self._limit_bytes

    def _wake_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for call in sorted(waiting, key=lambda call: self._by_sender[call.sender]):
            call.read_soon()

    def _check_soon(self) -> None:
        if not self._is_checking:
            self._is_checking = True
            asyncio.get_running_loop().call_later(_CHECK_S, self._refuse_stalled)

    def _refuse_stalled(self) -> None:
        """While others wait for room, a call that does not use its own loses it."""
        self._is_checking, before = False, self._growing
        self._growing = {call: call.arrived_bytes for call in before}
        if self._waiting:
            for call, had_bytes in before.items():
                if call.arrived_bytes < had_bytes + _LEAST_PROGRESS_BYTES:
                    call.refuse(_TOO_MUCH)
            self._wake_waiting()
