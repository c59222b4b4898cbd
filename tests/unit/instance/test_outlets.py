import asyncio
import contextlib
import threading

import numpy as np
import pytest

from shoal_cluster.core.request import Request, Response
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.instance import outlets as module
from shoal_cluster.instance.outlets import Outlets, Reader
from shoal_cluster.scheduling.messages import Credit, Drop

MEBIBYTE = Response({"y": Tensor.from_array(np.zeros(2**20, np.uint8))}, final=False)
SMALL = Response({}, final=False)


class Host:
    """It stands for the engine and for the one channel."""

    def __init__(self, model_thread=None):
        self.outlets, self.parts, self.writes = Outlets(self), [], 0
        self.is_on_model_thread = lambda: threading.current_thread() is model_thread
        self.wake = self.on_room = self.stream_ended = self.holds_up_others = lambda: None
        self.before_part, self.off_the_clock = id, contextlib.nullcontext

    def open(self, index, level=0, rows=1):
        return self.outlets.open(Reader(self, 0, index), Request({}), level, rows)

    def send(self, part, more=False):
        self.parts.append(part)
        self.writes += not more

    def flush(self):
        self.writes += 1


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(module, "MAX_WAIT_S", 0)


@pytest.mark.parametrize("requests", [1, 2], ids=["on an event loop", "in turn on one thread"])
def test_a_reader_that_stops_loses_its_request_and_frees_the_shared_thread(requests):
    host = Host()
    stalled, *others = map(host.open, range(requests))

    def model():
        for _ in range(40):
            host.outlets.send(stalled, MEBIBYTE)
            for other in others:
                host.outlets.send(other, SMALL)

    async def async_model():
        model()

    model() if requests == 2 else asyncio.run(async_model())
    unread = [part.result for part in host.parts if part.index == 0]
    assert unread[:-1] == [MEBIBYTE] * 32 and "left unread" in unread[-1].message
    assert len(host.parts) - len(unread) == 40 * (requests - 1)
    assert stalled.unread and not any(other.unread for other in others)


def test_the_models_thread_waits_for_a_reader_off_the_clock_and_only_while_no_other_request_needs_it():
    host, waits = Host(threading.current_thread()), []
    host.off_the_clock = lambda: contextlib.nullcontext(waits.append(len(host.parts)))
    host.holds_up_others = lambda: len(waits) == 3
    outlet = host.open(0)
    for _ in range(40):
        host.outlets.send(outlet, MEBIBYTE)
    assert waits == [32] * 3 and "left unread" in host.parts[-1].result.message


def test_a_paused_stream_gives_up_its_row_and_one_without_a_reader_its_place():
    host = Host()
    outlets, (urgent, _) = host.outlets, (host.open(0, level=1), host.open(1, level=2, rows=3))

    def counts():
        return outlets.flowing_rows(1), outlets.flowing_rows(2), outlets.rows, outlets.unread

    assert counts() == (1, 4, 4, 0)
    for _ in range(2):
        outlets.send(urgent, MEBIBYTE)
    assert counts() == (0, 3, 4, 0)
    outlets.receive(host, Credit(0, 0))
    outlets.receive(host, Drop(0, 1))
    assert counts() == (1, 1, 1, 1)
    outlets.send(urgent, Response({}))
    assert counts() == (0, 0, 0, 1)


def test_a_step_that_is_replayed_takes_up_room_without_a_reader():
    outlets = Host().outlets
    replay = outlets.open(Reader(None), Request({}), 0, 1, is_step=True)
    assert outlets.rows == outlets.flowing_rows(0) == 1
    outlets.send(replay, Response({}))
    assert outlets.rows == 0


def test_the_responses_of_one_step_leave_in_one_write():
    host = Host(threading.current_thread())
    streams = list(map(host.open, range(16)))
    host.outlets.in_one_write(lambda: [host.outlets.send(outlet, SMALL) for outlet in streams])
    assert (len(host.parts), host.writes) == (16, 1)
