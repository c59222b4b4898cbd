"""What becomes of a sequence when its instance dies, stalls, drains or is replaced, or the journal fails."""

import pytest
from msgspec.structs import replace

from shoal_cluster.core.errors import Code
from shoal_cluster.sequences.messages import Calls, Hello
from shoal_cluster.sequences.recovery import RecoveryPolicy
from tests.unit.sequences.harness import EXACT, JOURNAL, NONE, REPLAY, Cluster

EACH_RECOVERY = pytest.mark.parametrize("recovery", [EXACT, REPLAY], ids=lambda recovery: recovery.mode)


@EACH_RECOVERY
@pytest.mark.parametrize("moment", ["running", "committed"])
def test_a_step_without_a_key_is_applied_once_when_its_instance_dies(recovery, moment):
    cluster = Cluster(recovery=recovery)
    cluster.step(1, "[a")
    cluster.set("A", busy=True)
    step = cluster.step(1, "b")
    cluster.partitioned = {"x", "A"}
    cluster.set("A", busy=moment == "running")
    cluster.update("B")
    assert (step.text, cluster.say(1, "c")) == ("ab", "abc")
    assert cluster["x"].counts[1].failovers == 1


def test_a_replay_starts_at_the_latest_start_and_survives_a_second_failover():
    cluster = Cluster(recovery=REPLAY)
    for value in ("[old", "[a", "b"):
        cluster.step(1, value)
    cluster.update("B")
    assert cluster.say(1, "c") == "abc"
    cluster.update("C")
    assert cluster.say(1, "d") == "abcd" and len(cluster["C"].batches) == 4


def test_a_replay_that_gives_another_answer_loses_the_sequence():
    cluster = Cluster(recovery=REPLAY)
    cluster.step(1, "[a")
    cluster.update("AB")
    cluster["B"].initial = "random"
    cluster.update("B")
    assert "sequence lost" in cluster.say(1, "b") and cluster["B"].endings == [(1, "lost")]


def test_a_sequence_whose_log_is_too_long_goes_on_until_its_instance_dies():
    cluster = Cluster(recovery=RecoveryPolicy("replay", False, max_log_bytes=100))
    assert [len(cluster.say(1, value)) for value in ("[a", "b" * 100, "c")] == [1, 101, 102]
    cluster.update("B")
    assert "sequence lost" in cluster.say(1, "d")


@EACH_RECOVERY
def test_a_damaged_record_loses_the_sequence(recovery):
    cluster = Cluster(recovery=recovery)
    cluster.step(1, "[a")
    cluster.engine._database.execute("UPDATE records SET data = CAST(replace(data, 'a', 'z') AS BLOB)")
    cluster.update("B")
    assert "sequence lost" in cluster.say(1, "b") and cluster["B"].batches == []


@pytest.mark.parametrize("router", "xy")
def test_recovered_sequences_wait_for_an_instance_and_go_before_new_ones(router):
    cluster = Cluster(slots=1)
    cluster.step(1, "[a")
    new = cluster.step(2, "[x", priority=1, router=router)
    cluster.update("")
    old = cluster.step(1, "b")
    cluster.update("B")
    assert (old.text, new.text) == ("ab", None)


def test_an_idle_sequence_keeps_its_place_ahead_of_new_ones_when_its_instance_dies():
    cluster = Cluster(slots=1)
    cluster.step(1, "[a")
    new = cluster.step(2, "[x", priority=1)
    cluster.update("B")
    assert (cluster.say(1, "b"), new.text) == ("ab", None)


def test_a_step_of_a_recovered_sequence_waits_for_a_slot_until_its_timeout():
    cluster = Cluster(slots=1, instances="AB", idle_s=600)
    for sequence_id in (1, 2):
        cluster.step(sequence_id, "[a")
    cluster.update("B")
    step = cluster.step(1, "b", "k", timeout_s=100)
    cluster.at(99)
    assert step.text is None
    cluster.at(100)
    assert step.code is Code.UNAVAILABLE
    cluster.step(2, "]")
    assert cluster.say(1, "b", "k") == "ab"


@pytest.mark.parametrize("began", [False, True])
def test_a_paused_instance_loses_its_sequences_and_its_late_result_is_ignored(began):
    cluster = Cluster(instances="AB")
    cluster.step(1, "[a")
    cluster.set("A", busy=True, paused=not began)
    step = cluster.step(1, "b")
    cluster.set("A", paused=True)
    cluster.at(1.99)
    assert step.text is None
    cluster.at(2)
    assert step.text == "ab"
    cluster.set("A", busy=False, paused=False)
    assert cluster.say(1, "c") == "abc" and cluster["A"].endings == [(1, "moved")]


def test_a_sequence_leaves_an_instance_that_its_router_cannot_reach_although_the_journal_can():
    cluster = Cluster(instances="AB")
    cluster.step(1, "[a", router="y")
    cluster.partitioned = {"x", "A"}
    step = cluster.step(1, "b")
    cluster.at(2)
    assert step.text == "ab"
    assert cluster.say(1, "c", router="y") == "abc"  # This router still takes the first instance for the owner.


def test_a_sequence_that_cannot_be_recovered_waits_for_its_paused_instance():
    cluster = Cluster(instances="AB", recovery=NONE)
    cluster.step(1, "[a")
    cluster.set("A", paused=True)
    step = cluster.step(1, "b")
    cluster.at(8)
    cluster.set("A", paused=False)
    assert step.text == "ab"


def test_a_commit_that_takes_many_seconds_moves_nothing():
    cluster = Cluster(instances="AB")
    cluster.step(1, "[a")
    cluster.journal_answers = False
    step = cluster.step(1, "b")
    cluster.at(20)
    cluster.journal_answers = True
    cluster.settle()
    assert (step.text, cluster["A"].batches, cluster["B"].batches) == ("ab", [[1], [1]], [])


def test_while_the_journal_is_down_a_step_that_ran_is_unknown_and_the_others_are_unavailable():
    cluster = Cluster(idle_s=600, instance_wait_secs=5)
    cluster.step(1, "[a")
    cluster.journal_answers = False
    ran, new = cluster.step(1, "b", "k"), cluster.step(2, "[x")
    cluster.at(5)
    assert (ran.code, new.code) == (Code.UNKNOWN, Code.UNAVAILABLE) and "journal" in new.text
    cluster.journal_answers = True
    repeat = cluster.step(1, "b", "k")
    cluster.at(6)
    assert (repeat.text, cluster.say(1, "c")) == ("ab", "abc")


def test_a_journal_that_has_rolled_back_loses_the_sequence_instead_of_a_step():
    cluster = Cluster()
    cluster.step(1, "[a")
    older = cluster.engine._database.serialize()
    cluster.step(1, "b")
    cluster.engine._database.deserialize(older)
    cluster.update("B")
    assert "sequence lost" in cluster.say(1, "c")


@EACH_RECOVERY
def test_a_step_that_kills_three_instances_fails_and_its_sequence_and_its_batch_go_on(recovery):
    cluster = Cluster(recovery=recovery)
    for sequence_id in (1, 2):
        cluster.step(sequence_id, "[a")
    poison, innocent = cluster.send(1, "!"), cluster.step(2, "b")
    for name in "BCD":
        assert poison.text is None
        cluster.update(name)
    assert "crashed an instance" in poison.text and poison.code is Code.INTERNAL
    assert (innocent.text, cluster.say(1, "b")) == ("ab", "ab")


def test_a_draining_instance_gives_up_the_sequences_that_have_somewhere_to_go():
    cluster = Cluster()
    for sequence_id in (1, 2):
        cluster.step(sequence_id, "[a")
    cluster.update("AB")
    cluster.step(3, "[a")
    cluster.update("AB", draining="A")
    assert [cluster.say(sequence_id, "b") for sequence_id in (1, 2)] == ["ab", "ab"]
    assert cluster["A"].endings == [(1, "moved")]
    cluster.step(3, "]")
    cluster.at(1)
    assert cluster["A"].endings == [(1, "moved"), (2, "moved")]
    assert (cluster["x"].counts[1].moves, cluster["x"].counts[1].failovers) == (2, 0)


def test_two_draining_instances_do_not_both_count_on_one_free_slot():
    cluster = Cluster(slots=1, instances="AB")
    for sequence_id in (1, 2):
        cluster.step(sequence_id, "[a")
    cluster.update("ABC", draining="AB")
    assert [cluster.say(sequence_id, "b") for sequence_id in (1, 2)] == ["ab", "ab"]


@pytest.mark.parametrize("recovery", [REPLAY, NONE], ids=lambda recovery: recovery.mode)
def test_a_sequence_whose_state_is_in_the_model_finishes_on_a_draining_instance(recovery):
    cluster = Cluster(recovery=recovery)
    cluster.step(1, "[a")
    cluster.update("AB", draining="A")
    assert [cluster.say(1, "b]"), cluster.say(2, "[x")] == ["ab", "x"]
    assert (cluster["A"].batches, cluster["B"].batches) == ([[1], [1]], [[2]])


def test_messages_of_a_connection_that_a_router_has_replaced_are_ignored():
    cluster = Cluster()
    cluster.step(1, "[a")
    owner, old = cluster["A"].owner, cluster["A"].routers["y"]
    owner.routers.connect(replace(old.hello, connection=old.hello.connection + 2), lambda message: None)
    held_up = owner.routers.connect(Hello("y", old.hello.connection + 1, False, 1, JOURNAL), lambda message: None)
    (queue,) = cluster["x"].router.targets["A"].queues
    for router in (old, held_up):
        owner.receive(router, Calls(gone=[(queue.row.token, "moved")]), 0)
    assert (cluster.say(1, "b"), cluster["A"].endings) == ("ab", [])


def test_a_sequence_that_returns_to_an_instance_replaces_the_stale_copy_there():
    cluster = Cluster(instances="AB")
    cluster.step(1, "[a", router="y")
    cluster.partitioned = {"x", "A"}
    cluster.step(1, "b")
    cluster.at(2)
    cluster.update("A")
    cluster.partitioned = set()
    assert cluster.say(1, "c", router="driver") == "abc" and cluster["A"].endings == [(1, "moved")]


def test_a_long_step_that_silences_each_instance_gets_twice_as_long_after_each_move():
    cluster = Cluster(instances="ABC")
    cluster.step(1, "[a")
    cluster.set("ABC", busy=True)
    step = cluster.step(1, "b")
    cluster.set("A", paused=True)
    cluster.at(2)
    cluster.set("B", paused=True)
    cluster.at(5.4)
    cluster.set("B", paused=False, busy=False)
    assert (step.text, cluster["C"].batches) == ("ab", [])


def test_a_router_with_an_old_table_does_not_take_a_sequence_from_an_instance_that_it_has_not_heard_of():
    cluster = Cluster(recovery=NONE, slots=1)
    cluster.step(1, "[a")
    behind = cluster.routers.pop("y")
    cluster.update("AB")
    cluster.step(2, "[x")
    cluster.routers["y"] = behind
    step = cluster.step(2, "y", router="y")
    cluster.at(1)
    behind.links.update(cluster.table, 1)
    cluster["B"].connect(behind)
    cluster.settle()
    assert step.text == "xy"


def test_the_repeat_of_a_step_that_has_killed_three_instances_kills_no_more():
    cluster = Cluster()
    cluster.step(1, "[a")
    poison = cluster.step(1, "!", key="k")
    for name in "BCD":
        cluster.update(name)
    assert "crashed an instance" in poison.text
    assert [cluster.say(1, "!", key="k"), cluster.say(1, "b")] == [poison.text, "ab"]


@pytest.mark.parametrize("key", ["", "k"])
def test_an_instance_that_claims_a_sequence_late_does_not_run_the_step_that_was_taken_back(key):
    cluster = Cluster(idle_s=600)
    cluster.step(1, "[a")
    cluster.update("AB")
    cluster.set("AB", paused=True)
    step = cluster.step(1, "b", key)
    cluster.at(3.5)
    assert cluster["x"].router.targets["B"].calls
    cluster.set("A", paused=False)
    cluster.at(10)
    assert (step.text, cluster.say(1, "c")) == ("ab", "abc")
    cluster.set("B", paused=False)
    assert cluster.say(1, "d") == "abcd"
