"""One seeded schedule: its deployments, clients and faults, and the checks at its end."""

import contextlib
import itertools
import logging
from dataclasses import dataclass
from unittest import mock

import msgspec

from shoal_cluster.core.settings import Settings
from shoal_cluster.sequences.journal import Census
from tests.simulation.clients import (
    Driving,
    KeyedSequence,
    KeyedStateless,
    KeyedStream,
    Keyless,
    KeylessStream,
    KeyReuser,
    Numbered,
    Sequence,
    SessionUser,
)
from tests.simulation.models import spec_for
from tests.simulation.network import Clock
from tests.simulation.processes import Deployment, Instance, Store

FAULTY_S, LIMIT_S, MAX_EVENTS = 6, 600, 400_000
ROUTES = {
    "history": [],
    "ensemble": [],
    "caller": [],
    "stateful_caller": [],
    "driver": [],
    "outer": ["caller"],
    "deep": ["caller", "outer"],
}
"""The models that clients call, and those that each needs besides `history` and `echo`."""
FAULTS = ["kill", "pause", "isolate", "cut", "sever"] * 3 + ["drain", "upgrade", "rollout", "sleep", "stop", "full"]


@dataclass
class Fault:
    kind: str
    victims: list
    until: float


class World:
    def __init__(self, seed, trace=None, **fixed):
        """`fixed` replaces any of the choices that the seed makes here."""
        self.clock = Clock(seed)
        self.clock.trace, random = trace, self.clock.random
        self.numbers, self.store = itertools.count(1), Store(self.clock)
        self.has_snapshots = random.random() < 0.6
        self.mode = random.choice(["", "", "", "replay", "none"])
        self.max_log_bytes = random.choice([2**20] * 5 + [600])
        self.noisy = random.random() < (0.9 if self.has_snapshots and not self.mode else 0.2)
        self.route = random.choice(["history"] * 4 + list(ROUTES))
        self.idle_s, self.slots = random.choice([1] + [20] * 8 + [100]), random.choice([1, 2, 2, 4])
        self.streaming = random.choice([""] * 6 + ["decoupled", "iterative"]) if self.route == "history" else ""
        self.rows_at_once = random.choice([1, 2])
        self.has_correlation_ids = self.route not in ("caller", "outer") or random.random() < 0.6
        self.padding_bytes = random.choice([0] * 9 + [8000])
        self.instance_wait_s = random.choice([2, 5, 30])
        self.shared, self.fault_kinds = random.random() < 0.15, FAULTS + ["rollback"] * 2 * (random.random() < 0.3)
        if seed % 3 == 2:  # Some histories need several faults of one kind, and a free slot at each instance.
            self.fault_kinds, self.slots = random.sample(self.fault_kinds, 2), random.choice([self.slots, 8])
        self.is_cramped = seed % 10 == 7
        vars(self).update(fixed)
        retry_bytes = 40_000 if self.padding_bytes else 2**28  # That is room for a few replies, and for most keys.
        self.settings = Settings(instance_wait_secs=self.instance_wait_s, session_idle_secs=20, retry_bytes=retry_bytes)
        if self.is_cramped:  # Four requests may wait for a model, and six at a router.
            self.settings = msgspec.structs.replace(self.settings, max_queue_bytes=10_000, max_reply_bytes=5000)
        if self.idle_s > 60:  # No key outlasts the wait for the slot of a client that is cut off.
            self.slots = 8
        self.models = list(dict.fromkeys(["history", "echo", *ROUTES[self.route], self.route]))
        self.faults, self.notes, self.undone, self.version, self.heirs_due = [], set(), [], 1, 0

    def spec(self, model, version):
        options = {"idle_s": self.idle_s, "slots": self.slots, "decoupled": bool(self.streaming)}
        # Specs are cached, and an iterative model changes its own.
        return spec_for(model, version, self.mode, self.max_log_bytes, streaming=self.streaming, **options)

    def living(self, kind):
        return [p for p in self.clock.processes.values() if p.alive and p.kind == kind and p.routing_table.serial]

    @property
    def sequences(self):
        return [client for client in self.clients if isinstance(client, Sequence)]

    def note(self, event, names):
        self.notes.update((event, name) for name in names)

    def has_noted(self, event, client):
        return (event, client.name) in self.notes

    def faults_of(self, client):
        """Returns the faults whose victim has had a message about the client, or leaves its way without instances."""
        names = {client.name, client.sequence_id}
        struck = {victim for fault in self.faults for victim in fault.victims}
        spared = {
            (p.deployment, p.spec)
            for p in self.clock.processes.values()
            if isinstance(p, Instance) and p not in struck and p.alive
        }

        def is_touched(victim):
            is_last = isinstance(victim, Instance) and (victim.deployment, victim.spec) not in spared
            return victim.kind == "journal" or is_last or victim.clients & names

        return [fault for fault in self.faults if any(map(is_touched, fault.victims))]

    def is_fragile(self):
        """Says whether the sequences can fail to be recovered, as the manual lists it."""
        recovery = self.recovery
        may_lack_log = self.max_log_bytes < 2**20 or self.streaming or self.route == "stateful_caller"
        is_replayed = recovery.mode == "replay"
        return recovery.mode == "none" or (is_replayed and (self.noisy or (may_lack_log and not recovery.visible)))

    def has_forgotten(self, client):
        """Says whether the journal has lost one of the client's keys, so that a repeat can run again."""
        return any(client.sequence_id.encode() in op.scope + getattr(op, "key", b"") for op in self.undone)

    def add_client(self, elder=None, kind=None):
        kinds = [KeyedSequence, Keyless] + [KeyedStream, KeylessStream, Numbered] * self.has_correlation_ids
        kind = kind or self.clock.random.choice(kinds + [SessionUser] * (self.route == "history" and not elder))
        arguments = self, len(self.clients), self.route
        self.clients.append(Driving(*arguments) if self.route == "driver" else kind(*arguments, elder))

    def add_heir(self, elder):
        if type(elder) is KeyedSequence and self.has_correlation_ids and self.clock.random.random() < 0.5:
            self.heirs_due += 1
            expires = elder.applied[0] + self.settings.retry_window_secs
            self.clock.after(max(expires - self.clock.now - 0.5, 0), self._add_reuser, elder)
        else:
            self.add_client(elder)

    def _add_reuser(self, elder):
        self.heirs_due -= 1
        self.add_client(elder, KeyReuser)

    def run(self):
        self.clock.log({k: v for k, v in vars(self).items() if isinstance(v, int | str)}, self.settings)
        with self.running():
            self._run()

    @contextlib.contextmanager
    def running(self):
        with self.clock.installed(), mock.patch.object(logging.Logger, "handle", self._logged):
            try:
                yield
            finally:
                for process in self.clock.processes.values():
                    process.alive = False
                    if isinstance(process, Instance) and process.thread.is_alive() and not process.thread._error:
                        process.thread.resume()
                self.store.engine.close()

    def _run(self):
        clock, random = self.clock, self.clock.random
        self.deployments = [Deployment(self, name) for name in "ab"[: 1 + self.shared]]
        self._run_until(lambda: not self.living("router") and "no router")
        self.clients = [KeyedStateless(self, 0, "echo")]
        for _ in range(4):
            self.add_client()
        for _ in range(random.choice([0, 2, 4, 8, 12])):
            clock.after(random.random() * FAULTY_S, self._inject_fault)
        if self.route == "driver":  # Its requests can outlast the retry window.
            clock.after(random.random() * 80, self._inject_fault)
        self._run_until(
            lambda: self.heirs_due or [c.name for c in self.clients if not c.done or any(a.is_open for a in c.attempts)]
        )
        self._run_until(lambda: clock.now < FAULTY_S or next(self._leftovers(), None))
        for client in self.clients:
            client.audit()

    def _run_until(self, unfinished):
        events, limit_s = 0, LIMIT_S * (1 + 2 * self.shared)  # Each move between deployments may need a whole replay.
        while what := unfinished():
            assert self.clock.now < limit_s and events < MAX_EVENTS, f"stuck: {what}"
            for _ in range(50):
                self.clock.step()
            events += 50

    def _logged(self, record):
        """The services log an exception that they did not expect, and carry on."""
        if record.exc_info and not isinstance(error := record.exc_info[1], SystemExit):
            self.clock.after(0, mock.Mock(side_effect=error))

    def _leftovers(self):
        latest = {
            batch.model: results.results[0]
            for _, batch, results in self.store.log[-12:]
            if batch.operations == [Census()]
        }
        if len(latest) < len(self.store.engine.models()) or any(p.rows or p.has_keys for p in latest.values()):
            yield f"the journal has {latest}"
        for deployment in self.deployments:
            if deployment.withdrawn:
                yield f"{deployment.withdrawn} never stopped"
        for process in (process for process in self.clock.processes.values() if process.alive):
            if process.gateway and (used := process.report().in_use):
                yield f"{process} uses {used}"
            if process.gateway and process.gateway.budget.used_bytes:
                yield f"{process} has not given back its memory"
            if isinstance(process, Instance) and process.spec.stateful:
                owner = process.service._owner
                if owner._slots or owner._waiting or process.model.memory:
                    yield f"{process} has a sequence"

    def _inject_fault(self):
        clock, random = self.clock, self.clock.random
        living = [process for process in clock.processes.values() if process.alive]
        if not living:
            return
        victim = random.choice(living + [p for p in living if p.kind in ("history", self.route)])
        fault, until = random.choice(self.fault_kinds), clock.now + random.random() * random.choice([1, 6, 6, 12])
        clock.log("FAULT", fault, victim, f"until {until:.3f}")
        journals = [process for process in living if process.kind == "journal"]
        stores = [process for process in clock.processes.values() if process.kind == "journal"]  # All may be down.
        self.faults.append(record := Fault(fault, stores if fault in ("full", "rollback") else [victim], until))
        if fault == "kill":
            self._kill(victim)
        elif fault == "pause":
            victim.paused_until = max(victim.paused_until, until)
            if isinstance(victim, Instance) and random.random() < 0.5:  # Its work then moves to one that wakes later.
                record.until = until + random.random() * 6
                for peer in (p for p in living if p.kind == victim.kind and p is not victim):
                    peer.paused_until = max(peer.paused_until, record.until)
                    record.victims.append(peer)
        elif fault in ("isolate", "cut"):
            for other in living if fault == "isolate" else random.sample(living, len(living) // 3):
                clock.cut_until[frozenset((victim, other))] = until
                clock.log("  from", other)
                record.victims += [other] * (fault == "cut")
        elif fault == "sever" and victim.ends:
            for end in random.sample(victim.ends, random.randint(1, len(victim.ends))):
                end.sever()
        elif fault == "drain" and isinstance(victim, Instance):
            victim.deployment.drain(victim)
        elif fault in ("upgrade", "rollout"):
            self._release(victim.kind if isinstance(victim, Instance) else "history", until, fault == "rollout")
            record.victims = []
        elif fault == "sleep" and isinstance(victim, Instance) and victim.deployment.current(victim.kind):
            record.victims = [p for p in living if p.kind == victim.kind and p.deployment is victim.deployment]
            victim.deployment.put_to_sleep(victim.deployment.current(victim.kind)[0])
        elif fault == "stop" and victim.kind == "router":
            victim.call_soon(self._stop, victim)
        elif fault == "full":
            self.store.full_until = until
        elif fault == "rollback":
            self.undone += [op for op in self.store.roll_back(clock.now - random.random() * 2) if hasattr(op, "scope")]
            for journal in journals:
                self._kill(journal)

    def _release(self, model, until, on_trial):
        self.version += 1
        promotes = self.clock.random.random() < 0.5
        for deployment in self.deployments:
            deployment.load(model, self.version, on_trial and len(deployment.current(model)) == 1)
            self.clock.after(until - self.clock.now, deployment.end_rollout, model, self.version, promotes)

    def _kill(self, victim):
        victim.die()
        self.clock.after(self.clock.random.random() * 2, victim.deployment.bury, victim)

    def _stop(self, router):
        router.gateway.stopping = True
        with contextlib.suppress(StopIteration):
            router.gateway.close().send(None)
        self.clock.after(1, router.deployment.bury, router)


def failure_of(seed, **fixed):
    """Runs one schedule, and returns a description of its failure or None."""
    try:
        World(seed, **fixed).run()
    except Exception as error:
        return f"seed {seed}: {error!r}"
    return None
