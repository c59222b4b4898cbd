"""Histories in which one correlation ID passes through several sequences, versions or kinds of model."""

from types import SimpleNamespace
from unittest import mock

import pytest

from tests.simulation import models
from tests.simulation.models import _CONFIGS as CONFIGS
from tests.simulation.models import _ensemble as ensemble
from tests.simulation.scripted import scripted
from tests.simulation.test_histories import TO_LOG
from tests.simulation.test_revisions import release, serving, undo


def test_two_versions_under_one_id_have_numbers_of_their_own():
    with scripted() as s:
        s.world.deployments[0].load("history", 2, on_trial=True)
        s.wait(2)
        s.say("history", 1, start=True, number=1, version="1")
        s.say("history", 7, start=True, number=1, version="2")
        got = [s.say("history", 8, number=2, version="2"), s.say("history", 2, number=2, version="1")]
        assert got == [[7, 8], [1, 2]]


@pytest.mark.parametrize("keys", [(0, 0, 0, 0), "abcd"])
def test_a_step_that_its_router_sends_again_does_not_enter_the_next_sequence(keys):
    with scripted() as s:
        s.say("history", 1, keys[0], start=True, number=1)
        s.delays["history"] = [0.3]
        sent = s.send("history", 2, keys[1], number=2)
        s.wait(0.1)
        s.world.clock.cut_until[frozenset((s.routers[0], s.owner("history")))] = s.world.clock.now + 10
        assert s.say("history", 3, keys[2], number=3, end=True, router=1, wait_s=0.5) == [1, 2, 3]
        assert s.say("history", 7, keys[3], start=True, number=1, router=1, wait_s=15) == [7]
        assert sent.answer in ([1, 2], "UNKNOWN unknown", "ALREADY_EXISTS yes")


@pytest.mark.parametrize("keys", [(0,) * 5, "abcde"])
def test_a_start_on_a_stateful_revision_ends_the_sequence_that_an_ensemble_had(keys):
    with serving(m=ensemble("history")) as s:
        assert s.say("m", 1, keys[0], start=True) == [1]
        release(s, CONFIGS["history"].replace("{idle_s}", "5"))
        assert s.say("m", 2, keys[1]) == "INVALID_ARGUMENT no"
        assert s.say("m", 7, keys[2], start=True, wait_s=0.5) == [7]
        undo(s, ensemble("history"))
        assert s.say("m", 8, keys[3], wait_s=8) == [7, 8]
        got = s.say("m", 9, keys[4])
        assert got in ([7, 8, 9], "INVALID_ARGUMENT no")


@pytest.mark.parametrize("to_stateful", [True, False])
def test_a_start_that_was_cut_short_does_not_call_again_after_a_change_of_kind(to_stateful):
    old, new = (ensemble("caller"), CONFIGS["stateful_caller"])[:: 1 if to_stateful else -1]
    with mock.patch.dict(models.CALLERS, m="history"), mock.patch.dict(CONFIGS, m=old), scripted("caller", "m") as s:
        s.say("history", 1, start=True, sequence_id="log")
        s.delays["caller" if to_stateful else "m"] = [0.01, 2]
        s.send("m", 2, "a", start=True, **TO_LOG)
        s.wait(0.7)
        s.kill(s.routers[0], *([] if to_stateful else [s.owner("m")]))
        release(s, new)
        s.wait(3)
        got = s.say("m", 2, "a", start=True, router=1, wait_s=10, **TO_LOG)
        assert got in ([1, 2], "UNKNOWN unknown")


def in_place(s, config, name):
    deployment = s.world.deployments[0]
    CONFIGS["m"] = config
    models.spec_for.cache_clear()
    for old in deployment.current("m"):
        deployment.withdrawn.setdefault(old, deployment.serial)
    spec = s.world.spec("m", 1)
    deployment.revisions[name] = SimpleNamespace(spec=spec, config=spec.config.SerializeToString(), asleep=False)
    deployment.publish()
    s.wait(2)


@pytest.mark.parametrize("keys", [(0, 0, 0), "abc"])
@pytest.mark.parametrize("how", ["steps_name_version", "start_went_to_member"])
def test_a_change_of_members_is_noticed_however_the_sequence_began(how, keys):
    version = "1" * (how == "steps_name_version")
    with serving(m=ensemble("echo", "history")) as s:
        assert s.say("history" if how == "start_went_to_member" else "m", 1, keys[0], start=True) == [1]
        assert s.say("m", 5, version=version) == [1, 5]
        in_place(s, ensemble("echo"), "m.1b")
        assert s.say("m", 2, keys[1], version=version) == "INVALID_ARGUMENT no"
