import asyncio
import math
import queue
from unittest import mock

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Failure, KeyOrigin, Request, Response
from shoal_cluster.core.settings import Settings
from shoal_cluster.routing import model_caller
from tests.support.specs import request_of


def result_of(request):
    async def call():
        results = queue.SimpleQueue()
        model_caller.ModelCaller(Settings(instance_wait_secs=1)).submit(
            "m", "", request, CallbackReply(results.put), math.inf, None
        )
        return await asyncio.to_thread(results.get, timeout=30)

    return asyncio.run(call())


def test_a_call_between_models_is_answered_whatever_goes_wrong(monkeypatch):
    async def broken(settings):
        raise TypeError("unforeseen")

    monkeypatch.setattr(model_caller, "open_gateway", broken)
    assert result_of(request_of({})) == Failure(Code.INTERNAL, "the call to model 'm' failed: TypeError('unforeseen')")


def test_only_the_second_run_of_a_call_without_a_lease_needs_the_latest_table(monkeypatch):
    async def never():
        await asyncio.Future()

    gateway = mock.MagicMock(catch_up=never)
    gateway.submit = lambda served, request, reply, *_: reply.send(Response({}))
    monkeypatch.setattr(model_caller, "open_gateway", mock.AsyncMock(return_value=gateway))
    assert result_of(Request({}, key_origin=KeyOrigin.MINTED)) == Response({})
    assert result_of(Request({}, key_origin=KeyOrigin.DERIVED, doubted_since=0)) == Response({})
    assert result_of(Request({}, key_origin=KeyOrigin.MINTED, doubted_since=0)).applied is Applied.UNKNOWN
