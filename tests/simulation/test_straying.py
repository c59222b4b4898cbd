"""Histories in which a response that hides a failed call leads to a step, and a second run would not hide it."""

import contextlib
from unittest import mock

import pytest

from shoal_cluster.core.errors import Unavailable
from shoal_cluster.core.request import Failure, Response
from shoal_cluster.routing.gateway import _Members
from tests.simulation import models
from tests.simulation.test_hidden_refusals import calling
from tests.simulation.test_overlapping_steps import DECOUPLED
from tests.simulation.test_revisions import CONFIGS, ensemble, serving
from tests.simulation.test_runs import call_to, log_of, refusing_calls, running, with_and_without_a_key


def stream_whatever_the_call_gives(caller, requests, execution):
    batch = models.ParentBatch(caller.spec.name, requests, [execution])
    call_to(caller, batch, "history", 1, sequence_id="log")
    execution.emit(0, Response({"y": models.tensor_of([2])}, final=False))
    caller.compute()
    execution.emit(0, Response({}))
    return [None]


def log_if_approved_then_stream(caller, requests, execution):
    """For any value but 0, it logs 1 if a helper approves, streams 2, and logs 3."""
    batch = models.ParentBatch(caller.spec.name, requests, [execution])
    for index, request in enumerate(requests):
        if models.values_in(request.inputs["x"]) != [0]:
            if not isinstance(call_to(caller, batch, "echo", 5, barred=True), Failure):
                call_to(caller, batch, "history", 1, sequence_id="log")
            execution.emit(index, Response({"y": models.tensor_of([2])}, final=False))
            caller.compute()
            call_to(caller, batch, "history", 3, sequence_id="log")
        execution.emit(index, Response({}))
    return [None] * len(requests)


@contextlib.contextmanager
def with_its_first_call_refused(model, run, **configs):
    with refusing_calls(True), streaming(model, run, **configs) as s:
        yield s


@contextlib.contextmanager
def streaming(model, run, **configs):
    with (
        mock.patch.dict(models.CALLERS),
        mock.patch.dict(CONFIGS, {model: CONFIGS[model] + DECOUPLED}),
        mock.patch.object(models.Caller, "run", run),
        serving(model, **configs) as s,
    ):
        s.say("history", 0, start=True, sequence_id="log")
        yield s


LOGS_THE_STREAM = ensemble("caller", "history") + DECOUPLED


@pytest.mark.parametrize("run", [stream_whatever_the_call_gives, log_if_approved_then_stream])
@pytest.mark.parametrize(("key", "victim"), [(0, "instance"), ("k", "instance"), ("k", "router")])
def test_a_second_run_does_not_make_up_for_a_refusal_that_a_streamed_response_has_hidden(key, victim, run):
    with with_its_first_call_refused("caller", run, m=LOGS_THE_STREAM) as s:
        s.delays["caller"] = [3]
        sent = s.send("m", 5, key, sequence_id="log")
        s.wait(1)
        s.kill(s.routers[0] if victim == "router" else running(s))
        if victim == "router":
            sent = s.send("m", 5, key, sequence_id="log", router=1)
        s.wait(15)
        assert [sent.answer, log_of(s)] == ["UNKNOWN unknown", [0, 2]]


@with_and_without_a_key
def test_a_step_that_has_streamed_after_a_refusal_does_not_run_again(key):
    with with_its_first_call_refused("stateful_caller", stream_whatever_the_call_gives) as s:
        s.delays["stateful_caller"] = [3]
        sent = s.send("stateful_caller", 5, key, start=True, stream="stream")
        s.wait(1)
        assert sent.answer == [2]
        s.kill(s.owner("stateful_caller"))
        s.wait(15)
        assert [sent.answer, log_of(s)] == ["UNKNOWN unknown", [0]]


@with_and_without_a_key
def test_a_call_that_is_sent_again_does_not_make_up_for_a_refusal_that_a_member_has_hidden(key):
    refusals, submit_step = ["echo"], _Members.submit_step

    def refuse_once(members, step, *arguments):
        if step.model in refusals:
            raise Unavailable(f"the queue of {refusals.pop()} is full")
        submit_step(members, step, *arguments)

    def serve(caller, batch, request):
        if caller.spec.name == "caller":
            call_to(caller, batch, "history", 1, sequence_id="log")
            return Response({"y": models.tensor_of([2])})
        result = call_to(caller, batch, "m", 5, sequence_id="log")
        return call_to(caller, batch, "m", 5, sequence_id="log") if isinstance(result, Failure) else result

    with (
        refusing_calls(False, True),
        mock.patch.object(_Members, "submit_step", refuse_once),
        calling(serve, "caller", "outer", m=ensemble("caller", "history", "echo")) as s,
    ):
        s.say("history", 0, start=True, sequence_id="log")
        assert [s.say("outer", 5, key, sequence_id=0, wait_s=10), log_of(s)] == ["UNKNOWN unknown", [0, 2]]


@with_and_without_a_key
def test_a_request_that_has_streamed_after_a_refusal_does_not_run_again_when_its_batch_is_void(key):
    with with_its_first_call_refused("caller", log_if_approved_then_stream, m=LOGS_THE_STREAM) as s:
        s.say("history", 0, start=True, sequence_id="other")
        s.delays["caller"] = [1]
        sent = s.send("m", 5, key, sequence_id="log")
        s.send("m", 0, key and "j", sequence_id="other")
        s.wait(15)
        assert [sent.answer, log_of(s)] == ["UNKNOWN unknown", [0, 2]]


@with_and_without_a_key
def test_a_step_that_has_streamed_after_a_refusal_does_not_run_again_when_its_batch_is_void(key):
    with with_its_first_call_refused("stateful_caller", log_if_approved_then_stream) as s:
        for name in "abc":
            s.send("stateful_caller", 0, start=True, sequence_id=name, stream="stream")
            s.wait(1)
        s.delays["stateful_caller"] = [1]
        sent = s.send("stateful_caller", 5, key, sequence_id="a", stream="stream")
        for name in "bc":
            s.send("stateful_caller", 0, sequence_id=name, stream="stream")
        s.wait(15)
        assert [sent.answer, log_of(s)] == ["UNKNOWN unknown", [0]]


def test_a_second_run_gives_no_answer_if_a_stateful_member_streams_less_for_want_of_a_call():
    def stream_if_approved(caller, requests, execution):
        batch = models.ParentBatch(caller.spec.name, requests, [execution])
        if not isinstance(call_to(caller, batch, "echo", 5, barred=True), Failure):
            execution.emit(0, Response({"y": requests[0].inputs["x"]}, final=False))
        caller.compute()
        execution.emit(0, Response({}))
        return [None]

    with streaming("stateful_caller", stream_if_approved, m=ensemble("stateful_caller", "history") + DECOUPLED) as s:
        s.say("m", 1, "k1", start=True)
        s.delays["stateful_caller"] = [3]
        s.send("m", 2, "k2")
        s.wait(1)
        s.kill(s.routers[0], s.owner("stateful_caller"))
        with refusing_calls(True):
            assert s.say("m", 2, "k2", router=1, wait_s=15) == "UNKNOWN unknown"


@pytest.mark.parametrize("fails", ["live", "in the replay", "unconfirmed"])
def test_a_call_that_fails_after_its_steps_answer_does_not_change_a_replayed_state(fails):
    def answer_then_keep_if_approved(caller, requests, execution):
        batch, (request,) = models.ParentBatch(caller.spec.name, requests, [execution]), requests
        kept = caller.memory[request.sequence_id] = [] if request.start else caller.memory[request.sequence_id]
        execution.emit(0, caller.response(kept if request.end else [0], final=False))
        execution.emit(0, Response({}))
        caller.compute()
        if not isinstance(call_to(caller, batch, "echo", 5, barred=fails != "unconfirmed"), Failure):
            kept += [1, 0]
        return [None]

    with streaming("stateful_caller", answer_then_keep_if_approved, world={"has_snapshots": False}) as s:
        with refusing_calls(False, fails == "live"):
            for number in (1, 2, 3):
                s.send("stateful_caller", number, start=number == 1, number=number, stream="stream")
                s.wait(2)
        with refusing_calls(False, False, fails == "in the replay"):
            s.kill(s.owner("stateful_caller"))
            last = s.send("stateful_caller", 4, end=True, number=4, stream="stream")
            s.wait(10)
        (failure,) = last.results
        assert "sequence lost" in failure.message


def test_a_step_whose_responses_were_withheld_does_not_end_well():
    def answer_late(caller, requests, execution):
        def rest():
            for value in (7, 8):
                execution.emit(0, caller.response([value], final=value == 8))

        if models.values_in(requests[0].inputs["x"]) == [2]:
            call_to(caller, models.ParentBatch(caller.spec.name, requests, [execution]), "echo", 5, barred=True)
            caller.instance.call_later(3, caller.instance.thread.submit, rest)
        else:
            execution.emit(0, caller.response([0]))
        return [None]

    with with_its_first_call_refused("stateful_caller", answer_late, world={"has_snapshots": False}) as s:
        s.say("stateful_caller", 1, start=True, stream="stream")
        passed = s.send("stateful_caller", 2, stream="stream")
        s.say("stateful_caller", 3, end=True, stream="stream", wait_s=8)
        assert passed.answer == "UNKNOWN unknown"
