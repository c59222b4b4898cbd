"""Histories in which a step that streams has let the next one in, or a step has lost its turn unawares."""

from unittest import mock

import pytest

from tests.simulation import models, processes
from tests.simulation.scripted import scripted
from tests.simulation.test_contended_notes import streaming_pipeline, two_sequences
from tests.simulation.test_late_and_forked import OVERLAPPING, answering_late
from tests.simulation.test_late_records import outcome_of
from tests.simulation.test_later_runs import cut_from_the_journal, value_of
from tests.simulation.test_overlapping_steps import DECOUPLED, Overlapping
from tests.simulation.test_revisions import ensemble
from tests.simulation.test_runs import refusing_calls


@pytest.mark.parametrize("value", [2, 5])
def test_a_step_behind_a_start_that_streams_does_not_derive_the_keys_of_the_sequence_before(value):
    with streaming_pipeline(log="s") as s:
        for step, key in enumerate("abc", 1):
            outcome_of(s, s.send("m", step, key, start=key == "a", end=key == "c", stream=1))
        s.wait(70)
        s.world.stream_s = [1]
        s.send("m", 7, "d", start=True, stream=2)
        assert outcome_of(s, s.send("m", value, "b", stream=2)) == [7, value]
        assert s.say("first", 9) == [0, 1, 2, 3, 7, value, 9]


def test_a_step_that_was_cut_short_while_it_streamed_is_not_completed_after_another():
    with streaming_pipeline() as s:
        outcome_of(s, s.send("m", 1, "a", start=True, stream=1))
        s.world.stream_s = [5]
        s.send("m", 2, "b", stream=1)
        s.wait(1)
        s.kill(s.routers[0], s.owner("history"))
        s.wait(6)
        assert outcome_of(s, s.send("m", 3, "c", stream=2, router=1)) == [1, 3]
        assert s.say("first", 9, sequence_id="log", router=1) == [0, 1, 2, 3, 9]
        assert outcome_of(s, s.send("m", 2, "b", stream=3, router=1)) == "UNKNOWN unknown"


def test_a_step_whose_router_has_lost_the_turn_unawares_is_not_answered_after_another_has_passed_it():
    with two_sequences() as s:
        s.say("m", 1, "a", start=True)
        s.delays["echo"] = [1]
        late = s.send("m", 2, "b")
        s.wait(0.5)
        cut_from_the_journal(s, s.routers[0], 8)
        assert s.say("m", 3, "c", router=1, wait_s=12) == [1, 3]
        assert s.say("other", 9, router=1) == [1, 2, 3, 9]
        assert late.answer == "UNKNOWN unknown"


@pytest.mark.parametrize("router", [0, 1])
def test_a_step_behind_a_start_that_streams_does_not_get_the_answer_of_the_sequence_before(router):
    with answering_late(7) as s:
        s.say("history", 1, "a", start=True, stream=1)
        s.say("history", 2, "b", stream=1, wait_s=70)
        s.send("history", 7, "c", start=True, stream=1)
        s.wait(0.3)
        assert s.say("history", 2, "b", stream=1, router=router) == "ALREADY_EXISTS no"


def test_a_step_does_not_leave_a_frozen_instance_without_the_one_that_streams_there():
    delays = [5, 5]

    def run(history, requests, execution):
        for index, result in enumerate(history.advance(requests)):
            is_slow = value_of(requests[index]) == 2 and delays
            history.instance.call_later(delays.pop() if is_slow else 0.01, execution.emit, index, result)
        return [None] * len(requests)

    with mock.patch.object(models.History, "run", run), scripted(**OVERLAPPING) as s:
        s.say("history", 1, start=True, stream=1)
        streaming = s.send("history", 2, stream=1)
        s.wait(0.3)
        s.owner("history").paused_until = s.world.clock.now + 32
        s.wait(33)  # The step has moved, and streams again.
        s.owner("history").paused_until = s.world.clock.now + 40
        behind = s.send("history", 3, stream=1)
        s.wait(50)
        assert (streaming.answer, behind.answer) == ([1, 2], [1, 2, 3])


def test_a_step_that_is_inside_a_pipeline_does_not_go_on_without_the_one_before_it_on_its_stream():
    others = processes.model_for
    configs = {"last": models._PYTHON + models._SEQUENCES + DECOUPLED, "m": ensemble("echo", "last") + DECOUPLED}
    with (
        mock.patch.dict(models._CONFIGS, configs),
        mock.patch.dict(models.CALLERS, last="history"),
        mock.patch.object(Overlapping, "slow", {20}),
        mock.patch.object(processes, "model_for", lambda i, spec: (Overlapping if spec.decoupled else others)(i, spec)),
        scripted("last", "m", has_snapshots=False) as s,
    ):
        s.say("history", 0, start=True, sequence_id="log")
        outcome_of(s, s.send("m", 1, "a", start=True, stream=1))
        with refusing_calls(True):
            refused = s.send("m", 20, "b", stream=1)
            s.wait(4.5)
        s.delays["echo"] = [1]
        behind = s.send("m", 3, "c", stream=1)
        s.wait(4)
        assert (refused.answer, behind.answer) == ("INTERNAL no", "UNKNOWN unknown")
        repeats = [outcome_of(s, s.send("m", value, key, stream=1)) for value, key in [(20, "b"), (3, "c")]]
        assert repeats == ["FAILED_PRECONDITION no"] * 2
        assert outcome_of(s, s.send("last", 9, stream=2)) == [1, 9]
