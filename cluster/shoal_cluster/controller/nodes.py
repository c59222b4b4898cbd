"""Asks Ray about its nodes and what runs on them."""

import asyncio

import psutil
import ray
from ray.exceptions import RayError

from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.runtime import ray_internals
from shoal_cluster.runtime.actors import remote

_PROBE_TIMEOUT_S = 8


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


async def is_running(node_id: str, pid: int) -> bool | None:
    """Tells a process that is too busy to answer from one that is paused. Returns None if the node is silent."""
    probe = remote(_is_running).options(num_cpus=0, scheduling_strategy=ray_internals.on_node(node_id, strictly=True))
    try:
        return bool(await asyncio.wait_for(probe.remote(pid), _PROBE_TIMEOUT_S))
    except (TimeoutError, RayError):
        return None


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
