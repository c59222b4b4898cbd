"""Every use of Ray's private and unstable parts, and every difference between the Ray releases that Shoal accepts.

Parts are looked up by name when they are needed, so that a release that lacks one gives an error that names it.
Run `make compat` when a new Ray is released.
"""

import functools
import inspect
import ipaddress
import os
import pkgutil
import threading
from typing import Any

import ray

from shoal_cluster.core.errors import ConfigError

HEAD_RESOURCE = "node:__internal_head__"
"""A resource that only the head node has."""

LIST_DRAINING_NODES = "ray._private.state:state.get_draining_nodes"

_JOBS_HOOK_VARIABLE = "SHOAL_JOB_SETUP_HOOK"
_KV = "ray.experimental.internal_kv"
_STATE = "ray._private.state"
_CONSTANTS = "ray._private.ray_constants"
_REPLICA = "ray.serve._private.replica"
_NODE_AFFINITY = "ray.util.scheduling_strategies:NodeAffinitySchedulingStrategy"


@functools.cache
def _find(name: str, *parameters: str) -> Any:
    """Returns Ray's `module:attribute`. Raises ConfigError if it is missing, or lacks one of the parameters."""
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise _missing(name.replace(":", ".")) from error
    for parameter in parameters:
        if parameter not in inspect.signature(found).parameters:
            raise _missing(f"parameter {parameter} of {name.replace(':', '.')}")
    return found


def _missing(part: str) -> ConfigError:
    return ConfigError(f"Ray {ray.__version__} has no {part}, which Shoal needs; upgrade Shoal or use an earlier Ray")


def _replace(owner: str, attribute: str, value: object) -> None:
    """Sets an attribute that must exist already. Setting one that Ray has renamed would silently do nothing."""
    _find(f"{owner}.{attribute}" if ":" in owner else f"{owner}:{attribute}")
    setattr(_find(owner), attribute, value)


def require_supported_ray() -> None:
    """Raises ConfigError if Ray lacks a part that the controller needs, which would otherwise fail in its loop."""
    for operation in ("get", "put", "list", "del"):
        _find(f"{_KV}:_internal_kv_{operation}", "namespace")
    _find(f"{_STATE}:state.available_resources_per_node")
    _find(f"{_STATE}:state.get_draining_nodes")
    _find(_NODE_AFFINITY, "_spill_on_unavailable")


def kv_get(namespace: str, key: str) -> bytes | None:
    value: bytes | None = _find(f"{_KV}:_internal_kv_get")(key, namespace=namespace)
    return value


def kv_put(namespace: str, key: str, value: bytes, overwrite: bool) -> bool:
    """Returns whether the key is new."""
    return not _find(f"{_KV}:_internal_kv_put")(key, value, overwrite, namespace=namespace)


def kv_keys(namespace: str, prefix: str) -> list[str]:
    return [key.decode() for key in _find(f"{_KV}:_internal_kv_list")(prefix, namespace=namespace)]


def kv_delete(namespace: str, key: str, *, by_prefix: bool = False) -> None:
    _find(f"{_KV}:_internal_kv_del")(key, del_by_prefix=by_prefix, namespace=namespace)


def available_resources() -> dict[str, dict[str, float]]:
    """Returns the unreserved resources of each node, by node ID."""
    return dict(_find(f"{_STATE}:state.available_resources_per_node")())


def draining_nodes() -> set[str]:
    return set(_find(LIST_DRAINING_NODES)())


def on_node(node_id: str, *, strictly: bool) -> Any:
    """Returns a scheduling strategy for one node. Unless it is strict, Ray uses another node if that one is full."""
    return _find(_NODE_AFFINITY, "_spill_on_unavailable")(
        node_id, soft=not strictly, _spill_on_unavailable=not strictly
    )


def once_per_node(name: str) -> dict[str, float]:
    """Returns a resource request that every node can grant once, although none has declared the resource."""
    return {_find("ray._raylet:IMPLICIT_RESOURCE_PREFIX") + name: 1.0}


def export_object_ref(reference: Any) -> tuple[bytes, bytes, bytes]:
    """Describes an ObjectRef without pinning its object. Ray's public serialisers pin it until the process ends."""
    serialize = _find("ray._raylet:CoreWorker.serialize_object_ref")
    _, owner, status = serialize(_find("ray._private.worker:global_worker").core_worker, reference)
    return reference.binary(), owner, status


def import_object_ref(binary: bytes, owner: bytes, status: bytes) -> Any:
    return _find("ray._private.serialization:_object_ref_deserializer")(binary, "", owner, status, None)


def setup_hook(function: str) -> dict[str, str]:
    """Returns the variables that make one actor's worker call a function first. Ray offers that only for whole jobs."""
    variable = _find(f"{_CONSTANTS}:WORKER_PROCESS_SETUP_HOOK_ENV_VAR")
    return {variable: function, _JOBS_HOOK_VARIABLE: os.environ.get(variable, "")}


def run_tasks_on_a_new_thread() -> None:
    """Does from a setup hook what the worker would do after it, and runs the job's own hook, which it has replaced."""
    worker = _find("ray._private.worker:global_worker")
    hook = os.environ[_find(f"{_CONSTANTS}:WORKER_PROCESS_SETUP_HOOK_ENV_VAR")] = os.environ[_JOBS_HOOK_VARIABLE]
    if hook and (error := _find("ray._private.runtime_env.setup_hook:load_and_execute_setup_hook")(hook)):
        raise RuntimeError(error)

    def run() -> None:
        try:
            worker.core_worker.run_task_loop()
        finally:
            os._exit(0)

    threading.Thread(target=run, name="ray", daemon=True).start()


def apply_embedded_environment() -> None:
    """Applies the environment variables of an embedded Ray, even if Ray was imported before they were set."""
    _replace(_CONSTANTS, "ENABLE_RAY_CLUSTER", False)
    _replace(_CONSTANTS, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
    _find("ray._raylet:Config.initialize")("")  # Ray's native code has cached RAY_AUTH_MODE.


def start_minimal_ray(temp_dir: str, **options: Any) -> None:
    """Starts a head on loopback, or raises ConfigError before starting anything if this Ray cannot be kept there.

    The head has no autoscaler and no dashboard process, for which `ray.init` has no switches. The dashboard process
    is the one that reports usage and asks cloud metadata servers about the machine.
    """
    apply_embedded_environment()
    if not ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        raise _missing(f"loopback mode under {_CONSTANTS}.ENABLE_RAY_CLUSTER")
    for method in ("start_monitor", "start_api_server"):
        _replace("ray._private.node:Node", method, lambda *_, **__: None)
    ray.init(address="local", include_dashboard=False, _temp_dir=temp_dir, **options)


def apply_log_prefix_variable() -> None:
    """Makes Ray before 2.59 obey RAY_DISABLE_WORKER_LOG_PREFIX. The prefix would break log lines that are JSON."""
    variable = "RAY_DISABLE_WORKER_LOG_PREFIX"
    if os.environ.get(variable) == "1" and not hasattr(_find(_CONSTANTS), variable):
        print_logs = _find("ray._private.worker:print_worker_logs", "ignore_prefix")
        _replace("ray._private.worker", "print_worker_logs", lambda data, file, *_, **__: print_logs(data, file, True))


def bind_replica_port_to(address: str) -> None:
    """Moves the port on which this Serve replica takes handle calls. Serve opens it on all interfaces.

    This must be called from the deployment's constructor, which runs just before Serve opens the port.
    """
    if _release() >= (2, 58):
        add_port = _find(f"{_REPLICA}:add_port_to_grpc_server")
        _replace(_REPLICA, "add_port_to_grpc_server", lambda server, _: add_port(server, address))
        return

    # Earlier releases call the gRPC server directly, right after they have added their service to it.
    add_service = _find(f"{_REPLICA}:add_ASGIServiceServicer_to_server")

    def add_service_and_move_port(replica: object, server: Any) -> None:
        add_service(replica, server)
        add_insecure_port = server.add_insecure_port
        server.add_insecure_port = lambda _: add_insecure_port(address)

    _replace(_REPLICA, "add_ASGIServiceServicer_to_server", add_service_and_move_port)


def surge_options() -> dict[str, int]:
    """Returns the deployment options that start new replicas before the old ones stop.

    Ray before 2.60 has none. It stops a fifth of the replicas, or at least one, and then starts their replacements.
    """
    has_surge = "max_surge_percent" in inspect.signature(_find("ray.serve:deployment")).parameters
    return {"max_surge_percent": 100} if has_surge else {}


def begin_deploying_application(application: object, name: str) -> None:
    """Deploys a Serve application that has no HTTP route, and returns without waiting for its replicas."""
    no_waiting = {"wait_for_ingress_deployment_creation": False, "wait_for_applications_running": False}
    target = _find("ray.serve:RunTarget")(application, name, route_prefix=None)
    _find("ray.serve:run_many", *no_waiting)([target], **no_waiting)


def begin_deleting_application(name: str) -> None:
    """Deletes a Serve application without waiting. The blocking call would poll only once a second."""
    _find("ray.serve:delete", "_blocking")(name, _blocking=False)


def is_serve_running() -> bool:
    """Returns whether the cluster has a Serve controller, without starting one."""
    namespace = _find("ray.serve._private.constants:SERVE_NAMESPACE")
    return any(actor["namespace"] == namespace for actor in ray.util.list_named_actors(all_namespaces=True))


def _release() -> tuple[int, ...]:
    return tuple(map(int, ray.__version__.split(".")[:2]))
