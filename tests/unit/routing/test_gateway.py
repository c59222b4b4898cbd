"""A gateway with real sockets, whose controller and actors are absent."""

import asyncio
import math
from types import SimpleNamespace

import numpy as np
import ray

from shoal_cluster.core.address import Address
from shoal_cluster.core.errors import Code
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.settings import Settings
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.scope import Scope
from shoal_cluster.scheduling.routing_table import JournalInfo, RevisionInfo, RoutingTable
from tests.support.models import XY
from tests.support.specs import request_of, spec_of


def test_closing_answers_every_request_and_leaves_nothing_running(monkeypatch, tmp_path):
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "here"))
    absent = {"actor": Address("actor", "here", str(tmp_path / "absent.sock"), 1)}
    info = RevisionInfo("m", 1, spec_of(XY).config.SerializeToString(), {}, False, True, absent, frozenset())

    async def run():
        gateway, results = Gateway(Settings(), "caller", lambda: None), []
        gateway._apply(
            RoutingTable(1, {"revision": info}, journal=JournalInfo("deployment", "namespace", absent["actor"]))
        )
        for key in (0, "key"):
            request = request_of({"x": np.ones((1, 1), np.float32)}, request_id=key)
            gateway.submit(gateway.resolve("m"), request, CallbackReply(results.append), math.inf, Scope())
        await asyncio.sleep(0)
        running = asyncio.all_tasks() - {asyncio.current_task()}
        assert len(running) >= 3  # Two links and the subscription.
        await gateway.close()
        await asyncio.wait(running, timeout=30)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return [result.code for result in results]

    assert asyncio.run(run()) == [Code.UNAVAILABLE] * 2
