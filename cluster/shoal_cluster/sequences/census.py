"""Advances each model's clock in the journal, and tells the controller what its open sequences still need."""

from collections import Counter
from collections.abc import Callable, Iterable

from shoal_cluster.core.settings import Settings
from shoal_cluster.scheduling.routing_table import JournalInfo, Report, RoutingTable
from shoal_cluster.sequences.journal import Batch, Census, Holder, Population, Results
from shoal_cluster.sequences.journal_client import limits_of


class Janitor:
    """Takes a census of one deployment's models, and keeps the latest."""

    def __init__(self, execute: Callable[[Batch], Results], info: JournalInfo, settings: Settings) -> None:
        self._execute = execute
        self._info = info
        self._limits = limits_of(settings)
        self._rows: dict[str, dict[str, int]] = {}

    def take_census(self, table: RoutingTable, names: Iterable[str]) -> list[str]:
        """Returns the names, out of those in the journal, of the unloaded models that have nothing left in it."""
        prefix, empty, rows = f"{self._info.namespace}/", [], {}
        current = {info.model for info in table.revisions.values() if info.current}
        unloaded = {entry.name for entry in table.index if entry.reason == "unloaded"} - current
        # A model that is not served here is left alone, so its clock stands still until some server has it again.
        served = {info.model for info in table.revisions.values()} | unloaded
        for name in names:
            if name.startswith(prefix) and (model := name.removeprefix(prefix)) in served:
                census = Census(self._info.deployment if model in unloaded else "")
                (population,) = self._execute(Batch(name, 0, *self._limits, [census])).results
                assert isinstance(population, Population)
                rows[model] = population.rows
                if model in unloaded and not population.rows and not population.has_keys:
                    empty.append(name)
        self._rows = rows
        return empty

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
        for key, info in table.revisions.items() if is_stale else ():
            if info.stateful and any(other.current and other.model == info.model for other in table.revisions.values()):
                report.in_use |= {key, *info.instances}
        report.sequences, report.about = dict(+sequences), {"homes": sorted(self._rows), "backups": []}
        return report
