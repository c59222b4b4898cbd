"""Histories in which a model's revisions differ in kind, or in their steps."""

import contextlib
from unittest import mock

import pytest

from shoal_cluster.core.request import Request
from tests.simulation import models, processes
from tests.simulation.models import _CONFIGS as CONFIGS
from tests.simulation.models import _ensemble as ensemble
from tests.simulation.scripted import scripted
from tests.simulation.test_histories import TO_LOG, refusing
from tests.simulation.test_late_and_forked import OVERLAPPING


@contextlib.contextmanager
def serving(*known, world=None, **configs):
    """A model of `configs` is a history, an echo or an ensemble, as each revision's config says."""
    others = processes.model_for

    def model_for(instance, spec):
        kind = models.History if spec.stateful else models.Echo
        return kind(instance, spec) if spec.name in configs else others(instance, spec)

    with (
        mock.patch.dict(CONFIGS, configs),
        mock.patch.object(processes, "model_for", model_for),
        scripted(*known, *configs, **world or {}) as s,
    ):
        yield s


def release(s, config, **options):
    CONFIGS["m"] = config
    s.world.deployments[0].load("m", 2, **options)
    s.wait(2)


def on_the_candidate(s):
    gateway = s.routers[0].gateway
    return next(name for name in "abcdefghijkl" if gateway.by_weight(gateway.resolve("m"), name).spec.version == 2)


def side_by_side(first, second):
    steps = models._MEMBER.format(first, "x", "side") + models._MEMBER.format(second, "x", "y")
    side = 'output {{ name: "side" data_type: TYPE_FP32 dims: -1 }}'
    return 'platform: "ensemble" ensemble_scheduling {{ ' + steps + " }} " + side


@pytest.mark.parametrize("key", [0, "b"])
def test_a_member_makes_no_first_call_after_its_ensemble_has_said_no(key):
    with serving("caller", m=side_by_side("caller", "echo")) as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.delays["caller"] = [0.5]
        assert s.say("m", models.REJECTED, key, **TO_LOG) == "INTERNAL no"
        assert s.say("history", 9, sequence_id="log") == [1, 9]


def test_an_equal_start_begins_again_once_one_of_two_members_has_lost_its_sequence():
    with serving(brief=CONFIGS["history"].replace("{idle_s}", "1"), m=side_by_side("brief", "history")) as s:

        def step(number, wait_s=0.3):
            return s.say("m", number, start=number == 1, number=number, wait_s=wait_s)

        step(1, wait_s=5)
        assert step(2) == "UNKNOWN unknown"
        assert [step(1), step(2)] == [[1], [1, 2]]


@pytest.mark.parametrize("key", [0, "b"])
@pytest.mark.parametrize(
    ("old", "new"),
    [(ensemble("caller", "echo"), ensemble("echo", "caller")), (ensemble("caller"), CONFIGS["caller"])],
    ids=["steps", "kind"],
)
def test_a_caller_that_runs_again_does_not_step_twice_through_a_changed_model(key, old, new):
    def serve(caller, batch, request):
        return caller.call(batch, Request(request.inputs, sequence_id=0 if caller.spec.name == "outer" else "log"))

    with (
        mock.patch.dict(models.CALLERS, outer="m", m="history"),
        mock.patch.object(models.Caller, "serve", serve),
        mock.patch.dict(CONFIGS, m=old),
        scripted("caller", "outer", "m") as s,
    ):
        s.say("history", 1, start=True, sequence_id="log")
        s.delays["outer"] = [0.01, 5]
        sent = s.send("outer", 2, key)
        s.wait(1)
        release(s, new)
        s.kill(*(p for p in s.world.living("outer") if p.service._stage.running))
        s.wait(15)
        assert sent.answer == ([1, 2] if key else "UNKNOWN unknown")
        assert s.say("history", 3, sequence_id="log") == [1, 2, 3]


def test_a_sequence_does_not_go_on_through_a_revision_with_other_stateful_members():
    with serving(other=CONFIGS["history"], m=side_by_side("other", "history")) as s:
        for name in "abcdef":
            s.say("m", 1, "a", start=True, sequence_id=name, wait_s=0.3)
        release(s, side_by_side("other", "echo"), on_trial=True)
        name = on_the_candidate(s)
        assert s.say("m", 2, "b", sequence_id=name) == "INVALID_ARGUMENT no"
        s.world.deployments[0].end_rollout("m", 2, False)
        s.wait(2)
        assert s.say("m", 2, "b", sequence_id=name) == [1, 2]


@pytest.mark.parametrize("keys", [(0, 0, 0, 0), "abcd", (0, "b", "c", "d"), ("a", 0, 0, 0)])
@pytest.mark.parametrize("between", [ensemble("echo"), ensemble("echo", "caller")], ids=["plain", "calling"])
def test_a_sequence_does_not_skip_steps_when_a_release_that_took_its_model_out_is_undone(keys, between):
    with serving("caller", m=ensemble("echo", "history")) as s:
        s.say("m", 1, keys[0], start=True)
        release(s, between)
        assert s.say("m", 2, keys[1], router=1) == "INVALID_ARGUMENT no"
        undo(s, ensemble("echo", "history"))
        assert s.say("m", 2, keys[2]) in ("INVALID_ARGUMENT no", [1, 2])
        assert s.say("m", 7, keys[3], start=True) == [7]


def test_a_sequence_goes_on_through_an_ensemble_whose_member_has_become_stateless():
    with serving(m=CONFIGS["history"], outside=ensemble("m")) as s:
        s.say("outside", 1, start=True)
        release(s, CONFIGS["echo"])
        assert [s.say("outside", 2), s.say("outside", 3, "c")] == [[1, 2], [1, 2, 3]]


def undo(s, config):
    CONFIGS["m"] = config
    s.world.deployments[0].load("m", 3)
    s.wait(2)


@pytest.mark.parametrize("keys", [(0, 0, 0), "abc"])
@pytest.mark.parametrize("between", [ensemble("echo"), CONFIGS["echo"]], ids=["ensemble", "plain"])
@pytest.mark.parametrize("when", ["on trial", "upstream", "outermost", "after a refused END"])
def test_a_step_is_refused_that_a_release_would_lead_past_its_stateful_model(when, between, keys):
    with serving(m=ensemble("echo", "history"), outside=ensemble("echo", "m")) as s:
        model, name = "outside" if when in ("on trial", "upstream") else "m", "s"
        for each in "abcdefs":
            s.say(model, 1, keys[0], start=True, sequence_id=each, wait_s=0.5)
        if when == "after a refused END":
            assert s.say(model, models.REJECTED, end=True) == "INTERNAL no"
        if when == "upstream":
            s.delays["echo"] = [1.5]
            second = s.send(model, 2, keys[1])
            s.wait(0.3)
        release(s, between, on_trial=when == "on trial")
        if when != "upstream":
            name = on_the_candidate(s) if when == "on trial" else name
            second = s.send(model, 2, keys[1], sequence_id=name)
        s.wait(2)
        assert second.answer == "INVALID_ARGUMENT no"


def test_a_start_that_is_repeated_during_such_a_release_does_not_hide_it():
    with serving(m=ensemble("history")) as s:
        s.say("m", 1, "a", start=True)
        release(s, ensemble("echo"))
        assert s.say("m", 1, "a", start=True) == [1]
        assert s.say("m", 2, "b") == "INVALID_ARGUMENT no"


@pytest.mark.parametrize("flag", ["start", "end"])
def test_a_start_or_an_end_that_is_refused_leaves_a_pipelines_count_alone(flag):
    with scripted("ensemble") as s:
        s.say("ensemble", 1, start=True, number=1)
        assert s.say("ensemble", models.REJECTED, **{flag: True}) == "INTERNAL no"
        assert s.say("ensemble", 2, number=2) == [1, 2]


def test_an_end_on_one_version_of_a_pipeline_leaves_the_count_of_another_alone():
    with serving(other=CONFIGS["history"], m=ensemble("history")) as s:
        release(s, ensemble("other"), on_trial=True)
        s.say("m", 1, start=True, version="1")
        s.say("m", 7, start=True, number=1, version="2")
        assert [s.say("m", 2, end=True, version="1"), s.say("m", 8, number=2, version="2")] == [[1, 2], [7, 8]]


def test_the_step_behind_a_start_that_streams_is_not_taken_for_one_of_the_sequence_before_a_release():
    def run(history, requests, execution):
        for index, result in enumerate(history.advance(requests)):
            history.instance.call_later(0.3, execution.emit, index, result)
        return [None] * len(requests)

    config = ensemble("history") + " model_transaction_policy {{ decoupled: true }}"
    with (
        mock.patch.dict(CONFIGS, m=config),
        mock.patch.object(models.History, "run", run),
        scripted("m", **OVERLAPPING) as s,
    ):
        s.send("m", 1, start=True)
        s.wait(1)
        release(s, config.replace("model_version: -1", "model_version: 1"))
        s.send("m", 7, "c", start=True, stream=1)
        step = s.send("m", 8, stream=1)
        s.wait(3)
        assert models.values_in(step.results[0].outputs["y"])[::2] == [7, 8]


def test_an_ensemble_that_has_stepped_waits_for_a_member_that_it_has_not_yet_seen_call():
    run = models.Echo.run

    def fail_step_2(echo, requests, execution):
        if models.values_in(requests[0].inputs["x"])[-2] == 2:
            echo.fail(requests, "it is rejected")
        return run(echo, requests, execution)

    members = {"inner": ensemble("history", "echo"), "m": side_by_side("inner", "caller")}
    with serving("caller", **members) as s, mock.patch.object(models.Echo, "run", fail_step_2):
        s.say("history", 0, start=True, sequence_id="log")
        s.say("m", 1, "a", start=True, **TO_LOG)
        s.delays["caller"] = [1.5]
        sent = s.send("m", 2, "b", router=1, **TO_LOG)
        while not sent.results:
            s.wait(0.05)
        assert sent.answer == "INTERNAL yes" and s.say("m", 3, "c", router=1, **TO_LOG) == [0, 1, 2, 3]


def test_a_keyed_request_does_not_fall_back_to_an_ensemble_with_other_steps():
    with serving("caller", "python_echo", m=ensemble("caller", "python_echo")) as s:
        s.say("history", 1, start=True, sequence_id="log")
        release(s, ensemble("echo", "caller", "python_echo"), on_trial=True)
        key, s.delays["python_echo"] = on_the_candidate(s), [1]
        s.send("m", 2, key, sequence_id=0, **TO_LOG)
        s.wait(0.8)
        s.kill(s.routers[0])
        with refusing("echo"):
            assert s.say("m", 2, key, sequence_id=0, router=1, wait_s=10, **TO_LOG) == "UNKNOWN unknown"
        assert s.say("m", 2, key, sequence_id=0, router=1, **TO_LOG) == [1, 2]


def test_the_numbers_of_one_version_of_a_pipeline_are_not_taken_for_anothers():
    with serving(other=CONFIGS["history"], m=ensemble("history")) as s:
        release(s, ensemble("other"), on_trial=True)
        s.say("m", 1, start=True, number=1, version="1")
        s.say("m", 2, number=2, version="1")
        s.say("m", 7, start=True, number=1, version="2")
        assert s.say("m", 2, number=2, version="1") == "OUT_OF_RANGE no"
        assert s.say("m", 3, "c", version="1") == [1, 2, 3]
        assert s.say("m", 9, number=3, version="2") == "OUT_OF_RANGE no"
        assert s.say("m", 8, number=2, version="2") == [7, 8]


@pytest.mark.parametrize("on_trial", [False, True])
def test_a_sequence_stays_on_its_stateful_version_beside_a_stateless_one(on_trial):
    with serving(m=CONFIGS["history"]) as s:
        for name in "pqrs":
            s.say("m", 1, start=True, sequence_id=name, wait_s=0.2)
        release(s, CONFIGS["echo"], on_trial=on_trial)
        assert [s.say("m", 2, sequence_id=name, wait_s=0.5) for name in "pqrs"] == [[1, 2]] * 4


def test_a_stateless_successor_does_not_answer_the_repeat_of_a_numbered_step():
    with serving(m=CONFIGS["history"]) as s:
        s.say("m", 1, start=True, number=1)
        release(s, CONFIGS["echo"])
        assert s.say("m", 2, number=2, end=True, wait_s=15) == [1, 2]
        assert s.say("m", 2, number=2, end=True) == "INVALID_ARGUMENT no"


def test_a_stream_keeps_its_order_through_a_pipeline_on_trial_against_a_stateful_version():
    with serving(m=CONFIGS["history"]) as s:
        release(s, ensemble("echo", "history"), on_trial=True)
        way = {"stream": 1, "sequence_id": on_the_candidate(s)}
        s.say("m", 1, start=True, **way)
        s.delays["echo"] = [1]
        s.send("m", 2, **way)
        s.wait(0.2)
        assert s.say("m", 3, wait_s=3, **way) == [1, 2, 3]


def test_a_step_does_not_pass_those_that_waited_while_their_pipeline_became_stateful():
    with serving(m=ensemble("echo", "history")) as s:
        s.say("m", 5, start=True, stream=1)
        s.delays |= {"echo": [3], "m": [1]}
        s.send("m", 6, end=True, stream=1)
        s.send("m", 1, start=True, stream=1)
        s.send("m", 2, stream=1)
        s.wait(0.2)
        release(s, CONFIGS["history"])
        s.wait(1.3)
        assert s.say("m", 3, stream=1, wait_s=5) == [1, 2, 3]


def test_another_version_of_a_member_counts_as_another_member():
    def naming(version):
        return ensemble("history").replace("model_version: -1", f"model_version: {version}")

    with serving(m=naming(1)) as s:
        s.world.deployments[0].load("history", 2, on_trial=True)
        s.wait(2)
        s.say("history", 7, start=True, version="2")
        s.say("m", 1, "a", start=True, version="1")
        release(s, naming(2))
        assert s.say("m", 2, "b") == "INVALID_ARGUMENT no"


def test_a_start_ends_the_sequence_on_a_revision_that_its_tensors_do_not_fit():
    with serving(m=CONFIGS["history"]) as s:
        s.say("m", 1, start=True)
        release(s, side_by_side("echo", "history"))
        s.say("m", 7, start=True, outputs=("y", "side"))
        assert s.say("m", 8, outputs=("y",)) == [7, 8]


def test_the_keys_of_a_stateful_models_calls_end_with_its_own():
    brief = CONFIGS["stateful_caller"].replace("{idle_s}", "5")
    with mock.patch.dict(CONFIGS, stateful_caller=brief), scripted("stateful_caller") as s:

        def step(value, key, start=False):
            return s.say("stateful_caller", value, key, start=start, parameters={"sequence_id": "s", "start": start})

        step(1, "a", start=True)
        step(2, "b")
        s.wait(200)
        assert [step(1, "a", start=True), step(9, "c")] == [[1], [1, 9]]
