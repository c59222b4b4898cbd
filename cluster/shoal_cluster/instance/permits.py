"""The actor that holds a server's rate limiter, and the client through which an instance asks it for turns."""

import asyncio
import contextlib
import logging
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from shoal_cluster.runtime.actors import on_the_head, start_actor
from shoal_cluster.runtime.process import spawn
from shoal_cluster.scheduling.rate_limiter import Demand, RateLimiter

_NAME = "rate-limiter"
_log = logging.getLogger(__name__)


class RateLimiterActor:
    """Grants turns. It takes back what a dead instance held, and learns everything again after its own restart."""

    def __init__(self) -> None:
        self._limiter = RateLimiter()
        self._turns: dict[str, asyncio.Event] = {}

    async def register(self, name: str, claim: Demand, instance: Any) -> None:
        self._limiter.register(name, claim)
        if name not in self._turns:
            self._turns[name] = asyncio.Event()
            spawn(self._forget_when_dead(name, instance))

    async def acquire(self, name: str) -> bool:
        """Returns False if the instance must register first."""
        if (turn := self._turns.get(name)) is None:
            return False
        turn.clear()
        self._grant(self._limiter.request(name))
        await turn.wait()
        return True

    async def release(self, name: str) -> None:
        self._grant(self._limiter.release(name))

    def _grant(self, names: list[str]) -> None:
        for name in names:
            self._turns[name].set()

    async def _forget_when_dead(self, name: str, instance: Any) -> None:
        with contextlib.suppress(ActorDiedError):
            while True:
                try:
                    await instance.wait_forever.remote()
                except ray.exceptions.ActorUnavailableError:
                    await asyncio.sleep(1)
        self._turns.pop(name).set()
        self._grant(self._limiter.forget(name))


class Permits:
    """One instance's turns. While the limiter is down, batches run without one, as it only protects performance."""

    def __init__(self, server: str, name: str, claim: Demand, instance: Any) -> None:
        self._name, self._registration = name, (name, claim, instance)
        self._actor = start_actor(RateLimiterActor, server, _NAME, max_restarts=-1, **on_the_head())
        self._released: Any = self._actor.register.remote(*self._registration).future()
        self._is_down = False

    def acquire(self) -> None:
        try:
            self._released.exception()  # An async actor may reorder calls.
            while not self._actor.acquire.remote(self._name).future().result():
                self._actor.register.remote(*self._registration).future().result()
            self._is_down = False
        except RayError:
            if not self._is_down:
                _log.warning("the rate limiter does not answer, so batches run without it until it is back")
            self._is_down = True

    def release(self) -> None:
        self._released = self._actor.release.remote(self._name).future()
