"""Histories in which one attempt at a step could hide what another has done."""

import contextlib
import itertools
from unittest import mock

import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Request
from shoal_cluster.sequences import ways
from shoal_cluster.sequences.answers import scope_of
from shoal_cluster.sequences.journal import Batch, Census, Keep
from tests.simulation import models, processes
from tests.simulation.scripted import scripted
from tests.simulation.test_histories import TO_LOG, refusing
from tests.simulation.test_late_and_forked import OVERLAPPING
from tests.simulation.test_revisions import CONFIGS, ensemble, release, serving, side_by_side


@contextlib.contextmanager
def calling_two():
    """Gives a script in which the caller steps two sequences, and the set of those that refuse it."""
    full, submit = {"second"}, processes.Member.submit

    def submit_unless_full(member, model, request, reply, scope):
        if request.sequence_id in full:
            reply.send(Failure(Code.UNAVAILABLE, "the queue is full"))
        else:
            submit(member, model, request, reply, scope)

    def serve(caller, batch, request):
        result = caller.response([0])
        for name in ("first", "second") if request.sequence_id == "s" else ():
            if isinstance(result := caller.call(batch, Request(request.inputs, sequence_id=name)), Failure):
                break
        return result

    with (
        mock.patch.object(models.Caller, "serve", serve),
        mock.patch.object(processes.Member, "submit", submit_unless_full),
        scripted("stateful_caller") as s,
    ):
        for name in ("first", "second"):
            s.say("history", 1, start=True, sequence_id=name)
        yield s, full


@contextlib.contextmanager
def standing_still(s, model):
    """Stops a model's clock in the journal, as while it loads."""
    others = [name for name in s.world.store.engine.models() if name != f"shared/{model}"]
    with mock.patch.object(s.world.store.engine, "models", lambda: others):
        yield


def evict_replies(s, model):
    s.world.store.engine.execute(
        Batch(f"shared/{model}", 1, 60_000, 2048, [Keep(b"x", b"c", b"f", "h", bytes(500), 0)])
    )


@pytest.mark.parametrize("step", [{"key": "a"}, {"number": 1}])
def test_a_start_that_was_applied_in_part_is_doubted_after_a_wait_for_a_slot(step):
    with calling_two() as (s, full):
        assert s.say("stateful_caller", 5, start=True, **step) == "UNKNOWN unknown"
        full.clear()
        for number in range(1, 17):
            s.say("stateful_caller", 7, start=True, sequence_id=number, wait_s=1)
        repeat = s.send("stateful_caller", 5, start=True, **step)
        s.wait(50)
        s.say("stateful_caller", 7, end=True, sequence_id=1)
        assert repeat.answer == "UNKNOWN unknown" and s.say("history", 9, sequence_id="first") == [1, 5, 9]


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_start_that_was_applied_in_part_is_doubted_after_its_row_has_ended(is_slow):
    with calling_two() as (s, full):
        assert s.say("stateful_caller", 5, start=True, number=1, wait_s=40 if is_slow else 2) == "UNKNOWN unknown"
        if is_slow:
            s.delays["stateful_caller"] = [25]
        else:
            full.add("first")
            s.say("stateful_caller", 5, start=True, number=1)
        full.clear()
        s.say("stateful_caller", 5, start=True, number=1, wait_s=30)
        assert s.say("history", 9, sequence_id="first") == [1, 5, 9]


def test_a_start_that_was_cut_short_makes_the_same_call_after_an_unload():
    with scripted("stateful_caller") as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.delays["stateful_caller"] = [0.01, 1]
        s.send("stateful_caller", 5, start=True, number=1, **TO_LOG)
        s.wait(0.5)
        s.kill(s.routers[0], s.owner("stateful_caller"))
        s.world.store.execute(Batch("shared/stateful_caller", 1, 60_000, 2**28, [Census("a")]))
        s.wait(5)
        assert s.say("stateful_caller", 5, start=True, number=1, router=1, wait_s=5, **TO_LOG) == [1, 5]


def test_a_step_in_a_paused_router_does_not_enter_the_next_sequence():
    with serving(brief=CONFIGS["history"].replace("{idle_s}", "1"), m=ensemble("echo", "brief")) as s:
        s.say("m", 1, "a", start=True, number=1, router=1, wait_s=0.3)
        s.delays["echo"] = [0.5]
        s.send("m", 2, "b", number=2)
        s.wait(0.2)
        s.routers[0].paused_until = s.world.clock.now + 8
        s.wait(7.6)
        assert s.say("m", 9, "c", start=True, number=1, router=1, wait_s=0.8) == [9]
        assert s.say("m", 8, "d", number=2, router=1, wait_s=0.5) == [9, 8]


def test_an_attempt_whose_lease_has_lapsed_does_not_delete_the_key_of_a_later_one():
    with scripted("caller") as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.send("caller", 3, "k", timeout_us=50_000, sequence_id=0, **TO_LOG)
        s.wait(0.02)
        s.routers[0].paused_until = s.world.clock.now + 10
        s.wait(4)
        s.delays["caller"] = [0.01, 1]
        s.send("caller", 3, "k", router=1, sequence_id=0, **TO_LOG)
        s.wait(0.7)
        s.kill(s.routers[1])
        s.wait(38)
        s.delays["caller"] = [25]
        assert s.say("caller", 3, "k", wait_s=30, sequence_id=0, **TO_LOG) == "UNKNOWN unknown"
        assert s.say("history", 4, sequence_id="log") == [1, 3, 4]


def test_an_inner_ensemble_whose_reply_was_evicted_does_not_run_again_with_other_steps():
    with serving("python_echo", m=ensemble("history"), top=ensemble("m", "python_echo")) as s:
        s.say("top", 1, "a", start=True)
        with refusing("python_echo"):
            assert s.say("top", 2, "b") == "UNKNOWN unknown"
        evict_replies(s, "m")
        release(s, ensemble("echo", "history"))
        assert s.say("top", 2, "b") == "UNKNOWN unknown" and s.say("history", 3) == [1, 2, 3]


@pytest.mark.parametrize("router", [0, 1])
def test_a_repeat_whose_key_expires_while_it_waits_for_a_pipeline_is_not_applied_again(router):
    with scripted("caller") as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.say("caller", 2, "b", wait_s=49, **TO_LOG)
        s.delays["caller"] = [15]
        s.send("caller", 3, "c", **TO_LOG)
        s.wait(1)
        assert s.say("caller", 2, "b", router=router, wait_s=20, **TO_LOG) == "UNKNOWN unknown"
        assert s.say("history", 4, sequence_id="log") == [1, 2, 3, 4]


def test_a_repeated_start_whose_key_expires_while_it_waits_does_not_replace_the_next_sequence():
    with scripted() as s:
        s.say("history", 1, "a", start=True, end=True, wait_s=49)
        s.delays["history"] = [15]
        s.send("history", 2, "b", start=True)
        s.wait(1)
        assert s.say("history", 1, "a", start=True, end=True, wait_s=20) == "UNKNOWN unknown"
        assert s.say("history", 3, "c") == [2, 3]


@pytest.mark.parametrize(
    ("model", "step"), [("caller", {"key": "b"}), ("caller", {"number": 2}), ("stateful_caller", {"key": "b"})]
)
def test_a_call_grows_old_while_its_callers_own_clock_stands_still(model, step):
    with scripted(model) as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.say(model, 2, "a", start=True, number=step.get("number") and 1, **TO_LOG)
        s.delays[model] = [0.01, 1]
        s.send(model, 3, **step, **TO_LOG)
        s.wait(0.7)
        s.kill(s.routers[0], *s.world.living(model))
        s.wait(0.01)
        with standing_still(s, model):
            s.wait(100)
        assert s.say(model, 3, router=1, wait_s=5, **step, **TO_LOG) == "UNKNOWN unknown"
        assert s.say("history", 4, sequence_id="log", router=1) == [1, 2, 3, 4]


@pytest.mark.parametrize("start", [False, True])
def test_another_clients_step_does_not_hide_that_a_step_has_called(start):
    with scripted("stateful_caller") as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.say("stateful_caller", 2, "a", start=True, **TO_LOG)
        s.delays["stateful_caller"] = [0.01, 1]
        s.send("stateful_caller", 3, "b", **TO_LOG)
        s.wait(0.7)
        s.kill(s.routers[0], s.owner("stateful_caller"))
        s.wait(5)
        assert s.say("stateful_caller", 4, "c", start=start, router=1, wait_s=45, **TO_LOG) == [1, 2, 3, 4]
        s.delays["stateful_caller"] = [20]
        evict_replies(s, "stateful_caller")
        assert s.say("stateful_caller", 3, "b", router=1, wait_s=25, **TO_LOG) == "UNKNOWN unknown"
        assert s.say("stateful_caller", 5, "d", router=1, wait_s=25, **TO_LOG) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("start_key", ["a", 0])
@pytest.mark.parametrize(("ends", "end_key"), [(True, "c"), (True, 0), (False, "c")])
def test_a_new_sequence_may_reuse_keys_that_a_members_open_sequence_still_has(start_key, ends, end_key):
    same_id = {"parameters": {"sequence_id": "s"}}
    with scripted("caller") as s:
        s.say("history", 0, start=True)
        for turn in range(3):
            s.say("caller", 1, start_key and (start_key if ends else f"start {turn}"), start=True, **same_id)
            s.say("caller", 2, "b", **same_id)
            assert s.say("caller", 3, end_key, end=ends, wait_s=70, **same_id) == [0] + [1, 2, 3] * (turn + 1)


def test_a_step_that_was_cut_short_does_not_enter_a_pipelines_next_sequence():
    with scripted("caller") as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.say("caller", 2, "a", start=True, **TO_LOG)
        s.delays["caller"] = [0.01, 1]
        s.send("caller", 3, "b", **TO_LOG)
        s.wait(0.7)
        s.kill(s.routers[0])
        assert s.say("caller", 4, "c", start=True, router=1, wait_s=6, **TO_LOG) == [1, 2, 3, 4]
        assert s.say("caller", 3, "b", router=1, **TO_LOG) == "UNKNOWN unknown"


def test_a_repeat_that_waits_at_the_instance_behind_a_start_gets_its_first_answer():
    with scripted() as s:
        s.say("history", 1, "a", start=True)
        s.say("history", 2, "b", wait_s=49)
        s.delays["history"] = [15]
        s.send("history", 3, "c", start=True, router=1)
        s.wait(1)
        assert s.say("history", 2, "b", wait_s=20) == [1, 2]
        assert s.say("history", 4, "d") == [3, 4]


@pytest.mark.parametrize(("model", "step"), [("caller", {"sequence_id": 0}), ("stateful_caller", {"end": True})])
def test_a_key_that_is_free_again_is_so_for_a_member_whose_clock_has_stood_still(model, step):
    with scripted(model) as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.say(model, 2, "a", start=True, **step, **TO_LOG)
        with standing_still(s, "history"):
            s.wait(100)
        assert s.say(model, 2, "a", start=True, **step, **TO_LOG) == [1, 2, 2]


def test_a_call_that_differs_in_its_next_run_still_knows_what_the_first_has_called():
    runs = itertools.count()

    def serve(caller, batch, request):
        is_outer = caller.spec.name == "outer"
        fields = {"sequence_id": "m", "parameters": {"run": next(runs)}} if is_outer else {"sequence_id": "log"}
        return caller.call(batch, Request(request.inputs, **fields))

    with (
        mock.patch.object(models.Caller, "serve", serve),
        mock.patch.dict(models.CALLERS, outer="stateful_caller"),
        scripted("stateful_caller", "outer") as s,
    ):
        s.say("history", 1, start=True, sequence_id="log")
        s.say("stateful_caller", 2, "a", start=True, sequence_id="m")
        s.delays["stateful_caller"] = [0.01, 1]
        s.send("outer", 3, "b", sequence_id=0)
        s.wait(0.7)
        s.kill(s.routers[0], s.owner("stateful_caller"), *s.world.living("outer"))
        s.wait(38)
        s.delays["stateful_caller"] = [25]
        s.say("outer", 3, "b", sequence_id=0, router=1, wait_s=35)
        assert s.say("history", 4, sequence_id="log", router=1) == [1, 2, 3, 4]


def test_the_key_of_a_pipelines_only_keyed_step_is_free_for_the_next_sequence_although_it_was_cut_short():
    same_id = {"parameters": {"sequence_id": "s"}}
    with scripted("caller") as s:
        s.say("history", 0, start=True)
        s.say("caller", 1, start=True, **same_id)
        s.delays["caller"] = [0.01, 1]
        s.send("caller", 2, "b", **same_id)
        s.wait(0.7)
        s.kill(s.routers[0])
        s.wait(80)
        s.say("caller", 1, start=True, router=1, **same_id)
        assert s.say("caller", 2, "b", router=1, **same_id) == [0, 1, 2, 1, 2]


@pytest.mark.parametrize("router", [0, 1])
@pytest.mark.parametrize("model", ["history", "ensemble"])
def test_a_repeat_that_waits_from_before_its_first_attempt_until_after_the_window_is_not_applied(model, router):
    with scripted("ensemble") as s:
        s.say(model, 1, "a", start=True)
        s.delays["history"] = [3] + [1] * 70
        s.send(model, 2, "b", router=router)
        s.wait(0.2)
        for number in range(1, 71):
            s.send(model, 3, number)
            s.wait(0.01)
        assert s.say(model, 2, "b", wait_s=100) == "UNKNOWN unknown"
        assert s.say("history", 4) == [1, 2, *[3] * 70, 4]


@pytest.mark.parametrize("key", [0, "b"])
def test_a_numbered_step_is_not_run_again_after_a_start_that_overtook_it_and_then_failed(key):
    with calling_two() as (s, full):
        full.clear()
        s.say("stateful_caller", 2, start=True, number=1)
        full.add("second")
        assert s.say("stateful_caller", 5, key, number=2) == "UNKNOWN unknown"
        full.add("first")
        assert s.say("stateful_caller", 6, start=True, number=1) == "INTERNAL no"
        full.clear()
        s.wait(65)
        assert s.say("stateful_caller", 5, key, number=2) == "UNKNOWN unknown"
        assert s.say("history", 9, sequence_id="first") == [1, 2, 5, 9]
        s.say("stateful_caller", 6, start=True, number=1)
        assert s.say("stateful_caller", 5, number=2) == [1, 2, 6, 5]


@pytest.mark.parametrize("router", [0, 1])
def test_a_numbered_start_that_is_repeated_in_time_is_no_new_one_after_a_wait(router):
    with scripted("caller") as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.say("caller", 2, start=True, number=1, wait_s=49, **TO_LOG)
        s.delays["caller"] = [15]
        s.send("caller", 3, number=2, **TO_LOG)
        s.wait(1)
        assert s.say("caller", 2, start=True, number=1, router=router, wait_s=25, **TO_LOG) == "ALREADY_EXISTS yes"
        assert s.say("caller", 4, number=3, **TO_LOG) == [1, 2, 3, 4]


def test_a_repeat_whose_key_expires_between_two_reads_of_the_journal_does_not_run_again():
    def cut(seconds):
        clock.cut_until[frozenset((s.routers[0], *s.world.living("journal")))] = clock.now + seconds

    with serving("caller") as s:
        clock, log = s.world.clock, s.world.store.log
        s.say("history", 1, start=True, sequence_id="log")
        s.say("caller", 2, "a", start=True, **TO_LOG)
        s.say("caller", 3, "b", end=True, router=1, wait_s=27, **TO_LOG)
        cut(20)
        repeat, before = s.send("caller", 3, "b", end=True, **TO_LOG), len(log)
        while not any(ways.lookup_of(scope_of("s")) in batch.operations for _, batch, _ in log[before:]):
            clock.step()
        s.wait(0.0025)
        cut(16)
        s.wait(24)
        assert [repeat.answer, s.say("history", 9, sequence_id="log")] == ["UNKNOWN unknown", [1, 2, 3, 9]]


def test_a_keyed_request_that_a_plain_model_rejects_can_be_corrected_on_its_stream():
    with scripted() as s:
        got = [s.say("echo", value, "b", stream=1) for value in (models.REJECTED, 2)]
        assert got == ["INTERNAL no", [2]]


def test_a_repeat_that_a_pause_and_then_a_cut_hold_up_does_not_run_again():
    with scripted() as s:
        clock = s.world.clock
        s.say("history", 1, "a", start=True, router=1)
        s.say("history", 2, "b", end=True, router=1)
        s.say("history", 7, "c", start=True, router=1, wait_s=23)
        s.routers[0].paused_until = clock.now + 20
        clock.cut_until[frozenset((s.routers[0], *s.world.living("journal")))] = clock.now + 36
        assert s.say("history", 1, "a", start=True, wait_s=40) == "UNKNOWN unknown"
        assert s.say("history", 8, "d", router=1) == [7, 8]


@pytest.mark.parametrize("router", [0, 1])
def test_a_pipeline_that_fails_before_a_calling_member_says_unknown_at_any_router(router):
    run = models.Echo.run

    def fail_step_2(echo, requests, execution):
        if models.values_in(requests[0].inputs["x"])[-2] == 2:
            echo.fail(requests, "it is rejected")
        return run(echo, requests, execution)

    def log_a_step(caller, batch, request):
        return caller.call(batch, Request({"x": models.tensor_of([5])}, sequence_id="log"))

    with (
        mock.patch.object(models.Echo, "run", fail_step_2),
        mock.patch.object(models.Caller, "serve", log_a_step),
        serving("caller", m=ensemble("history", "echo", "caller")) as s,
    ):
        s.say("history", 0, start=True, sequence_id="log")
        assert s.say("m", 1, "a", start=True) == [0, 5]
        assert s.say("m", 2, "b", router=router) == "UNKNOWN unknown"


def test_a_repeat_does_not_run_again_once_a_member_has_become_decoupled():
    decoupled = " model_transaction_policy {{ decoupled: true }}"
    with serving(x=CONFIGS["echo"], m=ensemble("x", "history", "echo")) as s:
        s.say("m", 1, "a", start=True)
        s.delays["echo"] = [3]
        s.send("m", 2, "b")
        s.wait(1)
        s.kill(s.routers[0])
        CONFIGS["x"] += decoupled
        s.world.deployments[0].load("x", 2)
        release(s, ensemble("x", "history", "echo") + decoupled)
        assert s.say("m", 2, "b", router=1, wait_s=9) == "UNKNOWN unknown"
        assert s.say("history", 9, router=1) == [1, 2, 9]


def test_a_pipeline_whose_sequence_has_ended_asks_for_no_next_number():
    with serving(m=ensemble("history")) as s:
        s.say("m", 1, start=True, number=1)
        s.say("m", 2, end=True, number=2)
        s.wait(100)
        late = s.send("m", 2, end=True, number=2)
        s.wait(2)
        assert "send its START first" in late.results[-1].message


@pytest.mark.parametrize("other_key", [0, "c"])
@pytest.mark.parametrize(("start", "first_key"), [(False, "a"), (False, 0), (True, 0)])
def test_a_pipelines_step_that_was_cut_short_is_not_completed_after_another(start, first_key, other_key):
    members = {"other": CONFIGS["history"], "slow": ensemble("echo", "history"), "m": side_by_side("other", "slow")}
    with serving(**members) as s:
        if not start:
            s.say("m", 1, first_key, start=True)
        s.delays["echo"] = [1]
        s.send("m", 2, "b", start=start)
        s.wait(0.5)
        s.kill(s.routers[0])
        s.wait(4)
        s.say("m", 3, other_key, start=start, router=1)
        assert [s.say("m", 2, "b", start=start, router=1) for _ in range(2)] == ["UNKNOWN unknown"] * 2


def test_a_start_that_was_cut_short_is_not_completed_after_a_later_step():
    members = {"other": CONFIGS["history"], "slow": ensemble("echo", "history"), "m": side_by_side("other", "slow")}
    with serving(**members) as s:
        s.say("m", 1, "a", start=True)
        s.delays["echo"] = [1]
        s.send("m", 2, "b", start=True)
        s.wait(0.5)
        s.kill(s.routers[0])
        s.wait(4)
        s.say("m", 3, "c", router=1)
        assert s.say("m", 2, "b", start=True, router=1) == "UNKNOWN unknown"


@pytest.mark.parametrize("model", ["history", "ensemble"])
def test_a_step_whose_number_is_taken_holds_back_the_later_ones_of_its_stream(model):
    def send(value, number, **fields):
        return s.send(model, value, stream="g", number=number, **fields)

    with scripted("ensemble") as s:
        s.delays["history"] = [0.3]
        send(1, 1, start=True), send(12, 2), send(13, 3, end=True, timeout_us=100_000)
        second = [send(1, 1, start=True), send(22, 2), send(23, 3, end=True)]
        s.wait(5)
        assert [sent.answer for sent in second] == [[1], "INVALID_ARGUMENT no", "FAILED_PRECONDITION no"]


def test_a_start_is_counted_although_an_earlier_step_is_counted_while_it_runs():
    def answer_late(history, requests, execution):
        for index, result in enumerate(history.advance(requests)):
            history.instance.call_later(0.5, execution.emit, index, result)
        return [None] * len(requests)

    pipeline = ensemble("history") + " model_transaction_policy {{ decoupled: true }}"
    with mock.patch.object(models.History, "run", answer_late), serving(world=OVERLAPPING, m=pipeline) as s:
        s.send("m", 11, "a", start=True, stream="g")
        s.wait(2)
        s.send("m", 12, "b", stream="g")
        sent = [s.send("m", 20 + number, number=number, start=number == 1, stream="g") for number in (1, 2, 3)]
        s.wait(8)
        last = next(result for result in sent[-1].results if result.outputs)
        assert models.values_in(last.outputs["y"])[::2] == [21, 22, 23]


def test_a_repeat_whose_key_could_not_be_read_does_not_take_its_turn():
    with scripted("caller") as s:
        clock, router = s.world.clock, s.routers[0]
        link = frozenset((router, *s.world.living("journal")))
        s.say("history", 0, start=True, sequence_id="log")
        s.say("caller", 1, "a", start=True, **TO_LOG)
        for value, key in ((2, "b"), (3, "c")):
            s.say("caller", value, key, wait_s=0.5, **TO_LOG)
        s.wait(27)
        clock.cut_until[link] = clock.now + 8
        s.world.store.full_until = clock.now + 8.1
        ahead = s.send("caller", 3, "c", stream="other", **TO_LOG)
        s.wait(0.1)
        again = s.send("caller", 2, "b", **TO_LOG)
        s.wait(1)
        unanswered = router.gateway.journaled["caller"].journal._unanswered
        readings = set(unanswered)
        while clock.now < clock.cut_until[link]:
            clock.step()
        ahead.cancel()
        while readings & set(unanswered):
            clock.step()
        clock.cut_until[link] = clock.now + 27
        s.wait(40)
        assert again.answer == "UNAVAILABLE no"
        assert s.say("history", 4, sequence_id="log") == [0, 1, 2, 3, 4]
