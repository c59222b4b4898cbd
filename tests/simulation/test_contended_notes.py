"""Histories in which two steps, or two attempts at one, change a pipeline's note at the same time."""

import contextlib
from unittest import mock

import pytest

from shoal_cluster.sequences.journal import Keep
from tests.simulation import models
from tests.simulation.models import REJECTED
from tests.simulation.test_hidden_refusals import calling
from tests.simulation.test_late_and_forked import OVERLAPPING, TO_LOG
from tests.simulation.test_late_records import log_then_forward, outcome_of, stall_after_its_step, with_a_log
from tests.simulation.test_later_runs import value_of
from tests.simulation.test_overlapping_steps import DECOUPLED
from tests.simulation.test_revisions import CONFIGS, ensemble, serving, side_by_side
from tests.simulation.test_runs import call_to, log_of, refusing_calls

SAME_ID = {"parameters": {"sequence_id": "s"}}
PLAIN_HISTORY = CONFIGS["history"].replace("{decoupled}", "false")


@contextlib.contextmanager
def streaming_pipeline(log="log"):
    """`m` steps the sequence `log` of `first`, passes `echo`, and then steps `history`, which streams."""
    plain_run = models.History.run

    def run(history, requests, execution):
        if not history.spec.decoupled:
            return plain_run(history, requests, execution)
        for index, result in enumerate(history.advance(requests)):
            seconds = history.world.stream_s.pop(0) if history.world.stream_s else 0.01
            history.instance.call_later(seconds, execution.emit, index, result)
        return [None] * len(requests)

    def log_and_pass_on(caller, batch, request):
        call_to(caller, batch, "first", value_of(request), sequence_id=log)
        return models.Response({"y": request.inputs["x"]})

    configs = {"first": PLAIN_HISTORY, "m": ensemble("caller", "echo", "history") + DECOUPLED}
    with (
        mock.patch.object(models.History, "run", run),
        calling(log_and_pass_on, "caller", world=OVERLAPPING, **configs) as s,
    ):
        s.world.stream_s = []
        s.say("first", 0, start=True, sequence_id=log)
        yield s


@pytest.mark.parametrize("earlier", ["none", "step", "start"])
@pytest.mark.parametrize("is_counted_first", [True, False])
def test_the_count_of_a_step_that_streams_does_not_hide_what_the_next_one_owes(earlier, is_counted_first):
    with streaming_pipeline() as s:
        if earlier != "start":
            outcome_of(s, s.send("m", 1, "a", start=True, stream=1))
        if earlier != "none":
            s.world.stream_s = [1 if is_counted_first else 4]
            s.send("m", 2, "b", start=earlier == "start", stream=1)
            s.wait(0.6)
        s.delays["echo"] = [1.5]
        assert s.say("m", REJECTED, "c", stream=1, wait_s=6) == "UNKNOWN unknown"
        assert s.say("first", 9, sequence_id="log")[-2:] == [REJECTED, 9]
        assert outcome_of(s, s.send("m", 4, "d", stream=2)) == "FAILED_PRECONDITION no"


def test_a_step_that_is_counted_late_does_not_keep_a_running_one_from_noting_what_it_owes():
    with calling(log_then_forward, "caller") as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.say("caller", 1, "a", start=True)
        assert stall_after_its_step(s, 9, "caller", 2, "b") == [1, 2]
        assert s.say("caller", 3, "c", router=1) == [1, 2, 3]
        s.delays["caller"] = [2]  # The first router wakes meanwhile.
        with refusing_calls(False, True, False, True):
            assert s.say("caller", 4, "d", router=1, wait_s=4) == "UNKNOWN unknown"
        assert s.say("caller", 5, "e", router=1) == "FAILED_PRECONDITION no"


def test_the_count_of_a_start_that_streams_does_not_hide_that_the_next_step_was_cut_short():
    with streaming_pipeline() as s:
        s.world.stream_s = [1]
        s.send("m", 1, "a", start=True, stream=1)
        s.wait(0.6)
        s.delays["echo"] = [3]
        s.send("m", 2, "b", stream=1)
        s.wait(2)
        s.kill(s.routers[0])
        s.wait(4)
        assert outcome_of(s, s.send("m", 3, "c", stream=2, router=1)) == [1, 3]
        assert outcome_of(s, s.send("m", 2, "b", stream=3, router=1)) == "UNKNOWN unknown"


def reuse_the_keys(s):
    s.wait(70)
    s.say("caller", 1, "a", start=True, router=1, **SAME_ID)
    return s.say("caller", 4, "d", router=1, **SAME_ID)


def test_a_step_that_is_counted_after_the_end_does_not_open_its_sequence_again():
    with serving("caller") as s:
        s.say("history", 0, start=True)
        s.say("caller", 1, "a", start=True, **SAME_ID)
        assert stall_after_its_step(s, 15, "caller", 2, "b", **SAME_ID) == [0, 1, 2]
        assert s.say("caller", 3, "c", end=True, router=1, **SAME_ID) == [0, 1, 2, 3]
        assert reuse_the_keys(s) == [0, 1, 2, 3, 1, 4]


@pytest.mark.parametrize("is_start", [False, True])
def test_a_stream_that_outlasts_the_end_does_not_open_its_sequence_again(is_start):
    with streaming_pipeline(log="s") as s:
        s.world.stream_s = [4] if is_start else [0.01, 4]
        for value, key in enumerate("abc", 1):
            s.send("m", value, key, start=key == "a", end=key == "c", stream=1)
            s.wait(1)
        s.wait(70)
        assert outcome_of(s, s.send("m", 1, "a", start=True, stream=2)) == [1]
        assert outcome_of(s, s.send("m", 4, "d", stream=2)) == [1, 4]
        assert s.say("first", 9) == [0, 1, 2, 3, 1, 4, 9]


def test_an_end_whose_answer_was_stored_without_its_note_is_counted_by_its_repeat():
    with serving("caller") as s:
        s.say("history", 0, start=True)
        s.say("caller", 1, "a", start=True, **SAME_ID)
        clock, began = s.world.clock, s.world.clock.now
        s.delays["caller"] = [0.01, 0.5, 0.01, 4]
        s.send("caller", 3, "c", end=True, **SAME_ID)
        s.wait(0.4)
        s.routers[0].paused_until = clock.now + 4.5
        repeat = s.send("caller", 3, "c", end=True, router=1, **SAME_ID)
        while not any(isinstance(o, Keep) and o.answer and o.key[:1] == b"c" for o in s.world.store.operations(began)):
            clock.step()
        s.kill(s.routers[0])
        s.wait(10)
        assert repeat.answer == [0, 1, 3]
        assert reuse_the_keys(s) == [0, 1, 3, 1, 4]


def test_an_attempt_that_has_stepped_does_not_deny_that_because_its_key_has_been_used_again():
    with with_a_log() as s:
        s.delays["caller"] = [0.01, 0.5]
        first = s.send("caller", 5, "k", sequence_id=0, **TO_LOG)
        s.wait(0.4)
        s.routers[0].paused_until = s.world.clock.now + 85
        assert s.say("caller", 5, "k", sequence_id=0, router=1, wait_s=75, **TO_LOG) == [0, 5]
        assert s.say("caller", 6, "k", sequence_id=0, router=1, wait_s=15, **TO_LOG) == [0, 5, 6]
        assert first.answer == [0, 5]
        assert log_of(s) == [0, 5, 6]


def two_sequences():
    members = {"other": CONFIGS["history"], "slow": ensemble("echo", "history"), "m": side_by_side("other", "slow")}
    return serving(**members)


def test_an_attempt_that_never_ran_does_not_withdraw_the_note_of_one_that_did():
    with two_sequences() as s:
        s.say("m", 1, "a", start=True)
        clock, began = s.world.clock, s.world.clock.now
        first = s.send("m", 2, "b")
        while not any(isinstance(o, Keep) and o.key == b"s" for o in s.world.store.operations(began)):
            clock.step()
        s.routers[0].paused_until = clock.now + 4  # It has the turn, and has not noted its attempt.
        s.delays["echo"] = [3]
        s.send("m", 2, "b", router=1)
        s.wait(4.5)
        first.cancel()
        s.wait(0.1)
        s.kill(s.routers[1])
        s.wait(5)
        assert s.say("m", 3, "c") == [1, 3]
        assert s.say("m", 2, "b") == "UNKNOWN unknown"


def test_a_step_whose_refused_attempt_has_left_its_key_still_overtakes_one_that_was_cut_short():
    with two_sequences() as s:
        s.say("m", 1, "a", start=True)
        s.delays["echo"] = [1]
        s.send("m", 2, "b")
        s.wait(0.5)
        s.kill(s.routers[0])
        s.wait(4)
        clock, began = s.world.clock, s.world.clock.now
        refused = s.send("m", 3, "c", router=1)
        while not any(isinstance(o, Keep) and o.key[:1] == b"c" for o in s.world.store.operations(began)):
            clock.step()
        s.routers[1].paused_until = clock.now + 3.5
        refused.cancel()
        s.wait(4)
        assert s.say("m", 3, "c", router=1) == [1, 3]
        assert s.say("m", 2, "b", router=1) == "UNKNOWN unknown"
