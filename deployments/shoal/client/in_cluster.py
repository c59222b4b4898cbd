"""A connection from a Ray driver or worker. It batches in this process and talks to the instances itself."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from ray import cloudpickle

from shoal.client.connection import mint_request_id
from shoal_cluster import object_refs
from shoal_cluster.controller.nodes import find_actor
from shoal_cluster.errors import NotFound, Unavailable
from shoal_cluster.request import Request, Response
from shoal_cluster.routing.bridge import open_gateway
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.homes import Scope
from shoal_cluster.routing.sessions import SessionRouter
from shoal_cluster.tensors import Shape, Tensor


class ClusterConnection:
    def __init__(self, gateway: Gateway) -> None:
        self._open_gateway: Gateway | None = gateway
        self._sessions = SessionRouter(gateway)

    @classmethod
    async def open(cls, name: str) -> "ClusterConnection":
        if (controller := await asyncio.to_thread(find_actor, name, "controller")) is None:
            raise NotFound(f"no server named {name!r} runs on this Ray cluster; start one with shoal.serve")
        return cls(await open_gateway(await controller.settings.remote()))

    @property
    def _gateway(self) -> Gateway:
        if self._open_gateway is None:
            raise Unavailable("this connection is closed; connect again")
        return self._open_gateway

    async def responses(
        self, model: str, version: str, request: Request, release_inputs: Callable[[], None]
    ) -> AsyncGenerator[Response, None]:
        """The inputs are not copied, and are needed to the end in case an instance dies."""
        responses = self._gateway.responses(
            self._gateway.resolve(model, version), request, math.inf, Scope(bool(version))
        )
        async with contextlib.aclosing(responses):
            async for response in responses:
                yield response

    async def datatypes(self, model: str, version: str) -> dict[str, str]:
        return {name: wanted.datatype for name, wanted in self._gateway.resolve(model, version).spec.inputs.items()}

    async def refer_to(self, reference: Any, datatype: str, shape: Shape | None) -> Tensor:
        return await object_refs.refer_to(reference, datatype, shape)

    async def open_session(self, model: str, version: str) -> str:
        self._gateway.resolve(model, version)
        return await self._sessions.open(model, version)

    async def close_session(self, session: str) -> None:
        await self._sessions.close(session)

    async def make_callable(self, session: str, feed: Sequence[str], fetch: Sequence[str]) -> int:
        return await self._sessions.make_callable(session, feed, fetch, mint_request_id())

    async def run_callable(self, session: str, handle: int, feeds: list[Tensor], request_id: int) -> list[Tensor]:
        return await self._sessions.run(session, handle, feeds, request_id)

    async def release_callable(self, session: str, handle: int) -> None:
        await self._sessions.release_callable(session, handle)

    async def load(self, model: str) -> None:
        await self._gateway.load(model)

    async def load_class(self, model: str, config: str, model_class: type) -> None:
        await self._gateway.subscription.call("load_class", model, config, cloudpickle.dumps(model_class))

    async def unload(self, model: str) -> None:
        await self._gateway.unload(model)

    async def status(self) -> Any:
        return await self._gateway.status()

    async def close(self) -> None:
        gateway, self._open_gateway = self._open_gateway, None
        if gateway:
            await gateway.close()
