"""Follows the controller's routes. While the controller is down, the last ones stay in force."""

import asyncio
import contextlib
import os
import uuid
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from shoal_cluster.core.errors import ShoalError, Unavailable
from shoal_cluster.runtime.process import spawn
from shoal_cluster.scheduling.routing_table import Report, RoutingTable

_RETRY_S = 0.5
_GOODBYE_S = 2


class Subscription:
    def __init__(
        self,
        role: str,
        find_controller: Callable[[], Any],
        apply: Callable[[RoutingTable], None],
        report: Callable[[], Report],
    ) -> None:
        self.name = uuid.uuid4().hex
        self.about: dict[str, Any] = {"role": role, "node": ray.get_runtime_context().get_node_id(), "pid": os.getpid()}
        self._find_controller = find_controller
        self._controller: Any = None
        self._apply = apply
        self._report = report
        self.routing_table = RoutingTable()
        self._task = spawn(self._follow())

    async def call(self, method: str, *arguments: object, timeout_s: float | None = None) -> Any:
        """Calls the controller, and raises the error that it returns."""
        try:
            async with asyncio.timeout(timeout_s):
                answer = await self._call(method, *arguments)
        except TimeoutError:
            raise Unavailable("the controller is not answering; try again in a moment") from None
        if isinstance(answer, ShoalError):
            raise answer
        return answer

    async def close(self) -> None:
        self._task.cancel()
        with contextlib.suppress(TimeoutError, RayError):
            if self._controller:
                await asyncio.wait_for(self._controller.leave.remote(self.name, self._full_report()), _GOODBYE_S)

    async def _call(self, method: str, *arguments: object) -> Any:
        while True:
            try:
                if self._controller is None:
                    self._controller = await asyncio.to_thread(self._find_controller)
                if self._controller is not None:
                    return await getattr(self._controller, method).remote(*arguments)
            except ActorDiedError:
                self._controller = None
            except ray.exceptions.RayTaskError:
                raise
            except RayError:
                pass
            await asyncio.sleep(_RETRY_S)

    def _full_report(self) -> Report:
        report = self._report()
        report.serial, report.about = self.routing_table.serial, self.about | report.about
        return report

    async def _follow(self) -> None:
        roll_call = 0
        while True:
            routing_table, roll_call = await self._call("sync", self.name, self._full_report(), roll_call)
            if routing_table:
                self.routing_table = routing_table
                self._apply(routing_table)

    @property
    def alive(self) -> bool:
        return not self._task.done()
