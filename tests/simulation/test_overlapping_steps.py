"""Histories of stateful models that stream: with steps that overlap and call another sequence, or that iterate."""

import contextlib
from unittest import mock

import pytest

from shoal_cluster.backends.iterations import Iterations
from shoal_cluster.backends.triton_python.parents import ParentBatch
from shoal_cluster.core.request import Failure, Request
from tests.simulation import models, processes
from tests.simulation.models import Caller, Model, tensor_of, values_in
from tests.simulation.scripted import scripted
from tests.simulation.test_runs import call_to, refusing_calls

DECOUPLED = " model_transaction_policy {{ decoupled: true }}"
CALLS_NOBODY = 90


class Overlapping(Caller):
    """It passes values from 10 on to the sequence `log`, and its first run of a value in `slow` answers 5 s later."""

    slow = frozenset()

    def run(self, requests, execution):
        batch = ParentBatch(self.spec.name, requests, [execution])
        self.compute()
        for index, request in enumerate(requests):
            (value,) = values_in(request.inputs["x"])
            self.memory[request.sequence_id] = [*([] if request.start else self.memory[request.sequence_id]), value, 0]
            result = self.response(self.memory[request.sequence_id])
            if value >= 10:
                call = Request({"x": tensor_of([value])}, sequence_id="nobody" if value == CALLS_NOBODY else "log")
                if isinstance(answer := self.call(batch, call), Failure):
                    result = answer
            if value in self.slow:
                self.slow.remove(value)
                self.instance.call_later(5, execution.emit, index, result)
            else:
                execution.emit(index, result)
        return [None] * len(requests)


class AskingFirst(Overlapping):
    """Its step 3 computes until its slow step 2 has answered. Step 30 calls a stateless model before it calls `log`."""

    answers_at = 0

    def run(self, requests, execution):
        (value,), now = values_in(requests[0].inputs["x"]), self.world.clock.now
        if value == 2:
            self.answers_at = now + 5
        elif value == 3:
            self.instance.thread.sleep(max(self.answers_at - now, 0) + 1e-6)
        return super().run(requests, execution)

    def call(self, batch, request):
        if values_in(request.inputs["x"]) == [30]:
            call_to(self, batch, "echo", 5, barred=True)
            models.CALLERS["m"] = "history"
            self.instance.thread.sleep(0.5)
        return super().call(batch, request)

    def compute(self):
        """It takes no time, so that a step begins while the one before is being committed."""


class SavingAsItLeaves(Model):
    def __init__(self, instance, spec):
        super().__init__(instance, spec)
        spec.overlaps_steps = False
        self.iterations = Iterations(spec, self.join, self.step, self.leave, max_rows=2)

    def run(self, requests, execution):
        return self.iterations.add(requests, execution)

    def join(self, stream):
        stream.state = [] if stream.request.start else list(self.memory[stream.sequence_id])

    def step(self, streams):
        self.compute()
        for stream in streams:
            stream.state += [*values_in(stream.request.inputs["x"]), 0]
            stream.emit(self.response(stream.state))

    def leave(self, stream):
        self.memory[stream.sequence_id] = stream.state


@contextlib.contextmanager
def serving(kind, config, **world):
    others = processes.model_for
    with (
        mock.patch.dict(models._CONFIGS, m=config + DECOUPLED),
        mock.patch.dict(models.CALLERS, m="history"),
        mock.patch.object(
            processes, "model_for", lambda host, spec: (kind if spec.name == "m" else others)(host, spec)
        ),
        scripted("m", **world) as s,
    ):
        yield s


@contextlib.contextmanager
def overlapping(*slow, kind=Overlapping):
    config = models._PYTHON + models._SEQUENCES
    with mock.patch.object(Overlapping, "slow", set(slow)), serving(kind, config, has_snapshots=False) as s:
        s.say("history", 0, sequence_id="log", start=True, router=1)
        yield s


def log_of(s):
    return s.say("history", 99, sequence_id="log", router=1)[1:-1]


def test_what_an_iterative_model_stores_as_a_turn_leaves_survives_a_kill():
    with serving(SavingAsItLeaves, models._SEQUENCES) as s:
        assert [s.say("m", 1, start=True), s.say("m", 2)] == [[1], [1, 2]]
        s.kill(s.owner("m"))
        assert s.say("m", 3, wait_s=7) == [1, 2, 3]


def test_a_step_that_began_before_the_last_commit_does_not_call_again_under_another_key():
    with overlapping(2, 30, kind=AskingFirst) as s:
        s.say("m", 1, start=True, number=1, stream="stream")
        s.kill(*(instance for instance in s.world.living("m") if not instance.service._owner._slots))
        s.say("m", 1, start=True, sequence_id="other", wait_s=0.3)
        s.send("m", 2, number=2, stream="stream")
        s.wait(1)
        s.send("m", 3, sequence_id="other")
        s.wait(1)
        last = s.send("m", 30, number=3, stream="stream")
        s.wait(5)
        s.kill(s.owner("m"))
        s.wait(10)
        assert log_of(s) == [30] and last.answer == "UNKNOWN unknown"


def test_steps_that_overlap_and_call_do_not_run_again():
    with overlapping(20, 30) as s:
        s.say("m", 1, start=True, number=1, stream="stream")
        steps = [s.send("m", 10 * number, number=number, stream="stream") for number in (2, 3)]
        s.wait(1)
        s.kill(s.owner("m"))
        s.wait(10)
        assert [step.answer for step in steps] == ["UNKNOWN unknown"] * 2 and log_of(s) == [20, 30]


@pytest.mark.parametrize("router", [0, 1])
def test_a_numbered_start_that_its_next_step_has_overtaken_does_not_run_again(router):
    with overlapping(10) as s:
        first = s.send("m", 10, start=True, number=1, stream="stream")
        assert s.say("m", 2, number=2, stream="stream", wait_s=1) == [10, 2]
        s.kill(s.owner("m"), *s.routers[:router])
        start = s.send("m", 10, start=True, number=1, router=1) if router else first
        s.wait(10)
        assert (start.answer, log_of(s)) == ("UNKNOWN unknown", [10])


def test_a_step_that_a_later_answer_includes_is_not_called_unapplied():
    with overlapping(CALLS_NOBODY) as s:
        s.say("m", 1, "a", start=True, number=1)
        failing = s.send("m", CALLS_NOBODY, "b", number=2)
        s.wait(0.5)
        assert s.say("m", 3, "c", number=3, router=1, wait_s=8) == [1, CALLS_NOBODY, 3]
        assert failing.answer == "UNKNOWN unknown"


def test_a_step_that_has_called_is_not_called_unapplied_when_the_one_before_it_is_lost():
    with overlapping(2, 30) as s:
        s.say("m", 1, "a", start=True, number=1)
        s.send("m", 2, "b", number=2)
        s.wait(0.5)
        calling = s.send("m", 30, "c", number=3, router=1)
        s.wait(0.5)
        s.kill(s.owner("m"), s.routers[0])
        s.wait(10)
        assert (calling.answer, log_of(s)) == ("UNKNOWN unknown", [30])


@pytest.mark.parametrize("identity", [lambda n: {"number": n}, lambda n: {"key": f"k{n}"}, lambda n: {}])
@pytest.mark.parametrize("is_refused", [False, True])
def test_a_step_that_has_called_behind_an_open_start_is_neither_doubled_nor_denied(identity, is_refused):
    with overlapping(10, 20) as s:
        s.send("m", 10, start=True, stream="stream", **identity(1))
        behind = s.send("m", 20, stream="stream", **identity(2))
        s.wait(1)
        s.kill(s.owner("m"))
        with refusing_calls(False, is_refused):
            s.wait(10)
        assert [behind.answer, log_of(s)] == ["UNKNOWN unknown", [10, 20]]


def test_a_start_that_has_called_behind_an_open_step_is_not_doubled():
    with overlapping(2, 30) as s:
        s.say("m", 1, start=True, number=1, stream="stream")
        s.say("m", 3, number=2, stream="stream")
        s.send("m", 2, number=3, stream="stream")
        s.wait(2)
        start = s.send("m", 30, start=True, number=1, stream="stream")
        s.wait(4)
        s.kill(s.owner("m"))
        s.wait(10)
        assert [start.answer, log_of(s)] == ["UNKNOWN unknown", [30]]
