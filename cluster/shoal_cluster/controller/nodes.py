"""Asks Ray about its nodes, asks its autoscaler for one with a GPU, and reads their GPUs."""

import asyncio
import contextlib
from collections.abc import Collection
from typing import Any

import ray
from ray.exceptions import RayError

from shoal_cluster.controller.plan import placement
from shoal_cluster.controller.plan.metrics import GpuReadings
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.instance.spec import InstanceSpec
from shoal_cluster.runtime import ray_internals
from shoal_cluster.runtime.actors import do_nothing, remote
from shoal_cluster.runtime.gpus import read_gpus
from shoal_cluster.runtime.process import spawn

_SCRAPE_WAIT_S = 1
_READ_TIMEOUT_S = 30


def live_nodes() -> list[Node]:
    available, draining = ray_internals.available_resources(), ray_internals.draining_nodes()
    return [
        Node(
            key, node["NodeManagerAddress"], node["Labels"], node["Resources"], available.get(key, {}), key in draining
        )
        for node in ray.nodes()
        for key in [node["NodeID"]]
        if node["Alive"]
    ]


class GpuDemand:
    """Shows Ray's autoscaler the instances that name a GPU and have no node, with a pending task for each kind."""

    def __init__(self) -> None:
        self._tasks: dict[tuple[int, frozenset[tuple[str, str]]], Any] = {}

    def show(self, waiting: Collection[InstanceSpec]) -> None:
        wanted = {(s.device_id + 1, frozenset(placement.label_selector(s.policy).items())) for s in waiting}
        for key in self._tasks.keys() - wanted:
            ray.cancel(self._tasks.pop(key))
        for gpus, labels in wanted - self._tasks.keys():
            task = remote(do_nothing).options(num_cpus=0, num_gpus=gpus, label_selector=dict(labels))
            self._tasks[gpus, labels] = task.remote()


class GpuReader:
    """Reads the GPUs of other nodes. A node that is slow to answer keeps its last readings for a while."""

    def __init__(self) -> None:
        self._latest: dict[str, GpuReadings] = {}
        self._reading: dict[str, asyncio.Task[None]] = {}

    async def read(self, nodes: Collection[str]) -> dict[str, GpuReadings]:
        for node in set(nodes) - self._reading.keys():
            self._reading[node] = spawn(self._read(node))
        if self._reading:
            await asyncio.wait(list(self._reading.values()), timeout=_SCRAPE_WAIT_S)
        self._latest = {node: readings for node, readings in self._latest.items() if node in nodes}
        return dict(self._latest)

    async def _read(self, node: str) -> None:
        task = remote(read_gpus).options(num_cpus=0, scheduling_strategy=ray_internals.on_node(node, strictly=True))
        readings = {}
        try:
            with contextlib.suppress(TimeoutError, RayError):
                readings = await asyncio.wait_for(task.remote(), _READ_TIMEOUT_S)
        finally:
            self._latest[node] = readings
            del self._reading[node]
