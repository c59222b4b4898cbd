import numpy as np
import pytest

from shoal_cluster.config.ensemble import member_problems, steps_of
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.request import Response
from shoal_cluster.scheduling.effects import Reach
from shoal_cluster.scheduling.ensemble_run import EnsembleRun
from tests.support.models import XY, write_model
from tests.support.pipelines import DECOUPLED, ensemble
from tests.support.specs import request_of, revisions_of, spec_of

Z = 'output { name: "z" data_type: TYPE_FP32 dims: -1 }\n'
ONE = np.ones((1, 1), np.float32)


class Members:
    def __init__(self, config):
        self.spec, self.calls, self.cancelled = spec_of(config), [], []

    def spec_of(self, step):
        return self.spec

    def could_step(self, step):
        return False

    def reach_of(self, step):
        return Reach.CALLS | Reach.STEPS if self.could_step(step) else Reach.NONE

    def submit_step(self, step, request, reply, deadline):
        self.calls.append((request, reply, deadline))
        reply.on_cancel = lambda: self.cancelled.append(step.model)


def start(config, request, member=XY):
    spec, members, results = spec_of(config), Members(member), []
    run = EnsembleRun(spec, steps_of(spec.config), members, request, results.append, deadline=9)
    run.start()
    return run, members, results


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (ensemble("a x>y", "b x>y"), "two producers"),
        (ensemble("a nowhere>y"), "can never run"),
        (ensemble("a x>y", "b x>spare"), "no output depends on step 'b'"),
        (ensemble("a x>y", tensors=XY + Z), "no step produces output 'z'"),
        (ensemble("a x>y") + "instance_group {}", "has no instances"),
    ],
)
def test_a_wrong_graph_is_refused(tmp_path, config, complaint):
    with pytest.raises(ConfigError, match=complaint):
        revisions_of(write_model(tmp_path, "m", config))


@pytest.mark.parametrize(
    ("member", "complaint"),
    [
        (XY.replace("8", "4"), "smaller max_batch_size"),
        (XY.replace('"x"', '"w"'), "also needs"),
        (XY + DECOUPLED, "side by side"),
    ],
)
def test_members_that_do_not_fit_are_refused(member, complaint):
    spec = spec_of(ensemble("a x>y", "b x>z", tensors=XY + Z))
    assert complaint in " ".join(problem.message for problem in member_problems(spec, lambda step: spec_of(member)))


def test_branches_run_at_once_inherit_everything_and_are_cancelled_together():
    def launch():
        request = request_of({"x": ONE}, priority=3, timeout_us=5, sequence_id="s", start=True, request_id=7)
        return start(ensemble("a x>y", "b x>z", tensors=XY + Z), request)

    run, members, _ = launch()
    inherited = [(r.priority, r.timeout_us, r.sequence_id, r.start, deadline) for r, _, deadline in members.calls]
    assert inherited == [(3, 5, "s", True, 9)] * 2
    keys = [request.request_id for request, _, _ in members.calls]
    assert len({*keys, 7}) == 3 and keys == [request.request_id for request, _, _ in launch()[1].calls]
    run.cancel()
    assert sorted(members.cancelled) == ["a", "b"]


def test_an_omitted_optional_input_is_passed_on_as_absent():
    _, members, results = start(ensemble("a x>y", tensors=XY.replace("-1 }", "-1 optional: true }", 1)), request_of({}))
    ((request, reply, _),) = members.calls
    reply.send(Response({}))
    assert (request.inputs, results[0].outputs) == ({}, {})


def test_a_leading_one_is_removed_for_a_model_that_does_not_batch_and_added_again():
    _, members, results = start(ensemble("a x>y"), request_of({"x": ONE}), XY.replace("8", "0"))
    ((request, reply, _),) = members.calls
    reply.send(Response({"y": request.inputs["x"]}))
    assert (request.inputs["x"].shape, results[0].outputs["y"].shape) == ((1,), (1, 1))


@pytest.mark.parametrize(("value", "start"), [(True, True), (1, True), (0, False)])
def test_a_steps_response_sets_the_sequence_flags_of_later_steps(value, start):
    _, members, _ = start_chain({"sequence_start": value, "sequence_id": 5})
    request = members.calls[1][0]
    assert request.start is start and request.sequence_id == 5


@pytest.mark.parametrize("parameters", [{"sequence_end": "yes"}, {"sequence_id": 1.5}, {"sequence_id": True}])
def test_a_sequence_parameter_of_the_wrong_type_fails_the_request_by_name(parameters):
    _, members, (failure,) = start_chain(parameters)
    assert len(members.calls) == 1 and next(iter(parameters)) in failure.message


def start_chain(parameters):
    run, members, results = start(ensemble("a x>half", "b half>y"), request_of({"x": ONE}))
    request, reply, _ = members.calls[0]
    reply.send(Response({"y": request.inputs["x"]}, parameters))
    return run, members, results
