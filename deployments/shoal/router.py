"""The Serve deployment. Serve places, updates and health-checks it; the traffic comes to its own sockets."""

import asyncio
import contextlib
import ipaddress
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy.typing as npt
import ray
from ray import serve

from shoal.monitoring.metrics import Metrics
from shoal.monitoring.page import StatusPage
from shoal.protocols.context import ApiContext
from shoal.protocols.openapi import Description
from shoal.protocols.parameters import apply_parameters
from shoal.protocols.registry import make_apis
from shoal.transports.access import Access
from shoal.transports.listeners import Listeners
from shoal.transports.ports import host_and_port
from shoal_cluster.controller.checkpoint import DeploymentSpec
from shoal_cluster.controller.client import ControllerClient
from shoal_cluster.controller.launch import replace_outdated_controller, start_controller
from shoal_cluster.core.errors import ShoalError
from shoal_cluster.core.live_settings import TraceConfig
from shoal_cluster.core.request import Request
from shoal_cluster.core.tensors import Array, to_tensor
from shoal_cluster.core.tokens import Tokens
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.scope import Scope
from shoal_cluster.runtime import ray_internals
from shoal_cluster.runtime.actors import private_folder
from shoal_cluster.runtime.node_tokens import with_node_tokens
from shoal_cluster.runtime.process import prepare_process, start_periodic_gc

if TYPE_CHECKING:
    from shoal.monitoring.tracing import Tracer

SUCCESSOR_WAIT_S = 20
"""How long a router that is being replaced waits for the next one on its node."""

_QUESTION_S = 3


class Router:
    """A Serve replica that serves every protocol on its own ports, through one gateway."""

    _may_stop = False

    async def __init__(self, deployment: DeploymentSpec) -> None:  # type: ignore[misc]
        """Returns once the models are loaded, so that a RUNNING application is one that serves."""
        prepare_process("router", deployment.settings.live_settings().logs)
        _keep_serve_on_loopback()
        self._built_at, application = deployment.built_at, serve.get_replica_context().app_name
        tokens = await with_node_tokens(deployment.tokens)
        await replace_outdated_controller(deployment, application)
        self._gateway = Gateway(deployment.settings, "router", lambda: start_controller(deployment))
        self._gateway.admit_tenants(deployment.tenants)
        self._listeners = _make_listeners(self._gateway, tokens)
        self._tracer, self._may_stop = _start_tracer(self._gateway), True
        await self._gateway.subscription.call("configure", deployment, application)
        await self._gateway.catch_up()
        self._gateway.subscription.about |= await self._listeners.start()
        start_periodic_gc()
        await asyncio.sleep(deployment.settings.ready_delay_secs)

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, npt.ArrayLike],
        *,
        version: int | str = "",
        outputs: tuple[str, ...] = (),
        parameters: Mapping[str, Any] | None = None,
    ) -> dict[str, Array]:
        """Runs a request from another Serve deployment. `parameters` are those of a KServe request."""
        served = self._gateway.resolve(model, str(version))
        types = {name: wanted.datatype for name, wanted in served.spec.inputs.items()}
        request = Request(
            {name: to_tensor(name, value, types.get(name, "")) for name, value in inputs.items()}, tuple(outputs)
        )
        apply_parameters(request, parameters or {})
        result = await self._gateway.infer(served, request, math.inf, Scope(pinned=version != ""))
        return {name: tensor.to_array() for name, tensor in result.outputs.items()}

    async def check_health(self) -> None:
        if dead := self._listeners.dead():
            raise RuntimeError(f"the router's {' and '.join(dead)} listener has died")
        if not self._gateway.subscription.alive:
            raise RuntimeError("the router no longer follows the controller")

    async def __del__(self) -> None:
        """Drains the router. Serve calls this to stop a replica, and cannot see the requests on our sockets."""
        if self._may_stop:
            self._may_stop = False
            await self._stop()

    async def _stop(self) -> None:
        gateway = self._gateway
        # With a successor on the same ports, a failed probe would take a node that serves out of the load balancer.
        if not (gateway.settings.router_placement == "each" and await self._wait_for_successor()):
            gateway.stopping = True
            await asyncio.sleep(gateway.settings.drain_delay_secs)
        await self._listeners.drain()
        gateway.stopping = True
        await gateway.close()
        if self._tracer:
            await self._tracer.close()

    async def _wait_for_successor(self) -> bool:
        """Serve stops an old router as soon as any new one has started, which may be on another node."""
        with contextlib.suppress(TimeoutError, ShoalError):
            async with asyncio.timeout(SUCCESSOR_WAIT_S):
                if await self._gateway.subscription.call("is_superseded", self._built_at, timeout_s=_QUESTION_S):
                    while not self._listeners.are_shared():
                        await asyncio.sleep(0.1)
        return self._listeners.are_shared()


def _make_listeners(gateway: Gateway, tokens: Tokens) -> Listeners:
    host = f"{ray.get_runtime_context().get_session_name()}-{ray.util.get_node_ip_address()}"
    folder = private_folder() / f"{host}-{gateway.settings.name}"
    access, controller = Access(tokens, gateway.gates), ControllerClient(gateway)
    apis = [*make_apis(ApiContext(gateway, controller, access, folder)), StatusPage()]
    apis.append(Description(apis))
    return Listeners(gateway.settings, access, folder, apis, Metrics(controller).routes(), gateway.budget.replies)


def _start_tracer(gateway: Gateway) -> "Tracer | None":
    if not (config := TraceConfig.parse(gateway.settings.trace_config)).url:
        return None
    from shoal.monitoring.tracing import Tracer  # OpenTelemetry is slow to import, so it waits until it is needed.

    gateway.sample = (tracer := Tracer(gateway, config)).sample
    return tracer


def _keep_serve_on_loopback() -> None:
    """Keeps the port for handle calls on loopback in a loopback-only Ray. Serve would open it on all interfaces."""
    if ipaddress.ip_address(node := ray.util.get_node_ip_address()).is_loopback:
        ray_internals.bind_replica_port_to(host_and_port(node, 0))
