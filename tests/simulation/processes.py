"""A deployment's processes. Routers and instances run the real gateway and services; the controller is a stand-in."""

import math
from pathlib import Path
from types import SimpleNamespace

import msgspec

from shoal_cluster.backends.runner import Runner
from shoal_cluster.backends.stepping import ModelStepper
from shoal_cluster.controller.plan.subscribers import Subscribers
from shoal_cluster.core.address import Address
from shoal_cluster.instance.health import HealthCheck
from shoal_cluster.instance.stateful import StatefulService
from shoal_cluster.instance.stateless import StatelessService
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.runtime.journal.sqlite import SqliteEngine
from shoal_cluster.runtime.links.channel import Receiver
from shoal_cluster.scheduling.routing_table import JOURNAL, JournalInfo, RevisionInfo, RoutingTable, SyncRequest
from shoal_cluster.sequences.census import Janitor
from shoal_cluster.sequences.journal import Batch, Results
from tests.simulation.models import BACKENDS, Caller
from tests.simulation.network import ModelThread, Process


class Store:
    """The journal's file. It keeps every batch, so that it can roll back by applying only the earlier ones."""

    def __init__(self, clock):
        self.clock, self.log = clock, []
        self.engine = SqliteEngine(":memory:", durable=False, wall=lambda: 1e9 + self._now)
        self.full_until = self._now = 0

    def execute(self, batch, now=None):
        self._now = self.clock.now if now is None else now
        self.log.append((self._now, batch, results := self.engine.execute(batch)))
        return results

    def roll_back(self, to):
        """Returns the operations that are undone."""
        undone, kept, self.log = list(self.operations(since=to)), [entry for entry in self.log if entry[0] < to], []
        self.engine.close()
        for now, batch, _ in kept:
            self.execute(batch, now)
        return undone

    def operations(self, since=0):
        """Yields the operations that were not refused."""
        for now, batch, results in self.log:
            if now >= since:
                yield from (op for op, result in zip(batch.operations, results.results, strict=True) if result)


class Member(Process):
    """A process of a deployment. If it has a `report`, it follows the routing table."""

    report = gateway = None

    def __init__(self, deployment, kind):
        self.deployment, self.world, self.kind = deployment, deployment.world, kind
        super().__init__(self.world.clock, f"{deployment.name}-{kind}{next(self.world.numbers)}")
        self.address, self.routing_table = Address(self.name, "", "", 0), RoutingTable()
        self.subscriber = JOURNAL if kind == JOURNAL else self.name

    def subscribe(self, role, find_controller, apply, report):
        """The process stands for its gateway's subscription."""
        self.apply, self.report = apply, report
        return self

    async def call(self, method):
        raise AssertionError(f"the gateway asked the controller for {method}")

    async def close(self):
        self.call_later(0.05, self.die)

    def follow(self, table):
        if table.serial > self.routing_table.serial:
            self.routing_table = table
            self.apply(table)

    def send_report(self):
        report = msgspec.structs.replace(self.report(), serial=self.routing_table.serial, statistics={})
        request = SyncRequest(self.subscriber, report, next(self.world.numbers), wait_s=1)
        self.clock.after(self.clock.latency(), lambda: self.deployment.subscribers.heard(request, self.clock.now))

    def submit(self, model, request, reply, scope):
        served = scope.session and self.gateway.with_content(model, f"{model}.1")
        self.gateway.submit(served or self.gateway.resolve(model), request, reply, math.inf, scope)


class Router(Member):
    def __init__(self, deployment):
        super().__init__(deployment, "router")
        self.gateway = Gateway(self.world.settings, "router", None)


class Instance(Member):
    def __init__(self, deployment, spec):
        super().__init__(deployment, spec.name)
        self.spec, self.thread, self.model = spec, ModelThread(self), BACKENDS[spec.name](self, spec)
        runner, recovery = Runner(self.model, spec), self.world.recovery
        if spec.stateful:
            self.model.can_snapshot = recovery.visible
            stepper = ModelStepper(runner, Path(), "")
            self.service = StatefulService(
                runner, HealthCheck(runner), stepper, recovery, self.world.settings, self.thread
            )
        else:
            self.service = StatelessService(runner, HealthCheck(runner), self.thread)
        self.receiver = self.service.receiver
        if isinstance(self.model, Caller):
            self.gateway = Gateway(self.world.settings, "caller", None)


class Journal(Member):
    def __init__(self, deployment):
        super().__init__(deployment, JOURNAL)
        self.store, self.info = self.world.store, JournalInfo(deployment.name, "shared", self.address)
        self.receiver = Receiver(msgspec.msgpack.Decoder(Batch), self._receive, lambda channel: None)
        self.janitor = Janitor(self.store.execute, self.info, self.world.settings)

    def apply(self, table):
        pass

    def report(self):
        self.janitor.take_census(self.routing_table, self.store.engine.models())
        return self.janitor.report(self.routing_table, is_stale=False)

    def _receive(self, channel, batch):
        if self.clock.now < self.store.full_until:
            channel.send(Results(batch.model, batch.number, [], error="is full"))
        else:
            results = self.store.execute(msgspec.structs.replace(batch, model=f"shared/{batch.model}"))
            channel.send(msgspec.structs.replace(results, model=batch.model))


class Deployment:
    """Plays the controller: it replaces the dead, and stops what the real `Subscribers` say is no longer used."""

    def __init__(self, world, name):
        self.world, self.clock, self.name = world, world.clock, name
        self.members, self.revisions, self.withdrawn = [], {}, {}
        self.serial, self.journal, self.counted, self.departed, self.opened = 1, None, {}, {}, True
        self.subscribers = Subscribers(self, 0)
        self.subscribers._is_stateful = lambda name: True
        self.members += [Journal(self), Router(self), Router(self)]
        self.journal = self.members[0].info
        for model in world.models:
            self.load(model, 1)
        self._tick()

    def load(self, model, version):
        for name, old in self.revisions.items():
            if old.spec.name == model:
                self.withdrawn.setdefault(name, self.serial)
        spec = self.world.spec(model, version)
        self.revisions[f"{model}.{version}"] = SimpleNamespace(spec=spec, config=spec.config.SerializeToString())
        self.members += [Instance(self, spec) for _ in range(0 if spec.is_ensemble else 2)]
        if version > 1 or model == self.world.models[-1]:
            self.publish()

    def drain(self, instance):
        if instance.name not in self.withdrawn:
            self.withdrawn[instance.name] = self.serial
            self.replace(instance)

    def bury(self, member):
        """Ray restarts the journal and the routers, and the controller replaces an instance once it has noticed."""
        if member in self.members:
            self.members.remove(member)
            if member.kind != JOURNAL:
                self.subscribers.leave(member.name)
            if not self.withdrawn.pop(member.name, None):
                self.clock.after(self.clock.random.random() * 2, self.replace, member)
            self.publish()

    def replace(self, old):
        if isinstance(old, Instance):
            self.members += [Instance(self, r.spec) for r in self.revisions.values() if r.spec is old.spec]
        else:
            self.members.append(type(old)(self))
        self.publish()

    def publish(self):
        recovery, revisions = self.world.recovery, {}
        for name, revision in self.revisions.items():
            spec, recoverable = revision.spec, recovery.mode != "none"
            instances = {m.name: m.address for m in self.members if isinstance(m, Instance) and m.spec is spec}
            draining = frozenset(instances.keys() & self.withdrawn.keys())
            revisions[name] = RevisionInfo(
                *(spec.name, spec.version, revision.config, {}, recoverable, name not in self.withdrawn),
                *(instances, draining, dict.fromkeys(instances, "")),
                stateful=spec.stateful,
                movable=recoverable and recovery.visible,
                content=name,
            )
        table, self.serial = RoutingTable(self.serial, revisions, journal=self.journal), self.serial + 1
        self._published = self.journal
        for member in (member for member in self.members if member.report):
            member.call_later(self.clock.latency() * 3 if member.routing_table.serial else 0, member.follow, table)

    def _tick(self):
        is_quiet = self.clock.now > 15 and not self.withdrawn  # Only the journal's clock needs a report then.
        self.clock.after(3 if is_quiet else 1, self._tick)
        self.subscribers.expire(self.clock.now)
        for member in (member for member in self.members if member.report):
            if member.kind == JOURNAL or not is_quiet:
                member.call_later(self.clock.latency(), member.send_report)
        released = [name for name, serial in self.withdrawn.items() if self.subscribers.released(name, serial)]
        for name in released:
            revision = self.revisions.pop(name, None)
            self.withdrawn.pop(name, None)
            self.clock.log("stop", name)
            for member in [m for m in self.members if isinstance(m, Instance)]:
                if member.name == name or (revision and member.spec is revision.spec):
                    self.members.remove(member)
                    self.withdrawn.pop(member.name, None)
                    member.die()
        if released or self.journal != self._published or self.serial in self.subscribers.awaited.values():
            self.publish()
