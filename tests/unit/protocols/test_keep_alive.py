"""A stream of events whose first is long in coming."""

import asyncio
from pathlib import Path

import pytest
import requests

from shoal.protocols.context import ApiContext
from shoal.protocols.registry import make_apis
from shoal.transports import http
from shoal.transports.access import Access
from shoal_cluster.core.tokens import Tokens
from shoal_cluster.scheduling.queue import TIMED_OUT
from tests.unit.protocols.failing_gateway import FailingGateway


class Waiting(FailingGateway):
    """Its requests time out when the test says so."""

    def submit(self, served, request, reply, deadline, scope):
        loop = asyncio.get_running_loop()
        self.time_out = lambda: loop.call_soon_threadsafe(reply.send, TIMED_OUT)


@pytest.fixture
def gateway(monkeypatch):
    monkeypatch.setattr(http, "FIRST_EVENT_S", 0.01)
    return Waiting(None)


def test_it_gets_a_comment_and_then_its_error_as_an_event(serve_http, gateway):
    url = serve_http(make_apis(ApiContext(gateway, None, Access(Tokens()), Path())))
    with requests.post(f"{url}/v2/models/decoupled/generate_stream", json={"x": 1}, stream=True, timeout=30) as answer:
        lines = filter(None, answer.iter_lines())
        assert (answer.status_code, next(lines)) == (200, b": keep-alive")
        gateway.time_out()
        assert [line for line in lines if line != b": keep-alive"] == [b'data: {"error":"Request timeout expired"}']
