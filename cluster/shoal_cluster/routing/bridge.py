"""A gateway for code that is no router: a driver script, or a model that calls others."""

import asyncio
import contextlib
from functools import partial

from shoal_cluster.controller.nodes import find_actor
from shoal_cluster.errors import Code, ShoalError
from shoal_cluster.request import Cancel, Failure, Piece, Reply, Request
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.homes import Scope
from shoal_cluster.settings import Settings


async def open_gateway(settings: Settings) -> Gateway:
    gateway = Gateway(settings, "caller", partial(find_actor, settings.name, "controller"))
    await gateway.catch_up()
    return gateway


class Bridge:
    """Takes requests from any thread to a gateway on an event loop. The gateway opens with the first."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._opening = asyncio.Lock()
        self._gateway: Gateway | None = None

    def submit(self, model: str, version: str, request: Request, reply: Reply, deadline: float) -> Cancel:
        call = asyncio.run_coroutine_threadsafe(self._call(model, version, request, reply, deadline), self._loop)
        return call.cancel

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
                    if isinstance(response, Piece):
                        response.taken = partial(self._loop.call_soon_threadsafe, response.taken)
                    reply(response)
        except ShoalError as error:
            reply(Failure.of(error))
        except Exception as error:  # The caller's thread waits for an answer, whatever went wrong.
            reply(Failure.saying(Code.INTERNAL, f"the call to model {model!r} failed: {error!r}"))
