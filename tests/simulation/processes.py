"""A deployment's processes. Routers and instances run the real gateway and services; the controller is a stand-in."""

import math
from pathlib import Path
from types import SimpleNamespace

import msgspec

from shoal_cluster.backends.stepping import ModelStepper, recovery_policy
from shoal_cluster.controller.plan.subscribers import Subscribers
from shoal_cluster.core.address import Address
from shoal_cluster.core.errors import ShoalError
from shoal_cluster.core.request import Failure
from shoal_cluster.instance.engine import Engine
from shoal_cluster.instance.health import HealthCheck
from shoal_cluster.instance.stateful import StatefulService
from shoal_cluster.instance.stateless import StatelessService
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.runtime.journal.sqlite import SqliteEngine
from shoal_cluster.runtime.links.channel import Receiver
from shoal_cluster.scheduling.replanning import replanned
from shoal_cluster.scheduling.routing_table import JOURNAL, JournalInfo, RevisionInfo, RoutingTable, SyncRequest
from shoal_cluster.scheduling.traffic import Trial
from shoal_cluster.sequences.answers import STEP_KEY
from shoal_cluster.sequences.census import Janitor
from shoal_cluster.sequences.journal import Batch, Claim, End, Found, Lookup, Results
from tests.simulation.models import Caller, model_for
from tests.simulation.network import ModelThread, Process


class Store:
    """The journal's file. It keeps every batch, so that it can roll back by applying only the earlier ones."""

    def __init__(self, clock):
        self.clock, self.log = clock, []
        self.engine = SqliteEngine(":memory:", durable=False, wall=lambda: 1e9 + self._now)
        self.full_until = self._now = self.generation = 0

    def execute(self, batch, now=None):
        """SQLite has no generations, so this adds them as Redis has them."""
        self._now = self.clock.now if now is None else now
        for op in batch.operations if now is None else ():
            if isinstance(op, Claim) and op.generation not in (-1, self.generation):
                op.expected = "a token that no row has"
        self.log.append((self._now, batch, results := self.engine.execute(batch)))
        for found in (result for result in results.results if isinstance(result, Found)):
            found.generation = self.generation
        return results

    def roll_back(self, to):
        """Returns the operations that are undone. As an engine does after it may have lost writes, it ends all rows."""
        undone, kept, self.log = list(self.operations(since=to)), [entry for entry in self.log if entry[0] < to], []
        self.engine.close()
        for now, batch, _ in kept:
            self.execute(batch, now)
        self.lose_open_rows()
        self.forget_numbers()
        self.generation += 1
        return undone

    def forget_numbers(self):
        """They are renamed, because the engine keeps count of its keys."""
        if database := self.engine._database:
            database.execute("UPDATE keys SET key = randomblob(16) WHERE substr(key, 1, 1) = ?", (STEP_KEY,))

    def lose_open_rows(self):
        batches = [batch for _, batch, _ in self.log]
        claimed = {(b.model, op.scope): b for b in batches for op in b.operations if isinstance(op, Claim)}
        for (_, scope), batch in claimed.items():
            (found,) = self.execute(msgspec.structs.replace(batch, operations=[Lookup(scope, touch=False)])).results
            endings = [End(scope, row.pin, row.token, row.position, "lost") for row in found.rows if not row.reason]
            self.execute(msgspec.structs.replace(batch, operations=endings))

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

    async def call(self, method, model, revision, priority):
        assert method == "wake"
        self.clock.after(self.clock.latency(), self.deployment.wake, revision)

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
        try:
            self.gateway.submit(served or self.gateway.resolve(model), request, reply, math.inf, scope)
        except ShoalError as error:
            reply.send(Failure.of(error))


class Router(Member):
    def __init__(self, deployment):
        super().__init__(deployment, "router")
        self.gateway = Gateway(self.world.settings, "router", None)


class Instance(Member):
    def __init__(self, deployment, spec):
        super().__init__(deployment, spec.name)
        self.spec, self.thread, self.model = spec, ModelThread(self), model_for(self, spec)
        runner, settings = (
            Engine(self.model, spec, self.thread, SimpleNamespace(begin=id, end=int)),
            self.world.settings,
        )
        if spec.stateful:
            self.world.recovery = recovery = recovery_policy(runner)
            stepper = ModelStepper(runner, Path(), "")
            self.service = StatefulService(runner, HealthCheck(runner), stepper, recovery, settings, self.thread)
        else:
            self.service = StatelessService(runner, HealthCheck(runner), settings, self.thread)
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
        self.plans = {}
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

    def load(self, model, version, on_trial=False):
        if not on_trial:
            self.keep_only(model, version)
        spec = self.world.spec(model, version)
        config = spec.config.SerializeToString()
        self.revisions[f"{model}.{version}"] = SimpleNamespace(spec=spec, config=config, asleep=False)
        self.members += [Instance(self, spec) for _ in range(0 if spec.is_ensemble else 2)]
        if version > 1 or model == self.world.models[-1]:
            self.publish()

    def keep_only(self, model, version):
        for name, old in self.revisions.items():
            if old.spec.name == model and old.spec.version != version:
                self.withdrawn.setdefault(name, self.serial)

    def current(self, model):
        return [name for name, r in self.revisions.items() if r.spec.name == model and name not in self.withdrawn]

    def end_rollout(self, model, version, promotes):
        if len(current := self.current(model)) > 1 and current[-1] == f"{model}.{version}":
            self.keep_only(model, self.revisions[current[-1 if promotes else 0]].spec.version)
            self.publish()

    def put_to_sleep(self, name):
        revision = self.revisions[name]
        revision.asleep = True
        for member in self.members:
            if isinstance(member, Instance) and member.spec is revision.spec:
                self.withdrawn.setdefault(member.name, self.serial)
        self.publish()

    def wake(self, name):
        if (revision := self.revisions.get(name)) and revision.asleep:
            revision.asleep = False
            self.members += [Instance(self, revision.spec) for _ in range(2)]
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
            self.members += [
                Instance(self, r.spec) for r in self.revisions.values() if r.spec is old.spec and not r.asleep
            ]
        else:
            self.members.append(type(old)(self))
        self.publish()

    def publish(self):
        recovery, revisions = self.world.recovery, {}
        for name, revision in self.revisions.items():
            spec, recoverable = revision.spec, recovery.mode != "none"
            instances = {m.name: m.address for m in self.members if isinstance(m, Instance) and m.spec is spec}
            draining = frozenset(instances.keys() & self.withdrawn.keys())
            current = self.current(spec.name)
            on_trial = len(current) > 1 and name in current
            revisions[name] = RevisionInfo(
                *(spec.name, spec.version, revision.config, {}, recoverable, name not in self.withdrawn),
                *(instances, draining, dict.fromkeys(instances, "")),
                stateful=spec.stateful,
                movable=recoverable and recovery.visible,
                content=name,
                weight=0.5 if on_trial else None,
                trial=Trial("rollout", name != current[0]) if on_trial else None,
                dormant=revision.asleep,
                restarting=not (spec.is_ensemble or revision.asleep) and len(instances) - len(draining) < 2,
            )
        changed = replanned(self.plans, revisions.values(), self.clock.now, self.world.settings.retry_window_secs)
        table = RoutingTable(self.serial, revisions, journal=self.journal, replanned=changed)
        self.serial += 1
        self._published = self.journal
        for member in (member for member in self.members if member.report):
            member.call_later(self.clock.latency() * 3 if member.routing_table.serial else 0, member.follow, table)

    def _tick(self):
        is_quiet = self.clock.now > 15 and not self.withdrawn and not any(r.asleep for r in self.revisions.values())
        # Only the journal's clock needs a report then.
        self.clock.after(3 if is_quiet else 1, self._tick)
        self.subscribers.expire(self.clock.now)
        for member in (member for member in self.members if member.report):
            if member.kind == JOURNAL or not is_quiet:
                member.call_later(self.clock.latency(), member.send_report)
        for name in [name for name in self.revisions if any(name in r.in_use for r in self.subscribers.reports())]:
            self.wake(name)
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
