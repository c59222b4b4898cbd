"""Histories in which a run is ended from outside, after a step of which its router has not heard."""

import pytest

from shoal_cluster.core.request import Response
from shoal_cluster.sequences.journal import Keep
from tests.simulation import models
from tests.simulation.test_hidden_refusals import calling
from tests.simulation.test_later_runs import cut_from_the_journal, step_as_a_fallback, value_of
from tests.simulation.test_runs import call_to, log_of, refusing_calls
from tests.simulation.test_straying import streaming


def cut(s, one, other, seconds):
    s.world.clock.cut_until[frozenset((one, other))] = s.world.clock.now + seconds


def test_a_request_that_is_cancelled_before_its_start_is_heard_of_keeps_its_record():
    def serve(caller, batch, request):
        if len(batch.requests) > 1:
            caller.fail(batch.requests, "out of memory")
        if value_of(request) == 1:
            return caller.response([1])
        return call_to(caller, batch, "history", value_of(request), sequence_id="log")

    with calling(serve, "caller") as s:
        s.say("history", 0, start=True, sequence_id="log")
        for name in "xy":
            s.say("caller", 1, start=True, number=1, sequence_id=name)
        s.delays["caller"] = [0.01, 0.01, 0.3]
        s.send("caller", 4, number=2, sequence_id="x")
        sent = s.send("caller", 5, number=2, sequence_id="y")
        s.wait(0.3)
        (target,) = s.routers[0].gateway.resolve("caller")._batcher.targets.busy
        cut(s, s.world.clock.processes[target.name], s.routers[0], 1)
        s.wait(0.5)
        sent.cancel()
        s.wait(70)
        assert s.say("caller", 5, number=2, sequence_id="y") == "UNKNOWN unknown"
        assert log_of(s) == [0, 4, 5]


def test_a_stream_that_is_abandoned_is_not_judged_by_a_response_from_before_its_step():
    def stream_then_log(caller, requests, execution):
        if value_of(requests[0]) == 5:
            execution.emit(0, Response({"y": models.tensor_of([1] * 2000)}, final=False))
            caller.instance.thread.sleep(0.5)
            cut(s, caller.instance, s.routers[0], 0.5)
            execution.emit(0, Response({"y": models.tensor_of([2])}, final=False))
        batch = models.ParentBatch(caller.spec.name, requests, [execution])
        call_to(caller, batch, "history", value_of(requests[0]), sequence_id="log")
        execution.emit(0, Response({"y": models.tensor_of([3])}))
        return [None]

    with streaming("caller", stream_then_log) as s:
        for name in "spqr":  # Each instance may then call without asking first.
            s.say("caller", 1, start=True, number=1, stream="a", sequence_id=name, wait_s=0.5)
        s.routers[0].gateway.journaled._transcripts.limit_bytes = 1000
        sent = s.send("caller", 5, number=2, stream="a")
        s.wait(0.3)
        sent.cancel()
        s.wait(73)
        assert s.say("caller", 5, number=2, stream="b") == "UNKNOWN unknown"
        assert log_of(s).count(5) == 1


def test_a_router_that_stops_does_not_deny_a_step_whose_response_waits_for_the_journal():
    with calling(step_as_a_fallback, "caller") as s, refusing_calls(True):
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["caller"] = [0.01, 0.5]
        sent = s.send("caller", 5, "k", sequence_id=0)
        s.wait(0.4)
        cut_from_the_journal(s, s.routers[0], 5)
        s.wait(0.5)
        s.routers[0].call_soon(s.world._stop, s.routers[0])
        s.wait(1)
        assert (sent.answer, log_of(s)) == ("UNKNOWN unknown", [0, 5])


def forward(caller, batch, request):
    flags = {"sequence_id": request.sequence_id, "start": request.start, "end": request.end}
    return call_to(caller, batch, "history", value_of(request), **flags)


@pytest.mark.parametrize("has_ended", [False, True])
@pytest.mark.parametrize("fault", ["kill", "cut"])
def test_a_start_whose_answer_was_stored_without_its_note_is_counted_by_its_repeat(fault, has_ended):
    with calling(forward, "caller") as s:
        s.say("caller", 1, "first", start=True, number=1)
        s.say("caller", 2, number=2, end=has_ended)
        clock, began = s.world.clock, s.world.clock.now
        s.delays["caller"] = [0.01, 0.5, 0.01, 4]
        sent = s.send("caller", 7, "second", start=True, number=1)
        s.wait(0.4)
        s.routers[0].paused_until = clock.now + 4.5
        repeat = s.send("caller", 7, "second", start=True, number=1, router=1)
        while not any(isinstance(o, Keep) and o.answer and o.key[:1] == b"c" for o in s.world.store.operations(began)):
            clock.step()
        if fault == "kill":
            s.kill(s.routers[0])
        else:
            s.wait(0.001)
            cut_from_the_journal(s, s.routers[0], 40)
        s.wait(35)
        assert repeat.answer == [7]
        assert fault == "kill" or sent.answer == "UNKNOWN unknown"
        assert s.say("caller", 30, number=3, router=1) == "OUT_OF_RANGE no"
        assert s.say("caller", 2, number=2, router=1) == [7, 2]
