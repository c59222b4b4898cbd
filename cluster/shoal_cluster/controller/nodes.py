"""Asks Ray about its nodes and what runs on them."""

import asyncio
import functools
from typing import Any

import psutil
import ray
from ray._private.state import state as cluster_state
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shoal_cluster.controller.placement import Node
from shoal_cluster.kv import ray_namespace

_PROBE_TIMEOUT_S = 8
# Each call of ray.remote makes a new class, which every process that sees one of its handles keeps for good.
_remote: Any = functools.cache(ray.remote)


def live_nodes() -> list[Node]:
    available, draining = cluster_state.available_resources_per_node(), cluster_state.get_draining_nodes()
    return [
        Node(
            key, node["NodeManagerAddress"], node["Labels"], node["Resources"], available.get(key, {}), key in draining
        )
        for node in ray.nodes()
        for key in [node["NodeID"]]
        if node["Alive"]
    ]


def on_node(node_id: str, *, strictly: bool) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=not strictly, _spill_on_unavailable=not strictly)


def start_actor(kind: type, server: str, name: str, *arguments: object, **options: Any) -> Any:
    """Detached, so that it outlives whoever started it. If the name is taken, that actor is returned."""
    options = {"num_cpus": 0, "enable_task_events": False, "max_concurrency": 10_000, **options}
    named = _remote(kind).options(
        name=name, namespace=ray_namespace(server), lifetime="detached", get_if_exists=True, **options
    )
    return named.remote(*arguments)


def find_actor(server: str, name: str) -> Any:
    try:
        return ray.get_actor(name, namespace=ray_namespace(server))
    except ValueError:
        return None


def kill_actor(server: str, name: str) -> None:
    if actor := find_actor(server, name):
        ray.kill(actor)


def kill_remaining_actors(server: str) -> None:
    """Those that routers have started, such as graph sessions."""
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if actor["namespace"] == ray_namespace(server) and actor["name"] != "controller":
            kill_actor(server, actor["name"])


async def is_running(node_id: str, pid: int) -> bool | None:
    """Tells a process that is too busy to answer from one that is paused. None if the node does not answer."""
    probe = _remote(_is_running).options(num_cpus=0, scheduling_strategy=on_node(node_id, strictly=True))
    try:
        return bool(await asyncio.wait_for(probe.remote(pid), _PROBE_TIMEOUT_S))
    except (TimeoutError, RayError):
        return None


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
