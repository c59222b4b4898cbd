"""How much an instance runs at once, on a fake clock and with models whose times are formulas."""

import itertools
from collections import Counter

import pytest

from shoal_cluster.core.tenants import LOWEST_PRIORITY, Tenant
from shoal_cluster.scheduling.pace import Pace, Urgency, Work
from shoal_cluster.scheduling.policy import BatchPolicy

ROW = 1000
HEAVY, LIGHT = Tenant("heavy", 3), Tenant("light")


def work(rows, level=3, tenant=None, row=ROW):
    return Work(level, tenant, rows, rows * row, is_divisible=rows > 1)


class Instance:
    def __init__(self, fixed_s=0.001, row_s=0.01, **policy):
        self.pace, self.now = Pace(BatchPolicy(64, levels=3, max_wait_s=0.05, **policy)), 0.0
        self.fixed_s, self.row_s, self.busy_s = fixed_s, row_s, Counter()
        self.factors = {}

    def run(self, *batch):
        """Runs one slice, and returns the rows of each request in it."""
        for each in batch:
            self.pace.note(each.level, each.tenant, self.now)
        counts = self.pace.cut(batch, self.now)
        ran = [each.first(rows) for each, rows in zip(batch, counts, strict=False)]
        seconds = [self.row_s * self.factors.get(each.tenant, 1) * each.size / ROW for each in ran]
        for each, own_s in zip(ran, seconds, strict=True):
            self.busy_s[each.tenant] += own_s
        self.now += self.fixed_s + sum(seconds)
        self.pace.record(ran, self.fixed_s + sum(seconds), self.now)
        return counts

    def settle(self, *batch):
        return [self.run(*batch) for _ in range(12)][-1]


def test_one_priority_runs_whole_batches_until_a_more_urgent_one_is_seen_and_a_minute_after():
    instance = Instance()
    assert instance.settle(work(64)) == [64]
    instance.run(work(1, level=1))
    assert all(instance.run(work(64))[0] <= 5 for _ in range(50))
    instance.now += 60
    assert instance.run(work(64)) == [64]


@pytest.mark.parametrize(("row", "rows"), [(ROW // 4, 22), (ROW, 5), (20 * ROW, 1)])
def test_a_slice_has_as_many_rows_as_fit_the_bound_and_at_least_one(row, rows):
    instance = Instance()
    instance.run(work(1, level=1))
    assert instance.settle(work(64, row=row)) == [rows]


def test_urgent_work_is_never_cut_and_takes_nothing_along_that_would_delay_it():
    instance = Instance()
    instance.settle(work(64))
    assert instance.settle(work(64, level=1)) == [64]
    assert instance.settle(work(1, level=1), work(63)) == [1]


@pytest.mark.parametrize(("fixed_s", "row_s"), [(0.5, 0.0001), (0.0001, 0.000001)])
def test_a_model_whose_time_hardly_depends_on_its_rows_keeps_its_batches(fixed_s, row_s):
    instance = Instance(fixed_s, row_s)
    instance.run(work(1, level=1))
    assert instance.settle(work(64)) == [64]
    assert instance.settle(work(1, level=1), work(63)) == [1, 63]
    assert instance.settle(work(32, 1, HEAVY), work(32, 1, LIGHT)) == [32, 32]


@pytest.mark.parametrize(("row_s", "is_slicing"), [(0, False), (0.01, True)])
def test_routers_keep_levels_apart_only_for_a_model_that_gains_by_it(row_s, is_slicing):
    instance = Instance(0.02, row_s)
    instance.run(work(8))
    assert instance.run(work(1, level=1), work(7)) != [1, 7]
    assert instance.pace.is_slicing(instance.now) == is_slicing


def test_less_urgent_rows_fill_the_batches_of_a_fixed_cost_although_they_have_hardly_run_alone():
    instance = Instance(0.02, 0)
    instance.run(work(1))
    assert instance.settle(work(1, level=1), work(63)) == [1, 63]


def test_a_slice_has_a_preferred_size_if_one_fits():
    instance = Instance(row_s=0.004, preferred=frozenset([4, 8, 32]))
    instance.run(work(1, level=1))
    assert instance.settle(work(32)) == [8]
    assert instance.settle(*[work(1)] * 32) == [1] * 8


def test_one_slow_run_does_not_keep_slices_small_for_good():
    instance = Instance(fixed_s=5)
    instance.run(work(2))
    instance.fixed_s = 0.001
    for _ in range(2):
        instance.now += 40
        instance.run(work(1, level=1))
        rows = instance.settle(work(64))
    assert rows == [5]


@pytest.mark.parametrize(("earlier", "factors"), list(itertools.product([{}, {LIGHT: 10}, {HEAVY: 10}], repeat=2)))
def test_tenants_get_time_by_weight_whatever_their_rows_cost(earlier, factors):
    instance = Instance(row_s=0.004)
    instance.factors = earlier
    for turn in range(2000):
        order = sorted([HEAVY, LIGHT], key=lambda tenant: instance.pace.shares.due(1, tenant))
        instance.run(*(work(1, 1, tenant) for tenant in order for _ in range(8)))
        if turn == 200:
            instance.factors = factors
        if turn == 300:
            instance.busy_s.clear()
    assert instance.busy_s[HEAVY] / instance.busy_s[LIGHT] == pytest.approx(3, rel=0.05)


def test_a_slow_first_run_does_not_pass_for_a_fixed_cost_that_tenants_must_share():
    instance = Instance(fixed_s=0.5)
    for tenant in (HEAVY, LIGHT):
        instance.run(work(1, 1, tenant))
    instance.fixed_s = 0.001
    assert len(instance.settle(*(work(1, 1, tenant) for tenant in (HEAVY, LIGHT) for _ in range(8)))) <= 8


def test_many_small_tenants_share_the_batches_of_a_model_with_a_fixed_cost():
    instance, tenants = Instance(fixed_s=0.04, row_s=0.001), [Tenant(str(number)) for number in range(64)]
    sizes = [sum(instance.run(*(work(1, 1, t) for t in tenants[turn:] + tenants[:turn]))) for turn in range(64)]
    assert sizes[8:] == [64] * 56


def test_a_tenant_that_has_been_away_is_owed_only_a_second():
    instance = Instance()
    for _ in range(100):
        instance.run(work(64, 1, LIGHT))
    due = instance.pace.shares.due
    assert due(1, LIGHT) > 60 and due(1, LIGHT) - due(1, HEAVY) < 1


def test_a_deadline_is_out_of_reach_only_if_the_model_has_never_been_that_quick():
    instance = Instance()

    def is_refused(rows, seconds):
        return instance.pace.cannot_finish(work(rows), instance.now + seconds, instance.now)

    instance.run(work(32))
    assert not is_refused(32, 0.01)
    instance.settle(work(32))
    assert [is_refused(32, 0.3), is_refused(32, 0.35), is_refused(64, 0.3), is_refused(1, 0.02)] == [1, 0, 1, 0]
    instance.row_s = 0.001
    instance.run(work(32))
    assert not is_refused(32, 0.1)


def test_refusals_for_a_deadline_do_not_last_and_follow_from_no_other_tenants_runs():
    instance = Instance(row_s=0.3)
    instance.settle(work(1, tenant=HEAVY))

    def is_refused(tenant, after_s):
        return instance.pace.cannot_finish(work(1, tenant=tenant), instance.now + after_s + 0.2, instance.now + after_s)

    assert not is_refused(LIGHT, 0)
    assert [is_refused(HEAVY, seconds) for seconds in (0, 2, 4, 5)] == [True, True, False, True]


def test_news_of_urgent_traffic_dies_out_although_it_goes_round():
    first, second, now = Urgency(), Urgency(), 0.0
    first.note(1, 60, now)
    while news := first.news(now):
        now += 0.3
        assert now < 60
        second.note(*news, now)
        first, second = second, first


@pytest.mark.parametrize(("levels", "default"), [(0, 0), (2, 2), (2**64, 100)])
def test_the_lowest_priority_is_below_every_level_of_a_config(levels, default):
    policy = BatchPolicy(levels=levels, default_level=default)
    assert policy.level_of(LOWEST_PRIORITY) > max(map(policy.level_of, range(200)))
    assert policy.limited(1, LOWEST_PRIORITY) == LOWEST_PRIORITY


def test_no_priority_gets_a_tenant_past_its_most_urgent_level():
    policy = BatchPolicy(levels=3, default_level=1)
    assert [policy.level_of(policy.limited(priority, 2)) for priority in (0, 1, 2, 3, 99)] == [2, 2, 2, 3, 2]
    assert policy.level_of(policy.limited(0, 50)) == 3
