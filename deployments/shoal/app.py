"""The Serve application: `import_path: shoal.app:build`, with the settings as its `args`."""

import time
from collections.abc import Mapping
from typing import Any

import msgspec
import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy

from shoal.router import SUCCESSOR_WAIT_S, Router
from shoal.router_count import OnePerNode
from shoal_cluster.controller.checkpoint import DeploymentSpec
from shoal_cluster.core.host_policy import parse_selector
from shoal_cluster.core.settings import Settings, Trait
from shoal_cluster.core.tenant_file import read_tenants
from shoal_cluster.core.tokens import Tokens
from shoal_cluster.repository import hub
from shoal_cluster.repository.listing import absolute
from shoal_cluster.runtime import ray_internals
from shoal_cluster.runtime.actors import is_on_head

__all__ = ["build"]

_SHUTDOWN_MARGIN_S = 5
_MAX_ROUTERS = 10_000
# A bounded connection age spreads gRPC clients over the routers that have come since they connected.
_DEFAULT_ARGS = {"grpc_max_connection_age_secs": 10}


def build(args: Mapping[str, Any]) -> serve.Application:
    """Returns the Serve application for the `args` of a Serve config."""
    return make_application(make_deployment(Settings.from_mapping({**_DEFAULT_ARGS, **args})))


def make_deployment(settings: Settings) -> DeploymentSpec:
    """Records the settings with this node and its tokens. Paths become absolute, as actors run in other folders."""
    ray_internals.require_supported_ray()
    paths: dict[str, Any] = {
        name: absolute(path) for name in Settings.having(Trait.PATH) if (path := getattr(settings, name))
    }
    if not settings.journal_is_url:
        paths["journal"] = list(map(absolute, settings.journal))
    models = [absolute(source) if hub.is_local(source) else source for source in settings.model]
    settings = msgspec.structs.replace(
        settings, model_repository=list(map(absolute, settings.model_repository)), model=models, **paths
    )
    tokens = Tokens.read(settings.token_file, settings.admin_token_file)
    tenants = read_tenants(settings.tenant_file)
    if not ray.is_initialized():
        return DeploymentSpec(settings, time.time(), "", on_head=True, tokens=tokens, tenants=tenants)
    return DeploymentSpec(settings, time.time(), ray.get_runtime_context().get_node_id(), is_on_head(), tokens, tenants)


def make_application(deployment: DeploymentSpec) -> serve.Application:
    settings = deployment.settings
    delay_s = settings.drain_delay_secs + (SUCCESSOR_WAIT_S if settings.router_placement == "each" else 0)
    router: Any = serve.deployment(
        name="Router",
        max_ongoing_requests=10_000,  # This limits only handle calls. Each model's queue has its own bounds.
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=delay_s + settings.exit_timeout_secs + _SHUTDOWN_MARGIN_S,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
        **_placement_options(deployment),
    )(Router)
    application: serve.Application = router.bind(deployment)
    return application


def _placement_options(deployment: DeploymentSpec) -> dict[str, Any]:
    settings, labels = deployment.settings, deployment.settings.router_label_selector()
    actor: dict[str, Any] = {"num_cpus": 0} | ({"label_selector": labels} if labels else {})
    options = {"ray_actor_options": actor, "num_replicas": settings.routers}
    if settings.router_placement == "apart":
        return options | {"max_replicas_per_node": 1}
    if settings.router_placement == "here":
        actor |= deployment.where_built()
    elif settings.router_placement == "each":
        # Unlike max_replicas_per_node, a resource for each build lets a new router start beside the old one.
        actor["resources"] = ray_internals.once_per_node(f"shoal-{settings.name}-{deployment.built_at}")
        options = {"ray_actor_options": actor, "autoscaling_config": _one_per_node(settings.routers, labels)}
    return options | ray_internals.surge_options()


def _one_per_node(least: int, labels: Mapping[str, str]) -> AutoscalingConfig:
    arguments = {
        "labels": {key: parse_selector(selector) for key, selector in labels.items()},
        "list_draining": ray_internals.LIST_DRAINING_NODES,
    }
    policy = AutoscalingPolicy(policy_function=OnePerNode, policy_kwargs=arguments)
    return AutoscalingConfig(
        min_replicas=least, max_replicas=_MAX_ROUTERS, upscale_delay_s=0, downscale_delay_s=0, policy=policy
    )
