"""A connection from a Ray driver or worker. It batches in this process and talks to the instances itself."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from ray import cloudpickle

from shoal.protocols.tf_serving.service import Service, scope_of
from shoal_cluster.backends.python.pickled import WithSources
from shoal_cluster.backends.tensorflow.prediction import Prediction
from shoal_cluster.backends.tensorflow.splitting import Joiner
from shoal_cluster.config import signatures
from shoal_cluster.config.spec import Capacity
from shoal_cluster.controller.client import ControllerClient, read_settings
from shoal_cluster.core.errors import FailedPrecondition, NotFound, ShoalError
from shoal_cluster.core.request import Request, Response, mint_request_id
from shoal_cluster.core.tensors import Shape, Tensor
from shoal_cluster.routing.gateway import Gateway, open_gateway
from shoal_cluster.routing.scope import Scope
from shoal_cluster.routing.sessions import SessionRouter
from shoal_cluster.runtime import object_refs
from shoal_cluster.runtime.actors import CONTROLLER, find_actor
from shoal_protos.serving_pb2 import ModelSpec


class ClusterConnection:
    """A connection that runs requests through a gateway in this process, which is part of the Ray cluster."""

    def __init__(self, name: str) -> None:
        """Defers connecting until the first call, because a worker cannot call Ray while it unpickles a server."""
        self._name = name
        self._opening = asyncio.Lock()
        self._opened: tuple[Gateway, SessionRouter] | None = None
        self._closed = False

    async def responses(
        self, model: str, version: str, request: Request, release_inputs: Callable[[], None]
    ) -> AsyncGenerator[Response, None]:
        """Keeps the inputs until the end, because they are not copied and are sent again if an instance dies."""
        gateway = await self._gateway()
        responses = gateway.responses(gateway.resolve(model, version), request, math.inf, Scope(bool(version)))
        async with contextlib.aclosing(responses):
            async for response in responses:
                yield response

    async def predict(
        self, model_spec: ModelSpec, inputs: dict[str, Tensor], outputs: Sequence[str]
    ) -> dict[str, Tensor]:
        gateway, joiner = await self._gateway(), Joiner()
        served = Service(gateway, await self._controller()).choose(model_spec)
        signature = signatures.find(served.spec, model_spec.signature_name, FailedPrecondition)
        prediction = Prediction(served.spec, signature, inputs, outputs)
        async with contextlib.aclosing(
            gateway.responses(served, prediction.request, math.inf, scope_of(model_spec))
        ) as answers:
            async for response in answers:
                for alias, tensor in prediction.outputs(response).items():
                    joiner.add(alias, tensor)
                response.acknowledge()
        return joiner.outputs()

    async def datatypes(self, model: str, version: str) -> dict[str, str]:
        return {
            name: wanted.datatype
            for name, wanted in (await self._gateway()).resolve(model, version).spec.inputs.items()
        }

    async def capacity(self, model: str, version: str) -> Capacity:
        return (await self._gateway()).capacity_of(model, version)

    async def refer_to(self, reference: Any, datatype: str, shape: Shape | None) -> Tensor:
        return await object_refs.refer_to(reference, datatype, shape)

    async def open_session(self, model: str, version: str) -> str:
        return await (await self._sessions()).open(model, version)

    async def close_session(self, session: str) -> None:
        await (await self._sessions()).close(session)

    async def make_callable(self, session: str, feed: Sequence[str], fetch: Sequence[str]) -> int:
        return await (await self._sessions()).make_callable(session, feed, fetch, mint_request_id())

    async def run_callable(self, session: str, handle: int, feeds: list[Tensor], request_id: int) -> list[Tensor]:
        return await (await self._sessions()).run(session, handle, feeds, request_id)

    async def release_callable(self, session: str, handle: int) -> None:
        await (await self._sessions()).release_callable(session, handle)

    async def load(self, model: str) -> None:
        await (await self._controller()).load(model)

    async def load_class(self, model: str, config: str, model_class: type) -> None:
        pickled = cloudpickle.dumps(WithSources(cloudpickle.dumps(model_class)))
        await (await self._controller()).load_class(model, config, pickled)

    async def unload(self, model: str) -> None:
        await (await self._controller()).unload(model)

    async def split(self, model: str, weights: dict[str, float]) -> None:
        await (await self._controller()).split(model, weights)

    async def roll_back(self, model: str) -> None:
        await (await self._controller()).roll_back(model)

    async def status(self) -> Any:
        return await (await self._controller()).status()

    async def close(self) -> None:
        opened, self._opened, self._closed = self._opened, None, True
        if opened:
            await opened[0].close()

    async def _gateway(self) -> Gateway:
        return (self._opened or await self._open())[0]

    async def _controller(self) -> ControllerClient:
        return ControllerClient(await self._gateway())

    async def _sessions(self) -> SessionRouter:
        return (self._opened or await self._open())[1]

    async def _open(self) -> tuple[Gateway, SessionRouter]:
        async with self._opening:
            if self._closed:
                raise ShoalError("this connection is closed; connect again")
            if self._opened is None:
                if (controller := await asyncio.to_thread(find_actor, self._name, CONTROLLER)) is None:
                    raise NotFound(
                        f"no server named {self._name!r} runs on this Ray cluster; start one with shoal.serve"
                    )
                gateway = await open_gateway(await read_settings(self._name, controller), is_driver=True)
                self._opened = gateway, SessionRouter(gateway)
            return self._opened
