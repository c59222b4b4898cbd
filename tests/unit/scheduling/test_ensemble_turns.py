"""The order in which an ensemble takes the steps of sequences, and the keys that it gives their calls."""

import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Failure, KeyOrigin, Response
from shoal_cluster.scheduling.ensemble_scheduler import EnsembleScheduler
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.validation import RequestValidator
from tests.support.models import XY
from tests.support.pipelines import DECOUPLED, ensemble
from tests.support.specs import request_of, spec_of
from tests.unit.scheduling.test_ensembles import ONE

REFUSED = Failure(Code.UNAVAILABLE, "refused")


class Pipeline:
    """An ensemble of a stateless model "before", a stateful one "state", and a stateless one "after"."""

    def __init__(self, limit=0, state=""):
        self.spec = spec_of(ensemble("before x>a", "state a>b", "after b>y", extra=f"max_inflight_requests: {limit}"))
        self.members = {
            "before": spec_of(XY),
            "after": spec_of(XY),
            "state": spec_of(f"{XY} sequence_batching {{}} {state}"),
        }
        self.scheduler = EnsembleScheduler(self.spec, self, Counts(), 2**30, lambda: 0)
        self.calls, self.pending, self.results = {}, {}, {}

    def spec_of(self, step):
        return self.members[step.model]

    def submit_step(self, step, request, reply, deadline):
        self.calls[request.id] = step.model, request, reply

    def send(self, name, sequence_id=1, **fields):
        request = request_of({"x": ONE}, id=name, sequence_id=sequence_id, **fields)
        reply = CallbackReply(lambda result: self.results.update({name: result}))
        self.pending[name] = self.scheduler.submit(request, RequestValidator(self.spec).validate(request), reply, 0)
        self.scheduler.advance(0)

    def answer(self, name, result=None, times=1):
        for _ in range(times):
            _, request, reply = self.calls.pop(name)
            reply.send(result or Response({"y": request.inputs["x"]}))
            self.scheduler.advance(0)

    def places(self):
        return {name: model for name, (model, _, _) in self.calls.items()}


def test_the_steps_of_a_sequence_go_through_one_at_a_time_whatever_their_priorities():
    pipeline = Pipeline()
    for name, priority in zip("abc", (3, 2, 1), strict=True):
        pipeline.send(name, priority=priority)
    pipeline.send("other", sequence_id=2)
    for name in "abc":
        assert pipeline.places() == {name: "before", "other": "before"}
        pipeline.answer(name, times=3)
    assert list(pipeline.results) == ["a", "b", "c"]


@pytest.mark.parametrize("how", ["fails", "is cancelled"])
def test_a_step_that_does_not_finish_passes_its_turn_on(how):
    pipeline = Pipeline()
    for name in "abc":
        pipeline.send(name)
    pipeline.scheduler.cancel(pipeline.pending["b"], 0)
    assert pipeline.places() == {"a": "before"}
    pipeline.answer("a", REFUSED) if how == "fails" else pipeline.scheduler.cancel(pipeline.pending["a"], 0)
    pipeline.scheduler.advance(0)
    assert pipeline.places()["c"] == "before" and "b" not in pipeline.calls


def test_a_step_that_waits_for_its_turn_can_time_out():
    pipeline = Pipeline()
    pipeline.send("a")
    pipeline.send("b", timeout_us=1000)
    pipeline.scheduler.advance(0.001)
    assert list(pipeline.results) == ["b"] and pipeline.results["b"].code is Code.UNAVAILABLE


def test_steps_that_wait_for_a_turn_or_for_a_slot_leave_room_for_other_sequences():
    pipeline = Pipeline(limit=1)
    for name, sequence_id in (("a", 1), ("b", 1), ("other", 2)):
        pipeline.send(name, sequence_id)
    assert pipeline.places() == {"a": "before"}
    pipeline.answer("a")
    assert pipeline.places() == {"a": "state", "other": "before"}


def test_a_decoupled_member_gets_the_next_step_before_it_has_answered_the_last():
    pipeline = Pipeline(state=DECOUPLED)
    for name in "ab":
        pipeline.send(name)
    pipeline.answer("a")
    assert pipeline.places() == {"a": "state", "b": "before"}


def test_closing_fails_the_waiting_steps_as_not_run_and_the_one_at_the_sequence_as_unknown():
    pipeline = Pipeline()
    for name in "abc":
        pipeline.send(name)
    pipeline.answer("a")
    pipeline.scheduler.close(REFUSED, 0)
    assert [pipeline.results[name].code for name in "abc"] == [Code.UNKNOWN, Code.UNAVAILABLE, Code.UNAVAILABLE]
    assert pipeline.scheduler.unfinished == 0


@pytest.mark.parametrize(("passed", "code"), [(0, Code.UNAVAILABLE), (1, Code.UNAVAILABLE), (2, Code.UNKNOWN)])
def test_a_refusal_is_unknown_only_after_the_sequence_has_taken_the_step(passed, code):
    pipeline = Pipeline()
    pipeline.send("a")
    pipeline.answer("a", times=passed)
    pipeline.answer("a", REFUSED)
    assert pipeline.results["a"].code is code


def test_an_unknown_outcome_names_the_minted_key_under_which_a_repeat_makes_the_same_call():
    pipeline = Pipeline()
    pipeline.send("a")
    pipeline.answer("a")
    first = pipeline.calls["a"][1]
    pipeline.answer("a")
    pipeline.answer("a", REFUSED)
    pipeline.send("repeat", request_id=int(pipeline.results["a"].message.split()[-1]))
    pipeline.answer("repeat")
    assert first.key_origin is KeyOrigin.MINTED and pipeline.calls["repeat"][1].request_id == first.request_id


def test_equal_keys_of_different_sessions_and_sequences_give_different_calls():
    pipeline = Pipeline()
    scopes = [(0, "s"), (0, "t"), (1, ""), (2, "")]
    for sequence_id, session in scopes:
        pipeline.send(f"{sequence_id}{session}", sequence_id, session=session, request_id=1)
    assert len({request.request_id for _, request, _ in pipeline.calls.values()}) == len(scopes)
