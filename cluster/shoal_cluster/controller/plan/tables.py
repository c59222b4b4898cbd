"""Publishes the routing table, so that the work and the traffic for each depend on what has changed."""

import itertools
import uuid
from collections.abc import Collection, Mapping

import msgspec

from shoal_cluster.scheduling.routing_table import RoutingTable


class Tables:
    """Keeps the latest table, each model's part of it, and the serial at which that part last changed."""

    def __init__(self) -> None:
        self.publisher = uuid.uuid4().hex
        self.latest: RoutingTable | None = None
        self._parts: dict[str, RoutingTable] = {}
        self._changed_at: dict[str, int] = {}
        """By model, the latest last."""

    def differing(self, models: Collection[str], part: RoutingTable) -> dict[str, RoutingTable]:
        """Divides a table that lists only some models, and returns the parts that differ from the latest table's."""
        parts = {model: RoutingTable() for model in models}
        for key, info in part.revisions.items():
            parts[info.model].revisions[key] = info
        for entry in part.index:
            parts[entry.name].index.append(entry)
        for model in part.failed:
            parts[model].failed.append(model)
        return {model: own for model, own in parts.items() if own != self._parts.get(model, RoutingTable())}

    def publish(self, heading: RoutingTable, parts: Mapping[str, RoutingTable]) -> None:
        """`heading` has all that is not about any one model."""
        for model, part in parts.items():
            self._changed_at.pop(model, None)
            self._parts[model], self._changed_at[model] = part, heading.serial
        self.latest = (self.latest or heading).updated(parts, self._part_of(heading, parts))

    def heading(self) -> RoutingTable | None:
        return self.latest and self._part_of(self.latest, ())

    def since(self, serial: int) -> tuple[RoutingTable, set[str]]:
        """Returns what has changed since one of this publisher's tables, and the models that it is about."""
        assert self.latest
        recent = itertools.takewhile(lambda model: self._changed_at[model] > serial, reversed(self._changed_at))
        return self._part_of(self.latest, models := set(recent)), models

    def _part_of(self, heading: RoutingTable, models: Collection[str]) -> RoutingTable:
        parts = [self._parts[model] for model in models]
        return msgspec.structs.replace(
            heading,
            revisions={key: info for part in parts for key, info in part.revisions.items()},
            index=[entry for part in parts for entry in part.index],
            failed=[model for part in parts for model in part.failed],
        )
