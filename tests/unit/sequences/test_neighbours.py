"""One sequence's bad step, deadly replay or waiting caller costs the others nothing."""

import pytest

from shoal_cluster.core.errors import Code
from tests.unit.sequences.harness import EXACT, NONE, REPLAY, Cluster


def spoil(cluster):
    for sequence_id in (1, 2):
        cluster.step(sequence_id, "[a")
    sent = [cluster.send(1, "b"), cluster.send(2, "?"), cluster.send(3, "[waits")]
    cluster.settle()
    return sent


@pytest.mark.parametrize("recovery", [EXACT, REPLAY])
def test_a_spoiled_batch_commits_nothing_and_its_sequences_keep_their_slots(recovery):
    cluster = Cluster(recovery=recovery)
    assert [sent.text for sent in spoil(cluster)] == ["ab", "a?", None]
    cluster.update("B")
    assert cluster.say(1, "c") == "abc"


def test_a_sequence_that_cannot_be_restored_is_lost_rather_than_wrong():
    assert "sequence lost" in spoil(Cluster(recovery=NONE))[0].text


def test_a_replay_that_kills_three_instances_ends_its_own_sequence_and_no_other():
    cluster = Cluster(recovery=REPLAY, idle_s=1000)
    for sequence_id, value in ((1, "[a"), (1, "@"), (2, "[a"), (2, "b"), (2, "c")):
        cluster.step(sequence_id, value)
    cluster.update("B")
    for number, fresh in enumerate("CDE"):
        deadly, _ = cluster.send(1, "z", key=1), cluster.send(2, "d", key=1)
        cluster.at(cluster.now + 1)
        assert deadly.text is None, number
        deadly.reply.cancel()  # A client that gives up each time leaves its router nothing to count.
        cluster.update(fresh)
    cluster.at(cluster.now + 3)
    assert "sequence lost" in cluster.say(1, "z", key=1) and cluster.say(2, "d", key=1) == "abcd"


@pytest.mark.parametrize(("holder_is_called", "code"), [(True, Code.UNAVAILABLE), (False, None)])
def test_a_caller_does_not_wait_for_a_slot_that_another_call_of_a_caller_must_free(holder_is_called, code):
    cluster = Cluster(slots=1)
    cluster.step(1, "[a", blocks=holder_is_called)
    called, direct = cluster.step(2, "[b", blocks=True), cluster.step(3, "[c")
    cluster.at(0.9)
    assert not called.results
    cluster.at(1.3)
    assert (called.results[0].code if called.results else None) is code and not direct.results


@pytest.mark.parametrize("then", ["moved", "repeated"])
def test_a_caller_does_not_wait_for_a_called_sequence_that_has_moved_or_been_repeated(then):
    cluster = Cluster(slots=1, idle_s=600)
    cluster.step(1, "[a", key="k", blocks=True)
    cluster.update("B") if then == "moved" else cluster.step(1, "[a", key="k", blocks=True)
    cluster.at(3)
    called = cluster.step(2, "[z", blocks=True)
    cluster.at(5)
    assert called.code is Code.UNAVAILABLE and cluster.say(1, "b") == "ab"
