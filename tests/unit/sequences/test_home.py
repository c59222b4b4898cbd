"""The rules of sequences, keys and sessions, with a fake clock. Failover has the simulation."""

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
    """Answers with the sequence's history, and notes what it is asked to do."""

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


class Bench:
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
        """Of the revisions, each with its instances, the last is the current one."""
        routing_table = {}
        for version, (revision, names) in enumerate(revisions.items(), 1):
            addresses = {name: Address(None, "", "", 0) for name in names}
            current = version == len(revisions)
            routing_table[revision] = RevisionInfo(
                "m", version, self.config, {}, self.recoverable, current, addresses, frozenset(draining)
            )
        return RoutingTable(1, routing_table)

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
        """A value that starts with [ starts a sequence, and one that ends with ] ends it."""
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
    bench = Bench(slots=3)
    bench.held = True
    bench.step(1, "[]")
    calls = [bench.step(7, "[a"), bench.step(7, "b", router="y"), bench.step("7", "[x"), bench.step("7", "y]")]
    bench.step(7, "c")
    bench.release()
    assert [bench[call] for call in calls] == ["a", "ab", "x", "xy"]
    assert all(len(set(batch)) == len(batch) for batch in bench.instances["A"].batches)
    assert any(len(batch) == 2 for batch in bench.instances["A"].batches)


def test_nothing_is_answered_and_no_next_step_starts_before_the_backup_has_it():
    bench = Bench()
    bench.acknowledging = False
    first, refused = bench.step(1, "[a"), bench.step(2, "b")
    bench.step(1, "b")
    assert (bench[first], bench[refused], bench.instances["A"].batches) == (None, None, [[1]])


def test_a_model_that_opts_out_waits_for_the_backup_only_at_the_start():
    bench = Bench(recoverable=False, extra=option("shoal.replicate_state", "false"))
    bench.step(1, "[a")
    bench.acknowledging, bench.ledger.unsent = False, []
    assert (bench.say(1, "b"), bench.ledger.unsent) == ("ab", [])


def test_errors_tell_never_started_ended_expired_and_lost_apart_in_tritons_words():
    bench = Bench(recoverable=False, slots=3)
    for sequence_id, value in ((2, "[a]"), (3, "[a")):
        bench.step(sequence_id, value)
    bench.at(10)
    bench.step(4, "[a")
    bench.update({"r": "B"})
    for sequence_id, reason in enumerate(("never started", "has ended", "expired", "sequence lost"), 1):
        call = bench.step(sequence_id, "b")
        assert "must specify the START flag" in bench[call] and reason in bench[call]
        assert bench.answers[call.number].code is Code.INVALID_ARGUMENT
    assert bench.instances["A"].endings == [(2, "ended"), (3, "expired")]


def test_idle_time_counts_only_while_nothing_is_queued_or_running():
    bench = Bench()
    bench.held = True
    bench.step(1, "[a")
    bench.at(0.4)
    bench.at(100)
    bench.release()
    bench.at(109.99)
    assert bench.say(1, "b") == "ab"
    bench.at(119.99)
    assert "expired" in bench.say(1, "c")


def test_start_on_a_live_id_resets_it_and_tells_the_model():
    bench = Bench(slots=1)
    assert [bench.say(1, value) for value in ("[a", "[b", "c")] == ["a", "b", "bc"]
    assert bench.instances["A"].endings == [(1, "restarted")]


def test_a_start_takes_any_free_slot_then_the_bounded_backlog_by_priority():
    bench = Bench(slots=1, instances="AB", extra=option("shoal.max_backlog", 2))
    assert [bench.say(sequence_id, "[a") for sequence_id in (1, 2)] == ["a", "a"]
    patient, urgent = bench.step(3, "[p"), bench.step(4, "[u", priority=1)
    assert "shoal.max_backlog" in bench.say(5, "[a")
    bench.step(2, "]")
    assert (bench[patient], bench[urgent]) == (None, "u")


def test_priority_orders_the_steps_of_seated_sequences():
    bench = Bench("oldest { max_candidate_sequences: 9 }", slots=1)
    bench.held = True
    for sequence_id, priority in ((1, 0), (2, 0), (3, 5), (4, 1)):
        bench.step(sequence_id, "[a", priority=priority)
    bench.release()
    assert bench.instances["A"].batches == [[1], [4], [3], [2]]


def test_direct_waits_for_its_slot_utilization_or_its_delay():
    bench = Bench("direct { minimum_slot_utilization: 0.5 max_queue_delay_microseconds: 100000 }", slots=4)
    bench.step(1, "[a")
    bench.step(2, "[a")
    alone = bench.step(1, "b")
    bench.at(0.099)
    assert (bench.instances["A"].batches, bench[alone]) == ([[1, 2]], None)
    bench.at(0.1)
    assert bench[alone] == "ab"


def test_a_timeout_in_the_backlog_fails_the_whole_sequence():
    bench = Bench(slots=1)
    bench.step(1, "[a")
    first, second = bench.step(2, "[a", timeout_s=1), bench.step(2, "b")
    bench.at(1)
    assert "timeout of the corresponding sequence" in bench[first] and "timed out" in bench[second]


@pytest.mark.parametrize(("key", "outcome"), [("", "was cancelled"), ("k", "abd")])
@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_dropping_a_step_ends_its_sequence_unless_it_has_a_key(key, outcome, how):
    bench = Bench()
    bench.step(1, "[a")
    bench.held = True
    running, dropped = bench.step(1, "b"), bench.step(1, "c", key=key, timeout_s=0.2)
    bench.withdraw(dropped) if how == "cancel" else bench.at(0.2)
    bench.release()
    assert bench[running] == "ab" and outcome in bench.say(1, "d")


def test_a_repeat_waits_or_gets_the_first_reply_even_after_the_end_and_another_payload_is_refused():
    bench = Bench(retry_window_secs=60)
    bench.held = True
    first, repeat = bench.step(1, "[a", key="k"), bench.step(1, "[a", key="k", router="y")
    bench.withdraw(first)
    bench.release()
    assert (bench[repeat], bench.say(1, "b]")) == ("a", "ab")
    bench.at(59)
    assert bench.say(1, "[a", key="k") == "a" and "different request" in bench.say(1, "[z", key="k")
    assert len(bench.instances["A"].batches) == 2
    bench.at(61)
    assert bench.say(1, "[z", key="k") == "z"


def test_a_refusal_does_not_use_up_its_key():
    bench = Bench()
    assert "START" in bench.say(1, "b", key="k")
    assert [bench.say(1, "[a"), bench.say(1, "b", key="k")] == ["a", "ab"]


def test_when_memory_is_short_replies_go_but_keys_stay_and_then_new_keys_are_refused():
    bench = Bench(retry_bytes=3 * KEY_BYTES + 50)
    for key in "abc":
        bench.step(1, "[" + key * 20, key=key)
    assert "already applied" in bench.say(1, "[" + "a" * 20, key="a")
    assert bench.say(1, "[" + "c" * 20, key="c") == "c" * 20
    assert "--retry-bytes" in bench.say(1, "d", key="d")
    assert bench.say(1, "[e") == "e"


def test_recovered_sequences_wait_for_an_instance_and_go_before_new_ones():
    bench = Bench(slots=1)
    bench.step(1, "[a")
    new = bench.step(2, "[x", priority=1)
    bench.update({"r": ""})
    old = bench.step(1, "b")
    bench.update({"r": "B"})
    assert (bench[old], bench[new]) == ("ab", None)


def test_a_silent_instance_loses_its_sequences_and_its_late_result_counts_for_nothing():
    bench = Bench(instances="AB")
    bench.step(1, "[a")
    paused = bench.instances.pop("A")
    call = bench.step(1, "b")
    for now in (0.5, 2):
        bench.at(now)
    assert bench[call] == "ab"
    bench.instances["A"] = paused
    assert bench.say(1, "c") == "abc"
    assert paused.endings == [(1, "moved")]


def test_a_draining_instance_gives_up_the_sequences_that_have_somewhere_to_go():
    bench = Bench()
    for sequence_id in (1, 2):
        bench.step(sequence_id, "[a")
    bench.update({"r": "AB"})
    bench.step(3, "[a")
    bench.update({"r": "AB"}, draining="A")
    assert [bench.say(sequence_id, "b") for sequence_id in (1, 2)] == ["ab", "ab"]
    assert bench.instances["A"].endings == [(1, "moved")]


def test_open_sequences_finish_on_the_old_version_and_new_ones_start_on_the_new():
    bench = Bench()
    bench.step(1, "[a")
    bench.update({"r": "A", "new": "B"})
    assert [bench.say(1, "b", revision="new"), bench.say(2, "[x", revision="new")] == ["ab", "x"]
    bench.step(1, "[c", revision="new")
    assert (bench.instances["A"].batches, bench.instances["B"].batches) == ([[1], [1]], [[2], [1]])


def test_a_step_that_kills_three_instances_fails_and_its_sequence_goes_on():
    bench = Bench()
    bench.step(1, "[a")
    bench.held = True
    poison = bench.step(1, "!")
    for name in "BCD":
        bench.update({"r": name})
    bench.instances = {"D": bench.instances["D"]}
    bench.release()
    assert "died or hung" in bench[poison] and bench.say(1, "b") == "ab"


def test_a_claim_passes_on_when_its_holder_goes_quiet_and_the_first_result_stands():
    bench = Bench()
    first, second = bench.call(m.Claim(), "k"), bench.call(m.Claim(), "k", router="y")
    assert (bench[first], bench[second]) == (m.Granted(), None)
    bench.now = 3.5
    bench.home.receive(m.Calls("m", "y", 1, 1, [], []), bench.hear, 3.5)
    bench.at(3.5)
    assert bench[second] == m.Granted()
    for call, router, text in ((second, "y", "won"), (first, "x", "late")):
        settle = m.Settle(m.encode(Response({}, {"history": text})))
        bench.send(msgspec.structs.replace(call, operation=settle), router)
    assert (bench[first], bench[second]) == ("won", "won")


def test_sessions_are_bounded_expire_when_idle_and_never_restart_from_nothing():
    bench = Bench(recoverable=False, session_idle_secs=100, max_sessions=2)
    for session in ("s", "t"):
        bench.call(m.OpenSession("r"), session=session)
        bench.call(m.MakeCallable((), ()), session=session, handle=5)
    assert "--max-sessions" in bench[bench.call(m.OpenSession("r"), session="u")]
    assert bench.say(1, "a", session="s", handle=5) == "a"
    bench.at(99)
    assert bench.say(1, "b", session="s", handle=5) == "ab"
    assert "no callable 6" in bench.say(1, "c", session="s", handle=6)
    bench.at(100)
    assert "expired" in bench.say(2, "a", session="t", handle=5)
    bench.update({"r": "B"})
    assert "sequence lost" in bench.say(1, "c", session="s", handle=5)


def test_calls_of_an_older_connection_are_not_heeded():
    bench, replies = Bench(), []
    bench.home.attach(m.Attach("m", "x", 2), replies.append, 0)
    bench.home.receive(m.Calls("m", "x", 1, 1, [m.Call(0, b"k", b"", m.Claim())], []), replies.append, 0)
    bench.at(0)
    assert replies == [m.Answers("m", 2, []), m.NotHere("m", 1)]


def test_a_step_that_timed_out_while_it_ran_fails_when_its_instance_dies():
    bench = Bench()
    bench.step(1, "[a")
    bench.held = True
    call = bench.step(1, "b", timeout_s=0.2, key="k")
    bench.at(0.3)
    assert bench[call] is None
    bench.update({"r": ""})
    assert "timeout" in bench[call]


def test_withdrawing_an_unkeyed_step_that_never_arrived_still_ends_its_sequence():
    bench = Bench()
    bench.step(1, "[a")
    bench.call(m.Withdraw(m.Step("r", False, 1, False, False, 0, 0, (), b"")))
    assert "was cancelled" in bench.say(1, "c")


def test_steps_behind_a_dropped_start_do_not_run_on_the_earlier_sequence():
    bench = Bench()
    bench.held = True
    bench.step(1, "[old")
    bench.step(1, "[new", key="k", timeout_s=0.1)
    behind = bench.step(1, "b")
    bench.at(0.1)
    bench.release()
    assert "START" in bench[behind]


def test_two_draining_instances_do_not_both_count_on_one_free_slot():
    bench = Bench(slots=1, instances="AB")
    for sequence_id in (1, 2):
        bench.step(sequence_id, "[a")
    bench.update({"r": "ABC"}, draining="AB")
    assert [bench.say(sequence_id, "b") for sequence_id in (1, 2)] == ["ab", "ab"]


def test_a_repeat_that_was_held_up_past_its_key_is_turned_back_and_not_applied_again():
    bench, heard = Bench(retry_window_secs=8), []
    bench.step(1, "[a", key="1")
    repeat = bench.step(1, "b", key="2")
    bench.at(9.5)
    bench.home.receive(m.Calls("m", "y", 1, 1, [repeat], [], sent=0), heard.append, bench.now)
    assert heard == [m.NotHere("m", 1)]
    assert bench.answers[bench.step(1, "c", key="3").number].parameters == {"history": "abc"}
