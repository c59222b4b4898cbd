"""Histories in which a release could lead a step past the state that its sequence has."""

from unittest import mock

import msgspec
import pytest

from tests.simulation import models
from tests.simulation.models import _CONFIGS as CONFIGS
from tests.simulation.models import _ensemble as ensemble
from tests.simulation.processes import Deployment, Instance
from tests.simulation.test_revisions import release, serving, side_by_side, undo
from tests.simulation.test_shared_ids import in_place

with_and_without_keys = pytest.mark.parametrize("keys", [(0, 0, 0, 0), "abcd"])


@with_and_without_keys
@pytest.mark.parametrize(("model", "refusal"), [("m", "FAILED_PRECONDITION no"), ("outside", "INVALID_ARGUMENT no")])
def test_a_router_that_has_not_heard_that_a_model_is_stateful_answers_no_step(model, refusal, keys):
    with serving(m=CONFIGS["echo"], outside=ensemble("m")) as s, mock.patch.object(s.routers[1], "follow"):
        release(s, CONFIGS["history"])
        assert s.say(model, 1, keys[0], start=True, wait_s=0.3) == [1]
        assert s.say(model, 2, keys[1], router=1, wait_s=0.3) == refusal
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
    def step(value, key, start=False):
        return s.say("m", value, key, start=start, parameters={"sequence_id": "s", "start": start})

    with serving("caller", "python_echo", m=ensemble("python_echo", "caller")) as s:
        step(1, keys[0], start=True)
        release(s, ensemble("python_echo"))
        assert step(2, keys[1]) == "INVALID_ARGUMENT no"
        undo(s, ensemble("python_echo", "caller"))
        assert step(2, keys[1]) == [1, 2]


def test_a_sequence_goes_on_when_stateless_members_come_and_go():
    with serving("python_echo", m=ensemble("echo", "history")) as s:
        s.say("m", 1, start=True)
        release(s, ensemble("python_echo", "history"))
        assert s.say("m", 2) == [1, 2]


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
        gateway = s.routers[0].gateway
        name = next(name for name in "abcdefghijkl" if gateway.by_weight(gateway.resolve("m"), name).spec.version == 1)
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
