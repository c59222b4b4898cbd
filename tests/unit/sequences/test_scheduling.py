"""The order, slots, backlog and batches of sequences."""

import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.scheduling.routing_table import Report
from shoal_cluster.sequences.recovery import RecoveryPolicy
from tests.support.models import option
from tests.unit.sequences.harness import EXACT, REPLAY, Cluster


def test_steps_run_in_order_one_to_a_batch_and_sequences_batch_together():
    cluster = Cluster(slots=3)
    steps = [cluster.send(*step) for step in ((7, "[a"), (7, "b"), ("7", "[x"), ("7", "y]"), (7, "c"))]
    cluster.settle()
    assert [step.text for step in steps] == ["a", "ab", "x", "xy", "abc"]
    assert [set(batch) for batch in cluster["A"].batches] == [{7, "7"}, {7, "7"}, {7}]


def test_steps_through_different_routers_run_in_the_order_in_which_they_reach_the_instance():
    cluster = Cluster(instances="AB")
    cluster.set("AB", busy=True)
    steps = [cluster.step(1, "[a"), cluster.step(1, "b", router="y"), cluster.step(1, "c", router="driver")]
    cluster.set("AB", busy=False)
    assert [step.text for step in steps] == ["a", "ab", "abc"]


def test_nothing_is_answered_and_no_next_step_starts_before_the_journal_has_the_step():
    cluster = Cluster()
    cluster.step(1, "[a")
    cluster.step(1, "b", router="y")
    cluster.journal_answers = False
    first, second = cluster.step(1, "c"), cluster.step(1, "d", router="y")
    assert (first.text, second.text, len(cluster["A"].batches)) == (None, None, 3)
    cluster.journal_answers = True
    cluster.settle()
    assert (first.text, second.text) == ("abc", "abcd")


def test_start_on_a_live_id_resets_it_and_tells_the_model():
    cluster = Cluster(slots=1)
    assert [cluster.say(1, value) for value in ("[a", "[b", "c")] == ["a", "b", "bc"]
    assert cluster["A"].endings == [(1, "restarted")]


def test_a_start_takes_the_lowest_free_slot_and_sequences_spread_over_the_instances():
    cluster = Cluster("direct {}", slots=3, instances="AB")
    for sequence_id in range(1, 7):
        cluster.step(sequence_id, "[a")
    assert cluster["A"].batches == [[1], [3], [5]]
    for sequence_id in (5, 3):
        cluster.step(sequence_id, "]")
    cluster.set("A", busy=True)
    cluster.step(7, "[a")
    assert [pending.held.slot for pending in cluster["A"].job.steps] == [1]


@pytest.mark.parametrize("routers", ["xxx", "xyx", "yxy"])
def test_a_start_takes_any_free_slot_then_the_bounded_backlog_by_priority_whatever_its_router(routers):
    cluster = Cluster(slots=1, instances="AB", extra=option("shoal.max_backlog", 2))
    assert [cluster.say(sequence_id, "[a") for sequence_id in (1, 2)] == ["a", "a"]
    patient, urgent = cluster.step(3, "[p", router=routers[0]), cluster.step(4, "[u", priority=1, router=routers[1])
    refused = cluster.step(5, "[a", router=routers[2])
    assert refused.code is Code.UNAVAILABLE and "shoal.max_backlog" in refused.text
    cluster.step(2, "]")
    assert (patient.text, urgent.text) == (None, "u")
    cluster.step(1, "]")
    assert patient.text == "p"


@pytest.mark.parametrize("routers", ["xxx", "xyx", "yyx"])
def test_a_backlog_that_is_full_of_less_urgent_sequences_takes_an_urgent_one(routers):
    cluster = Cluster(slots=1, extra=option("shoal.max_backlog", 2))
    cluster.step(1, "[a")
    older, newer = cluster.step(2, "[o", router=routers[0]), cluster.step(3, "[n", router=routers[1])
    behind = cluster.step(3, "b", router=routers[1])
    urgent = cluster.step(4, "[u", priority=1, router=routers[2])
    cluster.step(1, "]")
    assert (older.text, urgent.text) == (None, "u")
    if routers == "xxx":
        assert "shoal.max_backlog" in newer.text and "START" in behind.text


def test_urgent_sequences_alone_do_not_pass_the_bound_of_the_backlog():
    cluster = Cluster(slots=1, extra=option("shoal.max_backlog", 2))
    cluster.step(1, "[a")
    cluster.step(2, "[a", router="y")
    urgent = [cluster.step(sequence_id, "[u", priority=1) for sequence_id in (3, 4, 5)]
    assert [bool(sent.results) for sent in urgent] == [False, False, True]


def take_turns(cluster, sequence_ids, rounds, wait_s):
    """Has each sequence take steps that wait at their instances, and returns the last answers."""
    for _ in range(rounds):
        cluster.set(cluster.instances, busy=True)
        steps = [cluster.step(sequence_id, "b") for sequence_id in sequence_ids]
        cluster.at(cluster.now + wait_s)
        cluster.set(cluster.instances, busy=False)
    return [step.text for step in steps]


@pytest.mark.parametrize(
    ("recovery", "mode", "wait_s", "spread"),
    [
        (EXACT, "exact", 0.2, [3, 3]),
        (EXACT, "exact", 0.05, [6, 0]),
        (REPLAY, "replay", 0.2, [6, 0]),
        (RecoveryPolicy("replay", True, 2**20), "replay", 0.2, [6, 0]),
    ],
)
def test_a_new_instance_takes_sequences_whose_steps_wait_if_that_needs_no_replay(recovery, mode, wait_s, spread):
    cluster = Cluster(slots=8, recovery=recovery, extra=option("shoal.recovery", mode))
    for sequence_id in range(1, 7):
        cluster.step(sequence_id, "[a")
    cluster.update("AB")
    assert take_turns(cluster, range(1, 7), 9, wait_s) == ["a" + "b" * 9] * 6
    assert [cluster["x"].router.targets[name].sequences for name in "AB"] == spread
    counts = cluster["x"].counts[1]
    assert (counts.moves, counts.failovers) == (spread[1], 0)


def test_equally_urgent_sequences_get_a_slot_in_the_order_of_their_arrival_whatever_their_routers():
    cluster = Cluster(slots=1)
    cluster.step(9, "[a")
    for sequence_id, router in enumerate("yxyx", 1):
        cluster.at(sequence_id)
        cluster.step(sequence_id, "[a]", router=router)
    cluster.step(9, "]")
    assert cluster["A"].batches[2:] == [[1], [2], [3], [4]]


def test_a_step_through_another_router_is_refused_while_its_start_is_in_the_backlog():
    cluster = Cluster(slots=1)
    cluster.step(1, "[a")
    start, early = cluster.step(2, "[x"), cluster.step(2, "y", router="y")
    cluster.step(1, "]")
    assert (start.text, early.code, cluster.say(2, "y", router="y")) == ("x", Code.INVALID_ARGUMENT, "xy")


def test_a_paused_router_does_not_keep_a_free_slot_from_the_others():
    cluster = Cluster(slots=1)
    cluster.step(1, "[a")
    cluster.step(2, "[a", router="y", priority=1)
    waiting = cluster.step(3, "[b")
    cluster.set("y", paused=True)
    cluster.step(1, "]")
    cluster.at(2)
    assert waiting.text == "b"


def test_two_routers_that_want_the_last_slot_at_once_take_turns():
    cluster = Cluster(slots=1)
    first, second = cluster.send(1, "[a"), cluster.step(2, "[b", router="y")
    assert (first.text, second.text) == ("a", None)
    cluster.step(1, "]")
    assert second.text == "b"


def test_priority_orders_the_steps_of_sequences_that_have_a_slot():
    cluster = Cluster("oldest { max_candidate_sequences: 9 }", slots=1)
    cluster.set("A", busy=True)
    for sequence_id, priority in ((1, 0), (2, 0), (3, 5), (4, 1)):
        cluster.step(sequence_id, "[a", priority=priority)
    cluster.set("A", busy=False)
    assert cluster["A"].batches == [[1], [4], [3], [2]]


def test_direct_waits_for_its_slot_utilization_or_its_delay():
    cluster = Cluster("direct { minimum_slot_utilization: 0.5 max_queue_delay_microseconds: 100000 }", slots=4)
    cluster.step(1, "[a")
    cluster.step(2, "[a")
    alone = cluster.step(1, "b")
    cluster.at(0.099)
    assert (cluster["A"].batches, alone.text) == ([[1, 2]], None)
    cluster.at(0.1)
    assert alone.text == "ab"


def test_a_router_reports_the_steps_that_wait_and_what_they_need():
    cluster = Cluster(slots=1)
    cluster.set("A", busy=True)
    for sequence_id, value, priority in ((1, "[a", 0), (1, "b", 0), (2, "[a", 1)):
        cluster.step(sequence_id, value, priority=priority)
    cluster["x"].links.report(report := Report(), 0)
    assert (report.in_use, report.queues) == ({"r1", "A"}, {"r1": {100: 1, 1: 1}})
