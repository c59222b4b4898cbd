"""Follows the controller's routing table. While the controller is down, the last table stays in force."""

import asyncio
import contextlib
import itertools
import math
import os
import time
import uuid
from collections.abc import Callable
from typing import Any

import msgspec
import ray
from ray.exceptions import ActorDiedError, RayError, RaySystemError, RayTaskError

from shoal_cluster.core import errors
from shoal_cluster.core.errors import ShoalError, Unavailable
from shoal_cluster.core.formats import FORMAT_VERSION, FormatMismatch, pack, unpack
from shoal_cluster.runtime.process import spawn
from shoal_cluster.scheduling.routing_table import Report, RoutingTable, SyncRequest, SyncResponse
from shoal_cluster.scheduling.statistics import Counts

_RETRY_S = 0.5
_GOODBYE_S = 2
_REPORT_EVERY_S = 1
_HEARTBEAT_S = 5
_COUNT_EVERY_S = 0.9
_NO_COUNTS = Counts()
_encode = msgspec.msgpack.Encoder().encode
_ERRORS = {kind.__name__: kind for kind in (*vars(errors).values(), FormatMismatch) if isinstance(kind, type)}


class _Answer(msgspec.Struct):
    """The result of a call to the controller, or the class and the message of the error that it returned."""

    value: msgspec.Raw = msgspec.Raw(msgspec.msgpack.encode(None))
    error: tuple[str, str] | None = None


def pack_answer(result: object) -> bytes:
    if isinstance(result, ShoalError):
        return pack(_Answer(error=(type(result).__name__, str(result).encode(errors="backslashreplace").decode())))
    return pack(_Answer(msgspec.Raw(msgspec.msgpack.encode(result))))


def unpack_answer(data: bytes, returns: Any = Any) -> Any:
    """Returns the result as the type `returns`, or raises the controller's error."""
    answer = unpack(data, _Answer, "the server's controller")
    if answer.error:
        kind, message = answer.error
        raise _ERRORS.get(kind, ShoalError)(message)
    return msgspec.msgpack.decode(answer.value, type=returns)


class Subscription:
    """One process's connection to the controller. It reports each second while its report changes, else rarely."""

    def __init__(
        self,
        role: str,
        find_controller: Callable[[], Any],
        apply: Callable[[RoutingTable], None],
        report: Callable[[], Report],
        name: str = "",
    ) -> None:
        self.name = name or uuid.uuid4().hex
        self.about: dict[str, Any] = {"role": role, "node": ray.get_runtime_context().get_node_id(), "pid": os.getpid()}
        self._find_controller = find_controller
        self._controller: Any = None
        self._apply = apply
        self._report = report
        self._numbers = itertools.count(time.time_ns())  # They go on rising if a process restarts under its name.
        self.routing_table = RoutingTable()
        self.demand_elsewhere: dict[str, int] = {}
        self._publisher = ""
        self._delivered: dict[str, bytes] = {}
        """Each model's counts as that controller has them. They change in place, so their bytes are compared."""
        self._counted_at = -math.inf
        self._task = spawn(self._follow())

    @property
    def alive(self) -> bool:
        return not self._task.done()

    def report(self) -> Report:
        report = self._report()
        report.serial, report.about = self.routing_table.serial, self.about | report.about
        return report

    async def call(self, method: str, *arguments: object, timeout_s: float | None = None, returns: Any = Any) -> Any:
        """Calls the controller, and raises the error that it returns. The arguments must be of built-in types."""
        try:
            async with asyncio.timeout(timeout_s):
                return unpack_answer(await self._send(method, *arguments), returns)
        except TimeoutError:
            raise Unavailable("the controller is not answering; try again in a moment") from None

    async def close(self) -> None:
        self._task.cancel()
        with contextlib.suppress(TimeoutError, RayError):
            if self._controller:
                request = pack(SyncRequest(self.name, self.report(), next(self._numbers)))
                await asyncio.wait_for(self._controller.call.remote(FORMAT_VERSION, "leave", request), _GOODBYE_S)

    async def _send(self, method: str, *arguments: object) -> bytes:
        """Tries until a controller answers, unless the error is one that another try would only repeat."""
        while True:
            try:
                if self._controller is None:
                    self._controller = await asyncio.to_thread(self._find_controller)
                if self._controller is not None:
                    answer: bytes = await self._controller.call.remote(FORMAT_VERSION, method, *arguments)
                    return answer
            except ActorDiedError as error:
                self._controller = None
                if mismatch := str(error).partition(f"{FormatMismatch.__name__}: ")[2]:
                    raise FormatMismatch(mismatch.splitlines()[0]) from None
            except (RayTaskError, RaySystemError):
                raise
            except RayError:
                pass
            await asyncio.sleep(_RETRY_S)

    async def _follow(self) -> None:
        refresh_number, sent = 0, b""
        while True:
            report, counts = self._next_report()
            idle = sent == (sent := _encode(report)) and not counts
            wait_s = _HEARTBEAT_S if idle else _REPORT_EVERY_S
            request = SyncRequest(self.name, report, next(self._numbers), refresh_number, wait_s, self._publisher)
            if not (response := await self._sync(request, sent if idle else None)):
                self._counted_at = -math.inf
                continue
            self._delivered |= counts
            if response.publisher != self._publisher:
                self._delivered, self._counted_at = {}, -math.inf
            if response.refresh_number != refresh_number:
                self._counted_at = -math.inf
            refresh_number, self.demand_elsewhere = response.refresh_number, response.demand_elsewhere
            if table := response.routing_table:
                is_whole = response.changed is None
                self.routing_table = table if is_whole else self.routing_table.updated(response.changed or (), table)
                self._publisher = response.publisher
                self._apply(self.routing_table)

    def _next_report(self) -> tuple[Report, dict[str, bytes]]:
        """Returns a report with only the counts that have changed, and their bytes. It looks once a second."""
        report, counts = self.report(), {}
        if (now := time.monotonic()) >= self._counted_at + _COUNT_EVERY_S:
            self._counted_at = now
            used = ((model, versions) for model, versions in report.statistics.items() if _has_counts(versions))
            counts = {model: data for model, own in used if (data := _encode(own)) != self._delivered.get(model)}
        report.statistics = {model: report.statistics[model] for model in counts}
        return report, counts

    async def _sync(self, request: SyncRequest, idle_report: bytes | None) -> SyncResponse | None:
        """Returns None as soon as an idle subscriber has something new to report."""
        call = asyncio.create_task(self.call("sync", pack(request), returns=SyncResponse))
        try:
            while idle_report and not (await asyncio.wait([call], timeout=_REPORT_EVERY_S))[0]:
                if _encode(self._next_report()[0]) != idle_report:
                    return None
            response: SyncResponse = await call
            return response
        finally:
            call.cancel()


def _has_counts(versions: dict[int, Counts]) -> bool:
    return any(counts != _NO_COUNTS for counts in versions.values())
