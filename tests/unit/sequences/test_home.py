"""The rules of sequences, keys and sessions, with a fake clock. The simulation covers failover."""

import itertools

import msgspec
import pytest

from shoal_cluster.core.address import Address
from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Response
from shoal_cluster.core.settings import Settings
from shoal_cluster.scheduling.messages import Timing
from shoal_cluster.scheduling.routing_table import RevisionInfo, RoutingTable
from shoal_cluster.sequences import messages as m
from shoal_cluster.sequences.holder import Holder, Stepped
from shoal_cluster.sequences.home import Home
from shoal_cluster.sequences.receipts import KEY_BYTES
from shoal_cluster.sequences.replication.ledger import Ledger
from tests.support.models import option
from tests.support.specs import spec_of


class Instance:
    """An instance that answers with the sequence's history, and records its batches and ended sequences."""

    def __init__(self, recoverable):
        self.recoverable, self.holder = recoverable, Holder(self)
        self.inbox, self.batches, self.endings = [], [], []

    def begin(self, sequence_id, saved):
        return [saved or b""]

    def step(self, batch):
        self.batches.append([work.sequence_id for work, _ in batch])
        for work, state in batch:
            state[0] += work.request
        answers = [(m.encode(Response({}, {"history": state.decode()})), state) for _, (state,) in batch]
        return [Stepped(answer, True, state if self.recoverable else None) for answer, state in answers], Timing()

    def end(self, sequence_id, reason):
        self.endings.append((sequence_id, reason))


class Harness:
    """A home whose backup acknowledges whenever time moves, and whose instances run unless they are held."""

    model = "m"

    def __init__(self, batching="oldest {}", slots=2, instances="A", recoverable=True, extra="", **settings):
        text = f"max_batch_size: {slots} sequence_batching {{ max_sequence_idle_microseconds: 10000000 {batching} }}"
        self.config, self.recoverable = spec_of(text + extra).config.SerializeToString(), recoverable
        self.ledger, self.uncommitted = Ledger(), []
        self.now, self.numbers, self.answers = 0, itertools.count(), {}
        self.instances, self.held, self.acknowledging = {}, False, True
        self.home = Home(self, 1, self.routing_table({"r": instances}), Settings(**settings), {}, 0)
        self.update({"r": instances})
        for router in "xy":
            self.home.attach(m.Attach("m", router, 1), self.hear, 0)

    def after_commit(self, action):
        self.uncommitted.append(action)

    def routing_table(self, revisions, draining=""):
        """Builds a routing table from each revision's instance names. The last revision is the current one."""
        infos = {}
        for version, (revision, names) in enumerate(revisions.items(), 1):
            addresses = {name: Address(None, "", "", 0) for name in names}
            current = version == len(revisions)
            infos[revision] = RevisionInfo(
                "m", version, self.config, {}, self.recoverable, current, addresses, frozenset(draining)
            )
        return RoutingTable(1, infos)

    def update(self, revisions, draining=""):
        self.home.update(self.routing_table(revisions, draining), self.now)
        for name in "".join(revisions.values()):
            if name not in self.instances:
                self.instances[name] = Instance(self.recoverable)
                self.home.batcher.connected(name, self.instances[name].inbox.append, self.now)
        self.at(self.now)

    def hear(self, message):
        self.answers |= {number: m.decode_answer(answer) for number, answer in message.answers}

    def at(self, now):
        self.now = now
        for _ in range(12):
            self.home.advance(now)
            while self.acknowledging and self.uncommitted:
                self.uncommitted.pop(0)(now)
            for name, instance in self.instances.items():
                while instance.inbox and not self.held:
                    message = instance.inbox.pop(0)
                    if hasattr(message, "epoch") and (reply := instance.holder.handle(message)):
                        self.home.batcher.receive(name, reply, now)

    def release(self):
        self.held = False
        self.at(self.now)

    def call(self, operation, key="", payload="", router="x", session="", handle=None):
        number = next(self.numbers)
        call = m.Call(number, key.encode() or m.MINTED + b"%d" % number, payload.encode(), operation, session, handle)
        return self.send(call, router)

    def send(self, call, router="x"):
        self.home.receive(m.Calls("m", router, 1, 1, [call], []), self.hear, self.now)
        self.at(self.now)
        return call

    def step(self, sequence_id, value, priority=0, timeout_s=0, revision="r", **options):
        """Sends a step. A value that starts with [ starts a sequence, and one that ends with ] ends it."""
        step = m.Step(
            revision,
            False,
            sequence_id,
            "[" in value,
            "]" in value,
            priority,
            timeout_s,
            (),
            value.strip("[]").encode(),
        )
        return self.call(step, payload=value, **options)

    def withdraw(self, call, router="x"):
        self.send(msgspec.structs.replace(call, operation=m.Withdraw(call.operation)), router)

    def __getitem__(self, call):
        answer = self.answers.get(call.number)
        return (
            answer.message
            if isinstance(answer, Failure)
            else answer.parameters["history"]
            if isinstance(answer, Response)
            else answer
        )

    def say(self, *arguments, **options):
        return self[self.step(*arguments, **options)]


def test_steps_run_in_order_one_to_a_batch_and_sequences_batch_together():
    harness = Harness(slots=3)
    harness.held = True
    harness.step(1, "[]")
    calls = [harness.step(7, "[a"), harness.step(7, "b", router="y"), harness.step("7", "[x"), harness.step("7", "y]")]
    harness.step(7, "c")
    harness.release()
    assert [harness[call] for call in calls] == ["a", "ab", "x", "xy"]
    assert all(len(set(batch)) == len(batch) for batch in harness.instances["A"].batches)
    assert any(len(batch) == 2 for batch in harness.instances["A"].batches)


def test_nothing_is_answered_and_no_next_step_starts_before_the_backup_has_it():
    harness = Harness()
    harness.acknowledging = False
    first, refused = harness.step(1, "[a"), harness.step(2, "b")
    harness.step(1, "b")
    assert (harness[first], harness[refused], harness.instances["A"].batches) == (None, None, [[1]])


def test_a_model_that_opts_out_waits_for_the_backup_only_at_the_start():
    harness = Harness(recoverable=False, extra=option("shoal.replicate_state", "false"))
    harness.step(1, "[a")
    harness.acknowledging, harness.ledger.unsent = False, []
    assert (harness.say(1, "b"), harness.ledger.unsent) == ("ab", [])


def test_errors_tell_never_started_ended_expired_and_lost_apart_in_tritons_words():
    harness = Harness(recoverable=False, slots=3)
    for sequence_id, value in ((2, "[a]"), (3, "[a")):
        harness.step(sequence_id, value)
    harness.at(10)
    harness.step(4, "[a")
    harness.update({"r": "B"})
    for sequence_id, reason in enumerate(("never started", "has ended", "expired", "sequence lost"), 1):
        call = harness.step(sequence_id, "b")
        assert "must specify the START flag" in harness[call] and reason in harness[call]
        assert harness.answers[call.number].code is Code.INVALID_ARGUMENT
    assert harness.instances["A"].endings == [(2, "ended"), (3, "expired")]


def test_idle_time_counts_only_while_nothing_is_queued_or_running():
    harness = Harness()
    harness.held = True
    harness.step(1, "[a")
    harness.at(0.4)
    harness.at(100)
    harness.release()
    harness.at(109.99)
    assert harness.say(1, "b") == "ab"
    harness.at(119.99)
    assert "expired" in harness.say(1, "c")


def test_start_on_a_live_id_resets_it_and_tells_the_model():
    harness = Harness(slots=1)
    assert [harness.say(1, value) for value in ("[a", "[b", "c")] == ["a", "b", "bc"]
    assert harness.instances["A"].endings == [(1, "restarted")]


def test_a_start_takes_any_free_slot_then_the_bounded_backlog_by_priority():
    harness = Harness(slots=1, instances="AB", extra=option("shoal.max_backlog", 2))
    assert [harness.say(sequence_id, "[a") for sequence_id in (1, 2)] == ["a", "a"]
    patient, urgent = harness.step(3, "[p"), harness.step(4, "[u", priority=1)
    assert "shoal.max_backlog" in harness.say(5, "[a")
    harness.step(2, "]")
    assert (harness[patient], harness[urgent]) == (None, "u")


def test_priority_orders_the_steps_of_sequences_that_have_a_slot():
    harness = Harness("oldest { max_candidate_sequences: 9 }", slots=1)
    harness.held = True
    for sequence_id, priority in ((1, 0), (2, 0), (3, 5), (4, 1)):
        harness.step(sequence_id, "[a", priority=priority)
    harness.release()
    assert harness.instances["A"].batches == [[1], [4], [3], [2]]


def test_direct_waits_for_its_slot_utilization_or_its_delay():
    harness = Harness("direct { minimum_slot_utilization: 0.5 max_queue_delay_microseconds: 100000 }", slots=4)
    harness.step(1, "[a")
    harness.step(2, "[a")
    alone = harness.step(1, "b")
    harness.at(0.099)
    assert (harness.instances["A"].batches, harness[alone]) == ([[1, 2]], None)
    harness.at(0.1)
    assert harness[alone] == "ab"


def test_a_timeout_in_the_backlog_fails_the_whole_sequence():
    harness = Harness(slots=1)
    harness.step(1, "[a")
    first, second = harness.step(2, "[a", timeout_s=1), harness.step(2, "b")
    harness.at(1)
    assert "timeout of the corresponding sequence" in harness[first] and "timed out" in harness[second]


@pytest.mark.parametrize(("key", "outcome"), [("", "was cancelled"), ("k", "abd")])
@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_dropping_a_step_ends_its_sequence_unless_it_has_a_key(key, outcome, how):
    harness = Harness()
    harness.step(1, "[a")
    harness.held = True
    running, dropped = harness.step(1, "b"), harness.step(1, "c", key=key, timeout_s=0.2)
    harness.withdraw(dropped) if how == "cancel" else harness.at(0.2)
    harness.release()
    assert harness[running] == "ab" and outcome in harness.say(1, "d")


def test_a_repeat_waits_or_gets_the_first_reply_even_after_the_end_and_another_payload_is_refused():
    harness = Harness(retry_window_secs=60)
    harness.held = True
    first, repeat = harness.step(1, "[a", key="k"), harness.step(1, "[a", key="k", router="y")
    harness.withdraw(first)
    harness.release()
    assert (harness[repeat], harness.say(1, "b]")) == ("a", "ab")
    harness.at(59)
    assert harness.say(1, "[a", key="k") == "a" and "different request" in harness.say(1, "[z", key="k")
    assert len(harness.instances["A"].batches) == 2
    harness.at(61)
    assert harness.say(1, "[z", key="k") == "z"


def test_a_refusal_does_not_use_up_its_key():
    harness = Harness()
    assert "START" in harness.say(1, "b", key="k")
    assert [harness.say(1, "[a"), harness.say(1, "b", key="k")] == ["a", "ab"]


def test_when_memory_is_short_replies_are_evicted_but_keys_stay_and_then_new_keys_are_refused():
    harness = Harness(retry_bytes=3 * KEY_BYTES + 50)
    for key in "abc":
        harness.step(1, "[" + key * 20, key=key)
    assert "already applied" in harness.say(1, "[" + "a" * 20, key="a")
    assert harness.say(1, "[" + "c" * 20, key="c") == "c" * 20
    assert "--retry-bytes" in harness.say(1, "d", key="d")
    assert harness.say(1, "[e") == "e"


def test_recovered_sequences_wait_for_an_instance_and_go_before_new_ones():
    harness = Harness(slots=1)
    harness.step(1, "[a")
    new = harness.step(2, "[x", priority=1)
    harness.update({"r": ""})
    old = harness.step(1, "b")
    harness.update({"r": "B"})
    assert (harness[old], harness[new]) == ("ab", None)


def test_a_silent_instance_loses_its_sequences_and_its_late_result_is_ignored():
    harness = Harness(instances="AB")
    harness.step(1, "[a")
    paused = harness.instances.pop("A")
    call = harness.step(1, "b")
    for now in (0.5, 2):
        harness.at(now)
    assert harness[call] == "ab"
    harness.instances["A"] = paused
    assert harness.say(1, "c") == "abc"
    assert paused.endings == [(1, "moved")]


def test_a_draining_instance_gives_up_the_sequences_that_have_somewhere_to_go():
    harness = Harness()
    for sequence_id in (1, 2):
        harness.step(sequence_id, "[a")
    harness.update({"r": "AB"})
    harness.step(3, "[a")
    harness.update({"r": "AB"}, draining="A")
    assert [harness.say(sequence_id, "b") for sequence_id in (1, 2)] == ["ab", "ab"]
    assert harness.instances["A"].endings == [(1, "moved")]


def test_open_sequences_finish_on_the_old_version_and_new_ones_start_on_the_new():
    harness = Harness()
    harness.step(1, "[a")
    harness.update({"r": "A", "new": "B"})
    assert [harness.say(1, "b", revision="new"), harness.say(2, "[x", revision="new")] == ["ab", "x"]
    harness.step(1, "[c", revision="new")
    assert (harness.instances["A"].batches, harness.instances["B"].batches) == ([[1], [1]], [[2], [1]])


def test_a_step_that_kills_three_instances_fails_and_its_sequence_goes_on():
    harness = Harness()
    harness.step(1, "[a")
    harness.held = True
    poison = harness.step(1, "!")
    for name in "BCD":
        harness.update({"r": name})
    harness.instances = {"D": harness.instances["D"]}
    harness.release()
    assert "died or hung" in harness[poison] and harness.say(1, "b") == "ab"


def test_a_claim_passes_on_when_its_holder_goes_quiet_and_the_first_result_wins():
    harness = Harness()
    first, second = harness.call(m.Claim(), "k"), harness.call(m.Claim(), "k", router="y")
    assert (harness[first], harness[second]) == (m.Granted(), None)
    harness.now = 3.5
    harness.home.receive(m.Calls("m", "y", 1, 1, [], []), harness.hear, 3.5)
    harness.at(3.5)
    assert harness[second] == m.Granted()
    for call, router, text in ((second, "y", "won"), (first, "x", "late")):
        settle = m.Settle(m.encode(Response({}, {"history": text})))
        harness.send(msgspec.structs.replace(call, operation=settle), router)
    assert (harness[first], harness[second]) == ("won", "won")


def test_sessions_are_bounded_expire_when_idle_and_never_restart_from_nothing():
    harness = Harness(recoverable=False, session_idle_secs=100, max_sessions=2)
    for session in ("s", "t"):
        harness.call(m.OpenSession("r"), session=session)
        harness.call(m.MakeCallable((), ()), session=session, handle=5)
    assert "--max-sessions" in harness[harness.call(m.OpenSession("r"), session="u")]
    assert harness.say(1, "a", session="s", handle=5) == "a"
    harness.at(99)
    assert harness.say(1, "b", session="s", handle=5) == "ab"
    assert "no callable 6" in harness.say(1, "c", session="s", handle=6)
    harness.at(100)
    assert "expired" in harness.say(2, "a", session="t", handle=5)
    harness.update({"r": "B"})
    assert "sequence lost" in harness.say(1, "c", session="s", handle=5)


def test_calls_of_an_older_connection_are_refused():
    harness, replies = Harness(), []
    harness.home.attach(m.Attach("m", "x", 2), replies.append, 0)
    harness.home.receive(m.Calls("m", "x", 1, 1, [m.Call(0, b"k", b"", m.Claim())], []), replies.append, 0)
    harness.at(0)
    assert replies == [m.Answers("m", 2, []), m.NotHere("m", 1)]


def test_a_step_that_timed_out_while_it_ran_fails_when_its_instance_dies():
    harness = Harness()
    harness.step(1, "[a")
    harness.held = True
    call = harness.step(1, "b", timeout_s=0.2, key="k")
    harness.at(0.3)
    assert harness[call] is None
    harness.update({"r": ""})
    assert "timeout" in harness[call]


def test_withdrawing_an_unkeyed_step_that_never_arrived_still_ends_its_sequence():
    harness = Harness()
    harness.step(1, "[a")
    harness.call(m.Withdraw(m.Step("r", False, 1, False, False, 0, 0, (), b"")))
    assert "was cancelled" in harness.say(1, "c")


def test_steps_behind_a_dropped_start_do_not_run_on_the_earlier_sequence():
    harness = Harness()
    harness.held = True
    harness.step(1, "[old")
    harness.step(1, "[new", key="k", timeout_s=0.1)
    behind = harness.step(1, "b")
    harness.at(0.1)
    harness.release()
    assert "START" in harness[behind]


def test_two_draining_instances_do_not_both_count_on_one_free_slot():
    harness = Harness(slots=1, instances="AB")
    for sequence_id in (1, 2):
        harness.step(sequence_id, "[a")
    harness.update({"r": "ABC"}, draining="AB")
    assert [harness.say(sequence_id, "b") for sequence_id in (1, 2)] == ["ab", "ab"]


def test_a_repeat_that_was_delayed_until_its_key_expired_is_refused_and_not_applied_again():
    harness, heard = Harness(retry_window_secs=8), []
    harness.step(1, "[a", key="1")
    repeat = harness.step(1, "b", key="2")
    harness.at(9.5)
    harness.home.receive(m.Calls("m", "y", 1, 1, [repeat], [], sent=0), heard.append, harness.now)
    assert heard == [m.NotHere("m", 1)]
    assert harness.answers[harness.step(1, "c", key="3").number].parameters == {"history": "abc"}
