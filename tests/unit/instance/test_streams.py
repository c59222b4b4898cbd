import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from shoal_cluster.core.request import Response
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.instance import streams

MEBIBYTE = Response({"y": Tensor.from_array(np.zeros(2**20, np.uint8))}, final=False)


@pytest.mark.parametrize("requests", [1, 2], ids=["on an event loop", "in turn on one thread"])
def test_a_reader_that_stops_loses_its_request_and_frees_the_shared_thread(monkeypatch, requests):
    monkeypatch.setattr(streams, "MAX_WAIT_S", 0)
    parts = []
    channel = SimpleNamespace(send=parts.append)
    batch = streams.Streams([streams.Reader(channel, 0, index) for index in range(requests)], set())

    def model():
        for _ in range(40):
            batch.send(0, MEBIBYTE)
            if requests == 2:
                batch.send(1, Response({}, final=False))

    async def async_model():
        model()

    model() if requests == 2 else asyncio.run(async_model())
    unread = [part.result for part in parts if part.index == 0]
    assert unread[:-1] == [MEBIBYTE] * 32
    assert "left unread" in unread[-1].message
    assert len(parts) - len(unread) == 40 * (requests - 1)
    assert batch.unread == {0}
