"""Histories in which a release could lead a step past the state that its sequence has."""

from unittest import mock

import msgspec
import pytest

from shoal_cluster.core.request import KeyOrigin
from shoal_cluster.sequences import journal
from tests.simulation import models
from tests.simulation.models import _CONFIGS as CONFIGS
from tests.simulation.models import _ensemble as ensemble
from tests.simulation.processes import Deployment, Instance
from tests.simulation.scripted import scripted
from tests.simulation.test_histories import TO_LOG, refusing
from tests.simulation.test_revisions import on_the_candidate, release, serving, side_by_side, undo
from tests.simulation.test_shared_ids import in_place

with_and_without_keys = pytest.mark.parametrize("keys", [(0, 0, 0, 0), "abcd"])


def call(s, model, value, key=0, *, start=False):
    """Sends a step whose parameters tell a calling model to pass it on under the same ID."""
    return s.say(model, value, key, start=start, parameters={"sequence_id": "s", "start": start})


def on_the_baseline(s):
    gateway = s.routers[0].gateway
    return next(name for name in "abcdefghijkl" if gateway.by_weight(gateway.resolve("m"), name).spec.version == 1)


@with_and_without_keys
@pytest.mark.parametrize("model", ["m", "outside"])
def test_a_router_that_has_not_heard_that_a_model_is_stateful_answers_no_step(model, keys):
    with serving(m=CONFIGS["echo"], outside=ensemble("m")) as s, mock.patch.object(s.routers[1], "follow"):
        release(s, CONFIGS["history"])
        assert s.say(model, 1, keys[0], start=True, wait_s=0.3) == [1]
        assert s.say(model, 2, keys[1], router=1, wait_s=0.3) == "FAILED_PRECONDITION no"
        assert s.say(model, 2, keys[1]) == [1, 2]


@with_and_without_keys
def test_a_server_that_has_only_the_stateless_successor_answers_no_step_until_a_start(keys):
    with serving(m=CONFIGS["history"]) as s:
        s.say("m", 1, keys[0], start=True)
        s.world.deployments.append(other := Deployment(s.world, "b"))
        s.wait(2)
        CONFIGS["m"] = CONFIGS["echo"]
        other.load("m", 2)
        del other.revisions["m.1"], other.withdrawn["m.1"]
        for instance in [p for p in other.members if isinstance(p, Instance) and p.kind == "m" and p.spec.stateful]:
            other.members.remove(instance)
            instance.die()
        other.publish()
        s.wait(3)
        s.routers[1] = next(router for router in s.world.living("router") if router.deployment is other)
        assert s.say("m", 2, keys[1], router=1) == "FAILED_PRECONDITION no"
        assert [s.say("m", 7, keys[2], start=True, router=1), s.say("m", 8, keys[3], router=1)] == [[7], [8]]
        assert s.say("m", 9) == "INVALID_ARGUMENT no"


@with_and_without_keys
def test_a_step_that_fits_only_the_stateless_successor_is_refused(keys):
    with serving(m=CONFIGS["history"]) as s:
        s.say("m", 1, keys[0], start=True)
        release(s, side_by_side("echo", "echo"))
        assert s.say("m", 2, keys[1], outputs=("y", "side")) == "FAILED_PRECONDITION no"
        assert s.say("m", 2, keys[2], outputs=("y",)) == [1, 2]


@pytest.mark.parametrize("model", ["m", "outside"])
@pytest.mark.parametrize("after_s", [5, 100])
def test_a_sequence_that_is_lost_does_not_go_on_with_the_stateless_successor(model, after_s):
    unrepeatable = {"has_snapshots": False, "noisy": True}
    with serving(world=unrepeatable, m=CONFIGS["history"], outside=ensemble("m")) as s:
        s.say(model, 1, start=True)
        owner = s.owner("m")
        release(s, CONFIGS["echo"])
        s.kill(owner)
        s.wait(after_s)
        assert [s.say(model, 2, wait_s=8), s.say(model, 3)] == ["INVALID_ARGUMENT no"] * 2
        assert [s.say(model, 7, start=True), s.say(model, 8)] == [[7], [8]]


def test_a_sequence_that_has_expired_does_not_go_on_with_the_stateless_successor():
    with serving(m=CONFIGS["history"].replace("{idle_s}", "5")) as s:
        s.say("m", 1, start=True)
        release(s, CONFIGS["echo"])
        s.wait(8)
        assert s.say("m", 2) == "INVALID_ARGUMENT no"


@with_and_without_keys
def test_a_step_is_refused_once_a_member_that_calls_has_left(keys):
    with serving("caller", "python_echo", m=ensemble("python_echo", "caller")) as s:
        call(s, "m", 1, keys[0], start=True)
        release(s, ensemble("python_echo"))
        assert call(s, "m", 2, keys[1]) == "INVALID_ARGUMENT no"
        undo(s, ensemble("python_echo", "caller"))
        assert call(s, "m", 2, keys[1]) == [1, 2]


@with_and_without_keys
def test_a_member_that_calls_does_not_come_back_to_the_sequence_before(keys):
    with serving("caller", "python_echo", m=ensemble("python_echo", "caller")) as s:
        call(s, "m", 1, keys[0], start=True)
        release(s, ensemble("python_echo"))
        assert call(s, "m", 7, keys[1], start=True) == [7]
        undo(s, ensemble("python_echo", "caller"))
        assert call(s, "m", 8, keys[2]) == "INVALID_ARGUMENT no"


@with_and_without_keys
def test_a_step_that_a_nested_pipeline_refuses_is_not_said_to_be_applied(keys):
    members = {"other": CONFIGS["history"], "m": ensemble("python_echo", "caller")}
    with serving("caller", "python_echo", outside=side_by_side("other", "m"), **members) as s:
        call(s, "outside", 1, keys[0], start=True)
        release(s, ensemble("python_echo"))
        s.wait(10)
        assert call(s, "outside", 2, keys[1]) == "UNKNOWN unknown"


def test_a_member_on_trial_counts_as_the_version_that_the_id_goes_to():
    with serving(m=CONFIGS["python_echo"], outside=ensemble("m", "history")) as s:
        for name in "abcdefghijkl":
            s.say("outside", 1, start=True, sequence_id=name, wait_s=0.3)
        release(s, CONFIGS["echo"], on_trial=True)
        got = [s.say("outside", 2, sequence_id=name) for name in (on_the_candidate(s), on_the_baseline(s))]
        assert got == ["INVALID_ARGUMENT no", [1, 2]]


def test_a_sequence_goes_on_when_plain_members_come_and_a_python_one_is_released():
    with serving("python_echo", m=ensemble("python_echo", "history")) as s:
        s.say("m", 1, start=True)
        s.world.deployments[0].load("python_echo", 2)
        release(s, ensemble("python_echo", "echo", "history"))
        assert s.say("m", 2) == [1, 2]


@pytest.mark.parametrize("new", [ensemble("echo"), CONFIGS["echo"]], ids=["ensemble", "plain"])
def test_a_start_that_is_repeated_while_it_runs_does_not_hide_a_release(new):
    with serving(m=ensemble("history")) as s:
        s.delays["history"] = [4]
        s.send("m", 1, "a", start=True)
        s.wait(0.5)
        release(s, new)
        got = [s.say("m", 1, "a", start=True, router=1, wait_s=4) for _ in range(2)]
        assert got == ["UNKNOWN unknown", [1]] and s.say("m", 2, "b", router=1) == "INVALID_ARGUMENT no"


@pytest.mark.parametrize("old", [CONFIGS["history"], ensemble("other")], ids=["stateful", "ensemble"])
@pytest.mark.parametrize("version", ["", "1"])
def test_a_step_without_a_version_follows_a_later_start_that_names_a_pipeline(old, version):
    with serving(m=old, other=CONFIGS["history"]) as s:
        s.say("m", 1, start=True, version=version)
        s.say("m", 2, end=not version, version=version)
        release(s, ensemble("history"))
        assert [s.say("m", 7, start=True, version="2"), s.say("m", 8)] == [[7], [7, 8]]


@pytest.mark.parametrize("last", [{}, {"key": "b", "end": True}])
def test_a_sequence_that_has_ended_does_not_vouch_for_a_later_one(last):
    with serving("python_echo", m=ensemble("python_echo")) as s:
        s.say("m", 1, start=True)
        s.say("m", 2, end=True)
        release(s, ensemble("python_echo", "history"), on_trial=True)
        s.say("m", 7, start=True, version="2")
        s.world.deployments[0].end_rollout("m", 2, False)
        s.wait(2)
        assert s.say("m", 8, **last) == "INVALID_ARGUMENT no"


@pytest.mark.parametrize("old", [ensemble("echo"), CONFIGS["echo"]], ids=["ensemble", "plain"])
def test_a_stateful_member_that_is_added_does_not_get_the_steps_of_an_earlier_start(old):
    with serving(m=old) as s:
        s.say("history", 1, start=True)
        s.say("m", 7, start=True)
        release(s, ensemble("echo", "history"))
        assert [s.say("m", 8), s.say("history", 2)] == ["INVALID_ARGUMENT no", [1, 2]]


def test_steps_may_be_sent_right_behind_a_start_that_takes_over_an_id():
    with serving(m=CONFIGS["history"]) as s:
        s.say("m", 1, start=True, end=True)
        release(s, CONFIGS["echo"])
        s.wait(100)
        sent = [s.send("m", value, start=value == 7, stream=1) for value in (7, 8, 9)]
        s.wait(2)
        assert [each.answer for each in sent] == [[7], [8], [9]]


@with_and_without_keys
def test_each_version_of_a_pipeline_is_held_to_its_own_start(keys):
    with serving(m=ensemble("history"), other=CONFIGS["history"]) as s:
        release(s, ensemble("other"), on_trial=True)
        s.say("m", 1, keys[0], start=True, version="1")
        s.say("m", 7, keys[1], start=True, version="2")
        with mock.patch.object(s.world.deployments[0], "current", lambda model: ["m.1"]):
            in_place(s, ensemble("echo"), "m.1b")
        assert s.say("m", 2, keys[2], version="1") == "INVALID_ARGUMENT no"
        assert s.say("m", 8, keys[3], version="2") == [7, 8]


def test_a_named_version_and_the_default_one_have_their_own_members():
    with serving(m=ensemble("history"), other=CONFIGS["history"]) as s:
        release(s, ensemble("other"), on_trial=True)
        name = on_the_baseline(s)
        s.say("m", 1, start=True, sequence_id=name)
        s.say("m", 7, start=True, version="2", sequence_id=name)
        assert [s.say("m", 2, sequence_id=name), s.say("m", 8, version="2", sequence_id=name)] == [[1, 2], [7, 8]]


@with_and_without_keys
def test_a_member_that_was_not_loaded_at_the_start_hides_no_change_of_the_others(keys):
    with serving(other=CONFIGS["echo"], m=side_by_side("other", "history")) as s:
        s.world.deployments[0].keep_only("other", 9)
        s.world.deployments[0].publish()
        s.wait(4)
        assert s.say("m", 1, keys[0], start=True, outputs=("y",)) == [1]
        release(s, ensemble("echo"))
        assert s.say("m", 2, keys[1]) == "INVALID_ARGUMENT no"


@with_and_without_keys
def test_a_start_that_has_replaced_a_sequence_and_then_fails_does_not_say_no(keys):
    with serving(m=ensemble("echo", "history")) as s:
        s.say("m", 1, keys[0], start=True)
        release(s, ensemble("echo"))
        assert s.say("m", models.REJECTED, keys[1], start=True) == "UNKNOWN unknown"


def test_a_step_is_not_let_through_because_the_journal_has_an_error():
    with serving(m=ensemble("history")) as s:
        s.say("m", 1, start=True)
        release(s, CONFIGS["echo"])
        s.wait(100)
        journaled = s.routers[0].gateway.journaled
        journaled.table = msgspec.structs.replace(journaled.table, journal_error="is full")
        assert s.say("m", 2, wait_s=0.5) == "INVALID_ARGUMENT no"


def test_the_numbers_of_a_pipeline_do_not_get_the_answers_of_its_stateful_predecessor():
    def run(first):
        return [s.say("m", first if n == 1 else n, start=n == 1, end=n == 3, number=n) for n in (1, 2, 3)]

    with serving(m=CONFIGS["history"]) as s:
        s.say("m", 1, start=True, sequence_id="keeps it loaded")
        run(1)
        release(s, ensemble("history"))
        assert run(7) == [[7], [7, 2], [7, 2, 3]]


@with_and_without_keys
def test_a_pipeline_does_not_say_no_to_a_start_that_has_replaced_a_members_sequence(keys):
    with serving(m=CONFIGS["history"], outside=ensemble("m", "echo")) as s:
        s.say("outside", 1, keys[0], start=True)
        release(s, CONFIGS["echo"])
        with refusing("echo"):
            assert s.say("outside", 7, keys[1], start=True) == "UNKNOWN unknown"


def test_a_keyed_step_is_repeated_through_a_pipeline_beside_its_stateful_predecessor():
    with serving("python_echo", m=CONFIGS["history"], outside=ensemble("m", "history")) as s:
        s.say("m", 1, start=True, sequence_id="keeps it loaded")
        release(s, ensemble("python_echo"))
        s.say("outside", 1, "a", start=True)
        with refusing("history"):
            assert s.say("outside", 2, "b") == "UNAVAILABLE no"
        assert s.say("outside", 2, "b", router=1) == [1, 2]


def test_a_member_that_has_become_another_kind_is_noticed_at_any_later_time():
    with serving("caller", m=ensemble("caller"), outside=ensemble("m")) as s:
        call(s, "outside", 1, start=True)
        release(s, CONFIGS["python_echo"])
        s.wait(70)
        s.world.deployments[0].publish()
        assert call(s, "outside", 2) == "INVALID_ARGUMENT no"


def test_an_id_whose_starts_go_to_a_member_is_free_again_after_its_end():
    with serving("python_echo", m=ensemble("history")) as s:
        s.say("history", 1, start=True)
        s.say("m", 2)
        s.say("m", 3, end=True)
        release(s, ensemble("python_echo", "history"))
        assert [s.say("history", 7, start=True), s.say("m", 8)] == [[7], [7, 8]]


def test_a_start_on_a_stateless_version_leaves_the_sequence_that_names_a_stateful_one():
    with serving(m=CONFIGS["history"]) as s:
        release(s, CONFIGS["echo"], on_trial=True)
        own = {"sequence_id": on_the_candidate(s)}
        s.say("m", 1, start=True, version="1", **own)
        s.say("m", 7, start=True, **own)
        assert [s.say("m", 8, **own), s.say("m", 2, version="1", **own)] == [[8], [1, 2]]


def test_a_stateful_revision_that_is_back_does_not_answer_a_pipelines_numbers():
    with serving(m=CONFIGS["history"]) as s:
        s.say("m", 1, start=True, number=1)
        s.say("m", 2, end=True, number=2)
        release(s, ensemble("history"))
        s.say("m", 7, start=True, number=1)
        undo(s, CONFIGS["history"])
        assert s.say("m", 2, end=True, number=2) == "INVALID_ARGUMENT no"


def test_an_end_that_is_noted_late_leaves_the_next_starts_note():
    with serving(m=ensemble("history")) as s:
        s.say("m", 1, start=True)
        s.delays["history"] = [0.5]
        s.send("m", 2, end=True)
        s.wait(0.2)
        s.world.clock.cut_until[frozenset((s.routers[0], *s.world.living("journal")))] = s.world.clock.now + 1.5
        s.wait(0.5)
        s.say("m", 7, start=True, router=1)
        release(s, CONFIGS["echo"])
        assert s.say("m", 8, router=1) == "INVALID_ARGUMENT no"


def test_a_sequence_whose_start_went_past_a_caller_is_noted_at_its_first_call():
    with serving("caller", m=ensemble("caller")) as s:
        s.say("history", 1, start=True)
        assert call(s, "m", 2) == [1, 2]
        release(s, ensemble("echo"))
        assert call(s, "m", 3) == "INVALID_ARGUMENT no"


def test_a_pipeline_does_not_say_no_while_a_member_that_has_replaced_a_sequence_runs():
    with serving(m=ensemble("history"), outside=side_by_side("echo", "m")) as s:
        s.say("outside", 1, start=True)
        release(s, CONFIGS["echo"])
        s.delays["m"] = [1]
        assert s.say("outside", models.REJECTED, start=True) == "UNKNOWN unknown"


def test_a_step_is_refused_whose_output_no_longer_needs_the_stateful_member():
    with serving(m=side_by_side("echo", "history")) as s:
        s.say("m", 1, start=True, outputs=("y",))
        release(s, side_by_side("history", "echo"))
        assert s.say("m", 2, outputs=("y",)) == "INVALID_ARGUMENT no"


def test_a_late_repeat_of_a_numbered_end_does_not_run_on_a_plain_successor():
    with serving(m=ensemble("history")) as s:
        s.say("m", 1, "a", start=True, number=1)
        s.say("m", 2, "b", end=True, number=2)
        release(s, CONFIGS["echo"])
        s.wait(70)
        assert s.say("m", 2, "b", end=True, number=2) == "INVALID_ARGUMENT no"


@with_and_without_keys
def test_a_stream_keeps_the_gap_of_a_step_that_a_plain_successor_has_refused(keys):
    with serving(m=ensemble("history")) as s:
        s.say("m", 1, keys[0], start=True, stream=1)
        release(s, CONFIGS["echo"])
        s.wait(4)
        assert s.say("m", 2, keys[1], stream=1) == "INVALID_ARGUMENT no"
        undo(s, ensemble("history"))
        assert s.say("m", 3, keys[2], stream=1) in ("INVALID_ARGUMENT no", "FAILED_PRECONDITION no")


def test_an_end_that_is_cut_short_does_not_run_again_on_a_members_plain_successor():
    with serving("python_echo", m=ensemble("history"), outside=ensemble("m", "python_echo")) as s:
        s.say("outside", 1, start=True, number=1)
        s.delays["python_echo"] = [2]
        s.send("outside", 2, number=2, end=True)
        s.wait(1)
        s.kill(s.routers[0])
        release(s, CONFIGS["echo"])
        s.wait(70)
        assert s.say("outside", 2, number=2, end=True, router=1, wait_s=6) == "INVALID_ARGUMENT no"


def test_a_start_with_only_a_number_is_not_applied_again_through_other_members():
    with serving("caller", "python_echo", m=ensemble("caller")) as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.say("m", 2, start=True, number=1, **TO_LOG)
        release(s, ensemble("python_echo", "caller"))
        assert s.say("m", 2, start=True, number=1, **TO_LOG) == "UNKNOWN unknown"
        assert s.say("history", 9, sequence_id="log") == [1, 2, 9]


def test_a_member_that_became_stateful_under_the_start_is_missed_when_it_leaves():
    with serving(m=CONFIGS["echo"], outside=ensemble("echo", "m")) as s:
        s.delays["echo"] = [1]
        s.send("outside", 1, start=True)
        s.wait(0.3)
        release(s, CONFIGS["history"])
        CONFIGS["outside"] = ensemble("echo")
        s.world.deployments[0].load("outside", 2)
        s.wait(2)
        assert s.say("outside", 3) == "INVALID_ARGUMENT no"


def test_a_start_ends_the_sequence_that_names_its_version():
    with serving(m=CONFIGS["history"]) as s:
        s.say("m", 1, start=True, version="1")
        in_place(s, ensemble("history"), "m.1b")
        assert [s.say("m", 7, start=True), s.say("m", 8, version="1")] == [[7], "INVALID_ARGUMENT no"]


def test_a_numbered_sequence_goes_on_when_its_models_stateful_predecessor_has_gone():
    with serving(m=CONFIGS["history"]) as s:
        s.say("m", 1, start=True, sequence_id="keeps it loaded")
        release(s, CONFIGS["echo"])
        s.say("m", 1, "a", start=True, number=1)
        s.say("m", 2, end=True, sequence_id="keeps it loaded", wait_s=15)
        assert not s.routers[0].gateway.plan("m").stateful and s.say("m", 2, "b", number=2) == [2]


def test_a_step_that_was_refused_during_a_release_runs_under_its_key_once_that_is_undone():
    with serving(m=ensemble("history"), outside=ensemble("m")) as s:
        s.say("outside", 1, "a", start=True)
        release(s, CONFIGS["echo"])
        s.wait(4)
        assert s.say("outside", 2, "b") == "INVALID_ARGUMENT no"
        undo(s, ensemble("history"))
        assert s.say("outside", 2, "b") == [1, 2]


def test_a_start_with_only_a_number_is_not_applied_again_by_a_stateful_successor():
    with (
        mock.patch.dict(models.CALLERS, m="history"),
        mock.patch.dict(CONFIGS, m=ensemble("caller")),
        scripted("caller", "m") as s,
    ):
        s.say("history", 1, start=True, sequence_id="log")
        s.say("m", 2, start=True, number=1, **TO_LOG)
        release(s, CONFIGS["stateful_caller"])
        assert s.say("m", 2, start=True, number=1, **TO_LOG) == "UNKNOWN unknown"
        assert s.say("history", 9, sequence_id="log") == [1, 2, 9]


def test_the_repeat_of_an_end_that_outlasts_its_key_does_not_run_on_a_plain_successor():
    with serving(m=ensemble("history")) as s:
        s.say("m", 1, "a", start=True)
        s.say("m", 2, "b", end=True, router=1)
        release(s, CONFIGS["echo"])
        s.routers[0].paused_until = s.world.clock.now + 60
        assert s.say("m", 2, "b", end=True, wait_s=63) == "INVALID_ARGUMENT no"


def test_an_end_that_leaves_out_a_stateful_member_does_not_close_the_way():
    with serving(other=CONFIGS["history"], m=side_by_side("other", "history")) as s:
        s.say("m", 1, start=True)
        s.send("m", 2, end=True, outputs=("side",))
        s.wait(2)
        release(s, side_by_side("other", "echo"))
        assert s.say("m", 3, outputs=("y",)) == "INVALID_ARGUMENT no"


@pytest.mark.parametrize("key", [0, "b"])
def test_the_late_repeat_of_an_end_on_a_stateful_version_does_not_enter_a_pipelines_sequence(key):
    with serving(m=ensemble("history")) as s:
        release(s, CONFIGS["history"], on_trial=True)
        own = {"sequence_id": on_the_baseline(s)}
        s.say("m", 1, start=True, number=1, **own)
        s.say("m", 7, start=True, number=1, version="2", **own)
        assert s.say("m", 8, key, end=True, number=2, wait_s=65, **own) == [7, 8]
        assert s.say("m", 8, key, end=True, number=2, **own) == "INVALID_ARGUMENT no"


def test_a_start_replaces_the_way_that_named_its_version():
    with serving(m=ensemble("echo")) as s:
        s.say("m", 1, start=True, version="1")
        in_place(s, ensemble("echo", "history"), "m.1b")
        assert [s.say("m", 7, start=True), s.say("m", 8, version="1")] == [[7], [7, 8]]
        in_place(s, ensemble("echo"), "m.1c")
        assert s.say("m", 9, version="1") == "INVALID_ARGUMENT no"


def test_a_start_from_a_shared_batch_replaces_no_way():
    with serving(m=ensemble("history")) as s:
        s.say("m", 1, start=True)
        release(s, CONFIGS["echo"])
        barred = s.send("m", 7, start=True, barred=True)
        assert s.say("m", 2) == "INVALID_ARGUMENT no" and barred.results[-1].voids


def test_a_step_that_names_a_version_is_not_given_to_an_older_one_that_its_tensors_fit():
    with serving(m=CONFIGS["history"]) as s:
        s.say("m", 1, start=True)
        release(s, CONFIGS["history"] + ' input {{ name: "z" data_type: TYPE_FP32 dims: -1 }}')
        assert [s.say("m", 8, version="2"), s.say("m", 2)] == ["INVALID_ARGUMENT no", [1, 2]]


def test_a_start_on_a_stateful_revision_replaces_the_way_before_it():
    with serving(m=ensemble("history"), other=CONFIGS["history"]) as s:
        s.say("m", 1, start=True)
        release(s, CONFIGS["history"])
        s.say("m", 5, start=True, end=True)
        undo(s, ensemble("other"))
        assert [s.say("m", 7, start=True, version="3"), s.say("m", 8)] == [[7], [7, 8]]


def test_a_sequence_that_goes_on_keeps_its_way_among_newer_ones(monkeypatch):
    monkeypatch.setattr(journal, "MAX_NOTES", 3)
    with serving(m=ensemble("history")) as s:
        s.say("m", 0, start=True)
        for step, other in enumerate("abcd", 1):
            s.say("m", 9, start=True, sequence_id=other)
            assert s.say("m", step) == list(range(step + 1))
        release(s, ensemble("echo"))
        assert s.say("m", 5) == "INVALID_ARGUMENT no"


def test_a_minted_rerun_that_waits_for_its_turn_through_a_release_is_not_applied_again():
    with serving(m=ensemble("history", "echo")) as s:
        minted = {"key_origin": KeyOrigin.MINTED}
        for number, key in enumerate("abc"):
            s.say("m", number, key, start=not number, **minted)
        s.delays["echo"] = [8]
        reruns = [s.send("m", n, key, doubted_since=s.world.clock.now, **minted) for n, key in ((1, "b"), (2, "c"))]
        s.wait(0.5)
        release(s, ensemble("echo", "history", "echo"))
        s.wait(10)
        assert [sent.answer for sent in reruns] == [[0, 1], "UNKNOWN unknown"]
        assert s.say("history", 3) == [0, 1, 2, 3]


@pytest.mark.parametrize("model", ["m", "outside"])
def test_a_step_that_could_read_only_one_response_does_not_reach_a_revision_that_streams(model):
    streams, plain = (CONFIGS["history"].replace("{decoupled}", flag) for flag in ("true", "false"))
    with serving(m=streams, outside=ensemble("m") + " model_transaction_policy {{ decoupled: true }}") as s:
        s.send(model, 1, start=True)
        s.wait(2)
        release(s, plain)
        assert s.say(model, 2) == "FAILED_PRECONDITION no"
        streamed = s.send("m", 2, stream="stream")
        s.wait(2)
        assert models.values_in(streamed.results[0].outputs["y"])[::2] == [1, 2]
