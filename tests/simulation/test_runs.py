"""Histories in which one run of a calling model could add to what another run of the same request has done."""

import contextlib
from unittest import mock

import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Request
from tests.simulation import models, processes
from tests.simulation.models import Caller
from tests.simulation.scripted import scripted
from tests.simulation.test_histories import TO_LOG, refusing
from tests.simulation.test_revisions import CONFIGS, ensemble, release, serving, side_by_side

with_and_without_a_key = pytest.mark.parametrize("key", [0, "k"])


def to_log(caller, batch, value, **fields):
    return caller.call(batch, Request({"x": models.tensor_of([value])}, sequence_id="log", **fields))


def log_of(s):
    return s.say("history", 99, sequence_id="log", router=1)[:-1]


def running(s, model="caller"):
    (instance,) = (p for p in s.world.living(model) if p.service._stage.running)
    return instance


def isolate(s, process, seconds):
    clock = s.world.clock
    clock.cut_until |= {frozenset((process, other)): clock.now + seconds for other in clock.processes.values()}


@contextlib.contextmanager
def refusing_calls(*verdicts):
    """Refuses a model's first calls, or lets them through, as each verdict says."""
    submit, verdicts = processes.Member.submit, list(verdicts)

    def refuse_or_submit(member, model, request, reply, scope):
        if verdicts and verdicts.pop(0):
            reply.send(Failure(Code.UNAVAILABLE, "the queue is full"))
        else:
            submit(member, model, request, reply, scope)

    with mock.patch.object(processes.Member, "submit", refuse_or_submit):
        yield


def start_on_demand(caller, batch, request):
    result = to_log(caller, batch, 5)
    if isinstance(result, Failure) and "must specify the START" in result.message:
        result = to_log(caller, batch, 5, start=True)
    return result


@pytest.mark.parametrize("model", ["caller", "m"])
@pytest.mark.parametrize("is_cut_off", [False, True])
def test_what_waits_in_a_stalled_router_does_not_run_after_its_repeat(model, is_cut_off):
    with serving("caller", m=ensemble("caller").replace("max_inflight_requests: 2", "")) as s:
        s.say("history", 0, start=True, sequence_id="log")
        for value in range(6):
            s.send(model, 0, "a", start=True, sequence_id=value + 1, **TO_LOG)
        s.wait(3)
        s.delays["caller"] = [0.5, 0.5]
        for router, wait_s in enumerate([0.3, 80]):
            for value in range(1, 7):
                s.send(model, value, "b", sequence_id=value, router=router, **TO_LOG)
            s.wait(wait_s)
            if not router:
                s.routers[0].paused_until = 0 if is_cut_off else s.world.clock.now + 75
                isolate(s, s.routers[0], 75 * is_cut_off)
                s.wait(4)
        assert sorted(filter(None, log_of(s))) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("position", range(3))
def test_a_member_does_not_step_once_its_ensemble_has_said_no(position):
    with serving("caller", m=side_by_side("caller", "echo")) as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["caller"] = [0.5, 0.5]
        values = [11, 12]
        values.insert(position, models.REJECTED)
        sent = [s.send("m", value, value, sequence_id=0, **TO_LOG) for value in values]
        s.wait(6)
        assert sent[position].answer == "INTERNAL no" and sorted(log_of(s)) == [0, 11, 12]


@with_and_without_a_key
@pytest.mark.parametrize("model", ["caller", "stateful_caller"])
def test_a_model_that_starts_its_sequence_on_demand_does_not_step_twice_through_a_kill(model, key):
    with mock.patch.object(models.Caller, "serve", start_on_demand), serving(model) as s:
        s.delays[model] = [0.01, 1]
        sent = s.send(model, 5, key, start=True)
        s.wait(0.7)
        s.kill(running(s) if model == "caller" else s.owner(model))
        s.wait(10)
        assert [sent.answer, log_of(s)] == ["UNKNOWN unknown", [5]]


@pytest.mark.parametrize(("values", "expected"), [([1, 2], [0, 2]), ([1, 2, 1], [0, 2, 1]), ([1, 1, 2], [0, 1, 2])])
def test_a_refused_call_that_a_run_has_gone_past_is_not_made_by_the_next_run(values, expected):
    def go_on_regardless(caller, batch, request):
        return [to_log(caller, batch, value) for value in values][-1]

    with mock.patch.object(models.Caller, "serve", go_on_regardless), refusing_calls(True), serving("caller") as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["caller"] = [0.01, 1]
        s.send("caller", 5, "k")
        s.wait(0.7)
        s.kill(running(s))
        s.wait(10)
        assert log_of(s) == expected


@with_and_without_a_key
@pytest.mark.parametrize(("refusals", "answer"), [([True, True], [0, 5]), ([False, True, True], "UNKNOWN unknown")])
def test_a_call_that_is_sent_again_at_once_is_applied_once_across_a_kill(refusals, answer, key):
    def insist(caller, batch, request):
        results = (to_log(caller, batch, 5) for _ in range(3))
        return next(result for result in results if not isinstance(result, Failure))

    with mock.patch.object(models.Caller, "serve", insist), refusing_calls(*refusals), serving("caller") as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["caller"] = [0.01, 1]
        sent = s.send("caller", 5, key)
        s.wait(0.7)
        s.kill(running(s))
        s.wait(10)
        assert [sent.answer, log_of(s)] == [answer, [0, 5]]


@with_and_without_a_key
def test_the_open_call_of_an_instance_that_was_cut_off_does_not_land_after_its_key_has_expired(key):
    with (
        mock.patch.dict(models.CALLERS, caller="m"),
        mock.patch.object(models.Caller, "serve", lambda caller, batch, request: to_log(caller, batch, 5)),
        serving("caller", m=ensemble("echo", "history")) as s,
    ):
        s.say("history", 0, start=True, sequence_id="log")
        s.delays |= {"caller": [0.5], "echo": [1]}
        sent = s.send("caller", 5, key, sequence_id=0)
        s.wait(1)
        isolate(s, running(s), 75)
        s.wait(90)
        assert sent.answer == log_of(s) == [0, 5]


@with_and_without_a_key
@pytest.mark.parametrize("model", ["caller", "stateful_caller"])
def test_a_call_may_take_longer_than_the_retry_window_to_reach_its_sequence(model, key):
    with (
        mock.patch.dict(models.CALLERS, {model: "m"}),
        mock.patch.object(models.Caller, "serve", lambda caller, batch, request: to_log(caller, batch, 5)),
        serving(model, m=ensemble("echo", "history")) as s,
    ):
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["echo"] = [100]
        assert s.say(model, 5, key, start=True, wait_s=105) == log_of(s) == [0, 5]


def call_to(caller, batch, target, value, **fields):
    models.CALLERS[caller.spec.name] = target
    return caller.call(batch, Request({"x": models.tensor_of([value])}, **fields))


def start_through_an_ensemble(caller, batch, request):
    if isinstance(result := call_to(caller, batch, "history", 5, sequence_id="new"), Failure):
        result = call_to(caller, batch, "m", 5, sequence_id="new", start=True)
    return result


def go_on_without_an_id(caller, batch, request, serve=models.Caller.serve):
    if caller.spec.name == "caller":
        return serve(caller, batch, request)
    return [call_to(caller, batch, "caller", value, **TO_LOG) for value in (1, 2)][-1]


def go_on_past_a_model_that_hides_a_refusal(caller, batch, request):
    if caller.spec.name == "caller":
        to_log(caller, batch, 1)
        return caller.response([0])
    call_to(caller, batch, "caller", 1)
    return call_to(caller, batch, "history", 2, sequence_id="log")


def resend_in_rounds(caller, batch, request):
    todo = [1, 2, 3]
    for _ in range(2):
        results = {value: call_to(caller, batch, "history", value, sequence_id=value, start=True) for value in todo}
        todo = [value for value in todo if isinstance(results[value], Failure)]
    return call_to(caller, batch, "history", 4, sequence_id=3)


@with_and_without_a_key
@pytest.mark.parametrize(
    ("serve", "refusals", "sequence", "expected"),
    [
        (start_through_an_ensemble, [], "new", [5]),
        (go_on_without_an_id, [True], "log", [0, 2]),
        (go_on_past_a_model_that_hides_a_refusal, [False, True], "log", [0, 2]),
        (resend_in_rounds, [True] * 3, 3, [3, 4]),
    ],
)
def test_a_request_that_has_gone_on_after_a_failed_call_adds_nothing_when_it_runs_again(
    serve, refusals, sequence, expected, key
):
    with (
        mock.patch.dict(models.CALLERS),
        mock.patch.object(models.Caller, "serve", serve),
        refusing_calls(*refusals),
        serving("outer", "caller", m=ensemble("echo", "history")) as s,
    ):
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["outer"] = [0.01, 30]
        sent = s.send("outer", 5, key, sequence_id=0)
        s.wait(2)
        s.kill(running(s, "outer"))
        s.wait(15)
        assert [sent.answer, s.say("history", 99, sequence_id=sequence)[:-1]] == ["UNKNOWN unknown", expected]


@with_and_without_a_key
@pytest.mark.parametrize("model", ["caller", "stateful_caller"])
def test_a_second_run_does_not_go_past_a_call_that_the_first_may_yet_make(model, key):
    with (
        mock.patch.dict(models.CALLERS, {model: "m"}),
        mock.patch.object(models.Caller, "serve", start_on_demand),
        serving(model, m=ensemble("echo", "history")) as s,
    ):
        s.delays["echo"] = [0.5]
        sent = s.send(model, 5, key, start=True)
        s.wait(0.4)
        (running(s) if model == "caller" else s.owner(model)).paused_until = s.world.clock.now + 8
        s.wait(20)
        assert [sent.answer, s.say("history", 9, sequence_id="log")] == ["UNKNOWN unknown", "INVALID_ARGUMENT no"]


def test_a_late_first_run_does_not_step_under_the_keys_of_a_later_release():
    with (
        mock.patch.dict(models.CALLERS, caller="m"),
        mock.patch.object(models.Caller, "serve", lambda caller, batch, request: to_log(caller, batch, 5)),
        serving("caller", m=ensemble("history")) as s,
    ):
        s.say("m", 0, start=True, sequence_id="log")
        s.delays["caller"] = [0.4] * 4 + [0.01] * 4
        for name in range(1, 5):  # Each instance then trusts its router for a while.
            s.send("caller", 0, sequence_id=name)
            s.wait(0.15)
        s.wait(3)
        s.delays["caller"] = [8]
        s.send("caller", 5, sequence_id=0)
        s.wait(0.5)
        s.world.clock.cut_until[frozenset((running(s), s.routers[0]))] = s.world.clock.now + 12
        s.wait(4.5)
        release(s, ensemble("echo", "history"))
        s.wait(15)
        assert log_of(s) == [0] + [5] * 5


@with_and_without_a_key
def test_the_late_result_of_a_shared_batch_does_not_deny_a_later_runs_step(key):
    def serve(caller, batch, request):
        if models.values_in(request.inputs["x"]) == [0]:
            return caller.response([0])
        if isinstance(result := call_to(caller, batch, "echo", 5, timeout_us=1_000_000), Failure):
            return result
        result = call_to(caller, batch, "history", 5, sequence_id="log")
        caller.instance.thread.sleep(0 if isinstance(result, Failure) else 3)
        return result

    with mock.patch.dict(models.CALLERS), mock.patch.object(models.Caller, "serve", serve), serving("caller") as s:
        s.say("history", 0, start=True, sequence_id="log")
        sent = s.send("caller", 5, key, sequence_id=0)
        s.send("caller", 0, key and "j", sequence_id=0)
        s.wait(0.06)
        running(s).paused_until = s.world.clock.now + 5
        s.wait(15)
        assert sent.answer == log_of(s) == [0, 5]


@with_and_without_a_key
def test_a_call_that_is_sent_again_after_an_unknown_outcome_is_applied_once(key):
    def insist(caller, batch, request):
        with refusing("echo"):
            assert to_log(caller, batch, 5).code is Code.INTERNAL
        return to_log(caller, batch, 5)

    with (
        mock.patch.dict(models.CALLERS, caller="m"),
        mock.patch.object(models.Caller, "serve", insist),
        serving(
            "caller", first=CONFIGS["history"], slow=ensemble("echo", "history"), m=side_by_side("first", "slow")
        ) as s,
    ):
        for model in ("first", "history"):
            s.say(model, 0, start=True, sequence_id="log")
        assert s.say("caller", 5, key) == log_of(s) == [0, 5]
        assert s.say("first", 9, sequence_id="log") == [0, 5, 9]


@with_and_without_a_key
def test_a_second_run_does_not_answer_without_a_step_that_the_first_may_yet_take(key):
    def ignore_failure(caller, batch, request):
        to_log(caller, batch, 5)
        return caller.response([0])

    with (
        mock.patch.object(models.Caller, "serve", ignore_failure),
        serving("caller") as s,
    ):
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["caller"] = [0.01, 1]
        sent = s.send("caller", 5, key)
        s.wait(0.7)
        s.kill(running(s))
        with refusing_calls(*[True] * 3):
            s.wait(10)
        assert sent.answer == "UNKNOWN unknown"


def test_an_ensemble_that_has_gone_past_a_hidden_refusal_keeps_its_caller_to_one_run():
    def serve(caller, batch, request):
        if caller.spec.name == "outer":
            return call_to(caller, batch, "m", 2, sequence_id="log")
        call_to(caller, batch, "history", 1, sequence_id="log")
        return caller.response([2])

    with (
        mock.patch.dict(models.CALLERS),
        mock.patch.object(models.Caller, "serve", serve),
        refusing_calls(False, True),
        serving("outer", "caller", m=ensemble("caller", "history")) as s,
    ):
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["outer"] = [0.01, 30]
        sent = s.send("outer", 5, sequence_id=0)
        s.wait(2)
        s.kill(running(s, "outer"))
        s.wait(15)
        assert [sent.answer, log_of(s)] == ["UNKNOWN unknown", [0, 2]]


def test_a_paused_router_does_not_keep_a_calling_instance_from_the_others():
    with serving("caller") as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["caller"] = [0.5] * 2
        for name in (1, 2):
            s.send("caller", name, sequence_id=0, **TO_LOG)
            s.wait(0.1)
        s.routers[0].paused_until = s.world.clock.now + 100
        assert s.say("caller", 3, sequence_id=0, router=1, wait_s=25, **TO_LOG) == [0, 3]


@pytest.mark.parametrize("slow_s", [0.5, 3])
def test_a_paused_routers_failure_is_not_stored_over_a_run_that_has_stepped(slow_s):
    serve, is_broken = Caller.serve, [True]

    def flaky(caller, batch, request):
        return Failure(Code.INTERNAL, "not now") if is_broken else serve(caller, batch, request)

    with mock.patch.object(Caller, "serve", flaky), scripted("caller") as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.delays["caller"] = [0.01, 0.01, 0.3, 0.01, 0.01, slow_s]
        s.send("caller", 3, "k", sequence_id=0, **TO_LOG)
        s.wait(0.25)
        s.routers[0].paused_until = s.world.clock.now + 4.4
        s.wait(4)
        is_broken.clear()
        assert s.say("caller", 3, "k", router=1, sequence_id=0, wait_s=6, **TO_LOG) == [1, 3]


def test_a_numbered_step_whose_note_was_refused_notes_its_attempt_before_it_runs():
    with scripted("caller") as s:
        clock, log = s.world.clock, s.world.store.log
        s.say("history", 1, start=True, sequence_id="log")
        s.say("caller", 2, start=True, number=1, router=1, **TO_LOG)
        s.send("caller", 3, number=2, timeout_us=50_000, **TO_LOG)
        s.wait(0.02)
        s.routers[0].paused_until = clock.now + 5
        s.wait(4.9)
        s.delays["caller"], before = [0.01, 3], len(log)
        s.send("caller", 3, number=2, router=1, **TO_LOG)
        while not any(getattr(op, "key", b"") == b"s" for _, batch, _ in log[before:] for op in batch.operations):
            clock.step()
        s.routers[1].paused_until = clock.now + 0.3
        s.wait(1.5)
        s.kill(s.routers[1])
        s.wait(70)
        assert s.say("caller", 3, number=2, wait_s=5, **TO_LOG) == "UNKNOWN unknown"
        assert s.say("history", 9, sequence_id="log") == [1, 2, 3, 9]
