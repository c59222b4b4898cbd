"""Decides which nodes have stores, from the first time that one is needed."""

import uuid
from collections import Counter
from collections.abc import Callable, Sequence

from shoal_cluster.controller.plan.actions import Action, Verb, describe_node
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.state import ClusterState, StoreRecord
from shoal_cluster.controller.plan.subscribers import Subscribers
from shoal_cluster.core.address import Address

MIN_STORES = 3  # These are a pair and a spare, so that a failover never waits for a process to start.
MAX_STORES = 16
_START_S = 20


def wanted_stores(occupied: Sequence[str], idle: Sequence[str]) -> Counter[str]:
    """Wants one on each node that Shoal uses anyway, since an actor keeps its node from being scaled away."""
    nodes = list(occupied[:MAX_STORES])
    nodes += idle[: max(2 - len(nodes), 0)]  # A backup belongs on another node, even on an idle one.
    return Counter((nodes * MIN_STORES)[: max(len(nodes), MIN_STORES)])


class StorePlanner:
    """Keeps the wanted stores. One leaves the routing table only when it is dead or empty, never for being slow."""

    def __init__(self, state: ClusterState, subscribers: Subscribers, emit: Callable[[Action], None]) -> None:
        self._state = state
        self._subscribers = subscribers
        self._emit = emit

    @property
    def addresses(self) -> dict[str, Address]:
        return {name: record.address for name, record in self._state.stores.items() if record.address}

    @property
    def leaving(self) -> frozenset[str]:
        return frozenset(name for name, record in self._state.stores.items() if record.leave_serial)

    @property
    def settled(self) -> bool:
        return len(self.addresses) == len(self._state.stores) and not self.leaving

    def require(self) -> None:
        self._state.needs_stores = True

    def ready(self, name: str, address: Address) -> None:
        if record := self._state.stores.get(name):
            record.address, record.grace_ends = address, 0

    def lost(self, name: str) -> None:
        if record := self._state.stores.pop(name, None):
            self._emit(Action(Verb.REPLACE, name, f"a store on {describe_node(record.node_id)}", "it died"))

    def review(self, nodes: Sequence[Node], now: float) -> None:
        if not self._state.needs_stores:
            return
        records, reports = self._state.stores, self._subscribers.reports()
        heard = {report.about.get("name") for report in reports}
        silent = {name for name, record in records.items() if name not in heard and now > record.grace_ends}
        wanted = wanted_stores(*self._candidates(nodes, silent))
        for name, record in list(records.items()):
            if record.leave_serial:
                if name in heard and self._subscribers.released(name, record.leave_serial):
                    del records[name]
                    self._emit(Action(Verb.STOP_STORE, name, describe_node(record.node_id), "it is drained"))
            elif name in silent:
                continue
            elif wanted[record.node_id] > 0:
                wanted[record.node_id] -= 1
            elif len(self.addresses.keys() - silent - self.leaving) > MIN_STORES:
                record.leave_serial = self._state.serial
                self._emit(Action(Verb.DRAIN, name, f"a store on {describe_node(record.node_id)}", "it is surplus"))
        for node_id in wanted.elements():
            name = f"store/{uuid.uuid4().hex[:12]}"
            records[name] = StoreRecord(node_id, now + _START_S)
            self._emit(Action(Verb.START_STORE, name, describe_node(node_id), "there are too few stores"))

    def _candidates(self, nodes: Sequence[Node], silent: set[str]) -> tuple[list[str], list[str]]:
        """Returns the used and the idle nodes. Those that have a store come first, so that the choice is stable."""
        records = self._state.stores
        used = {instance.node_id for instance in self._state.instances.values()}
        used |= {report.about["node"] for report in self._subscribers.reports() if report.about.get("role") == "router"}
        # A node is given up on once two of its stores are silent and none answers.
        mute = Counter(records[name].node_id for name in silent)
        having = Counter(record.node_id for name, record in records.items() if name not in silent)
        usable = [node.id for node in nodes if not node.draining and (mute[node.id] < 2 or having[node.id])]
        usable.sort(key=lambda node: -having[node])
        return [node for node in usable if node in used], [node for node in usable if node not in used]
