"""Histories in which a key is dated wrongly, a count is written late, or a release hides what a member has done."""

import contextlib
from unittest import mock

import pytest

from shoal_cluster.core.request import Response
from tests.simulation import models
from tests.simulation.test_cut_short import forward
from tests.simulation.test_hidden_refusals import calling
from tests.simulation.test_late_and_forked import OVERLAPPING, TO_LOG
from tests.simulation.test_later_runs import cut_from_the_journal, value_of
from tests.simulation.test_overlapping_steps import DECOUPLED
from tests.simulation.test_revisions import CONFIGS, ensemble, serving, side_by_side
from tests.simulation.test_runs import log_of, refusing_calls, to_log


def stall_after_its_step(s, seconds, *arguments, is_cut_off=False, **fields):
    """The first router has the run's response only after a stall, and another answers the repeat meanwhile."""
    s.delays["caller"] = [0.01, 0.5]
    s.send(*arguments, **fields)
    s.wait(0.4)
    if is_cut_off:
        cut_from_the_journal(s, s.routers[0], seconds)
    else:
        s.routers[0].paused_until = s.world.clock.now + seconds
    return s.say(*arguments, router=1, wait_s=6, **fields)


def test_a_start_whose_answer_is_stored_again_after_the_window_is_not_counted_again():
    with calling(forward, "caller") as s:
        assert stall_after_its_step(s, 75, "caller", 1, "a", start=True, number=1) == [1]
        s.send("caller", 1, "a", start=True, number=1)  # The paused router holds this repeat.
        assert s.say("caller", 2, number=2, router=1, wait_s=80) == [1, 2]
        assert s.say("caller", 2, number=2, router=1) == "ALREADY_EXISTS yes"
        assert s.say("caller", 3, number=3, router=1) == [1, 2, 3]


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_an_answer_that_is_stored_again_after_the_window_does_not_stand_in_the_next_sequence(is_cut_off):
    with calling(forward, "caller") as s:
        s.say("caller", 1, "a", start=True)
        assert stall_after_its_step(s, 85, "caller", 2, "b", is_cut_off=is_cut_off) == [1, 2]
        s.say("caller", 3, "c", end=True, router=1, wait_s=70)
        assert s.say("caller", 7, "d", start=True, router=1, wait_s=12) == [7]
        assert s.say("caller", 2, "b", router=1) == [7, 2]


def test_an_answer_that_is_stored_again_after_the_window_does_not_stand_for_a_new_request():
    with with_a_log() as s:
        assert stall_after_its_step(s, 85, "caller", 5, "k", sequence_id=0, **TO_LOG) == [0, 5]
        s.wait(85)
        assert s.say("caller", 5, "k", sequence_id=0, router=1, **TO_LOG) == [0, 5, 5]


def outcome_of(s, sent):
    """A decoupled ensemble's final response may have no outputs."""
    s.wait(2)
    return models.values_in(first.outputs["y"])[::2] if isinstance(first := sent.results[0], Response) else sent.answer


def test_a_start_is_counted_although_an_earlier_one_that_streams_was_counted_meanwhile():
    def run(history, requests, execution):
        for index, result in enumerate(history.advance(requests)):
            history.instance.call_later(0.3, execution.emit, index, result)
        return [None] * len(requests)

    config = ensemble("history") + DECOUPLED
    with mock.patch.object(models.History, "run", run), serving(world=OVERLAPPING, m=config) as s:
        s.send("m", 1, "a", start=True, stream=1)
        assert outcome_of(s, s.send("m", 7, "b", start=True, number=0, stream=1)) == [7]
        assert outcome_of(s, s.send("m", 9, number=2, stream=2)) == "OUT_OF_RANGE no"
        assert outcome_of(s, s.send("m", 8, number=1, stream=3)) == [7, 8]


def log_then_forward(caller, batch, request):
    to_log(caller, batch, value_of(request))
    return forward(caller, batch, request)


def test_a_step_that_is_counted_late_does_not_clear_what_a_later_one_owes():
    with calling(log_then_forward, "caller") as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.say("caller", 1, "a", start=True)
        assert stall_after_its_step(s, 15, "caller", 2, "b") == [1, 2]
        assert s.say("caller", 3, "c", router=1) == [1, 2, 3]
        with refusing_calls(False, True, False, True):
            assert s.say("caller", 4, "d", router=1) == "UNKNOWN unknown"
        assert s.say("caller", 5, "e", router=1, wait_s=10) == "FAILED_PRECONDITION no"
        assert s.say("caller", 5, "e", router=1) == "FAILED_PRECONDITION no"


@contextlib.contextmanager
def with_a_log(**configs):
    with serving("caller", **configs) as s:
        s.say("history", 0, start=True, sequence_id="log")
        yield s


def release_the_caller(s):
    s.world.deployments[0].load("caller", 2)
    s.wait(10)
    assert list(s.routers[0].gateway.plan("caller").revisions) == ["caller.2"]


@pytest.mark.parametrize("key", [0, "k"])
def test_an_ensemble_does_not_deny_the_step_of_a_member_that_has_been_replaced_since(key):
    configs = {"slow": CONFIGS["echo"], "inner": ensemble("caller", "slow"), "m": side_by_side("echo", "inner")}
    with with_a_log(**configs) as s:
        s.delays["slow"], s.delays["echo"] = [30], [15]
        sent = s.send("m", models.REJECTED, key, sequence_id=0, **TO_LOG)
        s.wait(1)
        release_the_caller(s)
        s.wait(30)
        assert log_of(s) == [0, models.REJECTED]
        assert sent.answer == "INTERNAL yes"


def test_a_stream_that_is_abandoned_after_its_calling_member_was_replaced_keeps_its_record():
    def stream(echo, requests, execution):
        execution.emit(0, Response({"y": requests[0].inputs["x"]}, final=False))
        echo.instance.call_later(echo.world.stream_s, execution.emit, 0, Response({}))
        return [None]

    configs = {"streamer": CONFIGS["echo"] + DECOUPLED, "m": ensemble("caller", "streamer") + DECOUPLED}
    with mock.patch.object(models.Echo, "run", stream), with_a_log(**configs) as s:
        s.world.stream_s = 0.1
        s.send("m", 1, start=True, number=1, stream="a", **TO_LOG)
        s.wait(2)
        s.world.stream_s = 500
        sent = s.send("m", 5, number=2, stream="a", **TO_LOG)
        s.wait(1)
        sent.cancel()
        release_the_caller(s)
        s.world.stream_s = 0.1
        s.wait(70)
        assert outcome_of(s, s.send("m", 5, number=2, stream="b", router=1, **TO_LOG)) == "UNKNOWN unknown"
        assert log_of(s) == [0, 1, 5]
