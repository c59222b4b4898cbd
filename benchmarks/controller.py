"""Runs the real controller on Ray, with its checkpoint and its subscriptions, against a simulated large cluster.

One actor answers for all the instances, and one process holds all the routers' subscriptions, so every call is real.
"""

import asyncio
import os
import statistics
import tempfile
import time
from functools import partial
from types import SimpleNamespace
from typing import Any

import psutil
import ray
import uvloop

from benchmarks.rounds import Plan
from shoal_cluster.controller import instance_manager, model_manager, reconciler
from shoal_cluster.controller.actor import Controller
from shoal_cluster.controller.checkpoint import DeploymentSpec
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.core.address import Address
from shoal_cluster.core.formats import pack, unpack
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance.spec import Condition, Health, InstanceArguments, Loaded, ProcessMemory
from shoal_cluster.runtime import ray_internals
from shoal_cluster.runtime.actors import CONTROLLER, start_actor
from shoal_cluster.runtime.subscription import Subscription
from shoal_cluster.scheduling.routing_table import Report, RoutingTable
from shoal_cluster.scheduling.statistics import Counts
from tests.support.cluster import Cluster
from tests.support.models import ROOT, XY, write_model

_MODELS, _COPIES, _NODES, _ROUTERS = 100, 10, 100, 100
_CHANGES = 10
_WINDOW_S = 30  # The counts are saved once in this time.


class Instances:
    """Stands for every instance's actor. An instance is ready at once, and fails when it is told to."""

    def __init__(self) -> None:
        self._failures: dict[str, asyncio.Event] = {}

    async def watch(self, arguments: bytes, node: str, name: str, seen: int) -> bytes:
        if seen:
            await self._failures.setdefault(name, asyncio.Event()).wait()
            return b""
        loaded = Loaded(unpack(arguments, InstanceArguments, "").revision.config, recoverable=False)
        address = Address(name, node, f"/tmp/ray/shoal-0/{name}.sock", 1, "10.0.0.1", 20000, os.urandom(32))
        return pack(Health(1, Condition.READY, "", node, 1, address, loaded))

    async def ping(self, *_: object) -> bytes:
        return pack(ProcessMemory())

    async def fail(self, name: str) -> None:
        self._failures.setdefault(name, asyncio.Event()).set()


class SimulatedController(Controller):
    """The real controller, which is shown nodes that do not exist and starts no process."""

    async def __init__(self, deployment: bytes, instances: Any) -> None:  # type: ignore[misc]
        def start(kind: type, server: str, name: str, arguments: bytes, *_: object, **options: Any) -> object:
            node = options["label_selector"]["ray.io/node-id"]
            watch = SimpleNamespace(remote=partial(instances.watch.remote, arguments, node))
            return SimpleNamespace(watch=watch, ping=instances.ping, stop=instances.ping)

        def count_and_put(namespace: str, key: str, value: bytes, overwrite: bool) -> bool:
            self._written_bytes += len(value)
            return put(namespace, key, value, overwrite)

        nodes = [Node(f"{number:056}", "10.0.0.1", {}, {"CPU": 16}, {"CPU": 16}) for number in range(_NODES)]
        reconciler.live_nodes = model_manager.live_nodes = lambda: nodes
        instance_manager.start_actor = start
        self._written_bytes, put, ray_internals.kv_put = 0, ray_internals.kv_put, count_and_put
        await Controller.__init__(self, deployment, "")

    async def facts(self) -> tuple[int, int]:
        return os.getpid(), self._written_bytes


class _Router:
    """A real subscription. While it is busy, its report has new counts for a tenth of the models each second."""

    def __init__(self, controller: Any, number: int) -> None:
        self.is_busy = False
        self._statistics = {f"m{(number + offset) % _MODELS}": {1: Counts()} for offset in range(_MODELS // 10)}
        self._changed = asyncio.Event()
        self.subscription = Subscription("router", lambda: controller, lambda table: self._changed.set(), self._report)

    async def until(self, condition: Any) -> float:
        while not condition(self.subscription.routing_table):
            self._changed.clear()
            await self._changed.wait()
        return time.monotonic()

    def _report(self) -> Report:
        for versions in self._statistics.values() if self.is_busy else ():
            versions[1].successes += 1
        return Report(statistics=self._statistics)


def run(plan: Plan) -> None:
    with tempfile.TemporaryDirectory() as folder, Cluster() as cluster:
        for number in range(_MODELS):
            write_model(f"{folder}/models", f"m{number}", f"{XY} instance_group {{ count: {_COPIES} }}")
        cluster.environment["PYTHONPATH"] = str(ROOT)
        cluster.start_head()
        print(cluster.run("python", "-m", __name__, cluster.address, folder).strip())


async def _measure(folder: str) -> None:
    settings = Settings(model_repository=[f"{folder}/models"], cache_dir=f"{folder}/cache", log_info=False)
    deployment = DeploymentSpec(settings, time.time(), "", on_head=True)
    instances = start_actor(Instances, settings.name, "instances")
    controller = start_actor(SimulatedController, settings.name, CONTROLLER, deployment.pack(), instances)
    routers = [_Router(controller, number) for number in range(_ROUTERS)]
    began = time.monotonic()
    await routers[0].subscription.call("configure", deployment, "application")
    seconds = time.monotonic() - began
    print(f"{_MODELS * _COPIES:,} instances are placed, and known to {_ROUTERS} routers, in {seconds:.1f} s.\n")
    print("| The routers | Controller, cores | Written to the GCS, kB/s | A death reaches the last router, s |")
    print("|---|--:|--:|--:|")
    for name in ("are idle", "all have traffic"):
        for router in routers:
            router.is_busy = name != "are idle"
        await asyncio.sleep(5)
        pid, written_before = await controller.facts.remote()
        cpu_before = sum(psutil.Process(pid).cpu_times()[:2])
        await asyncio.sleep(_WINDOW_S)
        cores = (sum(psutil.Process(pid).cpu_times()[:2]) - cpu_before) / _WINDOW_S
        written_kb = ((await controller.facts.remote())[1] - written_before) / 1e3 / _WINDOW_S
        delays = [await _spread_a_death(instances, routers, number) for number in range(_CHANGES)]
        spread = f"{statistics.median(delays):.2f} ({min(delays):.2f}-{max(delays):.2f})"
        print(f"| {name} | {cores:.2f} | {written_kb:.1f} | {spread} |")


async def _spread_a_death(instances: Any, routers: list[_Router], number: int) -> float:
    def is_replaced(table: RoutingTable) -> bool:
        return victim not in (own := table.revisions[revision].instances) and len(own) == _COPIES

    revision, info = sorted(routers[0].subscription.routing_table.revisions.items())[number]
    victim, began = min(info.instances, key=lambda name: hash((name, number))), time.monotonic()
    instances.fail.remote(victim)
    heard = await asyncio.gather(
        *(router.until(lambda t: victim not in t.revisions[revision].instances) for router in routers)
    )
    await asyncio.gather(*(router.until(is_replaced) for router in routers))
    return max(heard) - began


if __name__ == "__main__":
    import sys

    from benchmarks import controller  # Ray's workers must find the actors' classes under this name.

    ray.init(address=sys.argv[1], log_to_driver=False)
    uvloop.run(controller._measure(sys.argv[2]))
