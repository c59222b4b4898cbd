import asyncio
import math
import queue
from types import SimpleNamespace

import numpy as np
import pytest

from shoal_cluster.errors import Code
from shoal_cluster.instance import streams
from shoal_cluster.request import Failure, Response
from shoal_cluster.routing import bridge
from shoal_cluster.tensors import Tensor
from tests.support.specs import request_of

MEBIBYTE = Response({"y": Tensor.from_array(np.zeros(2**20, np.uint8))})


@pytest.mark.parametrize("requests", [1, 2], ids=["on an event loop", "in turn on one thread"])
def test_a_reader_that_stops_loses_its_request_and_frees_the_shared_thread(monkeypatch, requests):
    monkeypatch.setattr(streams, "PATIENCE_S", 0)
    parts = []
    staged = SimpleNamespace(sender=SimpleNamespace(send=parts.append), run=SimpleNamespace(batch=0), dropped=set())
    execution = streams.StagedExecution([(staged, index) for index in range(requests)], set())

    def model():
        for _ in range(40):
            execution.emit(0, MEBIBYTE, False)
            if requests == 2:
                execution.emit(1, Response({}), False)

    async def async_model():
        model()

    model() if requests == 2 else asyncio.run(async_model())
    unread = [part.result for part in parts if part.index == 0]
    assert unread[:-1] == [MEBIBYTE] * 32
    assert "left unread" in unread[-1].message
    assert len(parts) - len(unread) == 40 * (requests - 1)
    assert staged.dropped == {0}


def test_a_call_between_models_is_answered_whatever_goes_wrong(monkeypatch):
    async def broken(settings):
        raise TypeError("unforeseen")

    async def call():
        results = queue.SimpleQueue()
        bridge.Bridge(None).submit("m", "", request_of({}), results.put, math.inf)
        return await asyncio.to_thread(results.get, timeout=30)

    monkeypatch.setattr(bridge, "open_gateway", broken)
    assert asyncio.run(call()) == Failure(Code.INTERNAL, "the call to model 'm' failed: TypeError('unforeseen')")
