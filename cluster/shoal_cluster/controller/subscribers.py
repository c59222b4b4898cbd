"""The routers and stores that follow the routes. One waiting call each carries routes out and reports in."""

import functools
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from shoal_cluster.controller.checkpoint import Checkpoint
from shoal_cluster.runtime.process import Signal
from shoal_cluster.scheduling.routing_table import Report, RoutingTable
from shoal_cluster.scheduling.statistics import Statistics, add_statistics

_REPORT_EVERY_S = 1
_ABSENT_S = 5
_FORGOTTEN_S = 3600
_ROLL_CALL_S = 1


@dataclass
class _Subscriber:
    report: Report = field(default_factory=Report)
    heard: float = field(default_factory=time.monotonic)
    roll_call: int = 0


class Subscribers:
    def __init__(self, state: Checkpoint) -> None:
        self._state = state
        # Those of an earlier controller get time to come back before anything is taken from under them.
        self._known = {name: _Subscriber() for name in state.counted}
        self._roll_call = 0
        self._reviewed = time.monotonic()
        self._news = Signal()
        self.reported = Signal()
        self.routes: RoutingTable | None = None

    def publish(self, routes: RoutingTable) -> None:
        self.routes = routes
        self._news.fire()

    async def sync(self, name: str, report: Report, roll_call: int) -> tuple[RoutingTable | None, int]:
        self._known[name] = _Subscriber(report, roll_call=roll_call)
        self.note_counts(name, report)
        self.reported.fire()
        if not self._newer_than(report) and roll_call == self._roll_call:
            await self._news.wait(_REPORT_EVERY_S)
        return self._newer_than(report), self._roll_call

    def note_counts(self, name: str, report: Report) -> None:
        self._state.counted[name] = report.about.get("node", ""), report.statistics

    def leave(self, name: str) -> None:
        self._known.pop(name, None)
        node, statistics = self._state.counted.pop(name, ("", {}))
        add_statistics(self._state.departed.setdefault(node, {}), statistics)
        self.reported.fire()

    def review(self, nodes: Collection[str]) -> None:
        """Time in which the controller itself was stalled counts as nobody's absence."""
        now = time.monotonic()
        stalled_s, self._reviewed = max(now - self._reviewed - _REPORT_EVERY_S, 0), now
        for name, subscriber in list(self._known.items()):
            subscriber.heard = min(subscriber.heard + stalled_s, now)
            if now > subscriber.heard + _FORGOTTEN_S:
                self.leave(name)
        departed = self._state.departed
        for node in departed.keys() - {"", *nodes}:
            add_statistics(departed.setdefault("", {}), departed.pop(node))

    def reports(self) -> list[Report]:
        return [subscriber.report for subscriber in self._present()]

    def all_have(self, serial: int) -> bool:
        return all(report.serial >= serial for report in self.reports())

    def released(self, name: str, serial: int) -> bool:
        """Whether everyone has had the routes that withdrew something, and has finished with it."""
        # A store that is silent but not dead may hold the only word on what its sequences need.
        stores = (s.report for s in self._known.values() if s.report.about.get("name") in self._state.stores)
        if any(name in report.in_use for report in stores):
            return False
        return all(report.serial >= serial and name not in report.in_use for report in self.reports())

    async def refresh(self) -> None:
        """Has everyone report now."""
        self._roll_call += 1
        wanted, deadline = self._roll_call, time.monotonic() + _ROLL_CALL_S
        self._news.fire()
        while any(s.roll_call < wanted for s in self._present()) and time.monotonic() < deadline:
            await self.reported.wait(deadline - time.monotonic())

    def statistics(self, without: str = "") -> Statistics:
        present = (counted for name, (_, counted) in self._state.counted.items() if name != without)
        return functools.reduce(add_statistics, (*self._state.departed.values(), *present), {})

    def _present(self) -> list[_Subscriber]:
        now = time.monotonic()
        return [subscriber for subscriber in self._known.values() if now < subscriber.heard + _ABSENT_S]

    def _newer_than(self, report: Report) -> RoutingTable | None:
        return self.routes if self.routes and self.routes.serial != report.serial else None
