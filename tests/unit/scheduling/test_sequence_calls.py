"""Batches of a stateless model that call a sequence, and so must not run again in another form."""

import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure
from shoal_cluster.scheduling.messages import Calling, Ping, Pong, Proceed
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.stage import Stage
from tests.unit.scheduling.test_dynamic_batcher import Bench


def running(names="pq"):
    """Returns a bench whose instance "a" runs one batch, and whose instance "b" is idle."""
    bench = Bench()
    bench.send(names)
    bench.connect("b")
    return bench


def call(bench, name="a", members=None):
    """Asks for the instance's first batch, and returns the key that it gets."""
    run = bench.inbox[name][0]
    members = list(range(len(run.requests))) if members is None else members
    bench.batcher.receive(name, Calling(run.batch, members), bench.now)
    return key_of(bench, name)


def key_of(bench, name="a"):
    keys = [message.key for message in bench.others[name] if isinstance(message, Proceed)]
    return keys[-1] if keys else None


def codes(bench):
    return {name: getattr(result, "code", None) for name, result in bench.results.items()}


@pytest.mark.parametrize("fault", ["dies", "raises"])
def test_a_batch_that_has_called_runs_again_whole_under_the_same_key(fault):
    bench = running()
    key = call(bench)
    bench.kill("a") if fault == "dies" else bench.finish(raised=True)
    assert key and bench.batches("b") == ["pq"] and call(bench, "b") == key
    assert bench.inbox["b"][0].layout is None  # The instance may not join it to another.
    bench.finish("b")
    assert codes(bench) == {"p": None, "q": None}


def test_each_batch_has_a_key_of_its_own():
    bench = running()
    bench.send("r")
    assert len({call(bench, "a"), call(bench, "b")} - {0, None}) == 2


def test_a_request_that_is_cancelled_after_the_call_is_still_part_of_the_repeat():
    bench = running()
    call(bench)
    bench.batcher.cancel(bench.pending["p"], 0)
    bench.kill("a")
    stage = Stage(BatchPolicy.of(bench.spec))
    stage.add("router", run := bench.inbox["b"][0], 0)
    stage.drop("router", run.batch, 1)
    assert stage.take()[0].wanted() == [0, 1]
    assert bench.finish("b") == "pq" and codes(bench) == {"q": None}


def test_a_request_that_the_instance_had_dropped_before_the_call_is_left_out_of_the_repeat():
    bench = running("pqr")
    bench.batcher.cancel(bench.pending["q"], 0)
    call(bench, members=[0, 2])
    bench.kill("a")
    assert bench.batches("b") == ["pr"]


def test_a_batch_that_was_joined_to_another_routers_cannot_be_repeated_and_is_unknown():
    bench = running()
    assert call(bench, members=[])
    bench.kill("a")
    assert bench.batches("b") == [] and codes(bench) == {"p": Code.UNKNOWN, "q": Code.UNKNOWN}


def test_a_batch_that_has_called_waits_for_its_silent_instance():
    bench = running()
    call(bench)
    for now in (0.5, 2, 4):
        bench.at(now)
    assert Ping() in bench.others["a"] and bench.batches("b") == []
    bench.finish("a")
    assert codes(bench) == {"p": None, "q": None}


@pytest.mark.parametrize("finished_elsewhere", [False, True])
def test_a_batch_that_was_taken_from_a_silent_instance_may_not_call_there(finished_elsewhere):
    bench = running()
    for now in (0.5, 2):
        bench.at(now)
    assert call(bench, "b")
    if finished_elsewhere:
        bench.finish("b")
    bench.batcher.receive("a", Pong(), bench.now)
    assert call(bench, "a") == 0
    bench.finish("a", raised=True)
    assert bench.errors() == {} and bench.batches("b") == ([] if finished_elsewhere else ["pq"])


def test_a_batch_that_has_called_and_kills_three_instances_is_unknown():
    bench = running()
    for dying, fresh in zip("abc", "cde", strict=True):
        assert call(bench, dying) and not bench.results
        bench.kill(dying)
        bench.connect(fresh)
    assert codes(bench) == {"p": Code.UNKNOWN, "q": Code.UNKNOWN}


@pytest.mark.parametrize("end", ["no instance comes", "the router closes"])
def test_a_batch_that_has_called_is_never_said_not_to_have_run(end):
    bench = Bench()
    bench.send("p")
    call(bench)
    bench.kill("a")
    bench.at(29.9)
    assert not bench.results
    bench.at(30) if "instance" in end else bench.batcher.close(Failure(Code.UNAVAILABLE, "stopping"), bench.now)
    assert codes(bench) == {"p": Code.UNKNOWN} and bench.results["p"].maybe_applied


@pytest.mark.parametrize(("names", "shared"), [("p", False), ("pq", True)])
@pytest.mark.parametrize("accepted", [True, False])
def test_a_call_waits_until_the_journal_has_noted_it_for_each_request_with_a_key(names, shared, accepted):
    bench, asked = running(names), []
    for name in names:
        bench.pending[name].before_call = lambda *arguments: asked.append(arguments)
    call(bench)
    for number, (is_shared, done) in enumerate(asked):
        assert key_of(bench) is None and is_shared is shared
        done(accepted or number > 0)
    assert len(asked) == len(names) and bool(key_of(bench)) is accepted
    bench.finish()
    assert codes(bench) == dict.fromkeys(names, None if accepted else Code.UNAVAILABLE)


def test_a_batch_runs_afresh_rather_than_call_for_a_request_that_was_told_it_had_not_run():
    bench = Bench(limit=2)
    bench.send("ab")
    bench.queue("p", timeout_us=100_000)
    bench.send("q")
    bench.at(0.1)
    assert bench.batches() == ["ab", "pq"] and codes(bench) == {"p": Code.UNAVAILABLE}
    bench.finish()
    assert call(bench) == 0
    bench.finish(raised=True)
    assert bench.batches() == ["q"] and call(bench)
