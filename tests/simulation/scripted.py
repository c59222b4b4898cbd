"""A simulated world without random faults or clients, in which a test sends each request itself."""

import contextlib
import math
from dataclasses import dataclass, field
from unittest import mock

from shoal_cluster.core.errors import ShoalError
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Failure, Request, Response
from shoal_cluster.routing.scope import Scope
from tests.simulation.models import Caller, Model, spec_for, tensor_of, values_in
from tests.simulation.processes import Deployment
from tests.simulation.world import World

_PLAIN = {"has_snapshots": True, "mode": "", "max_log_bytes": 2**20, "noisy": False, "streaming": "", "shared": False}
_PLAIN["is_cramped"] = False


@dataclass
class Sent:
    router: object
    results: list = field(default_factory=list)

    def __post_init__(self):
        self.reply = CallbackReply(self.results.append, sender=self.router)

    def cancel(self):
        self.router.post("client", self.reply.cancel)

    @property
    def answer(self):
        """The steps that the sequence has had, or a failure's code and whether it was applied."""
        if isinstance(result := self.results[-1], Response):
            return values_in(result.outputs["y"])[::2]
        return f"{result.code.name} {result.applied}"


class Script:
    def __init__(self, world):
        self.world, self.routers = world, world.living("router")
        self.delays = {}
        """How long each model takes for its next pieces of work, if not a moment."""

    def wait(self, seconds):
        clock = self.world.clock
        end = clock.now + seconds
        clock.after(seconds, lambda: None)
        while clock.now < end:
            clock.step()

    def send(self, model, value, key=0, *, router=0, stream=None, is_valid=True, sequence_id="s", version="", **fields):
        sent = Sent(self.routers[router])
        inputs = {"x" if is_valid else "other": tensor_of([value])}
        request = Request(inputs, sequence_id=sequence_id, request_id=key, **fields)

        def submit():
            gateway = sent.router.gateway
            try:
                scope = Scope(bool(version), stream=stream)
                gateway.submit(gateway.resolve(model, version), request, sent.reply, math.inf, scope)
            except ShoalError as error:
                gateway.step_missed(model, version, request, stream, Failure.of(error))
                sent.reply.send(Failure.of(error))

        sent.router.post("client", submit)
        return sent

    def say(self, *arguments, wait_s=2, **fields):
        sent = self.send(*arguments, **fields)
        self.wait(wait_s)
        return sent.answer

    def owner(self, model):
        (instance,) = (
            p for p in self.world.clock.processes.values() if p.alive and p.kind == model and p.service._owner._slots
        )
        return instance

    def kill(self, *processes):
        for process in processes:
            self.world._kill(process)


@contextlib.contextmanager
def scripted(*models, seed=1, **fixed):
    spec_for.cache_clear()  # Tests change the configs.
    world = World(
        seed, **_PLAIN | {"route": "history", "idle_s": 1000, "padding_bytes": 0, "instance_wait_s": 30} | fixed
    )
    world.models, world.slots, world.clock.latency = ["history", "echo", *models], 8, lambda: 0.002

    def compute(model):
        delays = script.delays.get(model.spec.name)
        model.instance.thread.sleep(delays.pop(0) if delays else 0.01)

    with world.running(), mock.patch.object(Model, "compute", compute), mock.patch.object(Caller, "BAD_LUCK", 0):
        world.deployments = [Deployment(world, "a")]
        world._run_until(lambda: len(world.living("router")) < 2)
        (script := Script(world)).wait(1)
        yield script
    spec_for.cache_clear()
