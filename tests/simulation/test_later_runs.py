"""Histories in which one run of a calling model fails or takes another path, and another has stepped or still can."""

from unittest import mock

import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure
from shoal_cluster.sequences.tether import Tether
from tests.simulation import models
from tests.simulation.test_hidden_refusals import calling, with_a_key_or_a_number
from tests.simulation.test_histories import TO_LOG
from tests.simulation.test_revisions import CONFIGS, ensemble, serving
from tests.simulation.test_runs import call_to, log_of, refusing_calls, running, with_and_without_a_key


def value_of(request):
    return models.values_in(request.inputs["x"])[0]


def cut_from_the_journal(s, process, seconds):
    s.world.clock.cut_until[frozenset((process, *s.world.living("journal")))] = s.world.clock.now + seconds


def step_as_a_fallback(caller, batch, request):
    if value_of(request) == 5 and isinstance(call_to(caller, batch, "echo", 5, barred=True), Failure):
        return call_to(caller, batch, "history", 5, sequence_id="log")
    return caller.response([1])


@pytest.mark.parametrize("identity", [lambda n: {"key": f"k{n}"}, lambda n: {"number": n}, lambda n: {}])
@pytest.mark.parametrize("fails_by_itself", [False, True])
def test_a_steps_second_run_that_fails_is_not_committed_while_the_first_can_still_call(identity, fails_by_itself):
    broken = []

    def serve(caller, batch, request):
        if broken and fails_by_itself:
            return Failure(Code.INTERNAL, "out of memory")
        with refusing_calls(bool(broken)):
            result = call_to(caller, batch, "echo", 5, barred=True)
        return result if broken else call_to(caller, batch, "m", value_of(request), sequence_id="log")

    with calling(serve, "stateful_caller", m=models._ensemble("echo", "history")) as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.say("stateful_caller", 1, start=True, **identity(1))
        s.delays["echo"] = [0.01, 0.5]
        sent = s.send("stateful_caller", 2, **identity(2))
        s.wait(0.5)
        s.owner("stateful_caller").paused_until = s.world.clock.now + 9
        broken.append(True)
        s.wait(6)
        assert sent.answer == "UNKNOWN unknown"


def between_two_steps(*runs):
    """Each run of the value 2 pauses between its steps for the given time, and may then fail."""
    runs = list(runs)

    def serve(caller, batch, request):
        value = value_of(request)
        pause_s, fails = runs.pop(0) if value == 2 else (0, False)
        call_to(caller, batch, "history", value, sequence_id="other")
        caller.instance.thread.sleep(pause_s)
        if fails:
            return Failure(Code.INTERNAL, "out of memory")
        return call_to(caller, batch, "history", value, sequence_id="log")

    return calling(serve, "caller")


def wake_the_first_run_behind_a_second(s, model, identity):
    s.routers[0].paused_until = s.world.clock.now + 4.6
    s.send(model, 2, router=1, **identity(2))
    s.wait(4.4)
    s.routers[1].paused_until = s.world.clock.now + 25
    s.wait(1)


def begin(s, identity):
    for name in ("log", "other"):
        s.say("history", 0, start=True, sequence_id=name)
    s.say("caller", 1, start=True, **identity(1))
    sent = s.send("caller", 2, **identity(2))
    s.wait(0.8)
    return sent


@with_a_key_or_a_number
def test_a_second_runs_error_does_not_stand_while_the_first_can_still_step(identity):
    with between_two_steps((9, False), (0, True), (0, True)) as s:
        begin(s, identity)
        s.routers[0].paused_until = s.world.clock.now + 20
        assert s.say("caller", 2, router=1, wait_s=12, **identity(2)) == "UNKNOWN unknown"


@with_a_key_or_a_number
def test_a_first_runs_error_does_not_stand_while_a_second_can_still_step(identity):
    with between_two_steps((1, True), (9, False)) as s:
        first = begin(s, identity)
        wake_the_first_run_behind_a_second(s, "caller", identity)
        assert first.answer == "UNKNOWN unknown"


@with_a_key_or_a_number
def test_the_error_of_an_only_run_stands(identity):
    with between_two_steps((0, True)) as s:
        assert begin(s, identity).answer == s.say("caller", 2, router=1, **identity(2)) == "INTERNAL yes"


@with_and_without_a_key
@pytest.mark.parametrize("model", ["caller", "stateful_caller"])
@pytest.mark.parametrize("after_s", [1, 70])
def test_a_second_run_that_needs_no_fallback_does_not_hide_that_the_first_has_stepped_in_one(after_s, model, key):
    with calling(step_as_a_fallback, model) as s, refusing_calls(True):
        s.say("history", 0, start=True, sequence_id="log")
        s.delays[model] = [0.01, after_s + 1]
        sent = s.send(model, 5, key, start=True)
        s.wait(after_s)
        s.kill(running(s) if model == "caller" else s.owner(model))
        s.wait(10)
        assert [sent.answer, log_of(s)] == ["UNKNOWN unknown", [0, 5]]


@with_a_key_or_a_number
def test_a_slow_run_does_not_take_back_a_lease_that_another_has_used(identity):
    with serving("caller") as s:
        fields = identity(2)
        s.say("history", 0, start=True, sequence_id="log")
        s.say("caller", 1, start=True, **identity(1), **TO_LOG)
        s.delays["caller"] = [70, 0.01, 2]
        first = s.send("caller", 5, **fields, **TO_LOG)
        s.wait(0.5)
        cut_from_the_journal(s, s.routers[0], 12)
        s.wait(3.5)
        s.send("caller", 5, router=1, **fields, **TO_LOG)
        s.wait(1.5)
        s.kill(s.routers[1])
        s.wait(12)
        first.cancel()
        s.say("caller", 5, wait_s=70, **fields, **TO_LOG)
        assert s.say("history", 6, sequence_id="log") == [0, 1, 5, 6]


def behind_a_sequence(*runs):
    """An ensemble whose second member pauses in each run of the value 2, and may then fail before it steps."""
    runs = list(runs)

    def serve(caller, batch, request):
        value = models.values_in(request.inputs["x"])[-2:][0]
        pause_s, fails = runs.pop(0) if value == 2 else (0, False)
        caller.instance.thread.sleep(pause_s)
        return (
            Failure(Code.NOT_FOUND, "not now") if fails else call_to(caller, batch, "history", value, sequence_id="log")
        )

    return calling(serve, "caller", first=CONFIGS["history"], m=ensemble("first", "caller"))


@with_a_key_or_a_number
def test_the_error_of_an_ensembles_second_run_does_not_stand_while_the_first_can_still_step(identity):
    with behind_a_sequence((10, False), (0, True), (0, True)) as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.say("m", 1, start=True, **identity(1))
        s.send("m", 2, **identity(2))
        s.wait(0.8)
        s.routers[0].paused_until = s.world.clock.now + 20
        assert s.say("m", 2, router=1, wait_s=6, **identity(2)) == "UNKNOWN unknown"


@with_a_key_or_a_number
def test_the_error_of_an_ensembles_first_run_does_not_stand_while_a_second_can_still_step(identity):
    with behind_a_sequence((1, True), (9, False)) as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.say("m", 1, start=True, router=1, **identity(1))
        first = s.send("m", 2, **identity(2))
        s.wait(0.8)
        wake_the_first_run_behind_a_second(s, "m", identity)
        assert first.answer == "UNKNOWN unknown"


@with_a_key_or_a_number
def test_an_ensembles_error_does_not_stand_if_a_second_run_begins_while_that_is_being_checked(identity):
    check = Tether.check

    def cut_and_check(tether, journal, then):
        if tether.model == "m" and tether.is_first_run:
            cut_from_the_journal(s, s.routers[0], 5)
        check(tether, journal, then)

    with behind_a_sequence((1, True), (9, False)) as s, mock.patch.object(Tether, "check", cut_and_check):
        s.say("history", 0, start=True, sequence_id="log")
        s.say("m", 1, start=True, router=1, **identity(1))
        first = s.send("m", 2, **identity(2))
        s.wait(4.8)
        s.send("m", 2, router=1, **identity(2))
        s.wait(3)
        assert first.answer == "UNKNOWN unknown"


@with_a_key_or_a_number
def test_an_attempt_that_has_stepped_and_then_lost_its_lease_does_not_deny_that(identity):
    with serving(slow=CONFIGS["echo"], m=ensemble("echo", "history", "slow")) as s:
        deployment = s.world.deployments[0]
        s.say("m", 1, start=True, **identity(1))
        s.delays["slow"] = [20]
        first = s.send("m", 2, **identity(2))
        s.wait(0.8)
        cut_from_the_journal(s, s.routers[0], 8)
        deployment.keep_only("echo", 9)
        deployment.publish()
        s.wait(4)
        s.say("m", 2, router=1, wait_s=25, **identity(2))
        assert [first.answer, s.say("history", 3)] == ["UNKNOWN unknown", [1, 2, 3]]


def test_a_second_run_that_waits_at_a_busy_instance_is_checked_too():
    with calling(step_as_a_fallback, "caller") as s, refusing_calls(True):
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["caller"] = [0.01, 2]
        s.send("caller", 5, "k", sequence_id=0)
        s.wait(1)
        s.kill(s.routers[0])
        s.wait(5)
        s.delays["caller"] = [1, 1]
        for pause_s in (0.2, 0.2, 0.01):
            s.send("caller", 7, sequence_id=0, router=1)
            s.wait(pause_s)
        assert s.say("caller", 5, "k", sequence_id=0, router=1, wait_s=5) == "UNKNOWN unknown"


@pytest.mark.parametrize("model", ["caller", "stateful_caller"])
def test_the_first_runs_mark_cannot_expire_while_a_second_run_asks_for_it(model):
    runs = []

    def serve(caller, batch, request):
        if len(runs) == 1:
            cut_from_the_journal(s, caller.instance, 24)
        runs.append(request)
        return step_as_a_fallback(caller, batch, request)

    with calling(serve, model) as s, refusing_calls(True):
        s.say("history", 0, start=True, sequence_id="log")
        s.delays[model] = [0.01, 50]
        sent = s.send(model, 5, start=True)
        s.wait(40)
        s.kill(running(s) if model == "caller" else s.owner(model))
        s.wait(40)
        assert sent.answer == "UNKNOWN unknown"


@pytest.mark.parametrize("helper", ["echo", "caller"])
@pytest.mark.parametrize(("is_in_replay", "answer"), [(False, "INVALID_ARGUMENT no"), (True, [1, 2, 3])])
def test_a_refused_call_does_not_change_a_replayed_state(is_in_replay, answer, helper):
    def keep_what_is_approved(caller, batch, request):
        if caller.spec.name == "caller":
            return call_to(caller, batch, "echo", 5, barred=True)
        kept = caller.memory[request.sequence_id] = [] if request.start else caller.memory[request.sequence_id]
        if request.end:
            return caller.response(kept)
        if not isinstance(call_to(caller, batch, helper, 5, barred=True), Failure):
            kept += [value_of(request), 0]
        return caller.response([0])

    second_step_refused = [False, True] if helper == "echo" else [False] * 3 + [True] * 2  # A peer tries too.
    with calling(keep_what_is_approved, "caller", "stateful_caller", world={"has_snapshots": False}) as s:
        with refusing_calls(*([] if is_in_replay else second_step_refused)):
            for number in (1, 2, 3):
                s.say("stateful_caller", number, start=number == 1, number=number)
        with refusing_calls(*(second_step_refused if is_in_replay else [])):
            s.kill(s.owner("stateful_caller"))
            assert s.say("stateful_caller", 4, end=True, number=4, wait_s=10) == answer


def test_an_attempt_that_has_lost_its_lease_does_not_begin_anew_once_the_key_has_expired():
    with serving("caller", slow=CONFIGS["echo"], m=ensemble("caller", "slow")) as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["slow"] = [80]
        first = s.send("m", 5, "k", sequence_id=0, **TO_LOG)
        s.wait(0.8)
        s.routers[0].paused_until = s.world.clock.now + 62
        s.send("slow", 7, sequence_id=0, router=1)  # It finds the busy instance, so the repeat takes the other.
        s.wait(4)
        assert s.say("m", 5, "k", sequence_id=0, router=1, wait_s=5, **TO_LOG) == [0, 5]
        (keyed,) = s.routers[0].gateway.journaled["m"]._held
        while keyed._running:
            s.world.clock.step()
        cut_from_the_journal(s, s.routers[0], 6)
        s.wait(30)
        assert [first.answer, log_of(s)] == ["UNKNOWN unknown", [0, 5]]


def test_a_step_that_a_refused_call_has_failed_is_not_replayed():
    def keep_each_if_approved(caller, batch, request):
        kept = caller.memory[request.sequence_id] = [] if request.start else caller.memory[request.sequence_id]
        for item in [10, 20] if value_of(request) == 2 else []:
            if isinstance(result := call_to(caller, batch, "echo", 5, barred=True), Failure):
                return result
            kept += [item, 0]
        return caller.response(kept)

    with calling(keep_each_if_approved, "stateful_caller", world={"has_snapshots": False}) as s:
        s.say("stateful_caller", 1, start=True)
        with refusing_calls(False, True, True):
            assert s.say("stateful_caller", 2) == "INTERNAL yes"
            s.kill(s.owner("stateful_caller"))
            assert s.say("stateful_caller", 3, wait_s=10) == "INVALID_ARGUMENT no"


def test_a_repeat_that_waited_for_an_attempt_which_never_ran_is_a_first_run():
    def serve(caller, batch, request):
        if value_of(request) == 1:
            caller.instance.thread.sleep(1)
            return caller.response([1])
        call_to(caller, batch, "history", 2, sequence_id="log")
        return Failure(Code.INTERNAL, "it fails after its step")

    with calling(serve, "caller") as s:
        s.say("history", 0, start=True, sequence_id="log")
        for _ in range(8):
            s.send("caller", 1, sequence_id=0)
        s.wait(0.1)
        first = s.send("caller", 2, "key", sequence_id=0, timeout_us=200_000)
        s.wait(0.1)
        repeat = s.send("caller", 2, "key", sequence_id=0, router=1)
        s.wait(12)
        assert (first.answer, repeat.answer) == ("UNAVAILABLE no", "INTERNAL yes")
        assert log_of(s) == [0, 2]
