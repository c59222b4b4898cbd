"""Histories in which a step is refused some levels down, and what is above must neither forget nor hide that."""

import contextlib
from unittest import mock

import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Failure, Request
from shoal_cluster.routing.scope import Scope
from shoal_cluster.sequences.journal import Batch, Keep
from tests.simulation import models
from tests.simulation.test_revisions import CONFIGS, ensemble, serving
from tests.simulation.test_runs import call_to, log_of, refusing_calls, running, to_log

with_a_key_or_a_number = pytest.mark.parametrize("identity", [lambda n: {"key": f"k{n}"}, lambda n: {"number": n}])


@contextlib.contextmanager
def calling(serve, *names, **configs):
    with (
        mock.patch.dict(models.CALLERS),
        mock.patch.object(models.Caller, "serve", serve),
        serving(*names, **configs) as s,
    ):
        yield s


def pass_on_the_latest(caller, batch, request):
    value = models.values_in(request.inputs["x"])[-2:][0]
    return call_to(caller, batch, "history", value, sequence_id=request.sequence_id, start=request.start)


def pipeline():
    return calling(pass_on_the_latest, "caller", first=CONFIGS["history"], m=ensemble("first", "caller"))


@with_a_key_or_a_number
def test_a_router_that_has_not_seen_a_member_step_still_knows_that_it_has_missed_one(identity):
    with pipeline() as s:
        s.say("m", 1, start=True, **identity(1))
        with refusing_calls(True, True):
            assert s.say("m", 2, router=1, **identity(2)) == "UNKNOWN unknown"
        assert [s.say("m", n, router=1, **identity(n)) for n in (2, 3)] == [[1, 2], [1, 2, 3]]


@with_a_key_or_a_number
def test_a_member_that_is_unloaded_may_have_missed_a_step(identity):
    with pipeline() as s:
        deployment = s.world.deployments[0]
        s.say("m", 1, start=True, **identity(1))
        deployment.keep_only("caller", 9)
        deployment.publish()
        s.wait(5)
        assert s.say("m", 2, **identity(2)) == "UNKNOWN unknown"
        deployment.load("caller", 2)
        s.wait(3)
        assert [s.say("m", n, **identity(n)) for n in (2, 3)] == [[1, 2], [1, 2, 3]]


def test_a_second_run_does_not_answer_without_a_step_that_was_refused_one_level_down():
    def serve(caller, batch, request):
        if caller.spec.name == "caller":
            return call_to(caller, batch, "history", 5, sequence_id="log")
        result = call_to(caller, batch, "caller", 5)
        return caller.response([-1]) if isinstance(result, Failure) else result

    with calling(serve, "caller", "outer") as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["outer"] = [0.01, 2]
        sent = s.send("outer", 5, sequence_id=0)
        s.wait(1.2)
        s.kill(running(s, "outer"))
        with refusing_calls(False, True, True):
            s.wait(10)
        assert [sent.answer, log_of(s)] == ["UNKNOWN unknown", [0, 5]]


@pytest.mark.parametrize("sequence_id", [0, "s"])
def test_an_answer_that_lacks_a_step_does_not_stand_once_a_repeat_has_taken_that_step(sequence_id):
    def best_effort(caller, batch, request):
        result = to_log(caller, batch, 5)
        return caller.response([-1]) if isinstance(result, Failure) else result

    with refusing_calls(True), calling(best_effort, "caller") as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["caller"] = [0.01, 0.5, 0.01, 2]
        first = s.send("caller", 5, "k", sequence_id=sequence_id)
        s.wait(0.3)
        s.routers[0].paused_until = s.world.clock.now + 4.5
        s.wait(3.5)
        first.cancel()
        repeat = s.send("caller", 5, "k", sequence_id=sequence_id, router=1)
        s.wait(10)
        assert repeat.answer == log_of(s) == [0, 5]


def test_a_member_that_has_hidden_a_refusal_does_not_make_up_for_it_after_a_later_step():
    def ignore_failure(caller, batch, request):
        call_to(caller, batch, "history", 1, sequence_id="log")
        return caller.response([2])

    configs = {"m": ensemble("caller", "history", "python_echo"), "python_echo": CONFIGS["python_echo"]}
    with refusing_calls(True), calling(ignore_failure, "caller", **configs) as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["python_echo"] = [2]
        s.send("m", 5, "k", sequence_id="log")
        s.wait(1)
        s.kill(s.routers[0])
        evicting = Keep(b"x", b"c", b"f", "h", bytes(1100), 0)
        s.world.store.engine.execute(Batch("shared/caller", 1, 60_000, 2048, [evicting]))
        assert s.say("m", 5, "k", sequence_id="log", router=1, wait_s=10) == "UNKNOWN unknown"
        assert log_of(s) == [0, 2]


def test_an_equal_start_begins_anew_once_a_sequence_two_calls_away_has_expired():
    def serve(caller, batch, request):
        (value,) = models.values_in(request.inputs["x"])
        target = "caller" if caller.spec.name == "outer" else "history"
        return call_to(caller, batch, target, value, sequence_id="s", start=value == 1)

    with calling(serve, "caller", "outer", world={"idle_s": 1}) as s:

        def step(number, wait_s=0.5):
            return s.say("outer", number, start=number == 1, number=number, wait_s=wait_s)

        assert [step(1), step(2, wait_s=5), step(3)] == [[1], [1, 2], "INTERNAL no"]
        assert [step(1), step(2), step(3)] == [[1], [1, 2], [1, 2, 3]]


def test_an_answer_that_the_journal_cannot_confirm_does_not_deny_its_step():
    def serve(caller, batch, request):
        result = to_log(caller, batch, 5)
        to_log(caller, batch, 6)
        return result

    with refusing_calls(False, True), calling(serve, "caller") as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["caller"] = [0.01, 0.5]
        sent = s.send("caller", 5, "k", sequence_id=0)
        s.wait(0.4)
        s.world.store.full_until = s.world.clock.now + 2
        s.wait(4)
        assert [sent.answer, log_of(s)] == ["UNKNOWN unknown", [0, 5]]


@pytest.mark.parametrize("blocks", [True, False])
def test_a_second_run_that_skips_its_step_because_an_ensembles_last_part_has_failed_gives_no_answer(blocks):
    def serve(caller, batch, request):
        batch._blocks = blocks
        if isinstance(call_to(caller, batch, "postprocessed", 5, sequence_id="other"), Failure):
            return caller.response([201])
        return call_to(caller, batch, "history", 5, sequence_id="log")

    def fail(model, requests, execution):
        return [Failure(Code.INTERNAL, "out of memory")] * len(requests)

    with calling(serve, "caller", "postprocessed", "python_echo") as s:
        for sequence in ("log", "other"):
            s.say("history", 0, start=True, sequence_id=sequence)
        s.delays["caller"] = [0.01, 2]
        sent = s.send("caller", 5, 0, sequence_id=0)
        s.wait(1.2)
        s.kill(running(s, "caller"))
        with mock.patch.object(models.Echo, "run", fail):
            s.wait(10)
        assert sent.answer == "UNKNOWN unknown"


@pytest.mark.parametrize("key", [0, "k"])
def test_a_second_run_that_skips_its_step_because_a_helper_has_failed_gives_no_answer(key):
    def serve(caller, batch, request):
        if isinstance(call_to(caller, batch, "echo", 5, barred=True), Failure):
            return caller.response([201])
        return call_to(caller, batch, "history", 5, sequence_id="log")

    with calling(serve, "caller") as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["caller"] = [0.01, 2]
        sent = s.send("caller", 5, key, sequence_id=0)
        s.wait(1.2)
        s.kill(running(s, "caller"))
        with refusing_calls(True):
            s.wait(10)
        assert sent.answer == "UNKNOWN unknown"


def answer_of_a_second_run(serve, before_it):
    with calling(serve, "caller", "outer") as s:
        for sequence in ("log", "other"):
            s.say("history", 0, start=True, sequence_id=sequence)
        s.delays["outer"] = [0.01, 2]
        sent = s.send("outer", 5, sequence_id=0)
        s.wait(1.2)
        s.kill(running(s, "outer"))
        before_it()
        s.wait(10)
        return [sent.answer, log_of(s)]


def test_a_second_run_that_skips_its_step_because_a_caller_has_failed_after_its_own_gives_no_answer():
    broken = []

    def serve(caller, batch, request):
        if caller.spec.name == "caller":
            result = call_to(caller, batch, "history", 5, sequence_id="other")
            return Failure(Code.INTERNAL, "out of memory") if broken else result
        if isinstance(call_to(caller, batch, "caller", 5), Failure):
            return caller.response([201])
        return call_to(caller, batch, "history", 5, sequence_id="log")

    assert answer_of_a_second_run(serve, lambda: broken.append(True)) == ["UNKNOWN unknown", [0, 5]]


def test_a_second_run_gives_no_answer_if_a_helper_has_hidden_a_failure_in_a_shared_batch():
    broken = []

    def help_out(caller, batch, request):
        if models.values_in(request.inputs["x"]) == [0]:
            return caller.response([0])
        with refusing_calls(bool(broken)):
            result = call_to(caller, batch, "echo", 5, barred=True)
        return caller.response([201]) if isinstance(result, Failure) else result

    def serve(caller, batch, request):
        if caller.spec.name == "caller":
            return help_out(caller, batch, request)
        if broken:
            mate = Request({"x": models.tensor_of([0])})
            caller.instance.call_soon(caller.instance.submit, "caller", mate, CallbackReply(lambda _: None), Scope())
        result = call_to(caller, batch, "caller", 5)
        if isinstance(result, Failure) or models.values_in(result.outputs["y"]) == [201]:
            return caller.response([201])
        return call_to(caller, batch, "history", 5, sequence_id="log")

    assert answer_of_a_second_run(serve, lambda: broken.append(True)) == ["UNKNOWN unknown", [0, 5]]
