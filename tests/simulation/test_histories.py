"""Histories that the random schedules are unlikely to reach, played on the same real classes."""

from unittest import mock

import pytest

from shoal.protocols.kserve.grpc_codec import set_parameters
from shoal.protocols.kserve.grpc_stream import _step_in
from shoal_cluster.core.errors import Code, Unavailable
from shoal_cluster.core.request import Failure, Request
from shoal_cluster.routing import gateway
from shoal_protos import kserve_pb2 as pb
from tests.simulation import models
from tests.simulation.models import POISON
from tests.simulation.scripted import scripted

both_routes = pytest.mark.parametrize("model", ["history", "ensemble"])
BAD = Failure(Code.INVALID_ARGUMENT, "it cannot be decoded")
TO_LOG = {"parameters": {"sequence_id": "log"}}


def refusing(member):
    submit = gateway._Members.submit_step

    def submit_step(members, step, *arguments):
        if step.model == member:
            raise Unavailable("the queue is full")
        submit(members, step, *arguments)

    return mock.patch.object(gateway._Members, "submit_step", submit_step)


@pytest.mark.parametrize(("key", "router"), [("c", 0), (0, 0), ("c", 1)])
@pytest.mark.parametrize(("start", "expected"), [(False, [1, 2, 3, 4]), (True, [3, 4])])
def test_nothing_overtakes_a_cancelled_step_that_goes_on(key, router, start, expected):
    with scripted("ensemble") as s:
        s.say("ensemble", 1, "a", start=True)
        s.delays["echo"] = [1.2]
        second = s.send("ensemble", 2, "b")
        s.wait(0.3)
        second.cancel()
        s.say("ensemble", 3, key, start=start, router=router, wait_s=3)
        assert s.say("ensemble", 4, "d") == expected


def test_a_cancelled_caller_makes_no_call_after_its_successors():
    with scripted("caller") as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.say("caller", 2, **TO_LOG)
        s.delays["caller"] = [1.2]
        third = s.send("caller", 3, **TO_LOG)
        s.wait(0.3)
        third.cancel()
        s.say("caller", 4, wait_s=3, **TO_LOG)
        assert s.say("caller", 5, **TO_LOG) == [1, 2, 4, 5]


def test_two_steps_with_one_number_do_not_both_pass_through_different_routers():
    with scripted("ensemble") as s:
        s.say("ensemble", 1, "a", start=True, number=1)
        both = [s.send("ensemble", 2, "b", number=2), s.send("ensemble", 3, "c", number=2, router=1)]
        s.wait(3)
        assert [sent.answer for sent in both] == [[1, 2], "OUT_OF_RANGE no"]


@both_routes
def test_a_step_that_is_refused_again_keeps_its_place(model):
    with scripted("ensemble") as s:
        s.say(model, 1, "a", start=True, stream=1)
        for _ in range(2):
            assert s.say(model, 2, "b", is_valid=False, stream=1) == "INVALID_ARGUMENT no"
            assert s.say(model, 3, "c", stream=1) == "FAILED_PRECONDITION no"
        assert [s.say(model, 2, "b", stream=1), s.say(model, 3, "c", stream=1)] == [[1, 2], [1, 2, 3]]


@both_routes
def test_the_numbered_steps_behind_a_refused_start_stay_out_of_the_old_sequence(model):
    with scripted("ensemble") as s:
        s.say(model, 1, start=True, number=1, stream=1)
        s.say(model, 2, number=2, stream=1)
        s.send(model, 9, start=True, number=1, is_valid=False, stream=1)
        assert [s.say(model, n, number=n, stream=1) for n in (2, 3)] == ["FAILED_PRECONDITION no"] * 2
        s.say(model, 9, start=True, number=1, stream=1)
        assert s.say(model, 2, number=2, stream=1) == [9, 2]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_repeated_numbered_start_repeats_none_of_its_calls(restarts):
    with scripted("stateful_caller") as s:
        s.say("history", 1, start=True, sequence_id="log")
        before = s.say("stateful_caller", 4, start=True, number=1, **TO_LOG) if restarts else [1]
        s.delays["stateful_caller"] = [0.01, 1]
        s.send("stateful_caller", 5, start=True, number=1, **TO_LOG)
        s.wait(0.5)
        s.kill(s.routers[0], s.owner("stateful_caller"))
        s.wait(4)
        assert s.say("stateful_caller", 5, start=True, number=1, router=1, wait_s=5, **TO_LOG) == [*before, 5]
        s.say("stateful_caller", 6, number=2, end=True, router=1, **TO_LOG)
        assert s.say("stateful_caller", 5, start=True, number=1, router=1, **TO_LOG) == [*before, 5, 6, 5]


@pytest.mark.parametrize(("model", "fields"), [("stateful_caller", {"start": True, "end": True}), ("caller", {})])
def test_the_key_of_a_call_does_not_outlive_its_parents(model, fields):
    with scripted(model) as s:
        s.say("history", 1, start=True, sequence_id="log")
        assert s.say(model, 5, "a", **fields, **TO_LOG) == [1, 5]
        s.wait(70)
        assert s.say(model, 5, "a", **fields, **TO_LOG) == [1, 5, 5]


@both_routes
def test_the_same_start_begins_again_after_an_expiry(model):
    with scripted("ensemble", idle_s=1) as s:
        s.say(model, 1, start=True, number=1, wait_s=0.5)
        s.say(model, 2, number=2, wait_s=4)
        assert s.say(model, 3, number=3) == "INVALID_ARGUMENT no"
        assert [s.say(model, n, start=n == 1, number=n, wait_s=0.5) for n in (1, 2, 3)][-1] == [1, 2, 3]


@pytest.mark.parametrize(("model", "expected"), [("history", [9, 2]), ("ensemble", "OUT_OF_RANGE no")])
def test_a_start_without_a_number_ends_the_earlier_numbers(model, expected):
    with scripted("ensemble") as s:
        s.say(model, 1, start=True, number=1)
        s.say(model, 2, number=2)
        s.say(model, 9, start=True)
        assert s.say(model, 2, number=2) == expected


@pytest.mark.parametrize(("model", "expected"), [("history", [1, 2]), ("ensemble", "ALREADY_EXISTS yes")])
@pytest.mark.parametrize("number", [2, None])
def test_a_late_repeat_of_the_latest_step_is_known_to_be_applied(model, expected, number):
    with scripted("ensemble") as s:
        s.say(model, 1, "a", start=True, number=1)
        s.say(model, 2, "b", number=number, wait_s=70)
        is_ambiguous = model == "ensemble" and number is None
        assert s.say(model, 2, "b", number=number) == ("UNKNOWN unknown" if is_ambiguous else expected)
        assert s.say(model, 3, number=3) == [1, 2, 3]


@both_routes
def test_a_new_step_under_a_used_number_is_not_told_that_it_was_applied(model):
    with scripted("ensemble") as s:
        s.say(model, 1, "a", start=True)
        assert s.say(model, 2, number=1) == "OUT_OF_RANGE no"


def test_no_keyed_step_passes_one_that_a_pipeline_has_applied_in_part():
    with scripted("python_echo", "postprocessed") as s:
        s.say("postprocessed", 1, "a", start=True)
        with refusing("python_echo"):
            assert s.say("postprocessed", 2, "b") == "UNKNOWN unknown"
        assert s.say("postprocessed", 3, "c", router=1) == "FAILED_PRECONDITION no"
        assert [s.say("postprocessed", 2, "b"), s.say("postprocessed", 3, "c")] == [[1, 2], [1, 2, 3]]


@pytest.mark.parametrize("model", ["ensemble", "deep"])
def test_a_router_that_wakes_after_the_retry_window_adds_no_old_step_to_a_new_sequence(model):
    with scripted("ensemble", "caller", "outer", "deep") as s:

        def step(value, key, number, router, **flags):
            inner = {"parameters": {"sequence_id": "s", **flags}} if model == "deep" else {}
            return s.send(model, value, key, number=number, router=router, **flags, **inner)

        step(1, "a", 1, 0, start=True)
        s.wait(2)
        s.delays["echo"] = [0.5]
        step(2, "b", 2, 0)
        s.wait(0.3)
        s.routers[0].paused_until = s.world.clock.now + 85
        for arguments, flags in [((2, "b", 2), {}), ((3, "c", 3), {"end": True}), ((9, "d", 1), {"start": True})]:
            step(*arguments, 1, **flags)
            s.wait(5)
        s.wait(80)
        last = step(8, "e", 2, 1)
        s.wait(2)
        assert last.answer == [9, 8]


@both_routes
@pytest.mark.parametrize("paused_after_s", [0, 0.001, 0.003, 0.008, 0.12, 0.3])
@pytest.mark.parametrize("start_s", [0.01, 0.5])
def test_a_step_that_waited_in_a_frozen_router_stays_out_of_a_later_sequence(model, paused_after_s, start_s):
    with scripted("ensemble") as s:
        s.delays["history"] = [start_s]
        s.send(model, 1, "a", number=1, start=True)
        s.wait(0.2)
        s.send(model, 2, "b", number=2)
        s.wait(paused_after_s)
        s.routers[0].paused_until = s.world.clock.now + 95
        for value, key, number in [(1, "a", 1), (2, "b", 2), (3, "c", 3), (9, "d", 1)]:
            s.say(model, value, key, number=number, start=number == 1, end=number == 3, router=1, wait_s=5)
        s.wait(80)
        assert s.say(model, 8, "e", number=2, router=1) == [9, 8]


@both_routes
@pytest.mark.parametrize("flag", [True, "unreadable"])
def test_a_start_that_could_not_be_decoded_holds_back_the_numbered_steps_behind_it(model, flag):
    with scripted("ensemble") as s:
        s.say(model, 1, start=True, number=1, stream=1)
        set_parameters(message := pb.InferRequest(), {"sequence_id": "s", "sequence_start": flag, "sequence_step": 1})
        s.routers[0].gateway.step_missed(model, "", _step_in(message), 1, Failure(Code.INVALID_ARGUMENT, "bad size"))
        assert s.say(model, 2, number=2, stream=1) == "FAILED_PRECONDITION no"


def test_a_late_copy_of_the_start_leaves_a_streams_gap():
    with scripted() as s:
        s.say("history", 1, "a", start=True, stream=1)
        s.say("history", 2, "b", is_valid=False, stream=1)
        s.say("history", 1, "a", start=True)
        assert s.say("history", 3, "c", stream=1) == "FAILED_PRECONDITION no"


@pytest.mark.parametrize(("config", "expected"), [("postprocessed", [1, 2]), ("preprocessed", "UNKNOWN unknown")])
def test_a_repeat_does_not_run_on_an_ensemble_whose_steps_have_other_keys(config, expected):
    name = f"later_{config}"
    with mock.patch.dict(models._CONFIGS, {name: models._CONFIGS["postprocessed"]}), scripted(name, "python_echo") as s:
        s.say(name, 1, "a", start=True)
        s.delays["python_echo"] = [1]
        s.send(name, 2, "b")
        s.wait(0.4)
        s.kill(s.routers[0])
        models._CONFIGS[name] = models._CONFIGS[config]
        s.world.deployments[0].load(name, 2)
        s.wait(3)
        assert [s.say(name, 2, "b", router=1, wait_s=8) for _ in range(2)] == [expected] * 2
        assert s.say("history", 3, router=1) == [1, 2, 3]


def test_the_error_of_a_repeat_does_not_deny_what_the_first_attempt_did():
    with scripted("caller") as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.delays["caller"] = [0.01, 1]
        s.send("caller", 5, "k", sequence_id=0, **TO_LOG)
        s.wait(0.7)
        s.kill(s.routers[0])
        with mock.patch.object(models.Caller, "serve", return_value=Failure(Code.INTERNAL, "it is unlucky")):
            assert s.say("caller", 5, "k", sequence_id=0, router=1, wait_s=8, **TO_LOG) == "UNKNOWN unknown"
        assert s.say("caller", 5, "k", sequence_id=0, router=1, **TO_LOG) == [1, 5]


def test_a_slow_member_whose_key_was_used_for_other_inputs_runs_once():
    with scripted("python_echo", "preprocessed") as s:
        s.say("preprocessed", 1, "a", start=True)
        with refusing("history"):
            assert s.say("preprocessed", 2, "b") == "UNAVAILABLE no"
        s.delays["python_echo"] = [2.5] * 2
        assert s.say("preprocessed", 3, "b", wait_s=4) == [1, 3] and s.delays["python_echo"] == [2.5]


def test_a_models_own_error_is_applied_although_a_python_step_follows_it():
    with scripted("python_echo", "postprocessed") as s:
        s.say("postprocessed", 1, "a", start=True, number=1)
        assert [s.say("postprocessed", POISON, "b", number=2) for _ in range(2)] == ["INTERNAL yes"] * 2
        assert s.say("postprocessed", 3, "c", number=3) == [1, 3]


def test_bad_steps_do_not_have_the_instance_of_a_sound_sequence_replaced():
    with scripted(has_snapshots=False) as s:
        s.say("history", 1, start=True)
        owner = s.owner("history")
        for name in "ab":  # There are two instances.
            s.say("history", 1, start=True, sequence_id=name)
        for _ in range(10):
            s.say("history", POISON)
        assert not owner.service._health.problem()
        for name in "ab" * 2:
            s.say("history", POISON, sequence_id=name)
        assert "batches failed" in owner.service._health.problem()


def test_replayed_errors_do_not_count_against_an_instance():
    with scripted(has_snapshots=False) as s:
        s.say("history", 1, start=True)
        for _ in range(10):
            s.say("history", POISON)
        s.kill(s.owner("history"))
        assert s.say("history", POISON, wait_s=8) == "INTERNAL yes"
        assert not s.owner("history").service._health.problem()


@pytest.fixture
def logged():
    """A pipeline whose first member steps the sequence "log", under an ID that an earlier sequence has used."""
    with (
        mock.patch.dict(models._CONFIGS, logged=models._ensemble("caller", "python_echo")),
        scripted("caller", "python_echo", "logged") as s,
    ):
        s.say("history", 1, start=True, sequence_id="log")
        s.say("logged", 2, start=True, number=1, **TO_LOG)
        s.say("logged", 3, end=True, number=2, **TO_LOG)
        yield s


def test_a_numbered_start_that_was_applied_in_part_keeps_its_calls_keys(logged):
    with refusing("python_echo"):
        assert logged.say("logged", 5, start=True, number=1, **TO_LOG) == "UNKNOWN unknown"
    assert logged.say("logged", 5, start=True, number=1, **TO_LOG) == [1, 2, 3, 5]


def test_a_numbered_start_keeps_its_calls_keys_through_a_repeat_that_fails(logged):
    logged.delays["caller"] = [0.01, 1]
    logged.send("logged", 5, start=True, number=1, **TO_LOG)
    logged.wait(0.7)
    logged.kill(logged.routers[0])
    with mock.patch.object(models.Caller, "serve", return_value=Failure(Code.INTERNAL, "unlucky")):
        logged.say("logged", 5, start=True, number=1, router=1, wait_s=8, **TO_LOG)
    assert logged.say("logged", 5, start=True, number=1, router=1, **TO_LOG) == [1, 2, 3, 5]


def test_a_slow_numbered_start_is_a_repeat_for_a_window_after_its_answer(logged):
    logged.delays["caller"] = [0.01, 40]
    first = logged.send("logged", 5, start=True, number=1, **TO_LOG)
    logged.wait(30)
    first.cancel()
    logged.wait(32)
    assert logged.say("logged", 5, start=True, number=1, **TO_LOG) == [1, 2, 3, 5]


@both_routes
@pytest.mark.parametrize("first_number", [0, 1])
@pytest.mark.parametrize("fault", [{"is_valid": False}, {"timeout_us": 100_000}])
def test_an_earlier_sequences_numbers_do_not_stand_in_for_a_missing_start(model, first_number, fault):
    with scripted("ensemble") as s:
        s.delays["history"] = [1]
        for number in range(first_number, 2):
            s.send(model, 1, start=number == first_number, number=number, stream=1)
        missing = s.send(model, 9, start=True, number=1, stream=1, **fault)
        early = s.send(model, 5, number=2, stream=1)
        s.wait(3)
        assert missing.answer.endswith(" no")
        assert early.answer == s.say(model, 5, number=2, stream=1) == "FAILED_PRECONDITION no"


@pytest.mark.parametrize("model", ["history", "ensemble"])
def test_a_connection_whose_steps_fill_the_memory_keeps_no_other_out_and_skips_none_of_its_own(model):
    with scripted("ensemble", is_cramped=True) as s:
        for name in ("greedy", "light"):
            s.say(model, 0, start=True, sequence_id=name)
        s.delays["history"] = [2]
        flood = [s.send(model, value, sequence_id="greedy", stream=1) for value in range(1, 10)]
        s.wait(0.5)
        light = s.send(model, 1, sequence_id="light")
        light.reply.sender = "another connection"
        s.wait(5)
        assert light.answer == [0, 1]
        served = [sent.answer for sent in flood if isinstance(sent.answer, list)]
        assert 0 < len(served) < 5 and served == [list(range(last + 2)) for last in range(len(served))]


@pytest.mark.parametrize("world", [{"mode": "none"}, {"has_snapshots": False, "max_log_bytes": 300}])
def test_a_former_owner_of_a_sequence_that_has_no_log_cannot_answer(world):
    with scripted(**world) as s:
        for value in range(1, 6):
            s.say("history", value, start=value == 1, wait_s=0.2)
        owner, clock = s.owner("history"), s.world.clock
        owner.deployment.drain(owner)
        s.wait(0.5)
        clock.cut_until[frozenset((s.routers[1], owner))] = clock.now + 3
        assert s.say("history", 9, start=True, router=1, wait_s=0.3) == [9]
        assert s.say("history", 8, wait_s=5) == [9, 8]


def test_repeats_of_a_step_whose_ensemble_has_changed_never_count_as_new():
    configs = {"changing": models._CONFIGS["postprocessed"]}
    with mock.patch.dict(models._CONFIGS, configs), scripted("changing", "python_echo") as s:
        s.say("changing", 1, "a", start=True, number=1)
        s.delays["python_echo"] = [1]
        s.send("changing", 2, "b", number=2)
        s.wait(0.4)
        s.kill(s.routers[0])
        models._CONFIGS["changing"] = models._CONFIGS["preprocessed"]
        s.world.deployments[0].load("changing", 2)
        s.wait(3)
        assert {s.say("changing", 2, "b", number=2, router=1, wait_s=10) for _ in range(8)} == {"UNKNOWN unknown"}


@both_routes
def test_a_numbered_step_cannot_fill_an_earlier_sequences_gap_and_pass_a_missing_start(model):
    with scripted("ensemble") as s:
        s.delays["history"] = [1]
        s.send(model, 1, start=True, number=1, stream=1)
        s.send(model, 2, number=2, stream=1, timeout_us=300_000)
        s.send(model, 9, start=True, number=1, stream=1, timeout_us=100_000)
        s.wait(0.5)
        assert s.say(model, 8, number=2, stream=1) == "FAILED_PRECONDITION no"


@both_routes
def test_a_start_that_is_sent_again_leaves_the_gaps_behind_it(model):
    with scripted("ensemble") as s:
        s.say(model, 7, "earlier", stream=1, is_valid=False)
        s.routers[0].gateway.step_missed(model, "", Request({}, sequence_id="s", start=True, request_id="a"), 1, BAD)
        s.say(model, 2, "b", stream=1)
        assert s.say(model, 1, "a", start=True, stream=1) == [1]
        assert s.say(model, 3, "c", stream=1) == "FAILED_PRECONDITION no"
        assert [s.say(model, 2, "b", stream=1), s.say(model, 3, "c", stream=1)] == [[1, 2], [1, 2, 3]]


@both_routes
def test_a_repeat_of_an_applied_start_lets_no_step_past_a_missing_one(model):
    with scripted("ensemble") as s:
        s.delays["history"] = [1]
        s.send(model, 1, "a", start=True, stream=1)
        s.send(model, 2, "b", stream=1, timeout_us=100_000)
        s.send(model, 1, "a", start=True, stream=1)
        assert s.say(model, 3, "c", stream=1) == "FAILED_PRECONDITION no"
        s.say(model, 1, "a", start=True, stream=1)
        assert s.say(model, 3, "c", stream=1) == "FAILED_PRECONDITION no"
        assert s.say(model, 9, "d", start=True, stream=1) == [9]


def test_a_late_copy_of_a_numbered_start_is_a_repeat_after_a_refused_step_too():
    configs = {"prepared": models._ensemble("echo", "caller")}
    with mock.patch.dict(models._CONFIGS, configs), scripted("caller", "prepared") as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.say("prepared", 5, start=True, number=1, **TO_LOG)
        assert s.say("prepared", models.REJECTED, number=2, **TO_LOG) == "INTERNAL no"
        s.say("prepared", 5, start=True, number=1, router=1, **TO_LOG)
        assert s.say("prepared", 6, number=2, **TO_LOG) == [1, 5, 6]


@both_routes
def test_a_start_that_differs_only_in_its_number_or_key_begins_a_sequence_of_its_own(model):
    with scripted("ensemble") as s:
        s.say(model, 1, start=True, number=1, wait_s=30)
        s.say(model, 2, number=2, wait_s=20)
        s.say(model, 1, start=True, number=0, wait_s=15)
        assert [s.say(model, 9, number=1), s.say(model, 2, number=2)] == [[1, 9], [1, 9, 2]]
        for key in ("a", 0):
            s.say(model, 1, key, start=True, number=1)
            s.say(model, 2, number=2)
        assert s.say("history", 4) == [1, 2, 4]


@pytest.mark.parametrize("model", ["caller", "outer"])
def test_an_equal_start_begins_again_once_a_calling_model_has_found_its_sequence_gone(model):
    with scripted("caller", "outer", idle_s=1) as s:

        def step(number, wait_s=0.5):
            flags = {"sequence_id": "log", "start": number == 1}
            return s.say(model, number, start=number == 1, number=number, parameters=flags, wait_s=wait_s)

        step(1, wait_s=5)
        assert step(2).endswith(" no")
        assert [step(1), step(2)] == [[1], [1, 2]]


def test_a_step_that_is_refused_while_its_pipeline_is_not_loaded_leaves_a_gap():
    with scripted("ensemble") as s:
        s.say("ensemble", 1, "a", start=True)
        other = s.routers[1].gateway
        with mock.patch.dict(other._plans):
            del other._plans["ensemble"]
            assert s.say("ensemble", 2, "b", router=1, stream=1, wait_s=0.01) == "NOT_FOUND no"
        assert s.say("ensemble", 3, "c", router=1, stream=1) == "FAILED_PRECONDITION no"


@both_routes
def test_no_step_runs_without_a_streaming_one_that_it_overlapped_when_their_instance_died(model):
    def run(history, requests, execution):
        results = history.advance(requests)
        for index, request in enumerate(requests):
            if models.values_in(request.inputs["x"]) != [3]:
                execution.emit(index, history.response(history.memory[request.sequence_id], final=False))
            history.instance.call_later(1, execution.emit, index, results[index])
        return [None] * len(results)

    world = {"streaming": "decoupled", "has_snapshots": False}
    with mock.patch.object(models.History, "run", run), scripted("ensemble", **world) as s:
        s.say(model, 1, "a", start=True, stream=1)
        sent = [s.send(model, value, key, stream=1) for value, key in ((2, "b"), (3, "c"))]
        s.wait(0.5)
        s.kill(s.owner("history"))
        s.wait(10)
        assert [step.answer for step in sent] == ["UNKNOWN unknown"] * 2
        assert s.say(model, 4, "d", stream=1) == "FAILED_PRECONDITION no"
