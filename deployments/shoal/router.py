"""The Serve deployment. Serve places, updates and health-checks it; the traffic comes to its own sockets."""

import asyncio
import gc
import ipaddress
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import ray
from ray import serve

from shoal.kserve.parameters import apply_parameters
from shoal.listeners import Listeners
from shoal.transports.ports import host_and_port
from shoal_cluster.controller.checkpoint import Deployment
from shoal_cluster.errors import InvalidRequest
from shoal_cluster.process import prepare_process
from shoal_cluster.request import Failure, Request, Result
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.tensors import Array, Tensor

_YOUNG_OBJECTS = 50_000  # At Python's 700, each collection walks the requests in flight and frees nothing.


class Router:
    async def __init__(self, deployment: Deployment) -> None:  # type: ignore[misc]
        """Returns once the models are loaded, so that a RUNNING application is one that serves."""
        prepare_process()
        _keep_serve_on_loopback()
        gc.set_threshold(_YOUNG_OBJECTS)
        self._gateway = Gateway(deployment)
        self._listeners = Listeners(self._gateway)
        await self._gateway.start(serve.get_replica_context().app_name)
        self._gateway.subscription.about |= await self._listeners.start()

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, npt.ArrayLike],
        *,
        version: int | str = "",
        outputs: tuple[str, ...] = (),
        parameters: Mapping[str, Any] | None = None,
    ) -> dict[str, Array]:
        """For other Serve deployments, through a handle. `parameters` are those of a KServe request."""
        try:
            tensors = {name: Tensor.from_array(np.asarray(value)) for name, value in inputs.items()}
        except (TypeError, ValueError) as error:
            raise InvalidRequest(str(error)) from None
        request = Request(tensors, tuple(outputs))
        apply_parameters(request, parameters or {})
        results: asyncio.Queue[Result] = asyncio.Queue()
        cancel = self._gateway.submit(self._gateway.resolve(model, str(version)), request, results.put_nowait)
        try:
            result = await results.get()
        except asyncio.CancelledError:
            cancel()
            raise
        if isinstance(result, Failure):
            raise result.to_error()
        return {name: tensor.to_array() for name, tensor in result.outputs.items()}

    async def check_health(self) -> None:
        if dead := self._listeners.dead():
            raise RuntimeError(f"the router's {' and '.join(dead)} listener has died")
        if not self._gateway.subscription.alive:
            raise RuntimeError("the router no longer follows the controller")

    async def __del__(self) -> None:
        """Serve's only notice that this replica is to go. It knows nothing of the requests in flight."""
        gateway = self._gateway
        if gateway.stopping:
            return
        gateway.stopping = True
        await asyncio.sleep(gateway.settings.drain_delay_secs)
        await self._listeners.drain()
        await gateway.close()


def _keep_serve_on_loopback() -> None:
    """Every Serve replica opens a port for handle calls on all interfaces, even in a loopback-only Ray."""
    from ray.serve._private import replica

    node = ray.util.get_node_ip_address()
    if ipaddress.ip_address(node).is_loopback:
        add_port = vars(replica)["add_port_to_grpc_server"]
        vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, host_and_port(node, 0))
