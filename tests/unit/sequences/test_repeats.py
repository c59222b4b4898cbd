"""What the repeat of a step's key gets."""

import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.sequences.journal import KEPT_STEPS, KEY_BYTES, Found
from tests.unit.sequences.harness import EXACT, NONE, REPLAY, Cluster


@pytest.mark.parametrize("recovery", [EXACT, REPLAY, NONE], ids=lambda recovery: recovery.mode)
@pytest.mark.parametrize("router", "xy")
def test_a_repeat_waits_or_gets_the_first_reply_even_after_the_end_and_another_payload_is_refused(recovery, router):
    cluster = Cluster(recovery=recovery, retry_window_secs=60)
    cluster.set("A", busy=True)
    first, repeat = cluster.step(1, "[a", "k"), cluster.step(1, "[a", "k", router)
    first.reply.cancel()
    cluster.set("A", busy=False)
    assert (repeat.text, cluster.say(1, "b]")) == ("a", "ab")
    cluster.at(59)
    other = cluster.step(1, "[z", "k", router)
    assert other.code is Code.INVALID_ARGUMENT and "different request" in other.text
    assert cluster.say(1, "[a", "k", router) == "a" and len(cluster["A"].batches) == 2
    assert cluster[router].counts[1].replays == 3
    cluster.at(61)
    assert cluster.say(1, "[z", "k", router) == "z"


def test_a_start_that_two_routers_place_on_two_instances_runs_once_and_keeps_one_slot():
    cluster = Cluster(slots=1, instances="AB")
    cluster["y"].router.targets["A"].silent = True
    steps = [cluster.send(1, "[a", "k"), cluster.step(1, "[a", "k", "y")]
    assert [step.text for step in steps] == ["a", "a"] and cluster["A"].batches + cluster["B"].batches == [[1]]
    assert (cluster.say(1, "b", router="y"), cluster.say(2, "[x")) == ("ab", "x")


def test_a_repeat_in_the_backlog_needs_no_slot_of_its_own():
    cluster = Cluster(slots=1)
    cluster.step(1, "[a")
    steps = [cluster.step(2, "[x", "k", router) for router in "xy"]
    cluster.step(1, "]")
    assert [step.text for step in steps] == ["x", "x"] and cluster.say(2, "y", router="y") == "xy"


def test_a_key_belongs_to_its_correlation_id():
    cluster = Cluster()
    assert [cluster.say(7, "[a", "k"), cluster.say("7", "[b", "k")] == ["a", "b"]


def test_a_refusal_does_not_use_up_its_key():
    cluster = Cluster()
    assert "START" in cluster.say(1, "b", "k")
    assert [cluster.say(1, "[a"), cluster.say(1, "b", "k")] == ["a", "ab"]


def test_when_memory_is_short_replies_are_evicted_but_keys_stay_and_then_new_keys_are_refused():
    cluster = Cluster(retry_bytes=3 * KEY_BYTES + 150)
    for number, key in enumerate("abc"):
        cluster.at(number)
        cluster.step(1, "[" + key * 100, key)
    evicted, refused = cluster.step(1, "[" + "a" * 100, "a"), cluster.step(1, "d", "d")
    assert evicted.code is Code.ALREADY_EXISTS and "already applied" in evicted.text
    assert refused.code is Code.UNAVAILABLE and "--retry-bytes" in refused.text
    assert cluster.say(1, "[" + "c" * 100, "c") == "c" * 100
    assert cluster.say(1, "[e") == "e"


def test_a_failover_with_most_of_the_table_in_use_refuses_no_key():
    cluster = Cluster(retry_bytes=20 * KEY_BYTES)
    for number in range(14):
        cluster.step(1, "[a", f"{number}")
    cluster.update("B")
    assert [cluster.say(1, value, value) for value in "bcd"] == ["ab", "abc", "abcd"]


@pytest.mark.parametrize("failover", [False, True])
def test_the_last_key_of_an_open_sequence_outlasts_the_window(failover):
    cluster = Cluster(idle_s=600, retry_window_secs=60)
    cluster.step(1, "[a", "1")
    cluster.step(1, "b", "2")
    cluster.at(65)
    cluster.update("B" if failover else "A")
    assert [cluster.say(1, "b", "2"), cluster.say(1, "c", "3")] == ["ab", "abc"]


def test_a_new_owner_knows_the_latest_keys_for_as_long_as_the_journal_keeps_them():
    cluster, keys = Cluster(idle_s=600, retry_window_secs=10), [f"{999 - number}" for number in range(KEPT_STEPS)]
    cluster.step(1, "[")
    for key in keys[:32]:
        cluster.step(1, "a", key)
    cluster.at(5)
    for key in keys[32:]:
        cluster.step(1, "a", key)
    cluster.at(12)
    cluster.update("B")
    cluster.at(30)
    cluster.step(1, "b", "later")
    assert [len(cluster.say(1, "a", key)) for key in keys[1:]] == list(range(2, KEPT_STEPS + 1))


def test_a_repeat_that_was_delayed_until_its_key_expired_is_not_applied_again():
    cluster = Cluster(idle_s=600, retry_window_secs=8)
    cluster.step(1, "[a", router="y")
    cluster["A"].paused = True
    cluster.step(1, "b", "k", "y")
    delayed = cluster["A"].inbox.pop()
    cluster["y"].paused = True
    cluster.set("A", paused=False)
    cluster.step(1, "b", "k")
    for _ in range(KEPT_STEPS):
        cluster.step(1, ".")
    cluster.at(9.5)
    cluster["A"].inbox.append(delayed)
    cluster.settle()
    assert cluster.say(1, "c").replace(".", "") == "abc"


def test_a_router_that_was_paused_past_the_window_sends_no_old_step_again():
    cluster = Cluster(idle_s=600, retry_window_secs=8)
    cluster.step(1, "[a")
    cluster.set("A", busy=True)
    step = cluster.step(1, "b")
    cluster.set("x", paused=True)
    cluster.at(100)
    cluster.update("B")
    cluster.set("x", paused=False)
    assert step.code is Code.UNKNOWN and cluster["B"].batches == []


def test_a_step_that_was_not_written_is_applied_once_when_its_link_breaks():
    cluster = Cluster(recovery=NONE)
    cluster.step(1, "[a")
    cluster.set("A", busy=True)
    step = cluster.step(1, "b")
    cluster.partitioned = {"x", "A"}
    cluster.set("A", busy=False)
    cluster["x"].links.disconnected("A", 0)
    cluster.partitioned = set()
    cluster["A"].connect(cluster["x"])
    cluster.at(1)
    assert (step.text, cluster.say(1, "c")) == ("ab", "abc")


def test_while_the_journal_may_lack_keys_only_a_start_that_cannot_be_an_unnoticed_repeat_runs(monkeypatch):
    cluster = Cluster(slots=4)
    cluster.step(1, "[a", "known")
    execute = cluster.engine.execute

    def after_a_loss(batch):
        results = execute(batch)
        for found in results.results:
            if isinstance(found, Found):
                found.may_lack_keys = True
        return results

    monkeypatch.setattr(cluster.engine, "execute", after_a_loss)
    assert "may have lost writes" in cluster.say(2, "[a", "unknown")
    assert "may have lost writes" in cluster.say(1, "[a", "unknown")
    assert cluster.say(1, "[a", "known", router="y") == "a"
    assert [cluster.say(3, "[b"), cluster.say(4, "[c", "k", number=1), cluster.say(5, "[d]", "k")] == ["b", "c", "d"]


@pytest.mark.parametrize(("repeated_at", "cut_s", "is_answered"), [(33, 20, True), (33, 28, False), (44, 17, False)])
def test_a_repeat_whose_key_expires_while_its_owner_looks_it_up_does_not_run(repeated_at, cut_s, is_answered):
    cluster = Cluster(idle_s=600)
    cluster.step(7, "[a", router="y")
    assert cluster.say(7, "b", "k", is_visitor=True) == "ab"
    cluster.at(repeated_at)
    journal = cluster["A"].journal
    journal.connected(None)
    repeat = cluster.step(7, "b", "k", router="y", is_visitor=True, again=True)
    cluster.at(repeated_at + cut_s)
    journal.connected(lambda batch: cluster.batches.append((cluster["A"], batch)))
    cluster.settle()
    assert repeat.text == "ab" if is_answered else repeat.code is Code.UNKNOWN
    assert cluster.say(7, "c") == "abc"


@pytest.mark.parametrize(("is_repeat", "answer"), [(True, "cannot be checked"), (False, "c")])
def test_a_keyed_step_runs_after_a_long_silence_only_if_its_key_was_seen_to_be_unused(is_repeat, answer):
    cluster = Cluster(idle_s=600)
    cluster.step(1, "[a")
    cluster.step(1, "c" if is_repeat else "b", "k" if is_repeat else "other")
    for number in range(64):
        cluster.step(1, ".", f"k{number}")
    cluster.at(20)
    cluster.set("A", paused=True)
    step = cluster.step(1, "c", "k")
    cluster.at(62)
    cluster.update("B")
    assert answer in step.text and cluster.say(1, "d").count("c") == 1


def test_a_lookup_whose_answer_was_held_up_does_not_vouch_for_the_time_in_between():
    cluster = Cluster(idle_s=600)
    cluster.step(1, "[a")
    cluster.set("A", busy=True)
    end, router = cluster.step(1, "b]"), cluster["x"]
    cluster.journal_answers = False
    router.links.disconnected("A", cluster.now)
    cluster["A"].connect(router)
    cluster.settle()
    router.paused = cluster.journal_answers = True
    cluster.settle()
    cluster.set("A", busy=False)
    cluster.at(25)
    cluster.set("A", paused=True)
    cluster.set("x", paused=False)
    cluster.set("x", paused=True)
    cluster.at(41)
    cluster.set("A", paused=False)
    cluster.at(65)
    cluster.set("x", paused=False)
    assert end.code is Code.UNKNOWN
