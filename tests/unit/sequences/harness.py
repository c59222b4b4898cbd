"""Routers, instances and a journal in one thread, with a fake clock and wires that lose nothing.

The model answers with all that its sequence has been sent, so a step that is lost, doubled or overtaken shows.
"""

import itertools
from collections import deque
from functools import partial

import msgspec

from shoal_cluster.core.address import Address
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Failure, Response
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.runtime.journal.sqlite import SqliteEngine
from shoal_cluster.scheduling.messages import Ping, Pong, Timing
from shoal_cluster.scheduling.routing_table import JournalInfo, RevisionInfo, RoutingTable
from shoal_cluster.sequences import answers
from shoal_cluster.sequences.census import Janitor
from shoal_cluster.sequences.executor import Executor, Job
from shoal_cluster.sequences.journal import Claim, Holder
from shoal_cluster.sequences.journal_client import JournalClient
from shoal_cluster.sequences.messages import Calls, Hello, Step
from shoal_cluster.sequences.owner import SequenceOwner
from shoal_cluster.sequences.recovery import RecoveryPolicy
from shoal_cluster.sequences.sequence_links import SequenceLinks
from shoal_cluster.sequences.sequence_router import CANCELLED, SequenceRouter
from tests.support.specs import account_of, spec_of

JOURNAL = JournalInfo("here", "n", None)
EXACT = RecoveryPolicy("exact", True, 2**20)
REPLAY = RecoveryPolicy("replay", False, 2**20)
NONE = RecoveryPolicy("none", False, 2**20)


def response_of(text):
    return Response({"history": Tensor("UINT8", (len(text),), text.encode())})


class Sent:
    """A request as its client sees it."""

    def __init__(self):
        self.results = []
        self.reply = CallbackReply(self.results.append)

    @property
    def text(self):
        """The model's answer or the failure's message, or None while there is neither."""
        if not self.results:
            return None
        last = self.results[-1]
        return last.message if isinstance(last, Failure) else bytes(last.outputs["history"].data).decode()

    @property
    def code(self):
        return self.results[-1].code


class Process:
    """While it is `paused` it reads nothing and its timers wait."""

    def __init__(self, cluster, name):
        self.cluster, self.name, self.paused, self.inbox = cluster, name, False, deque()
        self.journal = JournalClient("m", cluster.settings)
        self.journal.connected(lambda batch: cluster.batches.append((self, batch)))

    def wire_to(self, peer, receive):
        """Returns a function that sends `peer` a copy of a message, since senders change what they have sent."""

        def send(message):
            copy = msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message))
            if not {self.name, peer.name} <= self.cluster.partitioned:
                peer.inbox.append(partial(receive, copy))

        return send


class Router(Process):
    def __init__(self, cluster, name):
        super().__init__(cluster, name)
        self.router = SequenceRouter(
            "m", name, cluster.settings, self.journal, account_of(cluster.settings.max_queue_bytes)
        )
        self.counts = {}
        self.links = SequenceLinks(self.router, self.counts, is_driver=name == "driver")

    def advance(self, now):
        return min(self.links.advance(now), self.journal.advance(now))


class Instance(Process):
    """While it is `busy`, a batch that starts does not finish."""

    def __init__(self, cluster, name):
        super().__init__(cluster, name)
        self.owner = SequenceOwner(cluster.spec, cluster.recovery, cluster.settings, self.journal)
        self.executor = Executor(self, cluster.recovery)
        self.routers, self.job, self.busy = {}, None, False
        self.batches, self.endings, self.initial = [], [], ""

    def connect(self, router):
        to_router = self.wire_to(router, partial(router.links.receive, self.name))
        router.links.connected(self.name, router.wire_to(self, partial(self.receive, router.name, to_router)))

    def receive(self, name, send, message, now):
        if isinstance(message, Hello):
            self.routers[name] = self.owner.routers.connect(message, send)
        elif isinstance(message, Calls):
            self.owner.receive(self.routers[name], message, now)
        elif isinstance(message, Ping):
            self.owner.ping(self.routers[name])
        elif isinstance(message, Pong):
            self.owner.expiry.pong(self.routers[name], now)

    def advance(self, now):
        wake = self.owner.advance(now)
        if not self.job:
            if not isinstance(turn := self.owner.take(now), Job):
                return min(wake, turn)
            self.job = turn
            if runnable := self.executor.prepare(turn):
                self.batches.append([pending.held.sequence_id for pending in runnable])
        hangs = [p for p in self.job.steps if p.step.request == b"!" or (p.logged and p.step.request == b"@")]
        if self.job.steps and (self.busy or hangs):
            return wake
        waited_s = max((now - pending.arrived for pending in self.job.steps if not pending.logged), default=0)
        job, self.job, timing = self.job, None, Timing(len(self.job.steps), int(waited_s * 1e9))
        is_spoiled = len(job.steps) > 1 and any(pending.step.request == b"?" for pending in job.steps)
        for pending in job.steps:
            if is_spoiled:
                pending.held.state.append("spoiled")
                self.executor.discard(pending, None, tainted=True)
            elif not pending.lost:
                pending.held.state.append(pending.step.request.decode().strip("[]"))
                pending.timing = timing
                self.executor.conclude(pending, [response_of("".join(pending.held.state))], 0)
            self.owner.finished(pending, now)
        self.owner.job_done(now)
        return now

    def begin(self, sequence_id, saved):
        return [self.initial if saved is None else saved.decode()]

    def save(self, sequence_id, state):
        return "".join(state).encode()

    def end(self, sequence_id, reason):
        self.endings.append((sequence_id, reason))


class Cluster:
    """`cluster["A"]` is an instance, and `cluster["x"]` a router. By default the idle limit is 10 seconds."""

    def __init__(self, batching="oldest {}", slots=2, instances="A", recovery=EXACT, extra="", idle_s=10, **settings):
        idle = f"max_sequence_idle_microseconds: {idle_s * 10**6}"
        self.spec = spec_of(f"max_batch_size: {slots} sequence_batching {{ {idle} {batching} }} {extra}")
        self.recovery, self.settings, self.now, self._serials = recovery, Settings(**settings), 0, itertools.count(1)
        self.engine = SqliteEngine(":memory:", durable=False, wall=lambda: 10**9 + self.now)
        self.janitor = Janitor(self.engine.execute, JOURNAL, self.settings)
        self.batches, self.journal_answers, self._next_census = deque(), True, 0
        self.partitioned = set()
        """The names of processes that do not hear each other."""
        self.routers = {name: Router(self, name) for name in ("x", "y", "driver")}
        self.instances = {}
        self.update(instances)

    def __getitem__(self, name):
        return (self.routers | self.instances)[name]

    def update(self, *versions, draining="", stateless=False):
        """Publishes the instances of versions 1, 2 and so on, of which the last is current. Any others die."""
        revisions, config, recovery = {}, self.spec.config.SerializeToString(), self.recovery
        for version, names in enumerate(versions, 1):
            addresses, current = {name: Address(name, "", "", 0) for name in names}, version == len(versions)
            revisions[f"r{version}"] = RevisionInfo(
                *("m", version, config, {}, recovery.mode != "none", current, addresses, frozenset(draining)),
                stateful=not (stateless and current),
                movable=recovery.visible,
                content=f"content{version}",
            )
        self.table = RoutingTable(next(self._serials), revisions, journal=JOURNAL)
        before = self.instances
        self.instances = {name: before.get(name) or Instance(self, name) for name in "".join(versions)}
        for router in self.routers.values():
            router.links.update(self.table, self.now)
            for name in sorted(self.instances.keys() - before.keys()):
                self.instances[name].connect(router)
        self.settle()

    def kill_router(self, name):
        del self.routers[name]
        for instance in self.instances.values():
            instance.owner.routers.disconnect(instance.routers.pop(name))

    def settle(self):
        """Does all that can happen without time passing, and returns when the next timer is due."""
        for _ in range(1000):
            awake = [process for process in (self.routers | self.instances).values() if not process.paused]
            for process in awake:
                while process.inbox:
                    process.inbox.popleft()(self.now)
            wake = min(process.advance(self.now) for process in awake)
            while self.journal_answers and self.batches:
                process, batch = self.batches.popleft()
                results = self.engine.execute(msgspec.structs.replace(batch, model="n/m"))
                process.inbox.append(partial(process.journal.receive, results))
            if wake > self.now and not any(process.inbox for process in awake):
                return wake
        raise AssertionError("the processes never come to rest")

    def at(self, now):
        while (wake := self.settle()) <= now or self.now < now:
            self.now = min(wake, now, self._next_census)
            if self.now == self._next_census:
                self._next_census += 2
                self.janitor.take_census(self.table, ["n/m"] * self.journal_answers)

    def set(self, names, **flags):
        for name in names:
            vars(self[name]).update(flags)
        self.settle()

    def send(self, sequence_id, value, key="", router="x", priority=0, timeout_s=0, pin=0, session="", **fields):
        """Submits a step. A value that starts with [ starts a sequence, one that ends with ] ends it, and ! hangs.

        @ hangs only when it is replayed, and ? spoils a batch that it shares.
        """
        sent, router = Sent(), self[router].router
        step = Step(value.encode(), b"", b"", "[" in value, "]" in value, priority)
        step.number, step.blocks = fields.pop("number", None), fields.pop("blocks", False)
        step.is_visitor, step.again = fields.pop("is_visitor", False), fields.pop("again", False)
        if key or step.number is not None:
            step.key = answers.key_of(key) if key else answers.STEP_KEY + bytes([step.number])
            step.fingerprint = answers.digest_of(value)
        pool = router.pools[f"r{pin}" if pin else max(router.pools)]
        call = router.new_call(step, sequence_id, session, pool, sent.reply)
        for name, field in (fields | {"repeatable": bool(step.key), "pin": pin}).items():
            setattr(call, name, field)
        sent.reply.on_cancel = lambda: router.give_up(call, CANCELLED, self.now)
        router.submit(call, timeout_s, self.now)
        return sent

    def step(self, *arguments, **options):
        sent = self.send(*arguments, **options)
        self.settle()
        return sent

    def say(self, *arguments, **options):
        return self.step(*arguments, **options).text

    def ask(self, operation):
        results = []
        self["x"].journal.call(operation, lambda result, now: results.append(result))
        self.settle()
        return results[0]

    def open_session(self, session):
        holder, ttl_ms = str(Holder(JOURNAL.deployment, "content1", 1)), int(self.settings.session_idle_secs * 1e3)
        assert self.ask(Claim(answers.scope_of(0, session), 0, "", 0, True, "0.session", holder, ttl_ms, 100))
