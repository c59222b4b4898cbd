"""Histories with late repeats, several versions under one ID, and pipelines that fork."""

import contextlib
from unittest import mock

import pytest

from shoal_cluster.backends.iterations import Iterations
from shoal_cluster.backends.triton_python.parents import ParentBatch
from shoal_cluster.core.request import Failure, Request, Response
from tests.simulation import models, processes
from tests.simulation.scripted import scripted

TO_LOG = {"parameters": {"sequence_id": "log"}}
OVERLAPPING = {"streaming": "decoupled", "has_snapshots": False}


def test_a_late_repeat_of_a_keyed_start_does_not_double_the_numbered_steps_behind_it():
    with scripted("ensemble") as s:
        s.say("ensemble", 1, "a", start=True, number=1)
        s.say("ensemble", 2, number=2, wait_s=65)
        assert s.say("ensemble", 1, "a", start=True, number=1) == "ALREADY_EXISTS no"
        s.say("ensemble", 2, number=2)
        assert s.say("ensemble", 3, number=3) == [1, 2, 3]
        assert s.say("ensemble", 1, "new", start=True, number=1) == [1]


@pytest.mark.parametrize("key", [0, "b"])
def test_a_numbered_step_that_was_cut_short_is_not_doubled_once_its_lease_is_forgotten(key):
    with scripted("caller") as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.say("caller", 2, "a", start=True, number=1, **TO_LOG)
        s.delays["caller"] = [0.01, 1]
        s.send("caller", 3, key, number=2, **TO_LOG)
        s.wait(0.7)
        s.kill(s.routers[0])
        s.wait(200)
        assert s.say("caller", 3, key, number=2, router=1, **TO_LOG) == "UNKNOWN unknown"
        assert s.say("history", 4, sequence_id="log", router=1) == [1, 2, 3, 4]


def test_an_attempt_that_had_no_effect_does_not_hide_a_later_one_that_had():
    with mock.patch.dict(models._CONFIGS, m=models._ensemble("echo", "caller")), scripted("caller", "m") as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.say("m", 2, "a", start=True, number=1, **TO_LOG)
        s.send("m", 3, number=2, timeout_us=50_000, **TO_LOG)
        s.wait(0.04)
        s.world.clock.cut_until[frozenset((s.routers[0], *s.world.living("journal")))] = s.world.clock.now + 10
        s.wait(4)
        s.delays["caller"] = [0.01, 1]
        s.send("m", 3, number=2, router=1, **TO_LOG)
        s.wait(0.7)
        s.kill(s.routers[1])
        s.wait(75)
        assert s.say("m", 3, number=2, **TO_LOG) == "UNKNOWN unknown"
        assert s.say("history", 4, sequence_id="log") == [1, 2, 3, 4]


def test_a_frozen_caller_sends_no_call_that_its_other_run_has_made_long_ago():
    with scripted("caller", "outer") as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.send("outer", 2, **TO_LOG)
        s.wait(0.16)
        (frozen,) = (p for p in s.world.living("outer") if p.service._stage.running)
        frozen.paused_until = s.world.clock.now + 80
        s.wait(10)
        assert s.say("outer", 3, wait_s=80, **TO_LOG) == [1, 2, 3]
        assert s.say("outer", 4, wait_s=4, **TO_LOG) == [1, 2, 3, 4]


def test_a_number_that_was_refused_is_as_good_as_new_much_later():
    with scripted("ensemble") as s:
        s.say("ensemble", 1, "a", start=True, number=1)
        assert s.say("ensemble", 2, "a", number=2, wait_s=200) == "INVALID_ARGUMENT no"
        assert s.say("ensemble", models.REJECTED, number=2, wait_s=200) == "INTERNAL no"
        assert s.say("ensemble", 2, number=2) == [1, 2]


def test_the_key_that_ended_a_pipelines_sequence_is_free_after_the_window():
    with scripted("ensemble") as s:
        s.say("ensemble", 1, "a", start=True)
        s.say("ensemble", 2, "b", end=True, wait_s=300)
        s.say("history", 7, "a", start=True)
        assert s.say("ensemble", 2, "b", end=True) == [7, 2]


def load_version_2(s):
    s.world.deployments[0].load("history", 2)
    s.wait(3)


def test_a_step_without_a_version_follows_a_start_that_another_router_took():
    with scripted() as s:
        s.say("history", 1, start=True, version="1")
        assert s.say("history", 2) == [1, 2]
        load_version_2(s)
        s.say("history", 7, start=True, router=1)
        assert s.say("history", 8) == [7, 8]


def test_a_start_without_a_version_does_not_inherit_that_of_the_sequence_it_replaces():
    with scripted() as s:
        s.say("history", 1, start=True, version="1")
        s.say("history", 5, start=True)
        load_version_2(s)
        s.say("history", 7, start=True, version="2")
        assert s.say("history", 6) == [5, 6]


def test_each_version_has_its_own_gaps_on_a_stream():
    with scripted() as s:
        s.say("history", 1, "a", start=True, version="1", stream=1)
        load_version_2(s)
        s.delays["history"] = [1]
        sent = [
            s.send("history", 2, "b", version="1", stream=1),
            s.send("history", 3, "c", version="1", stream=1, timeout_us=100_000),
            s.send("history", 8, "x", version="2", stream=1, start=True),
            s.send("history", 4, "d", version="1", stream=1),
            s.send("history", 9, "y", version="2", stream=1),
        ]
        s.wait(4)
        assert [step.answer for step in sent] == [[1, 2], "UNAVAILABLE no", [8], "FAILED_PRECONDITION no", [8, 9]]


class Split(models.Model):
    """It answers x with 10x + 1, and a little later with 10x + 2 unless the step is a START."""

    def run(self, requests, execution):
        for index, request in enumerate(requests):
            (x,) = models.values_in(request.inputs["x"])
            for part in [1] if request.start else [1, 2]:
                response = Response({"y": models.tensor_of([10 * x + part])}, final=request.start or part == 2)
                self.instance.call_later(0.6 * part - 0.59, execution.emit, index, response)
        return [None] * len(requests)


@contextlib.contextmanager
def forking(*members, **world):
    decoupled, others = " model_transaction_policy {{ decoupled: true }}", processes.model_for
    name = "_".join(("split", *members))
    configs = {"split": models._BATCHING + decoupled, name: models._ensemble("split", *members) + decoupled}
    with (
        mock.patch.dict(models._CONFIGS, configs),
        mock.patch.object(processes, "model_for", lambda i, spec: (Split if spec.name == "split" else others)(i, spec)),
        scripted("split", name, **world) as s,
    ):
        s.send(name, 1, "a", start=True, stream=1)
        s.wait(2)
        yield s, name


@pytest.mark.parametrize("world", [{}, OVERLAPPING])
@pytest.mark.parametrize("members", [("history",), ("echo", "history")])
def test_the_responses_of_a_decoupled_step_reach_a_sequence_in_order(members, world):
    with forking(*members, **world) as (s, name):
        s.delays["echo"] = [2]
        for value, key in ((2, "b"), (3, "c")):
            s.send(name, value, key, stream=1)
        s.wait(8)
        assert s.say("history", 99) == [11, 21, 22, 31, 32, 99]


def test_a_response_that_waits_for_its_turn_does_not_run_after_one_that_failed():
    with forking("echo", "history") as (s, name):
        s.delays["echo"] = [2]
        assert s.say(name, models.REJECTED // 10, "b", wait_s=8) == "INTERNAL no"
        assert s.say("history", 99) == [11, 99]


def test_a_call_that_a_model_sent_again_is_not_doubled_by_a_run_in_which_it_is_not_refused():
    def serve(caller, batch, request):
        while True:
            result = caller.call(batch, Request(request.inputs, sequence_id="log", timeout_us=300_000))
            if not isinstance(result, Failure):
                return result

    with mock.patch.object(models.Caller, "serve", serve), scripted("caller") as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.say("caller", 2, "a")
        s.delays |= {"history": [0.5], "caller": [0.01, 2]}
        s.send("history", 3, sequence_id="log")
        s.wait(0.05)
        sent = s.send("caller", 4, "b")
        s.wait(1.5)
        s.kill(*(p for p in s.world.living("caller") if p.service._stage.running))
        s.wait(10)
        assert sent.answer == [1, 2, 3, 4]


@contextlib.contextmanager
def answering_late(value, delay_s=3):
    """Gives a script whose history takes long over the final response to the first step with this value."""
    delays = {value: delay_s}

    def run(history, requests, execution):
        for index, result in enumerate(history.advance(requests)):
            (given,) = models.values_in(requests[index].inputs["x"])
            history.instance.call_later(delays.pop(given, 0.01), execution.emit, index, result)
        return [None] * len(requests)

    with mock.patch.object(models.History, "run", run), scripted(**OVERLAPPING) as s:
        yield s


@pytest.mark.parametrize("key", [0, "a"])
def test_a_start_that_a_later_answer_has_built_on_does_not_begin_again_after_a_crash(key):
    with answering_late(1) as s:
        start = s.send("history", 1, key, start=True)
        s.wait(0.3)
        assert s.say("history", 2, wait_s=0.5) == [1, 2]
        s.kill(s.owner("history"))
        s.wait(10)
        assert (start.answer, s.say("history", 3)) == ("UNKNOWN unknown", "INVALID_ARGUMENT no")


def test_the_repeat_of_a_start_that_still_streams_waits_for_its_answer():
    with answering_late(1) as s:
        s.send("history", 1, "a", start=True)
        s.wait(0.3)
        s.say("history", 2, wait_s=0.5)
        assert s.say("history", 1, "a", start=True, router=1, wait_s=5) == [1]
        assert s.say("history", 3) == [1, 2, 3]


def test_a_step_that_finishes_soon_after_the_end_can_be_repeated():
    with answering_late(2, delay_s=0.6) as s:
        s.say("history", 1, "a", start=True)
        s.send("history", 2, "b")
        s.wait(0.1)
        assert [s.say("history", 3, "c", end=True), s.say("history", 2, "b", router=1)] == [[1, 2, 3], [1, 2]]


def test_a_model_that_leaves_steps_unfinished_holds_up_only_its_first_end():
    def run(history, requests, execution):
        for index, result in enumerate(history.advance(requests)):
            if requests[index].end:
                execution.emit(index, result)
        return [None] * len(requests)

    with mock.patch.object(models.History, "run", run), scripted(**OVERLAPPING) as s:
        waits = []
        for _ in range(6):
            s.send("history", 1, start=True)
            end = s.send("history", 2, end=True)
            s.wait(0.5)
            waits.append(not end.results)
            s.wait(1)
            assert end.answer == [1, 2]
        assert waits == [True] + [False] * 5


def test_a_step_that_finishes_after_the_end_is_not_applied_again_in_the_next_sequence():
    with answering_late(2) as s:
        s.say("history", 1, "a", start=True)
        s.send("history", 2, "b")
        s.wait(0.1)
        s.say("history", 3, "c", end=True, wait_s=1.3)
        s.say("history", 7, "d", start=True, wait_s=4)
        assert (s.say("history", 2, "b", router=1), s.say("history", 8)) == ("UNKNOWN unknown", [7, 8])


@pytest.mark.parametrize("pause_s", [0.3, 4])
def test_a_number_that_finishes_after_the_next_start_does_not_answer_for_that_sequence(pause_s):
    with answering_late(2) as s:
        s.say("history", 1, start=True, number=1)
        s.send("history", 2, number=2)
        s.wait(0.3)
        s.say("history", 5, start=True, number=1, wait_s=pause_s)
        assert s.say("history", 2, number=2, wait_s=0.5) == [5, 2]


@pytest.mark.parametrize("router", [0, 1])
def test_a_step_that_a_later_answer_has_built_on_is_not_said_to_be_unapplied(router):
    with answering_late(2) as s:
        s.say("history", 1, start=True, number=1)
        slow = s.send("history", 2, number=2)
        s.wait(0.3)
        assert s.say("history", 3, number=3, router=router, wait_s=0.5) == [1, 2, 3]
        s.kill(s.owner("history"))
        s.wait(10)
        assert slow.answer == "UNKNOWN unknown"


@pytest.mark.parametrize(("ends", "first"), [(True, 1), (False, 5)])
def test_a_number_behind_a_start_or_end_that_still_streams_is_no_repeat_of_the_earlier_sequences(ends, first):
    with scripted(**OVERLAPPING) as s:
        s.say("history", 1, start=True, number=1, stream=1)
        s.send("history", 2, end=ends, number=2, stream=1)
        s.wait(0.001 if ends else 2)
        s.send("history", first, start=True, number=1, stream=1)
        s.wait(0.001)
        s.say("history", 2, number=2, stream=1)
        assert s.say("history", 3, number=3, stream=1) == [first, 2, 3]


class Iterating(models.Caller):
    """A step with a 5 calls the log in its first turn. Each step answers in its third."""

    def __init__(self, instance, spec):
        super().__init__(instance, spec)
        spec.overlaps_steps = False
        self.iterations = Iterations(spec, lambda stream: None, self.turn, max_rows=2)

    def run(self, requests, execution):
        return self.iterations.add(requests, execution)

    def turn(self, streams):
        values = [models.values_in(stream.request.inputs["x"])[0] for stream in streams]
        if models.POISON in values:
            self.fail([], "it is poison")
        for stream, value in zip(streams, values, strict=True):
            stream.state = (stream.state or 0) + 1
            if stream.state == 1 and value == 5:
                batch = ParentBatch(self.spec.name, [stream.request], [stream.execution])
                self.call(batch, Request(stream.request.inputs, sequence_id="log"))
            if stream.state == 3:
                stream.emit(self.response([value]))
        self.instance.thread.sleep(0.2)


@pytest.mark.parametrize(("timeout_us", "answer"), [(0, [5]), (200_000, "UNKNOWN unknown")])
def test_a_numbered_step_that_a_neighbour_spoils_after_its_call_does_not_call_again(timeout_us, answer):
    config = models._CONFIGS["stateful_caller"] + " model_transaction_policy {{ decoupled: true }}"
    others = processes.model_for
    with (
        mock.patch.dict(models._CONFIGS, stateful_caller=config),
        mock.patch.object(processes, "model_for", lambda i, spec: (Iterating if spec.may_call else others)(i, spec)),
        scripted("stateful_caller") as s,
    ):
        s.say("history", 1, start=True, sequence_id="log")
        for name in "stu":
            s.say("stateful_caller", 2, start=True, number=1, sequence_id=name)
        sent = s.send("stateful_caller", 5, number=2, timeout_us=timeout_us)
        s.wait(0.15)
        for name in "tu":
            s.send("stateful_caller", models.POISON, sequence_id=name)
        s.wait(10)
        assert sent.answer == answer and s.say("history", 9, sequence_id="log") == [1, 5, 9]


def cut_off(s, router, seconds):
    for other in s.world.clock.processes.values():
        s.world.clock.cut_until[frozenset((router, other))] = s.world.clock.now + seconds


def fill_slots(s, count):
    for sequence_id in range(1, count + 1):
        s.say("history", 7, start=True, sequence_id=sequence_id, wait_s=0.2, router=1)


def test_a_start_in_the_backlog_of_a_router_that_is_cut_off_does_not_reset_a_later_sequence():
    with scripted() as s:
        fill_slots(s, 16)
        held = s.send("history", 1, "a", start=True)
        s.wait(1)
        cut_off(s, s.routers[0], 90)
        s.say("history", 7, end=True, sequence_id=1, router=1)
        assert s.say("history", 1, "a", start=True, router=1, wait_s=5) == [1]
        s.say("history", 2, "b", end=True, router=1)
        s.say("history", 10, "c", start=True, router=1)
        s.wait(90)
        assert (held.answer, s.say("history", 11, "d", router=1)) == ("UNAVAILABLE no", [10, 11])


@pytest.mark.parametrize("model", ["history", "ensemble"])
def test_a_step_that_waits_behind_another_in_a_router_that_is_cut_off_is_not_applied_again(model):
    with scripted(*{model} - {"history"}) as s:
        s.say(model, 1, "k1", start=True)
        fill_slots(s, 15)
        s.delays["history"] = [0.3]
        for number in (2, 3):
            s.send(model, number, f"k{number}", stream="stream")
        s.wait(0.2)
        cut_off(s, s.routers[0], 90)
        s.wait(3)
        for number in range(2, 72):
            s.say(model, number, f"k{number}", router=1, wait_s=5 if number == 2 else 0.4)
        s.wait(90)
        assert s.say(model, 72, "k72", router=1) == list(range(1, 73))


def test_a_step_that_its_owner_may_still_commit_behind_a_streaming_start_is_not_called_unapplied():
    with scripted(streaming="decoupled", has_snapshots=False) as s:
        s.delays["history"] = [3]
        s.send("history", 1, "a", start=True, router=1)
        s.wait(0.5)
        step = s.send("history", 2, "b")
        s.wait(0.2)
        for end in [end for end in s.routers[0].ends if end.peer.process is s.owner("history")]:
            end.sever()
        s.wait(6)
        assert (step.answer, s.say("history", 3, "c", router=1)) == ("UNKNOWN unknown", [1, 2, 3])
