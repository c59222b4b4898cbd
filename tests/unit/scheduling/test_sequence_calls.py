"""Requests to a stateless model that calls sequences, which run singly and keep their keys."""

import pytest

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import VOID, Failure, Response
from shoal_cluster.scheduling.messages import Done, Drop, Ping, Pong, Timing
from tests.unit.scheduling.test_dynamic_batcher import Bench


def caller(**options):
    bench = Bench(**options)
    bench.batcher.may_call = True
    return bench


def finish(bench, result, name="a"):
    run = bench.inbox[name].pop(0)
    bench.batcher.receive(name, Done(run.batch, [result] * len(run.requests), Timing(run.rows)), bench.now)
    bench.at(bench.now)


def test_only_a_request_that_runs_alone_may_call_and_it_gets_a_key():
    bench = caller(instances="ab")
    bench.send("pq")
    bench.send("r")
    shared, alone = bench.inbox["a"][0], bench.inbox["b"][0]
    assert (shared.may_call, alone.may_call) == (False, True) and alone.requests[0].request_id


def test_after_a_void_batch_every_request_runs_singly_and_none_is_staged():
    bench = caller()
    bench.send("pq")
    finish(bench, VOID)
    bench.send("rs")
    assert not bench.results and len(bench.inbox["a"]) == 1 and bench.inbox["a"][0].layout is None
    assert sorted(bench.drain()) == list("pqrs") and not bench.errors()


def test_a_model_that_has_reached_a_sequence_alone_never_gets_a_shared_batch():
    bench = caller()
    bench.send("p")
    finish(bench, Response({}, stepped=True))
    bench.send("qr")
    assert bench.drain() == ["q", "r"]


def test_the_call_of_a_shared_batch_takes_the_void_back_to_its_caller():
    bench = caller()
    bench.send("p", barred=True)
    finish(bench, VOID)
    assert bench.results["p"].voids


def test_a_second_run_has_the_first_ones_key_and_knows_when_that_began():
    bench = caller()
    bench.at(1)
    bench.send("p")
    key = bench.inbox["a"][0].requests[0].request_id
    bench.batcher.receive("a", Ping(), 1)
    assert bench.others["a"] == [Pong()]
    bench.at(1.4)
    bench.kill("a")
    bench.connect("b")
    bench.at(5)
    (again,) = bench.inbox["b"][0].requests
    assert again.request_id == key and bench.pending["p"].request.doubted_since == 1 and again.doubted_since < 0


@pytest.mark.parametrize("end", ["no instance comes", "the router closes", "the second run is refused"])
@pytest.mark.parametrize(("has_called", "applied"), [(False, Applied.NO), (True, Applied.UNKNOWN)])
def test_a_request_that_may_have_called_is_never_said_not_to_have_run(end, has_called, applied):
    bench = caller()
    bench.send("p")
    if has_called:
        bench.batcher.receive("a", Ping(), 0)
    bench.kill("a")
    if "instance" in end:
        bench.at(30)
    elif "closes" in end:
        bench.batcher.close(Failure(Code.UNAVAILABLE, "stopping"), bench.now)
    else:
        bench.connect("b")
        bench.at(3)
        finish(bench, Failure(Code.INVALID_ARGUMENT, "no"), "b")
    assert bench.results["p"].applied is applied and (bench.results["p"].code is Code.UNKNOWN) is has_called


def test_a_request_that_is_taken_from_a_silent_instance_is_dropped_there_and_its_late_error_ignored():
    bench = caller()
    bench.send("p")
    bench.connect("b")
    for now in (0.5, 2):
        bench.at(now)
    assert Drop(0, 0) in bench.others["a"] and bench.batches("b") == ["p"]
    finish(bench, Failure(Code.INTERNAL, "its call was refused"))
    assert not bench.results and bench.finish("b") == "p" and not bench.errors()
