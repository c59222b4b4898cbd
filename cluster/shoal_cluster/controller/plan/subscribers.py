"""Keeps the reports of the routers, the drivers and the journal, which follow the routing table."""

import functools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from shoal_cluster.controller.plan.state import ClusterState
from shoal_cluster.scheduling.routing_table import JOURNAL, Report, SyncRequest
from shoal_cluster.scheduling.statistics import Statistics, add_statistics

EXPIRE_EVERY_S = 1
_PATIENCE_S = 4
_SHOWN_SILENT_S = 300
_FORGOTTEN_S = 3600


@dataclass
class _Subscriber:
    """The latest request of one subscriber, and the time by which its next one is due."""

    request: SyncRequest
    deadline: float
    present: bool = True


class Subscribers:
    """Knows what each subscriber uses, and which of them are present. Nothing waits for one that is absent."""

    def __init__(self, state: ClusterState, now: float) -> None:
        self._state = state
        # The subscribers of an earlier controller get time to come back before anything they use is stopped.
        deadline = now + EXPIRE_EVERY_S + _PATIENCE_S
        self._known = {name: _Subscriber(SyncRequest(name, Report()), deadline) for name in state.counted}
        self._expired_at = now
        self.refresh_number = 0
        self.awaited: dict[str, int] = {}
        """For what no router uses any more, the serial from which the journal's report is recent enough."""

    def heard(self, request: SyncRequest, now: float) -> bool:
        """Records a report, unless a later one has overtaken it. Returns whether it changes anything."""
        before = self._known.get(request.subscriber)
        if before and request.number < before.request.number:
            return False
        self._known[request.subscriber] = _Subscriber(request, now + request.wait_s + _PATIENCE_S)
        self._state.opened |= request.subscriber != JOURNAL
        self._state.journal = request.report.journal or self._state.journal
        if request.report.journal:
            self._state.journal_error = request.report.about.get("error", "")
        self._state.counted[request.subscriber] = request.report.about.get("node", ""), request.report.statistics
        return not (before and before.present and before.request.report == request.report)

    def active_models(self, request: SyncRequest) -> set[str]:
        """Returns the models that have had requests since the subscriber's last report, or still have some."""
        report, (_, before) = request.report, self._state.counted.get(request.subscriber, ("", {}))
        active = {model for model, counts in report.statistics.items() if counts != before.get(model)}
        if report.in_use:
            active |= {v.revision.model for v in self._state.routable() if v.revision.id in report.in_use}
        return active

    def leave(self, name: str) -> None:
        self._known.pop(name, None)
        node, statistics = self._state.counted.pop(name, ("", {}))
        add_statistics(self._state.departed.setdefault(node, {}), statistics)

    def expect_reports(self, now: float) -> None:
        """Records that every waiting call has been answered, so that every subscriber owes a report now."""
        for subscriber in self._known.values():
            subscriber.deadline = min(subscriber.deadline, now + _PATIENCE_S)

    def begin_refresh(self, now: float) -> int:
        self.refresh_number += 1
        self.expect_reports(now)
        return self.refresh_number

    def all_refreshed(self, number: int) -> bool:
        return all(s.request.refresh_number >= number for s in self._known.values() if s.present)

    def expire(self, now: float) -> bool:
        """Marks overdue subscribers as absent, and returns whether there were any. Call it every EXPIRE_EVERY_S.

        Time in which the controller itself was stalled does not count against them.
        """
        stalled_s, self._expired_at = max(now - self._expired_at - EXPIRE_EVERY_S, 0), now
        changed = False
        for name, subscriber in list(self._known.items()):
            if subscriber.present:
                subscriber.deadline += stalled_s
                subscriber.present = now < subscriber.deadline
                changed |= not subscriber.present
                if not subscriber.present and (about := subscriber.request.report.about).get("role") == "router":
                    self._state.record(
                        f"the router with process ID {about['pid']} has stopped reporting", now, "warning"
                    )
            elif now > subscriber.deadline + _FORGOTTEN_S:
                self.leave(name)
                changed = True
        return changed

    def merge_departed(self, nodes: Collection[str]) -> None:
        """Adds up the counts of nodes that are gone, so that the checkpoint does not grow with them."""
        departed = self._state.departed
        for node in departed.keys() - {"", *nodes}:
            add_statistics(departed.setdefault("", {}), departed.pop(node))

    def reports(self) -> list[Report]:
        return [subscriber.request.report for subscriber in self._known.values() if subscriber.present]

    def demand_besides(self, name: str) -> dict[str, int]:
        demand: Counter[str] = Counter()
        for other, subscriber in self._known.items():
            if other != name and subscriber.present:
                demand.update(subscriber.request.report.demand)
        return dict(demand)

    def silent_routers(self, now: float) -> list[dict[str, Any]]:
        """Returns the routers that have lately stopped reporting without saying goodbye."""
        absent = (s for s in self._known.values() if not s.present and now < s.deadline + _SHOWN_SILENT_S)
        return [about for s in absent if (about := s.request.report.about).get("role") == "router"]

    def all_have(self, serial: int) -> bool:
        return all(report.serial >= serial for report in self.reports())

    def released(self, name: str, serial: int) -> bool:
        """Returns whether everyone has the routing table that withdrew something, and has finished with it."""
        if serial >= self._state.serial:
            return False
        journal = self._known.get(JOURNAL)  # Even while it is absent, it alone knows what open sequences need.
        reports = [*self.reports(), *([journal.request.report] if journal else [])]
        if any(name in report.in_use for report in reports) or not self.all_have(serial):
            self.awaited.pop(name, None)
            return False
        if not journal or not (journal.present or self._is_stateful(name)):
            return True
        # A router may have opened a sequence since the journal's last count, so the journal must count again.
        return journal.request.report.serial >= self.awaited.setdefault(name, self._state.serial)

    def has_journal(self) -> bool:
        return JOURNAL in self._known and self._known[JOURNAL].present

    def _is_stateful(self, name: str) -> bool:
        revision = self._state.instances[name].spec.revision if name in self._state.instances else name
        return any(version.stateful and version.revision.id == revision for version in self._state.routable())

    def statistics(self, without: str = "") -> Statistics:
        present = (counted for name, (_, counted) in self._state.counted.items() if name != without)
        return functools.reduce(add_statistics, (*self._state.departed.values(), *present), {})
