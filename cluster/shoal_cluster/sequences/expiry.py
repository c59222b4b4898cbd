"""Finds the sequences of an instance that have been idle for too long.

A client may seem idle only because its router is down or paused, so the router is pinged before a sequence expires.
"""

import math
from collections.abc import Iterator

from shoal_cluster.core.settings import Settings
from shoal_cluster.scheduling.messages import Ping
from shoal_cluster.scheduling.timers import Timers
from shoal_cluster.sequences.held import Held
from shoal_cluster.sequences.routers import RouterLink

_PROMPT_S = 0.25
_CONFIRM_S = 0.05


class Expiry:
    """The idle clocks of one instance's sequences and sessions."""

    def __init__(self, idle_s: float, settings: Settings) -> None:
        self._idle_s = idle_s
        self._settings = settings
        self._timers: Timers[Held] = Timers()
        self._asking: dict[Held, None] = {}
        """The sequences whose router has been pinged, and has not answered."""
        self._asked: set[Held] = set()
        """Those whose router has been pinged since their latest step."""

    def start(self, held: Held, now: float) -> None:
        if held not in self._asking:
            # An abandoned step gets time to finish, but the model may be waiting for one that will never come.
            grace_s = self._settings.instance_wait_secs if held.started_steps else 0
            idle_s = self._settings.session_idle_secs if held.is_session else self._idle_s
            self._timers.set(held, now + grace_s + idle_s)

    def extend(self, held: Held, until: float) -> None:
        self._timers.set(held, until)

    def stop(self, held: Held) -> None:
        self._timers.clear(held)
        self._asking.pop(held, None)
        self._asked.discard(held)

    def pong(self, router: RouterLink, now: float) -> None:
        """A router that was slow to answer may have been paused, so its clients get their idle time again."""
        wait_s = _CONFIRM_S if now < router.pinged + _PROMPT_S else self._idle_s
        router.pinged = math.inf
        for held in [held for held in self._asking if held.router is router]:
            del self._asking[held]
            self._timers.set(held, now + wait_s)

    def next_due(self) -> float:
        return self._timers.earliest()

    def due(self, now: float) -> Iterator[Held]:
        """Yields the sequences that have expired, and the sessions that may have."""
        for held in self._timers.pop_due(now):
            router = held.router
            if held.calls:
                continue
            if held.is_session or held in self._asked or (router.hello.is_driver and not router.is_open):
                self._asking.pop(held, None)
                yield held
                continue
            self._asked.add(held)
            self._asking[held] = None
            self._timers.set(held, now + self._settings.instance_wait_secs)
            if router.is_open and router.pinged == math.inf:
                router.pinged = now
                router.send(Ping())
