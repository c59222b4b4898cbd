"""Looks at a process on any node from outside, which works while it is stuck and after it has died."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import psutil
import ray
from ray.exceptions import RayError

from shoal_cluster.runtime.actors import remote
from shoal_cluster.runtime.ray_internals import on_node

T = TypeVar("T")

_TIMEOUT_S = 8


async def run_on(node_id: str, function: Callable[..., T], *arguments: Any) -> T | None:
    """Runs a quick function on a node. Returns None if the node is silent."""
    if node_id == ray.get_runtime_context().get_node_id():
        return function(*arguments)
    task = remote(function).options(num_cpus=0, scheduling_strategy=on_node(node_id, strictly=True))
    try:
        # Ray first registers the function with the head, which blocks for as long as that is down.
        async with asyncio.timeout(_TIMEOUT_S):
            result: T = await (await asyncio.to_thread(task.remote, *arguments))
            return result
    except (TimeoutError, RayError):
        return None


async def is_running(node_id: str, pid: int) -> bool | None:
    """Tells a process that is too busy to answer from one that is paused. Returns None if the node is silent."""
    return await run_on(node_id, _is_running, pid)


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
