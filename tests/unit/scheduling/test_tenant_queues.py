"""The order of tenants in a router's queue, and whom a full queue evicts."""

import itertools
from collections import Counter

import pytest

from shoal_cluster.core.request import Failure, Response
from shoal_cluster.core.tenants import Tenant
from shoal_cluster.scheduling.messages import Done, Timing, Usage
from shoal_cluster.scheduling.queue import LEVEL_FULL, MEMORY_FULL
from tests.unit.scheduling.test_dynamic_batcher import LEVELS, Bench

HEAVY, LIGHT = Tenant("heavy", 3), Tenant("light")
_numbers = itertools.count()


def queue(bench, tenant, count, **fields):
    bench.queue([f"{tenant.name[0]}{next(_numbers)}" for _ in range(count)], tenant=tenant, **fields)


def first_served(bench, count):
    order = ""
    bench.at(0)
    while len(order) < count:
        run = bench.inbox["a"].pop(0)
        order += "".join(request.id[0] for request in run.requests)
        bench.batcher.receive("a", Done(run.batch, [Response({})] * len(run.requests), Timing(run.rows)), 0)
        bench.at(0)
    return Counter(order[:count])


@pytest.mark.parametrize(("light_row_s", "served"), [(0.01, {"h": 60, "l": 20}), (0.03, {"h": 72, "l": 8})])
def test_requests_leave_by_weight_and_measured_cost_however_many_each_tenant_has(light_row_s, served):
    bench = Bench()
    bench.batcher.receive("a", Usage(costs={"heavy": (0.01, 1), "light": (light_row_s, 1)}), 0)
    queue(bench, LIGHT, 500)
    queue(bench, HEAVY, 100)
    assert first_served(bench, 80) == served


def test_priority_comes_before_weight():
    bench = Bench(LEVELS)
    queue(bench, HEAVY, 20)
    queue(bench, LIGHT, 20, priority=1)
    assert first_served(bench, 20) == {"l": 20}


@pytest.mark.parametrize(
    ("bounds", "refusal"),
    [
        ({"batching": "default_queue_policy { max_queue_size: 40 }"}, LEVEL_FULL),
        ({"max_bytes": 40 * 2052}, MEMORY_FULL),
    ],
)
@pytest.mark.parametrize("order", [(HEAVY, LIGHT), (LIGHT, HEAVY)])
def test_a_full_queue_evicts_from_the_tenant_that_is_furthest_over_its_share(bounds, refusal, order):
    bench = Bench(instances="", **bounds)
    for tenant in order:
        queue(bench, tenant, 100)
    assert Counter(name[0] for name in bench.pending.keys() - bench.results.keys()) == {"h": 30, "l": 10}
    assert {result for result in bench.results.values() if isinstance(result, Failure)} == {refusal}
