"""Carries the calls that a model makes to other models and to the controller."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from shoal_cluster.backends.calls import refused_call
from shoal_cluster.core.errors import Applied, Code, ShoalError, error_for
from shoal_cluster.core.reply import CallbackReply, Reply
from shoal_cluster.core.request import Failure, KeyOrigin, Request, Response, Result
from shoal_cluster.core.settings import Settings
from shoal_cluster.routing.gateway import Gateway, open_gateway
from shoal_cluster.routing.scope import Scope
from shoal_cluster.routing.served_model import ServedModel
from shoal_cluster.sequences.tether import Tether

T = TypeVar("T")


class ModelCaller:
    """Takes requests from a model's threads to a gateway on the instance's event loop."""

    def __init__(self, settings: Settings, instance: str = "") -> None:
        self.instance = instance
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._opening = asyncio.Lock()
        self._gateway: Gateway | None = None  # Most models call no other, so it is opened by the first call.

    def submit(
        self, model: str, version: str, request: Request, reply: Reply, deadline: float, tether: Tether | None
    ) -> None:
        inner = CallbackReply(partial(self._pass_on, reply), sender=reply.sender)
        reply.on_cancel = partial(self._loop.call_soon_threadsafe, inner.cancel)
        reply.ask_to_stop = partial(self._loop.call_soon_threadsafe, _stop, inner)
        scope = Scope(bool(version), tether=tether)
        asyncio.run_coroutine_threadsafe(self._call(model, version, request, inner, deadline, scope), self._loop)

    def manage(self, method: str, *arguments: object) -> None:
        self._wait_for(lambda gateway: gateway.subscription.call(method, *arguments))

    def is_ready(self, model: str, version: str) -> bool:
        async def ask(gateway: Gateway) -> bool:
            return gateway.model_is_ready(model, version)

        return self._wait_for(ask)

    def leads_to_sequences(self, model: str) -> bool:
        async def itself(gateway: Gateway) -> Gateway:
            return gateway

        return (self._gateway or self._wait_for(itself)).plan(model).leads_to_sequences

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

    async def _catch_up(self, gateway: Gateway) -> None:
        """The first run may have had a newer table, with other steps. The lock keeps the calls in order."""
        try:
            async with asyncio.timeout(self._settings.instance_wait_secs), self._opening:
                await gateway.catch_up()
        except TimeoutError:
            raise Failure.unknown(
                "the controller cannot confirm that the called model is unchanged"
            ).to_error() from None

    async def _call(
        self, model: str, version: str, request: Request, reply: Reply, deadline: float, scope: Scope
    ) -> None:
        try:
            gateway = await self._open()
            is_rerun = request.doubted_since is not None and request.key_origin is KeyOrigin.MINTED
            if is_rerun and gateway.plan(model).leads_to_sequences:
                await self._catch_up(gateway)
            served = _resolve(gateway, model, version)
            # A call from one of the model's own threads may or may not hold up its instance, so others are preferred.
            if self.instance in served.info.instances and served.has_instance_besides(
                [self.instance, *request.callers]
            ):
                request.callers = (*request.callers, self.instance)
            if not reply.done:
                gateway.submit(served, request, reply, deadline, scope)
        except ShoalError as error:
            reply.send(refused_call(model, Failure.of(error)))
        except Exception as error:  # The model's thread waits for an answer, whatever went wrong.
            reply.send(Failure.from_text(Code.INTERNAL, f"the call to model {model!r} failed: {error!r}"))

    def _pass_on(self, reply: Reply, result: Result) -> None:
        if isinstance(result, Response) and result.on_acknowledge:
            result.on_acknowledge = partial(self._loop.call_soon_threadsafe, result.on_acknowledge)
        reply.send(result)


def _resolve(gateway: Gateway, model: str, version: str) -> ServedModel:
    try:
        return gateway.resolve(model, version)
    except ShoalError as error:  # Models match on Triton's words.
        raise error_for(
            error.code, f"Failed for execute the inference request. Model {model!r} is not ready. {error}"
        ) from None


def _stop(reply: CallbackReply) -> None:
    if not (reply.done or (reply.ask_to_stop and reply.ask_to_stop())):
        reply.cancel()
        reply.callback(Failure(Code.CANCELLED, "the request was cancelled", Applied.UNKNOWN))
