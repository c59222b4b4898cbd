"""Histories in which an attempt withdraws another step's note, or a START or an END that streams misleads the next."""

import contextlib
from unittest import mock

import pytest

from shoal_cluster.sequences.journal import Keep
from tests.simulation import models, processes
from tests.simulation.scripted import scripted
from tests.simulation.test_contended_notes import streaming_pipeline, two_sequences
from tests.simulation.test_late_and_forked import TO_LOG, answering_late
from tests.simulation.test_late_records import outcome_of, with_a_log
from tests.simulation.test_overlapping_steps import DECOUPLED, Overlapping
from tests.simulation.test_revisions import ensemble
from tests.simulation.test_runs import refusing_calls


def leave_an_attempt_waiting(s, slow, delays, *arguments, **fields):
    """The first router stalls as it reads the note. It wakes while the second runs the repeat, and waits for that."""
    clock, began = s.world.clock, s.world.clock.now
    s.send(*arguments, **fields)
    while not any(isinstance(o, Keep) and o.key == b"s" for o in s.world.store.operations(began)):
        clock.step()
    s.routers[0].paused_until = clock.now + 4
    s.delays[slow] = delays
    repeat = s.send(*arguments, router=1, **fields)
    while not repeat.results:
        clock.step()
    return repeat.answer


@pytest.mark.parametrize("keys", [(0, 0, 0), "abc"])
def test_an_attempt_that_has_waited_does_not_withdraw_the_record_of_the_next_number(keys):
    with with_a_log() as s:
        s.say("caller", 1, keys[0], start=True, number=1, **TO_LOG)
        assert leave_an_attempt_waiting(s, "caller", [2], "caller", 2, keys[1], number=2, **TO_LOG) == [0, 1, 2]
        s.delays["caller"] = [0.01, 1]
        s.send("caller", 3, keys[2], number=3, router=1, **TO_LOG)
        s.wait(0.7)
        s.kill(s.routers[1])
        s.wait(75)
        repeat = s.say("caller", 3, keys[2], number=3, **TO_LOG)
        assert (repeat, s.say("history", 9, sequence_id="log")) == ("UNKNOWN unknown", [0, 1, 2, 3, 9])


def test_an_attempt_that_has_waited_does_not_hide_that_the_next_step_was_cut_short():
    with two_sequences() as s:
        s.say("m", 1, "a", start=True)
        assert leave_an_attempt_waiting(s, "echo", [2, 1], "m", 2, "b") == [1, 2]
        s.send("m", 3, "c", router=1)
        s.wait(0.7)
        s.kill(s.routers[1])
        s.wait(5)
        assert s.say("m", 4, "d") == [1, 2, 4]
        assert (s.say("m", 3, "c"), s.say("other", 9)) == ("UNKNOWN unknown", [1, 2, 3, 4, 9])


@contextlib.contextmanager
def ending_in_a_caller(*slow):
    others = processes.model_for
    configs = {"last": models._PYTHON + models._SEQUENCES + DECOUPLED, "m": ensemble("echo", "last") + DECOUPLED}
    with (
        mock.patch.dict(models._CONFIGS, configs),
        mock.patch.dict(models.CALLERS, last="history"),
        mock.patch.object(Overlapping, "slow", set(slow)),
        mock.patch.object(processes, "model_for", lambda i, spec: (Overlapping if spec.decoupled else others)(i, spec)),
        scripted("last", "m", has_snapshots=False) as s,
    ):
        s.say("history", 0, start=True, sequence_id="log")
        yield s


def test_a_start_that_fails_while_it_streams_does_not_free_the_numbers_of_the_open_sequence():
    with ending_in_a_caller(20) as s:
        for number in (1, 2, 3):
            outcome_of(s, s.send("m", number, start=number == 1, number=number, stream=1))
        with refusing_calls(True):
            start = s.send("m", 20, "a", start=True, stream=2)
            s.wait(7)
        repeat = outcome_of(s, s.send("m", 2, number=2, stream=3))
        assert (start.answer, repeat) == ("UNKNOWN unknown", "FAILED_PRECONDITION no")


def test_the_count_of_a_start_that_streams_does_not_free_the_numbers_behind_it():
    with streaming_pipeline() as s:
        s.world.stream_s = [6]
        s.send("m", 1, "a", start=True, stream=1)
        assert outcome_of(s, s.send("m", 2, number=2, stream=1)) == [1, 2]
        assert outcome_of(s, s.send("m", 3, number=3, stream=1)) == [1, 2, 3]
        s.wait(75)
        repeat = outcome_of(s, s.send("m", 2, number=2, stream=2))
        assert (repeat, s.say("first", 9, sequence_id="log")) == ("OUT_OF_RANGE no", [0, 1, 2, 3, 9])


def test_a_start_behind_an_end_that_streams_does_not_get_the_answer_of_the_sequence_before():
    with answering_late(3) as s:
        s.say("history", 1, "a", start=True, stream=1, wait_s=70)
        s.send("history", 3, "c", end=True, stream=1)
        s.wait(0.3)
        assert s.say("history", 1, "a", start=True, stream=1, wait_s=5) == [1]
        assert s.say("history", 4, "d", stream=1) == [1, 4]


def test_a_pipelines_start_behind_an_end_that_streams_does_not_derive_the_keys_of_the_sequence_before():
    with streaming_pipeline(log="s") as s:
        outcome_of(s, s.send("m", 1, "a", start=True, stream=1))
        s.wait(70)
        s.world.stream_s = [1]
        s.send("m", 3, "c", end=True, stream=1)
        start = s.send("m", 1, "a", start=True, stream=1)
        s.wait(2)
        assert outcome_of(s, start) == [1]
        assert s.say("first", 9) == [0, 1, 3, 1, 9]
        assert outcome_of(s, s.send("m", 4, "d", stream=1)) == [1, 4]
