"""The other stores, as candidates for holding a backup."""

import zlib
from collections.abc import Iterable

from shoal_cluster.scheduling.messages import Ping
from shoal_cluster.scheduling.routing_table import RoutingTable
from shoal_cluster.sequences.replication.views import Send


def spread(model: str, stores: Iterable[str]) -> list[str]:
    """Returns the stores in an order of preference that differs between models but is the same in every process."""
    return sorted(stores, key=lambda store: zlib.crc32(f"{store}{model}".encode()))


class Partners:
    """Ranks the stores that this one is connected to as candidates for holding a backup."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.routing_table = RoutingTable()
        self.connected: dict[str, Send] = {}
        self._suspected: set[str] = set()

    @property
    def leaving(self) -> bool:
        return self.name in self.routing_table.leaving_stores

    def suspect(self, store: str) -> None:
        """Ranks a store last until it answers a ping, and likewise all stores on its node if that is not ours."""
        node = self._node_of(store)
        self._suspected &= self.connected.keys()
        for name, send in self.connected.items():
            if name == store or self._node_of(name) == node != self._node_of(self.name):
                self._suspected.add(name)
                send(Ping())

    def heard(self, store: str) -> None:
        self._suspected.discard(store)

    def best(self, model: str) -> str | None:
        return min(
            spread(model, self.connected.keys() & self.routing_table.stores.keys()), key=self._drawbacks, default=None
        )

    def has_better_than(self, store: str) -> bool:
        """Returns whether a better backup is available than this store, if it is leaving or shares our node."""
        drawbacks = (False, *self._drawbacks(store)[1:])
        return any(drawbacks) and any(self._drawbacks(other) < drawbacks for other in self.connected)

    def _drawbacks(self, store: str) -> tuple[bool, ...]:
        same_node = self._node_of(store) == self._node_of(self.name)
        return store in self._suspected, store in self.routing_table.leaving_stores, same_node

    def _node_of(self, store: str) -> str | None:
        address = self.routing_table.stores.get(store)
        return address.node_id if address else None
