"""The keys that an ensemble gives its calls, and what its failures say of the sequences that it leads to."""

import pytest

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Failure, Response
from shoal_cluster.scheduling.effects import Reach
from shoal_cluster.scheduling.ensemble_scheduler import EnsembleScheduler
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.validation import RequestValidator
from tests.support.models import XY
from tests.support.pipelines import DECOUPLED, ensemble
from tests.support.specs import account_of, request_of, spec_of
from tests.unit.scheduling.test_ensembles import ONE

REFUSED = Failure(Code.UNAVAILABLE, "refused")


class Pipeline:
    """An ensemble of a stateless model "before", a stateful one "state", and a stateless one "after"."""

    def __init__(self, limit=0, state="", stateful=("state",)):
        self.spec = spec_of(ensemble("before x>a", "state a>b", "after b>y", extra=f"max_inflight_requests: {limit}"))
        self.members = {
            name: spec_of(f"{XY} sequence_batching {{}} {state}" if name in stateful else XY)
            for name in ("before", "state", "after")
        }
        self.started = []
        self.scheduler = EnsembleScheduler(self.spec, self, Counts(), account_of(), lambda: 0)
        self.calls, self.pending, self.results = {}, {}, {}

    def spec_of(self, step):
        return self.members[step.model]

    def could_step(self, step):
        return self.members[step.model].stateful

    def reach_of(self, step):
        return Reach.CALLS | Reach.STEPS if self.could_step(step) else Reach.NONE

    def submit_step(self, step, request, reply, deadline):
        self.calls[request.id] = step.model, request, reply

    def send(self, name, sequence_id=1, **fields):
        request = request_of({"x": ONE}, id=name, sequence_id=sequence_id, **fields)
        reply = CallbackReply(lambda result: self.results.update({name: result}))
        reply.on_started = lambda: self.started.append(name)
        self.pending[name] = self.scheduler.submit(request, RequestValidator(self.spec).validate(request), reply, 0)
        self.scheduler.advance(0)

    def answer(self, name, result=None, times=1):
        for _ in range(times):
            model, request, reply = self.calls.pop(name)
            reply.send(result or Response({"y": request.inputs["x"]}, stepped=self.members[model].stateful))
            self.scheduler.advance(0)

    def places(self):
        return {name: model for name, (model, _, _) in self.calls.items()}


def test_a_step_that_waits_for_a_slot_leaves_room_for_other_sequences():
    pipeline = Pipeline(limit=1)
    for name, sequence_id in (("a", 1), ("other", 2)):
        pipeline.send(name, sequence_id)
    assert pipeline.places() == {"a": "before"}
    pipeline.answer("a")
    assert pipeline.places() == {"a": "state", "other": "before"}


@pytest.mark.parametrize(("stateful", "started"), [(["state"], ["a"]), (["state", "after"], [])])
def test_the_next_step_may_follow_once_the_last_sequence_has_started_a_streaming_one(stateful, started):
    pipeline = Pipeline(state=DECOUPLED, stateful=stateful)
    pipeline.send("a")
    pipeline.answer("a")
    assert not pipeline.started
    if on_started := pipeline.calls["a"][2].on_started:
        on_started()
    assert pipeline.started == started


def test_closing_fails_a_step_before_the_sequence_as_not_run_and_one_at_it_as_unknown():
    pipeline = Pipeline()
    pipeline.send("a")
    pipeline.send("b", 2)
    pipeline.answer("a")
    pipeline.scheduler.close(REFUSED, 0)
    assert [pipeline.results[name].code for name in "ab"] == [Code.UNKNOWN, Code.UNAVAILABLE]
    assert pipeline.scheduler.unfinished == 0


@pytest.mark.parametrize(
    ("stateful", "passed", "applied"),
    [
        (["state"], 0, Applied.NO),
        (["state"], 2, Applied.YES),
        (["before", "after"], 1, Applied.UNKNOWN),
        (["before", "after"], 2, Applied.UNKNOWN),
    ],
)
def test_a_members_error_is_applied_only_if_every_sequence_has_had_the_step(stateful, passed, applied):
    pipeline = Pipeline(stateful=stateful)
    pipeline.send("a")
    pipeline.answer("a", times=passed)
    pipeline.answer("a", Failure(Code.INTERNAL, "it raised"))
    assert pipeline.results["a"].applied is applied


@pytest.mark.parametrize(("passed", "code"), [(0, Code.UNAVAILABLE), (1, Code.UNAVAILABLE), (2, Code.UNKNOWN)])
def test_a_refusal_is_unknown_only_after_the_sequence_has_taken_the_step(passed, code):
    pipeline = Pipeline()
    pipeline.send("a")
    pipeline.answer("a", times=passed)
    pipeline.answer("a", REFUSED)
    assert pipeline.results["a"].code is code


def test_equal_keys_of_different_sessions_and_sequences_give_different_calls():
    pipeline = Pipeline()
    scopes = [(0, "s"), (0, "t"), (1, ""), (2, "")]
    for sequence_id, session in scopes:
        pipeline.send(f"{sequence_id}{session}", sequence_id, session=session, request_id=1)
    assert len({request.request_id for _, request, _ in pipeline.calls.values()}) == len(scopes)


def test_a_failure_waits_for_the_step_beside_it_so_that_it_can_say_what_was_applied():
    pipeline, replies = Pipeline(), {}
    pipeline.spec = spec_of(
        ensemble("before x>a", "state x>y", tensors=XY + 'output { name: "a" data_type: TYPE_FP32 dims: -1 }')
    )
    pipeline.scheduler = EnsembleScheduler(pipeline.spec, pipeline, Counts(), account_of(), lambda: 0)
    pipeline.submit_step = lambda step, request, reply, deadline: replies.update({step.model: reply})
    pipeline.send("a")
    replies["before"].send(Failure(Code.INTERNAL, "it raised"))
    assert not pipeline.results
    replies["state"].send(Response({"y": ONE}, stepped=True))
    assert pipeline.results["a"].applied is Applied.YES and "it raised" in pipeline.results["a"].message
