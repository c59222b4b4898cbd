"""The Serve application: `import_path: shoal.app:build`, with the settings as its `args`."""

import time
from collections.abc import Mapping
from typing import Any

import msgspec
import ray
from ray import serve

from shoal.router import Router
from shoal.transports.grpc_handover import longest_handover_s
from shoal_cluster.controller.checkpoint import Deployment
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tokens import Tokens
from shoal_cluster.repository.listing import absolute
from shoal_cluster.runtime.actors import is_on_head

__all__ = ["build"]

_SHUTDOWN_MARGIN_S = 5
_PATHS = ("model_base_path", "model_config_file", "batching_parameters_file", "tls_cert", "tls_key", "tls_client_ca")
_FOR_REDEPLOYS = {"grpc_max_connection_age_secs": 10}


def build(args: Mapping[str, Any]) -> serve.Application:
    return _application(_deployment(Settings.from_mapping({**_FOR_REDEPLOYS, **args})))


def _deployment(settings: Settings) -> Deployment:
    """Paths are made absolute here, because the actors that use them have other working directories."""
    paths = {name: absolute(path) for name in _PATHS if (path := getattr(settings, name))}
    settings = msgspec.structs.replace(
        settings, model_repository=list(map(absolute, settings.model_repository)), **paths
    )
    tokens = Tokens.read(settings.token_file, settings.admin_token_file)
    if not ray.is_initialized():
        return Deployment(settings, time.time(), "", on_head=True, tokens=tokens)
    return Deployment(settings, time.time(), ray.get_runtime_context().get_node_id(), is_on_head(), tokens)


def _application(deployment: Deployment) -> serve.Application:
    settings = deployment.settings
    leaving_s = settings.drain_delay_secs + longest_handover_s(settings.grpc_max_connection_age_secs)
    router: Any = serve.deployment(
        name="Router",
        num_replicas=settings.routers,
        max_ongoing_requests=10_000,  # Of handle calls. The models' own queues have the real bounds.
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=leaving_s + settings.exit_timeout_secs + _SHUTDOWN_MARGIN_S,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
        **_placement(deployment),
    )(Router)
    application: serve.Application = router.bind(deployment)
    return application


def _placement(deployment: Deployment) -> dict[str, Any]:
    actor: dict[str, Any] = {"num_cpus": 0}
    if deployment.settings.router_placement == "apart":
        return {"ray_actor_options": actor, "max_replicas_per_node": 1}
    if deployment.settings.router_placement == "here":
        actor |= deployment.where_built()
    return {"ray_actor_options": actor, "max_surge_percent": 100}  # New routers listen before the old ones stop.
