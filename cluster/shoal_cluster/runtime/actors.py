"""Starts, finds and kills a server's named actors."""

import functools
import inspect
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from shoal_cluster.runtime.ray_internals import HEAD_RESOURCE

CONTROLLER = "controller"
"""The name of the controller's actor."""

remote: Any = functools.cache(ray.remote)
"""A cached `ray.remote`. Each uncached call makes a new class, which is never freed where its handles have been."""


def do_nothing() -> None:
    """A task that is run only for what Ray does in order to run it."""


def ray_namespace(server: str) -> str:
    return f"shoal-{server}"


@functools.cache
def for_any_release(kind: type) -> type:
    """Returns a subclass whose methods find the originals by name when they are called.

    Whoever looks an actor up unpickles its class, and Ray's pickle refers to each method. During an upgrade that may
    be a process of an earlier release, which lacks some of them.
    """
    methods = {name: _by_name(kind, name) for name, _ in inspect.getmembers_static(kind, inspect.isfunction)}
    return type(kind.__name__, (kind,), methods | {"__module__": kind.__module__})


def _by_name(kind: type, name: str) -> Callable[..., Any]:
    def call(self: object, *arguments: object, **options: object) -> Any:
        return getattr(kind, name)(self, *arguments, **options)

    async def call_and_wait(self: object, *arguments: object, **options: object) -> Any:
        return await getattr(kind, name)(self, *arguments, **options)

    method = call_and_wait if inspect.iscoroutinefunction(getattr(kind, name)) else call
    method.__name__ = name
    return method


def start_actor(kind: type, server: str, name: str, *arguments: object, **options: Any) -> Any:
    """Starts an actor that outlives its creator. If the name is taken, the existing actor is returned."""
    options = {"num_cpus": 0, "enable_task_events": False, "max_concurrency": 10_000, **options}
    named = remote(for_any_release(kind)).options(
        name=name, namespace=ray_namespace(server), lifetime="detached", get_if_exists=True, **options
    )
    return named.remote(*arguments)


def find_actor(server: str, name: str) -> Any:
    """Returns the actor's handle, or None if there is no such actor."""
    try:
        return ray.get_actor(name, namespace=ray_namespace(server))
    except ValueError:
        return None


def kill_actor(server: str, name: str) -> None:
    if actor := find_actor(server, name):
        ray.kill(actor)


def kill_remaining_actors(server: str) -> None:
    """Kills every actor of the server except the controller, including the graph sessions that routers started."""
    for name in set(list_actors(server)) - {CONTROLLER}:
        kill_actor(server, name)


def list_actors(server: str) -> list[str]:
    named = ray.util.list_named_actors(all_namespaces=True)
    return [actor["name"] for actor in named if actor["namespace"] == ray_namespace(server)]


def private_folder() -> Path:
    """Returns a folder on this node that only the server's user can open."""
    folder = Path(ray.get_runtime_context().get_temp_dir(), f"shoal-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) != 0o700:
        raise PermissionError(f"{folder} is open to other users; remove it")
    return folder


def on_the_head() -> dict[str, Any]:
    """Returns the options that put an actor or a task on the head."""
    return {"resources": {HEAD_RESOURCE: 0.001}}


def is_on_head() -> bool:
    node_id = ray.get_runtime_context().get_node_id()
    return any(node["NodeID"] == node_id and HEAD_RESOURCE in node["Resources"] for node in ray.nodes())
