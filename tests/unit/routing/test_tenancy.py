"""A tenant's rate, on a fake clock."""

from types import SimpleNamespace

import pytest

from shoal_cluster.core.errors import OverLimit
from shoal_cluster.core.tenant_file import TenantRules
from shoal_cluster.core.tenants import Tenant
from shoal_cluster.routing.tenancy import TenantGate, demand_of
from shoal_cluster.scheduling.statistics import Counts

RULES = TenantRules(Tenant("a"), frozenset(), max_requests_per_sec=10)


def wait_of(gate, now):
    try:
        gate.admit(SimpleNamespace(spec=SimpleNamespace(name="m"), counts=Counts()), now)
    except OverLimit as error:
        return error.retry_after_s
    return 0


def test_a_request_that_comes_back_when_it_was_told_to_gets_in():
    gate = TenantGate(RULES, dict)
    assert [wait_of(gate, 100) for _ in range(12)] == [0] * 10 + [0.1] * 2
    assert wait_of(gate, 100.099) and not wait_of(gate, 100.101)


@pytest.mark.parametrize("asked", [(100, 100), (100, 2), (100, 0), (4, 5)])
def test_routers_let_in_the_limit_between_them(asked):
    heard, admitted = [{}, {}], 0
    gates = [TenantGate(RULES, lambda index=index: heard[index]) for index in range(2)]
    for second in range(100, 140):
        heard[:] = [demand_of([gate], second) for gate in reversed(gates)]
        for gate, count in zip(gates, asked, strict=True):
            admitted += sum(not wait_of(gate, second + n / count) for n in range(count)) * (second >= 110)
    assert admitted / 30 == pytest.approx(min(10, sum(asked)), rel=0.05)
