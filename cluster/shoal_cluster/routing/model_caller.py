"""Carries the calls that a model makes to other models."""

import asyncio
import contextlib
from functools import partial

from shoal_cluster.core.errors import Code, ShoalError
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, Request
from shoal_cluster.core.settings import Settings
from shoal_cluster.routing.gateway import Gateway, open_gateway
from shoal_cluster.routing.scope import Scope


class ModelCaller:
    """Takes requests from a model's threads to a gateway on the instance's event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._opening = asyncio.Lock()
        self._gateway: Gateway | None = None  # Most models call no other, so it is opened by the first call.

    def submit(self, model: str, version: str, request: Request, reply: Reply, deadline: float) -> None:
        call = asyncio.run_coroutine_threadsafe(self._call(model, version, request, reply, deadline), self._loop)
        reply.on_cancel = call.cancel

    async def close(self) -> None:
        if self._gateway:
            await self._gateway.close()

    async def _call(self, model: str, version: str, request: Request, reply: Reply, deadline: float) -> None:
        try:
            async with self._opening:
                gateway = self._gateway = self._gateway or await open_gateway(self._settings)
            responses = gateway.responses(gateway.resolve(model, version), request, deadline, Scope(bool(version)))
            async with contextlib.aclosing(responses):
                async for response in responses:
                    if response.on_acknowledge:
                        response.on_acknowledge = partial(self._loop.call_soon_threadsafe, response.on_acknowledge)
                    reply.send(response)
        except ShoalError as error:
            reply.send(Failure.of(error))
        except Exception as error:  # The model's thread waits for an answer, whatever went wrong.
            reply.send(Failure.from_text(Code.INTERNAL, f"the call to model {model!r} failed: {error!r}"))
