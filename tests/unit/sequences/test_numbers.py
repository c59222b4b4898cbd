"""Steps that have a `sequence_step`, and keys that an earlier sequence under the same ID has used."""

import pytest

from shoal_cluster.core.errors import Applied, Code
from tests.unit.sequences.harness import EXACT, NONE, REPLAY, Cluster


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("recovery", [EXACT, REPLAY, NONE])
def test_only_the_next_number_runs_and_earlier_ones_get_their_answers(first, recovery):
    cluster = Cluster(recovery=recovery)
    assert cluster.say(1, "[a", number=first) == "a"
    early = cluster.step(1, "c", number=first + 2, router="y")
    assert (early.code, early.results[0].applied) == (Code.OUT_OF_RANGE, Applied.NO)
    sent = [("b", 1, "x"), ("[a", 0, "y"), ("b", 1, "y"), ("c", 2, "y")]
    assert [cluster.say(1, v, number=first + n, router=r) for v, n, r in sent] == ["ab", "a", "ab", "abc"]
    assert cluster.step(1, "other", number=first + 1).code is Code.INVALID_ARGUMENT


def test_steps_without_a_number_count_too_and_the_count_survives_a_failover():
    cluster = Cluster(instances="A")
    cluster.step(1, "[a")
    cluster.step(1, "b", key="k")
    cluster.update("B")
    assert [cluster.step(1, "c", number=4).code, cluster.say(1, "c", number=3)] == [Code.OUT_OF_RANGE, "abc"]


def test_a_number_that_has_had_its_turn_never_runs_again():
    cluster = Cluster(idle_s=1000)
    for number in range(1, 70):
        cluster.step(1, "[a" if number == 1 else "b", number=number)
    cluster.at(70)
    assert cluster.step(1, "b", number=2).code is Code.OUT_OF_RANGE
    assert cluster.step(1, "b", key="new", number=2).code is Code.OUT_OF_RANGE
    assert len(cluster.say(1, "c", number=70)) == 70


@pytest.mark.parametrize(("ending", "start", "answer"), [("c]", "[a", "ab"), ("c", "[z", "zb")])
def test_a_new_sequence_under_the_same_id_uses_the_numbers_afresh(ending, start, answer):
    cluster = Cluster()
    for number, value in enumerate(["[a", "b", ending], 1):
        cluster.step(1, value, number=number)
    runs = len(cluster["A"].batches)
    assert [cluster.say(1, start, number=1), cluster.say(1, "b", number=2)][1] == answer
    assert len(cluster["A"].batches) == runs + 2


def test_a_key_of_an_earlier_sequence_does_not_answer_a_later_ones_step():
    cluster = Cluster(idle_s=100)
    cluster.step(1, "[a", key=1)
    cluster.at(30)
    cluster.step(1, "b]", key=2)
    cluster.at(65)
    assert cluster.say(1, "[a", key=1) == "a"
    for router in "xy":
        reused = cluster.step(1, "b]", key=2, router=router)
        assert "in an earlier sequence" in reused.text and reused.results[0].applied is Applied.NO


def test_steps_that_finish_before_their_start_keep_their_numbers():
    cluster = Cluster(recovery=REPLAY, extra="model_transaction_policy { decoupled: true }")
    owner, open_steps = cluster["A"].owner, []
    finished = owner.finished
    owner.finished = lambda pending, now: open_steps.append(pending) if pending.step.start else finished(pending, now)
    cluster.step(1, "[a", number=1)
    assert [cluster.say(1, text, number=n) for text, n in [("b", 2), ("c", 3), ("b", 2)]] == ["ab", "abc", "ab"]
    finished(open_steps[0], cluster.now)
    cluster.settle()
    assert [cluster.say(1, text, number=n) for text, n in [("b", 2), ("d", 4), ("[a", 1)]] == ["ab", "abcd", "a"]
