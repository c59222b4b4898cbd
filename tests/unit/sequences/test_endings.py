"""How sequences and sessions expire, time out and are cancelled, and what their clients are told."""

import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.sequences.answers import scope_of
from shoal_cluster.sequences.journal import End, Lookup
from tests.unit.sequences.harness import NONE, Cluster


@pytest.mark.parametrize("router", "xy")
def test_errors_tell_never_started_ended_expired_and_lost_apart_in_tritons_words(router):
    cluster = Cluster(recovery=NONE, slots=3)
    first = cluster["A"]
    for sequence_id, value in ((2, "[a]"), (3, "[a")):
        cluster.step(sequence_id, value)
    cluster.at(10.1)
    cluster.step(4, "[a")
    cluster.update("B")
    for sequence_id, reason in enumerate(("never started", "has ended", "expired", "sequence lost"), 1):
        step = cluster.step(sequence_id, "b", router=router)
        assert "must specify the START flag" in step.text and reason in step.text
        assert step.code is Code.INVALID_ARGUMENT
    assert first.endings == [(2, "ended"), (3, "expired")]


def test_idle_time_counts_only_while_nothing_is_queued_or_running():
    cluster = Cluster(slots=2)
    cluster.step(2, "[x")
    cluster.set("A", busy=True)
    running, queued = cluster.step(1, "[a"), cluster.step(2, "y")
    cluster.at(200)
    cluster.set("A", busy=False)
    cluster.at(209.99)
    assert (running.text, queued.text, cluster.say(1, "b")) == ("a", "xy", "ab")
    cluster.at(220.1)
    assert "expired" in cluster.say(1, "c")


def test_an_expired_sequence_gives_its_slot_to_the_backlog():
    cluster = Cluster(slots=1)
    cluster.step(1, "[a")
    waiting = cluster.step(2, "[b")
    cluster.at(9.99)
    assert waiting.text is None
    cluster.at(10.1)
    assert waiting.text == "b"


def test_a_sequence_outlasts_its_idle_limit_while_its_router_is_dead_but_not_for_ever():
    cluster = Cluster(idle_s=1, instance_wait_secs=30)
    for sequence_id in (1, 2):
        cluster.step(sequence_id, "[a", router="y")
    cluster.kill_router("y")
    cluster.at(30)
    assert cluster.say(1, "b") == "ab"
    cluster.at(31.1)
    assert "expired" in cluster.say(2, "b")


def test_the_clients_of_a_router_that_was_paused_get_their_idle_time_again():
    cluster = Cluster(idle_s=1)
    for sequence_id in (1, 2):
        cluster.step(sequence_id, "[a")
    cluster.set("x", paused=True)
    cluster.at(5)
    cluster.set("x", paused=False)
    cluster.at(5.9)
    assert cluster.say(1, "b") == "ab"
    cluster.at(6.1)
    assert "expired" in cluster.say(2, "b")


def test_the_sequences_of_a_driver_that_has_ended_expire_on_time():
    cluster = Cluster(idle_s=1)
    cluster.step(1, "[a", router="driver")
    cluster.kill_router("driver")
    cluster.at(1)
    assert cluster["A"].endings == [(1, "expired")]


def test_a_timeout_in_the_backlog_fails_the_whole_sequence():
    cluster = Cluster(slots=1)
    cluster.step(1, "[a")
    first, second = cluster.step(2, "[a", timeout_s=1), cluster.step(2, "b")
    cluster.at(0.99)
    assert first.text is None
    cluster.at(1)
    assert first.code is Code.UNAVAILABLE and "timeout of the corresponding sequence" in first.text
    assert "timed out" in second.text


@pytest.mark.parametrize("key", ["", "k"])
@pytest.mark.parametrize("how", ["cancel", "timeout"])
@pytest.mark.parametrize("ahead", [(1, "b"), (2, "[ab")], ids=["in its router", "at the instance"])
def test_dropping_a_waiting_step_ends_its_sequence_unless_it_has_a_key(key, how, ahead):
    cluster = Cluster()
    cluster.step(1, "[a")
    cluster.set("A", busy=True)
    running, dropped = cluster.step(*ahead), cluster.step(1, "c", key, timeout_s=0.2)
    dropped.reply.cancel() if how == "cancel" else cluster.at(0.2)
    cluster.settle()
    cluster.set("A", busy=False)
    following = cluster.say(1, "d")
    assert running.text == "ab" and (following in ("ad", "abd") if key else "was cancelled" in following)
    assert cluster["A"].endings == ([] if key else [(1, "cancelled")])


def test_a_dropped_step_ends_its_sequence_even_for_another_routers_step_that_is_running():
    cluster = Cluster()
    cluster.step(1, "[a")
    cluster.set("A", busy=True)
    running = cluster.step(1, "b")
    cluster.step(1, "c", router="y", timeout_s=0.2)
    cluster.at(0.2)
    cluster.set("A", busy=False)
    assert "was cancelled or timed out" in running.text and cluster["A"].endings == [(1, "cancelled")]


def test_a_step_with_a_key_that_timed_out_can_be_sent_again():
    cluster = Cluster()
    cluster.set("A", busy=True)
    cluster.step(1, "[a")
    dropped = cluster.step(1, "b", "k", timeout_s=0.2)
    cluster.at(0.2)
    cluster.set("A", busy=False)
    assert dropped.code is Code.UNAVAILABLE and cluster.say(1, "b", "k") == "ab"


def test_cancelling_a_step_without_a_key_that_has_not_left_its_router_ends_its_sequence():
    cluster = Cluster()
    cluster.step(1, "[a")
    cluster.send(1, "b", router="y").reply.cancel()
    cluster.settle()
    assert "was cancelled" in cluster.say(1, "c")


@pytest.mark.parametrize("moment", ["running", "committing", "answered"])
def test_a_cancellation_that_races_the_answer_leaves_the_sequence_open(moment):
    cluster = Cluster()
    cluster.step(1, "[a")
    cluster["A"].busy, cluster.journal_answers = True, moment != "committing"
    step = cluster.step(1, "b")
    cluster["x"].paused = moment == "answered"
    cluster.set("A", busy=moment == "running")
    step.reply.cancel()
    cluster.set("x", paused=False)
    cluster.journal_answers = True
    cluster.set("A", busy=False)
    assert (step.text, cluster.say(1, "c")) == (None, "abc")


def test_a_step_whose_deadline_passes_before_it_starts_says_so_and_ends_its_sequence():
    cluster = Cluster()
    cluster.set("A", busy=True)
    cluster.step(1, "[a")
    late = cluster.step(1, "b", deadline=1)
    cluster.at(1)
    cluster.set("A", busy=False)
    assert late.code is Code.DEADLINE_EXCEEDED and "timed out" in cluster.say(1, "c")


def test_a_step_that_times_out_while_it_runs_is_still_answered():
    cluster = Cluster()
    cluster.set("A", busy=True)
    step = cluster.step(1, "[a", timeout_s=0.2)
    cluster.at(5)
    cluster.set("A", busy=False)
    assert (step.text, cluster.say(1, "b")) == ("a", "ab")


def test_a_step_that_timed_out_while_it_ran_fails_as_unknown_when_its_instance_dies():
    cluster = Cluster()
    cluster.step(1, "[a")
    cluster.set("A", busy=True)
    step = cluster.step(1, "b", "k", timeout_s=0.2)
    cluster.at(0.3)
    assert step.text is None
    cluster.update("B")
    assert "timeout" in step.text and step.code is Code.UNKNOWN and cluster.say(1, "b", "k") == "ab"


def test_a_session_starts_with_its_first_call_and_has_its_own_idle_limit():
    cluster = Cluster(session_idle_secs=100)
    for session in "st":
        cluster.open_session(session)
    assert cluster.say(1, "a", session="s") == "a"
    cluster.at(99)
    assert cluster.say(1, "b", session="s") == "ab"
    cluster.at(100)
    unused = cluster.step(2, "a", session="t")
    assert unused.code is Code.ABORTED and "expired" in unused.text
    cluster.at(200)
    assert cluster["A"].endings == [(1, "expired")] and "expired" in cluster.say(1, "c", session="s")


def test_a_call_that_does_not_reach_the_instance_keeps_a_session_alive():
    cluster = Cluster(session_idle_secs=100)
    cluster.open_session("s")
    cluster.step(1, "a", session="s")
    cluster.at(90)
    cluster.ask(Lookup(scope_of(0, "s")))
    cluster.at(189)
    assert cluster.say(1, "b", session="s") == "ab"


def test_a_session_never_restarts_from_nothing():
    cluster = Cluster(recovery=NONE)
    cluster.open_session("s")
    cluster.step(1, "a", session="s")
    cluster.update("B")
    step = cluster.step(1, "b", session="s")
    assert step.code is Code.ABORTED and "sequence lost" in step.text


def test_closing_a_session_frees_its_slot_at_once():
    cluster = Cluster(slots=1)
    cluster.open_session("s")
    cluster.step(1, "a", session="s")
    waiting = cluster.step(2, "[b")
    (row,) = cluster.ask(Lookup(scope_of(0, "s"))).rows
    assert cluster.ask(End(scope_of(0, "s"), 0, row.token, row.position, "closed"))
    cluster["y"].router.session_ended("s", row, "closed")
    assert "was closed" in cluster.say(1, "b", session="s")
    assert (waiting.text, cluster["A"].endings) == ("b", [(1, "closed")])


def test_when_a_router_closes_only_the_steps_that_an_instance_has_may_have_been_applied():
    cluster = Cluster()
    answered = cluster.step(1, "[a")
    cluster.set("A", busy=True)
    steps = [cluster.step(1, "b"), cluster.step(1, "c"), cluster.send(2, "[a")]
    cluster.update()
    assert [step.code for step in steps] == [Code.UNKNOWN, Code.UNAVAILABLE, Code.UNAVAILABLE]
    assert all("was unloaded" in step.text for step in steps) and answered.text == "a"


def test_a_busy_sequence_that_needs_no_records_does_not_expire_in_the_journal():
    cluster = Cluster(recovery=NONE, instance_wait_secs=5)
    cluster.step(1, "[")
    for number in range(1, 21):
        cluster.at(5 * number)
        cluster.step(1, "a")
    assert cluster.say(1, "b", router="y") == "a" * 20 + "b"


def test_a_slot_is_freed_for_the_backlog_if_its_sequence_has_ended_without_a_word_to_the_instance():
    cluster = Cluster(slots=1, idle_s=600)
    cluster.step(1, "[a")
    (row,) = cluster.ask(Lookup(scope_of(1))).rows
    cluster.ask(End(scope_of(1), 0, row.token, row.position, "cancelled"))
    waiting = cluster.step(2, "[b")
    cluster.at(5)
    assert (waiting.text, cluster["A"].endings) == ("b", [(1, "cancelled")])


@pytest.mark.parametrize("ahead", [(1, "b"), (2, "[ab")], ids=["in its router", "at the instance"])
def test_the_steps_that_wait_behind_a_cancelled_one_are_cancelled_too(ahead):
    cluster = Cluster()
    cluster.step(1, "[a")
    cluster.set("A", busy=True)
    _, cancelled, behind = cluster.step(*ahead), cluster.step(1, "c"), cluster.step(1, "d")
    cancelled.reply.cancel()
    cluster.settle()
    cluster.set("A", busy=False)
    assert (behind.code, cluster.step(1, "e").code) == (Code.CANCELLED, Code.INVALID_ARGUMENT)
