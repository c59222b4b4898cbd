"""Gateways that use a real Valkey as their journal. Their controller is absent, and the test answers for the model."""

import asyncio
import math
from types import SimpleNamespace

import numpy as np
import pytest
import ray

from shoal_cluster.core.errors import Aborted, InvalidRequest, NotFound, Unavailable
from shoal_cluster.core.request import Response
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.scope import Scope
from shoal_cluster.routing.served_model import ServedModel
from shoal_cluster.routing.sessions import SessionRouter, new_handle
from shoal_cluster.scheduling.routing_table import JournalInfo, RevisionInfo, RoutingTable
from tests.support.models import XY
from tests.support.specs import request_of, spec_of
from tests.support.valkey import Valkey

ONE = np.ones((1, 1), np.float32)
CONFIG = spec_of(XY).config.SerializeToString()


@pytest.fixture
def ran(monkeypatch):
    """The requests that have reached the model, which answers with their number so far."""

    def submit(served, request, batching, reply, deadline):
        requests.append(request)
        reply.send(Response({"y": Tensor.from_array(ONE * len(requests))}))

    requests = []
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "here"))
    monkeypatch.setattr(ServedModel, "submit", submit)
    return requests


@pytest.fixture
def run(shared_server, client, ran):
    """Returns a function that runs a coroutine function on two gateways."""

    async def with_gateways(test, url=shared_server.url, **settings):
        gateways = [Gateway(Settings(**settings), "caller", lambda: None) for _ in range(2)]
        revisions = {"r": RevisionInfo("m", 1, CONFIG, {}, False, True, {}, frozenset(), content="content")}
        for gateway in gateways:
            gateway._apply(RoutingTable(1, revisions, journal=JournalInfo("deployment", "n", None, (url,))))
        try:
            await asyncio.wait_for(test(*gateways), 30)
        finally:
            for gateway in gateways:
                await gateway.close()

    return lambda test, **options: asyncio.run(with_gateways(test, **options))


async def infer(gateway, x=ONE, **fields):
    response = await gateway.infer(gateway.resolve("m"), request_of({"x": x}, **fields), math.inf, Scope())
    return response.outputs["y"].to_array().item()


def test_a_request_with_a_key_runs_once_through_whichever_gateway(run):
    async def test(first, second):
        assert await asyncio.gather(infer(first, request_id=1), infer(second, request_id=1)) == [1, 1]
        assert [await infer(second, request_id=key) for key in (0, 0, "1", 1)] == [2, 3, 4, 1]
        with pytest.raises(InvalidRequest, match="different request"):
            await infer(second, 2 * ONE, request_id=1)

    run(test)


def test_a_session_and_its_callables_work_at_every_gateway_until_they_are_released(run):
    async def test(*gateways):
        first, second = map(SessionRouter, gateways)
        session, feeds = await first.open("m"), [Tensor.from_array(ONE)]
        handle = await first.make_callable(session, ["x"], ["y"], request_id=5)
        assert await second.make_callable(session, ["x"], ["y"], request_id=5) == handle
        with pytest.raises(InvalidRequest, match="different request"):
            await second.make_callable(session, ["x"], ["y", "y"], request_id=5)
        with pytest.raises(NotFound, match="has no output 'z'"):
            await second.make_callable(session, ["x"], ["z"], request_id=0)
        results = [
            await router.run(session, handle, feeds, key) for router, key in ((first, 1), (second, 1), (first, 2))
        ]
        assert [y.to_array().item() for (y,) in results] == [1, 1, 2]
        await second.release_callable(session, handle)
        with pytest.raises(InvalidRequest, match=f"no callable {handle}"):
            await first.run(session, handle, feeds, 0)
        await second.close(session)
        for gone, reason in ((session, "was closed"), (new_handle("m"), "never started"), ("?", "not this server's")):
            with pytest.raises(Aborted, match=reason):
                await first.require(gone)

    run(test)


def test_sessions_are_bounded_across_gateways_and_each_has_its_own_keys(run, ran):
    async def test(*gateways):
        first, second = map(SessionRouter, gateways)
        sessions = [await first.open("m"), await second.open("m")]
        with pytest.raises(Unavailable, match="--max-sessions"):
            await first.open("m")
        for session in sessions:
            handle = await first.make_callable(session, ["x"], ["y"], request_id=0)
            await first.run(session, handle, [Tensor.from_array(ONE)], request_id=1)
        assert len({request.session for request in ran}) == 2
        await first.close(sessions[1])
        assert await first.open("m")

    run(test, max_sessions=2)


def test_a_journal_that_cannot_be_used_fails_only_requests_with_a_key_and_says_why(run, client):
    async def test(gateway, _):
        with pytest.raises(Unavailable, match=r"the journal of sequences and retries at redis://.* format version 99"):
            await infer(gateway, request_id=1)
        assert await infer(gateway) == 1

    client.hset("shoal:journal", "format", 99)
    run(test)


def test_a_request_waits_for_a_journal_that_restarts_and_fails_with_the_cause_if_it_does_not(run, tmp_path):
    async def comes_back(gateway, _):
        assert await infer(gateway, request_id=1) == 1
        server.kill()
        repeat = asyncio.create_task(infer(gateway, request_id=1))
        await asyncio.to_thread(server.start)
        assert await repeat == 1

    async def stays_down(gateway, _):
        with pytest.raises(Unavailable, match=f"cannot be reached: {server.url}"):
            await infer(gateway, request_id=2)

    with Valkey(tmp_path, "--appendonly", "yes", "--appendfsync", "always") as server:
        run(comes_back, url=server.url)
    run(stays_down, url=server.url, instance_wait_secs=0.5)
