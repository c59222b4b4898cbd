"""One seeded schedule: its deployments, clients and faults, and the checks at its end."""

import contextlib
import itertools
import logging
from unittest import mock

from shoal_cluster.core.settings import Settings
from shoal_cluster.sequences.journal import Census, Keep
from shoal_cluster.sequences.recovery import RecoveryPolicy
from tests.simulation.clients import (
    KeyedPipeline,
    KeyedSequence,
    KeyedStateless,
    Keyless,
    KeylessStream,
    Sequence,
    SessionUser,
)
from tests.simulation.models import spec_for
from tests.simulation.network import Clock
from tests.simulation.processes import Deployment, Instance, Store

FAULTY_S, LIMIT_S, MAX_EVENTS = 6, 400, 200_000
ROUTES = ["history"] * 4 + ["ensemble", "caller", "stateful_caller"]
FAULTS = ["kill", "pause", "isolate", "cut", "sever"] * 3 + ["drain", "upgrade", "stop", "full", "rollback"]


class World:
    def __init__(self, seed, trace=None, **fixed):
        """`fixed` replaces any of the choices that the seed makes here."""
        self.clock = Clock(seed)
        self.clock.trace, random = trace, self.clock.random
        self.numbers, self.store = itertools.count(1), Store(self.clock)
        mode = random.choice(["exact", "exact", "replay", "replay", "replay", "none"])
        self.recovery = RecoveryPolicy(
            mode, mode == "exact" or random.random() < 0.5, random.choice([2**20] * 5 + [300])
        )
        self.noisy = mode != "replay" or random.random() < 0.3
        self.route = random.choice(ROUTES)
        self.idle_s, self.slots = random.choice([1] + [20] * 8 + [100]), random.choice([1, 2, 2, 4])
        self.decoupled = self.route == "history" and random.random() < 0.2
        self.settings = Settings(instance_wait_secs=random.choice([2, 5, 30]), session_idle_secs=20)
        self.shared, self.fault_kinds = random.random() < 0.15, FAULTS
        vars(self).update(fixed)
        # A caller that waits for a slot keeps the slot's holder from its next step, and no key outlasts a long wait.
        if "caller" in self.route or self.idle_s > 60:
            self.slots = 8
        self.models = list(dict.fromkeys(["history", "echo", self.route]))
        self.faults, self.breaks, self.undone, self.version = set(), 0, [], 1

    def spec(self, model, version):
        return spec_for(model, version, idle_s=self.idle_s, slots=self.slots, decoupled=self.decoupled)

    def living(self, kind):
        return [p for p in self.clock.processes.values() if p.alive and p.kind == kind and p.routing_table.serial]

    def is_rough(self):
        return self.faults or self.shared or any(client.unruly for client in self.clients)

    def may_lose(self):
        recovery = self.recovery
        must_replay = recovery.mode == "replay" and not recovery.visible
        fragile = must_replay and (recovery.max_log_bytes < 2**20 or self.decoupled or self.route == "stateful_caller")
        fragile |= recovery.mode == "none" or (recovery.mode == "replay" and self.noisy)
        return "rollback" in self.faults or (fragile and (self.faults or self.shared))

    def is_exposed(self, client):
        if isinstance(client, Sequence):
            return client.is_exposed_by(self.undone)
        return any(isinstance(op, Keep) and client.name.encode() in op.key for op in self.undone)

    def add_client(self, sequence_id=""):
        kinds = [KeyedSequence, Keyless] + [KeyedPipeline, KeylessStream] * (self.route != "caller")
        kind = self.clock.random.choice(kinds + [SessionUser] * (self.route == "history" and not sequence_id))
        self.clients.append(kind(self, f"{kind.__name__}{len(self.clients)}", self.route, sequence_id))

    def run(self):
        self.clock.log(self.recovery, {k: v for k, v in vars(self).items() if isinstance(v, int | str)}, self.settings)
        with self.clock.installed(), mock.patch.object(logging.Logger, "handle", self._logged):
            try:
                self._run()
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
        self.clients = [KeyedStateless(self, "KeyedStateless", "echo")]
        for _ in range(4):
            self.add_client()
        for _ in range(random.choice([0, 2, 4, 8, 12])):
            clock.after(random.random() * FAULTY_S, self._inject_fault)
        self._run_until(lambda: [c.name for c in self.clients if not c.done or any(a.is_open for a in c.attempts)])
        self._run_until(lambda: clock.now < FAULTY_S or next(self._leftovers(), None))
        for client in self.clients:
            if not self.is_exposed(client):
                client.audit()

    def _run_until(self, unfinished):
        events = 0
        while what := unfinished():
            assert self.clock.now < LIMIT_S and events < MAX_EVENTS, f"stuck: {what}"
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
            if isinstance(process, Instance) and process.spec.stateful:
                owner = process.service._owner
                if owner._held or owner._waiting or process.model.memory:
                    yield f"{process} has a sequence"

    def _inject_fault(self):
        clock, random = self.clock, self.clock.random
        living = [process for process in clock.processes.values() if process.alive]
        victim = random.choice(living + [p for p in living if p.kind in ("history", self.route)])
        fault, until = random.choice(self.fault_kinds), clock.now + random.random() * random.choice([1, 6, 6, 12])
        clock.log("FAULT", fault, victim, f"until {until:.3f}")
        self.faults.add(fault)
        self.breaks += fault in ("kill", "sever", "rollback")
        if fault == "kill":
            self._kill(victim)
        elif fault == "pause":
            victim.paused_until = max(victim.paused_until, until)
        elif fault in ("isolate", "cut"):
            for other in living if fault == "isolate" else random.sample(living, len(living) // 3):
                clock.cut_until[frozenset((victim, other))] = until
                clock.log("  from", other)
        elif fault == "sever" and victim.ends:
            for end in random.sample(victim.ends, random.randint(1, len(victim.ends))):
                end.sever()
        elif fault == "drain" and isinstance(victim, Instance):
            victim.deployment.drain(victim)
        elif fault == "upgrade":
            self.version += 1
            for deployment in self.deployments:
                deployment.load("history", self.version)
        elif fault == "stop" and victim.kind == "router":
            victim.call_soon(self._stop, victim)
        elif fault == "full":
            self.store.full_until = until
        elif fault == "rollback":
            self.undone += self.store.roll_back(clock.now - random.random() * 2)
            for journal in [process for process in living if process.kind == "journal"]:
                self._kill(journal)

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
