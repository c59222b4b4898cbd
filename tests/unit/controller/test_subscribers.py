import pytest

from shoal_cluster.controller.plan.state import ClusterState
from shoal_cluster.controller.plan.subscribers import Subscribers
from shoal_cluster.scheduling.routing_table import Report, SyncRequest
from shoal_cluster.scheduling.statistics import Counts


def request(number, successes=0, **fields):
    return SyncRequest("r", Report(statistics={"m": {1: Counts(successes=successes)}}, **fields), number, wait_s=5)


def absent_at(subscribers, start):
    return next(now for now in range(start, start + 100) if subscribers.expire(now))


@pytest.fixture
def subscribers():
    subscribers = Subscribers(ClusterState(serial=9), now=0)
    subscribers.heard(request(1, serial=3), now=0)
    return subscribers


def test_a_subscriber_is_absent_soon_after_its_call_was_answered_and_then_holds_up_nothing(subscribers):
    subscribers.expect_reports(now=0)
    assert not subscribers.all_have(4) and not subscribers.released("instance", 4)
    assert absent_at(subscribers, 1) == 4
    assert subscribers.all_have(4) and subscribers.released("instance", 4)


def test_an_idle_subscriber_is_present_for_as_long_as_its_call_may_be_held(subscribers):
    assert absent_at(subscribers, 1) == 9


def test_a_stall_of_the_controller_makes_nobody_absent(subscribers):
    assert absent_at(subscribers, 61) == 69


def test_only_a_changed_report_is_news(subscribers):
    assert not subscribers.heard(request(2, serial=3), 1)
    assert subscribers.heard(request(3, successes=1, serial=3), 2).counted == [("m", 1)]
    assert not subscribers.heard(SyncRequest("r", Report(3), 4), 3)
    assert subscribers.counts_of("m", 1).successes == 1


def test_a_report_that_was_overtaken_does_not_lower_the_counts(subscribers):
    subscribers.heard(request(3, successes=5), 1)
    subscribers.heard(request(2, successes=4), 1)
    subscribers.leave("r")
    subscribers.merge_departed([])
    assert subscribers.statistics()["m"][1].successes == 5
