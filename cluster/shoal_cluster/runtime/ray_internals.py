"""Every use of Ray's private and unstable parts. Check this module when a new Ray is released (`make compat`)."""

from typing import Any

import ray
from ray._private import ray_constants, serialization, state, worker
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

HEAD_RESOURCE = "node:__internal_head__"
"""A resource that only the head node has."""


def kv_get(namespace: str, key: str) -> bytes | None:
    return internal_kv._internal_kv_get(key, namespace=namespace)


def kv_put(namespace: str, key: str, value: bytes, overwrite: bool) -> bool:
    """Returns whether the key is new."""
    return not internal_kv._internal_kv_put(key, value, overwrite, namespace=namespace)


def kv_keys(namespace: str, prefix: str) -> list[str]:
    return [key.decode() for key in internal_kv._internal_kv_list(prefix, namespace=namespace)]


def kv_delete(namespace: str, key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=namespace)


def available_resources() -> dict[str, dict[str, float]]:
    """Returns the unreserved resources of each node, by node ID."""
    resources: dict[str, dict[str, float]] = state.state.available_resources_per_node()
    return resources


def draining_nodes() -> set[str]:
    return set(state.state.get_draining_nodes())


def on_node(node_id: str, *, strictly: bool) -> NodeAffinitySchedulingStrategy:
    """Returns a scheduling strategy for one node. Unless it is strict, Ray uses another node if that one is full."""
    return NodeAffinitySchedulingStrategy(node_id, soft=not strictly, _spill_on_unavailable=not strictly)


def export_object_ref(reference: Any) -> tuple[bytes, bytes, bytes]:
    """Describes an ObjectRef without pinning its object. Ray's public serialisers pin it for good."""
    process: Any = worker.global_worker
    _, owner, status = process.core_worker.serialize_object_ref(reference)
    return reference.binary(), owner, status


def import_object_ref(binary: bytes, owner: bytes, status: bytes) -> Any:
    return serialization._object_ref_deserializer(binary, "", owner, status, None)


def use_loopback_only() -> None:
    """Applies the environment variables of a private Ray in a process that had already imported Ray without them."""
    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False


def start_minimal_ray(temp_dir: str, **options: Any) -> None:
    """Starts a head without its autoscaler and its dashboard process, for which `ray.init` has no switch."""
    from ray._private.node import Node

    for start in ("start_monitor", "start_api_server"):
        setattr(Node, start, lambda *_, **__: None)
    ray.init(address="local", include_dashboard=False, _temp_dir=temp_dir, **options)


def bind_replica_port_to(address: str) -> None:
    """Moves the port on which this Serve replica takes handle calls. Serve opens it on all interfaces."""
    from ray.serve._private import replica

    add_port = vars(replica)["add_port_to_grpc_server"]
    vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, address)


def begin_deleting_application(name: str) -> None:
    """Returns at once. The blocking call polls only once a second."""
    from ray import serve

    serve.delete(name, _blocking=False)
