"""Carries the calls that a model makes to other models and to the controller."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from shoal_cluster.core.errors import Code, ShoalError
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, Request, Response
from shoal_cluster.core.settings import Settings
from shoal_cluster.routing.gateway import Gateway, open_gateway
from shoal_cluster.routing.scope import Scope

T = TypeVar("T")


class ModelCaller:
    """Takes requests from a model's threads to a gateway on the instance's event loop."""

    def __init__(self, settings: Settings, instance: str = "") -> None:
        self.instance = instance
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._opening = asyncio.Lock()
        self._gateway: Gateway | None = None  # Most models call no other, so it is opened by the first call.

    def submit(self, model: str, version: str, request: Request, reply: Reply, deadline: float) -> None:
        call = asyncio.run_coroutine_threadsafe(self._call(model, version, request, reply, deadline), self._loop)
        reply.on_cancel = call.cancel

    def manage(self, method: str, *arguments: object) -> None:
        self._wait_for(lambda gateway: gateway.subscription.call(method, *arguments))

    def is_ready(self, model: str, version: str) -> bool:
        async def ask(gateway: Gateway) -> bool:
            return gateway.model_is_ready(model, version)

        return self._wait_for(ask)

    def leads_to_sequences(self, model: str) -> bool:
        async def itself(gateway: Gateway) -> Gateway:
            return gateway

        return model in (self._gateway or self._wait_for(itself)).leading_to_sequences

    async def close(self) -> None:
        if self._gateway:
            await self._gateway.close()

    def _wait_for(self, work: Callable[[Gateway], Awaitable[T]]) -> T:
        async def run() -> T:
            return await work(await self._open())

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()

    async def _open(self) -> Gateway:
        async with self._opening:
            self._gateway = self._gateway or await open_gateway(self._settings)
            return self._gateway

    async def _call(self, model: str, version: str, request: Request, reply: Reply, deadline: float) -> None:
        try:
            served = (gateway := await self._open()).resolve(model, version)
            # A call from one of the model's own threads may or may not hold up its instance, so others are preferred.
            if self.instance in served.info.instances and served.has_instance_besides(
                [self.instance, *request.callers]
            ):
                request.callers = (*request.callers, self.instance)
            results = gateway.results(served, request, deadline, Scope(bool(version)), reply.sender)
            async with contextlib.aclosing(results):
                async for result in results:
                    if isinstance(result, Response) and result.on_acknowledge:
                        result.on_acknowledge = partial(self._loop.call_soon_threadsafe, result.on_acknowledge)
                    reply.send(result)
        except ShoalError as error:
            reply.send(Failure.of(error))
        except Exception as error:  # The model's thread waits for an answer, whatever went wrong.
            reply.send(Failure.from_text(Code.INTERNAL, f"the call to model {model!r} failed: {error!r}"))
