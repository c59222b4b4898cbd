"""Keeps the reports of the routers, the drivers and the journal, which follow the routing table."""

import functools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from shoal_cluster.controller.plan.state import ClusterState
from shoal_cluster.scheduling.routing_table import JOURNAL, Report, SyncRequest
from shoal_cluster.scheduling.statistics import Counts, Statistics, add_statistics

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


class News(NamedTuple):
    """What one report has changed."""

    before: Report
    """The subscriber's last report."""
    counted: list[tuple[str, int]]
    """The models and versions whose counts have risen."""


class Subscribers:
    """Knows what each subscriber uses, and which of them are present. Nothing waits for one that is absent."""

    def __init__(self, state: ClusterState, now: float) -> None:
        self._state = state
        # The subscribers of an earlier controller get time to come back before anything they use is stopped.
        deadline = now + EXPIRE_EVERY_S + _PATIENCE_S
        self._known = {name: _Subscriber(SyncRequest(name, Report()), deadline) for name in state.counted}
        self._expired_at = now
        self.refresh_number = 0
        self.roll_calls = 0
        """It rises whenever a subscriber comes or goes."""
        self.failovers: Counter[str] = Counter()
        """The sequences of each model that have been recovered, since its reader last cleared it."""
        self._demand: Counter[str] = Counter()
        self.awaited: dict[str, int] = {}
        """For what no router uses any more, the serial from which the journal's report is recent enough."""

    def heard(self, request: SyncRequest, now: float) -> News | None:
        """Records a report, unless a later one has overtaken it. Returns None if it changes nothing."""
        state, before, report = self._state, self._known.get(request.subscriber), request.report
        if before and request.number < before.request.number:
            return None
        state.opened |= request.subscriber != JOURNAL
        state.journal = report.journal or state.journal
        if report.journal:
            state.journal_error = report.about.get("error", "")
        self.roll_calls += request.subscriber not in state.counted
        counted = self._count(request.subscriber, report)
        kept = msgspec.structs.replace(request, report=msgspec.structs.replace(report, statistics={}))
        self._known[request.subscriber] = _Subscriber(kept, now + request.wait_s + _PATIENCE_S)
        last = before.request.report if before and before.present else None
        self._demand.subtract(last.demand if last else {})
        self._demand.update(report.demand)
        return News(last or Report(), counted) if counted or last != kept.report else None

    def leave(self, name: str) -> None:
        if (subscriber := self._known.pop(name, None)) and subscriber.present:
            self._demand.subtract(subscriber.request.report.demand)
        node, statistics = self._state.counted.pop(name, ("", {}))
        add_statistics(self._state.departed.setdefault(node, {}), statistics)
        self.roll_calls += 1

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
                if not subscriber.present:
                    changed = True
                    self._note_absence(subscriber.request.report, now)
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
        own = self._known.get(name)
        return dict(self._demand - Counter(own.request.report.demand if own and own.present else {}))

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
        if instance := self._state.instances.get(name):
            version = self._state.find_version(instance.spec.model, instance.spec.revision)
            return bool(version and version.stateful)
        return name in self._state.retired and self._state.retired[name].version.stateful

    def _note_absence(self, report: Report, now: float) -> None:
        self._demand.subtract(report.demand)
        if report.about.get("role") == "router":
            self._state.record(
                f"the router with process ID {report.about['pid']} has stopped reporting", now, "warning"
            )

    def _count(self, name: str, report: Report) -> list[tuple[str, int]]:
        _, known = self._state.counted.get(name, ("", {}))
        self._state.counted[name] = report.about.get("node", ""), known
        risen = []
        for model, versions in report.statistics.items():
            for version, counts in versions.items():
                if counts != (before := known.get(model, {}).get(version) or Counts()):
                    risen.append((model, version))
                    self.failovers[model] += counts.failovers - before.failovers
            known[model] = versions
        return risen

    def counts_of(self, model: str, version: int) -> Counts:
        total = Counts()
        for statistics in (*self._state.departed.values(), *(counted for _, counted in self._state.counted.values())):
            if counts := statistics.get(model, {}).get(version):
                total.add(counts)
        return total

    def statistics(self, without: str = "") -> Statistics:
        present = (counted for name, (_, counted) in self._state.counted.items() if name != without)
        return functools.reduce(add_statistics, (*self._state.departed.values(), *present), {})
