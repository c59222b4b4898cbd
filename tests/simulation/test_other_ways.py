"""Histories in which a step runs without its note, or the note takes one sequence for another with its keys."""

import pytest

from tests.simulation.test_contended_notes import SAME_ID, streaming_pipeline
from tests.simulation.test_late_records import outcome_of
from tests.simulation.test_revisions import ensemble, serving


@pytest.mark.parametrize("lag_ms", range(0, 12, 2))
def test_a_step_whose_first_note_was_refused_is_not_completed_after_another(lag_ms):
    """With some of these lags, `b` is counted after `d` has read the note and before it writes it."""
    with streaming_pipeline() as s:
        outcome_of(s, s.send("m", 1, "a", start=True, stream=1))
        s.world.stream_s = [1.2, 2]
        s.send("m", 2, "b", stream=1)
        s.send("m", 3, "c", stream=1)
        while len(s.world.stream_s) == 2:
            s.world.clock.step()
        s.wait(1.201 + lag_ms / 1e3)
        s.delays["echo"] = [4]
        s.send("m", 4, "d", stream=1)
        s.wait(3)
        s.kill(s.routers[0])
        s.wait(4)
        assert outcome_of(s, s.send("m", 5, "e", stream=2, router=1)) == [1, 2, 3, 5]
        assert s.say("first", 9, sequence_id="log", router=1) == [0, 1, 2, 3, 4, 5, 9]
        assert outcome_of(s, s.send("m", 4, "d", stream=3, router=1)) == "UNKNOWN unknown"


@pytest.mark.parametrize(("at_start", "at_end"), [("", ""), ("1", ""), ("", "1")])
def test_an_end_closes_the_sequence_whether_or_not_it_names_the_version(at_start, at_end):
    with serving("caller") as s:
        s.say("history", 0, start=True)
        s.say("caller", 1, "a", start=True, version=at_start, **SAME_ID)
        s.say("caller", 3, "c", end=True, version=at_end, wait_s=70, **SAME_ID)
        s.say("caller", 1, "a", start=True, version=at_start, **SAME_ID)
        assert s.say("caller", 4, "d", version=at_start, **SAME_ID) == [0, 1, 3, 1, 4]


@pytest.mark.parametrize("other", ["history", "n"])
def test_a_key_is_not_called_applied_in_a_sequence_that_began_another_way(other):
    with serving(m=ensemble("history"), n=ensemble("history")) as s:
        s.say("m", 1, "a", start=True)
        s.say("m", 2, "b")
        s.say(other, 3, "c", end=True, wait_s=70)
        assert s.say(other, 7, "d", start=True) == [7]
        assert s.say("m", 2, "b") == "UNKNOWN unknown"
        assert s.say("history", 9) == [7, 9]


@pytest.mark.parametrize("pause_s", [20, 90])
def test_a_late_passage_does_not_give_the_next_sequence_the_salt_of_its_own(pause_s):
    with streaming_pipeline(log="s") as s:
        clock = s.world.clock
        s.world.stream_s = [1]
        s.send("m", 1, "a", start=True, stream=1)
        while s.world.stream_s:
            clock.step()
        began, s.routers[0].paused_until = clock.now, clock.now + pause_s  # It has not heard that the START streams.
        s.wait(4)
        for value, key in enumerate("abc", 1):
            outcome_of(s, s.send("m", value, key, start=key == "a", end=key == "c", stream=2, router=1))
        s.wait(began + 89 - clock.now)
        s.world.stream_s = [3]
        s.send("m", 1, "a", start=True, stream=3, router=1)
        s.wait(1.5)
        assert outcome_of(s, s.send("m", 2, "b", stream=3, router=1)) == [1, 2]
        assert s.say("first", 9, router=1) == [0, 1, 2, 3, 1, 2, 9]
