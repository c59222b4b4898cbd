"""One seeded schedule: a cluster, its clients, a controller that replaces the dead, and faults."""

import itertools

from shoal_cluster.core.address import Address
from shoal_cluster.scheduling.routing_table import RevisionInfo, RoutingTable
from tests.simulation.clients import KeyedSequence, KeyedStateless, SessionUser, Stream
from tests.simulation.network import Clock
from tests.simulation.processes import Instance, Router, Store
from tests.support.specs import spec_of

KINDS = {"store": Store, "router": Router, "instance": Instance}
CONFIG = spec_of(
    "max_batch_size: 2 sequence_batching { max_sequence_idle_microseconds: 1000000000 oldest {} }"
).config.SerializeToString()
FAULTY_S, LIMIT_S = 6, 150


class World:
    """The cluster, clients and faults of one seeded schedule. It also plays the controller."""

    def __init__(self, seed):
        self.clock = Clock(seed)
        self.recoverable = self.clock.random.random() < 0.6
        self.processes, self.views = {}, {}
        self.listed, self.leaving = [], set()
        self.instance_faults = 0
        self._numbers = itertools.count()
        self._both_died = False
        for kind in ("store",) * 3 + ("router", "instance") * 2:
            self.start(kind, publish=False)
        self.publish(at_once=True)
        kinds = (KeyedSequence, KeyedSequence, SessionUser, KeyedStateless, Stream)
        self.clients = [kind(self, f"{kind.__name__}{number}") for number, kind in enumerate(kinds)]
        for _ in range(self.clock.random.randint(1, 6)):
            self.clock.after(self.clock.random.random() * FAULTY_S, self.inject_fault)

    def run(self):
        while not all(client.done for client in self.clients):
            for _ in range(40):
                self.clock.step()
            assert self.clock.now < LIMIT_S, f"stuck: {[client.name for client in self.clients if not client.done]}"

    def living(self, kind):
        return [p for p in self.processes.values() if p.alive and p.name.startswith(kind)]

    def ledger_was_lost(self):
        """Returns whether both members of a view died before it had a successor, which the guarantee excludes."""
        if self.views and not self._both_died:
            view = self.views[max(self.views)]
            self._both_died = not self.processes[view.primary].alive and not self.processes[view.backup].alive
        return self._both_died

    def may_lose_sequences(self):
        return self.ledger_was_lost() or (not self.recoverable and self.instance_faults >= 3)

    def start(self, kind, publish=True):
        name = f"{kind}{next(self._numbers)}"
        self.processes[name] = KINDS[kind](self, name)
        self.listed.append(name)
        if publish:
            self.publish(fresh=name)

    def publish(self, at_once=False, fresh=None):
        self.ledger_was_lost()
        serial = next(self._numbers)
        addresses = {name: Address(None, f"node{int(name[-1]) % 3}", "", 0) for name in self.listed}
        stores, instances = ({n: a for n, a in addresses.items() if n.startswith(k)} for k in ("store", "instance"))
        leaving = frozenset(self.leaving)
        info = RevisionInfo("m", 1, CONFIG, {}, self.recoverable, True, instances, leaving)
        routing_table = RoutingTable(serial, {"r": info}, stores=stores, leaving_stores=leaving)
        for process in self.processes.values():
            if at_once or process.name == fresh:
                process.do(self._apply, process, routing_table)
            else:
                self.clock.after(self.clock.latency() * 10, process.do, self._apply, process, routing_table)

    def inject_fault(self):
        rng, now = self.clock.random, self.clock.now
        kind = rng.choice(["store", "store", "store", "instance", "router"])
        candidates = self.living(kind)
        if kind == "store" and self.views and rng.random() < 0.8:
            view = self.views[max(self.views)]
            candidates = [p for p in candidates if p.name in (view.primary, view.backup)]
        if not candidates:
            return
        victim, fault = rng.choice(candidates), rng.choice(["kill", "pause", "cut", "sever", "sever", "drain"])
        if fault == "kill":
            self.instance_faults += 3 * (kind == "instance")
            victim.die()
            self.ledger_was_lost()
            self.clock.after(rng.random() * 2, self._unlist, victim)
            self.start(kind) if kind == "router" else self.clock.after(rng.random() * 3, self.start, kind)
        elif fault == "pause":
            victim.paused_until = max(victim.paused_until, now + rng.random() * 6)
        elif fault == "cut":
            victim.cut_off_until = max(victim.cut_off_until, now + rng.random() * 6)
        elif fault == "sever" and victim.channels:
            self.instance_faults += 1
            rng.choice(victim.channels).sever()
        elif fault == "drain" and kind != "router":
            self.leaving.add(victim.name)
            self.start(kind)

    def _unlist(self, victim):
        self.listed.remove(victim.name)
        self.publish()

    def _apply(self, process, routing_table):
        if routing_table.serial > getattr(process, "serial", -1):
            process.serial = routing_table.serial
            process.apply(routing_table)


def failure_of(seed):
    """Runs one schedule, and returns a description of its failure or None."""
    try:
        World(seed).run()
    except Exception as error:
        return f"seed {seed}: {error!r}"
    return None
