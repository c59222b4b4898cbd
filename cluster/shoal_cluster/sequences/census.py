"""Advances each model's clock in the journal, and tells the controller what its open sequences still need."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from shoal_cluster.core.settings import Settings
from shoal_cluster.scheduling.routing_table import JournalInfo, Report, RoutingTable
from shoal_cluster.sequences.journal import Batch, Census, Found, Holder, Lookup, Operation, Population, Results
from shoal_cluster.sequences.journal_client import limits_of

RELEASE = "/release"
"""A model's release is noted under its name and this suffix, where no other note can push it out."""
_ABSENT_SHARE = 1 / 24


class Janitor:
    """Takes a census of one deployment's models, and keeps the latest."""

    def __init__(self, execute: Callable[[Batch], Results], info: JournalInfo, settings: Settings) -> None:
        self._execute = execute
        self._info = info
        self._limits = limits_of(settings)
        self._forget_s = settings.journal_forget_secs
        self._rows: dict[str, dict[str, int]] = {}
        self._empty: set[str] = set()
        self._absent_since: dict[str, float] = {}
        self.crowded = False
        """Whether the journal was nearly full at the last census."""

    def take_census(self, table: RoutingTable, names: Iterable[str]) -> None:
        """An unloaded model keeps its tombstones and notes, by which the steps to its next revision are judged."""
        empty, rows, crowded = set(), {}, False
        current = {info.model for info in table.revisions.values() if info.current}
        unloaded = {entry.name for entry in table.index if entry.reason == "unloaded"} - current
        # A model that is not served here is left alone, so its clock stands still until some server has it again.
        routable = {info.model for info in table.revisions.values()}
        for name, model in self._own(names).items():
            if name in self._empty and model in unloaded and model not in routable:
                empty.add(name)  # Another census would count as a use.
            elif model in routable or model in unloaded:
                results = self._run(name, Census(self._info.deployment if model in unloaded else ""))
                (population,) = results.results
                assert isinstance(population, Population)
                crowded |= results.crowded
                if not name.endswith(RELEASE):
                    rows[model] = population.rows
                if model in unloaded and not population.rows and not population.has_keys:
                    empty.add(name)
        self._rows = rows
        self._empty = empty
        self.crowded = crowded

    def read_releases(self, names: Iterable[str], models: Collection[str] | None) -> dict[str, bytes]:
        """Reading a note counts as a use of it."""
        notes = {}
        for name, model in self._own(names).items():
            if name.endswith(RELEASE) and (models is None or model in models):
                (found,) = self._run(name, Lookup(b"", note=True)).results
                assert isinstance(found, Found)
                notes[model] = found.note
        return notes

    def removed(self, idle_ms: Mapping[str, int], present: Collection[str], now: float) -> list[str]:
        """Returns the names whose models no server has used for long, and this one has long found in no repository.

        A server that has a model keeps it from being idle. The second wait covers a repository that only looks
        incomplete, as after an outage. One that shows no model at all is taken to be unreadable.
        """
        absent = [name for name, model in self._own(idle_ms).items() if present and model not in present]
        self._absent_since = {name: self._absent_since.get(name, now) for name in absent}
        long_absent = (name for name in absent if now - self._absent_since[name] >= _ABSENT_SHARE * self._forget_s)
        return [name for name in long_absent if idle_ms[name] >= 1e3 * self._forget_s]

    def report(self, table: RoutingTable, *, is_stale: bool) -> Report:
        """With `is_stale`, any stateful revision or instance may hold a sequence that the last census missed."""
        report, sequences = Report(journal=self._info), Counter[str]()
        for model, rows in self._rows.items():
            revisions = {key: info for key, info in table.revisions.items() if info.model == model}
            is_loaded = any(info.current for info in revisions.values())
            for holder, count in ((Holder.parse(text), count) for text, count in rows.items() if is_loaded):
                matching = [key for key, info in revisions.items() if info.content == holder.revision]
                matching.sort(key=lambda key: (holder.instance in revisions[key].instances, revisions[key].current))
                for revision in matching[-1:]:
                    report.in_use |= {revision, holder.instance}
                    sequences[revision] += count if holder.instance else 0
        if is_stale:
            for key, info in table.revisions.items():
                if info.stateful and any(
                    other.current and other.model == info.model for other in table.revisions.values()
                ):
                    report.in_use |= {key, *info.instances}
        report.sequences = dict(+sequences)
        return report

    def _own(self, names: Iterable[str]) -> dict[str, str]:
        """Returns the model of each name that belongs to this server."""
        prefix = f"{self._info.namespace}/"
        return {name: name.removeprefix(prefix).removesuffix(RELEASE) for name in names if name.startswith(prefix)}

    def _run(self, name: str, operation: Operation) -> Results:
        return self._execute(Batch(name, 0, *self._limits, [operation]))
