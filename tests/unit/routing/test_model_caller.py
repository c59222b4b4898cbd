import asyncio
import math
import queue

from shoal_cluster.core.errors import Code
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Failure
from shoal_cluster.routing import model_caller
from tests.support.specs import request_of


def result_of(request):
    async def call():
        results = queue.SimpleQueue()
        model_caller.ModelCaller(None).submit("m", "", request, CallbackReply(results.put), math.inf)
        return await asyncio.to_thread(results.get, timeout=30)

    return asyncio.run(call())


def test_a_call_between_models_is_answered_whatever_goes_wrong(monkeypatch):
    async def broken(settings):
        raise TypeError("unforeseen")

    monkeypatch.setattr(model_caller, "open_gateway", broken)
    assert result_of(request_of({})) == Failure(Code.INTERNAL, "the call to model 'm' failed: TypeError('unforeseen')")
