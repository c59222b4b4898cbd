"""Histories in which one correlation ID passes through several sequences, versions or kinds of model."""

from types import SimpleNamespace
from unittest import mock

import pytest

from tests.simulation import models
from tests.simulation.models import _CONFIGS as CONFIGS
from tests.simulation.models import _ensemble as ensemble
from tests.simulation.scripted import scripted
from tests.simulation.test_histories import TO_LOG, refusing
from tests.simulation.test_revisions import release, serving, side_by_side, undo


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


def cut_from_owner(s, seconds):
    s.world.clock.cut_until[frozenset((s.routers[0], s.owner("history")))] = s.world.clock.now + seconds


@pytest.mark.parametrize("numbers", [(None, None), (1, 2)])
def test_a_step_without_a_version_goes_to_the_sequence_that_started_last(numbers):
    with scripted() as s:
        s.world.deployments[0].load("history", 2, on_trial=True)
        s.wait(2)
        for value, version in ((1, "1"), (7, "2"), (4, "1")):
            s.say("history", value, start=True, version=version, number=numbers[0])
        assert s.say("history", 5, number=numbers[1]) == [4, 5]


@pytest.mark.parametrize("keys", [(0, 0, 0, 0), "abcd"])
@pytest.mark.parametrize("model", ["history", "ensemble"])
def test_a_step_that_is_held_up_on_its_way_to_its_instance_does_not_enter_the_next_sequence(model, keys):
    with scripted("ensemble") as s:
        s.say(model, 1, keys[0], start=True)
        cut_from_owner(s, 10)
        sent = s.send(model, 2, keys[1])
        s.wait(1)
        assert s.say(model, 7, keys[2], start=True, router=1, wait_s=20) == [7]
        assert sent.answer in ([1, 2], "UNKNOWN unknown") and s.say(model, 8, keys[3], router=1) == [7, 8]


def test_a_step_of_a_lost_sequence_does_not_enter_the_next_when_its_router_wakes():
    with scripted(has_snapshots=False, noisy=True) as s:
        s.say("history", 1, "a", start=True, number=1)
        cut_from_owner(s, 100)
        sent = s.send("history", 2, "b", number=2)
        s.wait(0.5)
        s.routers[0].paused_until = s.world.clock.now + 20
        s.kill(s.owner("history"))
        s.wait(5)
        assert s.say("history", 2, "b", number=2, router=1, wait_s=5) == "INVALID_ARGUMENT no"
        s.say("history", 7, "c", start=True, number=1, router=1, wait_s=20)
        assert [sent.answer, s.say("history", 8, "d", router=1)] == ["UNKNOWN unknown", [7, 8]]


@pytest.mark.parametrize("key", [0, "b"])
@pytest.mark.parametrize("streaming", ["decoupled", "iterative"])
def test_a_streamed_step_whose_answer_was_lost_is_neither_denied_nor_applied_in_the_next_sequence(streaming, key):
    with scripted(streaming=streaming) as s:
        for value, number in ((0, 1), (0, 2), (1, 1)):
            s.say("history", value, start=number == 1, number=number)
        sent = s.send("history", 2, key, number=2)
        s.wait(0.0031)
        cut_from_owner(s, 10)
        s.wait(1)
        assert s.say("history", 2, key, number=2, router=1, wait_s=0.5) == [1, 2]
        s.say("history", 7, start=True, number=1, router=1, wait_s=20)
        assert [sent.answer, s.say("history", 8, router=1)] == ["UNKNOWN unknown", [7, 8]]


@pytest.mark.parametrize("keys", [(0, 0, 0), "abc"])
def test_a_numbered_step_does_not_pass_a_start_that_was_applied_in_part(keys):
    with serving(other=CONFIGS["history"], m=side_by_side("other", "history")) as s:
        s.say("m", 1, keys[0], start=True, number=1)
        with refusing("history"):
            assert s.say("m", 7, keys[1], start=True, number=1) == "UNKNOWN unknown"
        assert s.say("m", 8, keys[2], number=2) == "FAILED_PRECONDITION no"


@pytest.mark.parametrize("keys", [(0, 0), "ab"])
def test_a_client_that_hangs_up_on_its_first_turn_goes_on_through_another_router(keys):
    with scripted(streaming="iterative") as s:
        s.delays["history"] = [0.05, 0.5]
        first = s.send("history", 1, keys[0], start=True)
        while not first.results:
            s.wait(0.01)
        first.cancel()
        s.wait(0.05)
        assert s.say("history", 2, keys[1], router=1, wait_s=3) == [1, 2]


def test_a_number_without_a_version_does_not_get_another_versions_answer():
    with scripted() as s:
        s.world.deployments[0].load("history", 2, on_trial=True)
        s.wait(2)
        s.say("history", 1, start=True, version="1", number=1)
        for value, version in ((7, "2"), (4, "1")):
            s.say("history", value, start=True, version=version, number=1)
            assert s.say("history", 5, number=2) == [value, 5]


def test_a_step_behind_a_start_whose_answer_is_held_up_does_not_enter_the_next_sequence():
    with scripted() as s:
        s.delays["history"] = [0.3]
        s.send("history", 1, start=True, stream=1)
        behind = s.send("history", 2, stream=1)
        s.wait(0.1)
        cut_from_owner(s, 1.5)
        s.wait(0.5)
        s.say("history", 7, start=True, router=1, wait_s=5)
        assert [behind.answer, s.say("history", 8, router=1)] == ["FAILED_PRECONDITION no", [7, 8]]


def beside_a_pinned_sequence(s, key=0):
    """Starts a sequence without a version and then one on the other version. Returns the first's owner, and that."""
    s.world.deployments[0].load("history", 2, on_trial=True)
    s.wait(2)
    gateway = s.routers[0].gateway
    other = str(3 - gateway.by_weight(gateway.resolve("history"), "s").spec.version)
    s.say("history", 1, key, start=True, number=1)
    owner = s.owner("history")
    s.say("history", 7, start=True, number=1, version=other)
    return owner, other


@pytest.mark.parametrize("keys", [(0, 0), "ab"])
def test_the_repeat_of_an_end_does_not_enter_another_versions_sequence(keys):
    with scripted() as s:
        _, other = beside_a_pinned_sequence(s, keys[0])
        assert [s.say("history", 2, keys[1], number=2, end=True) for _ in range(2)] == [[1, 2]] * 2
        assert s.say("history", 8, number=2, version=other) == [7, 8]


def test_the_step_of_a_lost_sequence_does_not_enter_another_versions_sequence():
    with scripted(has_snapshots=False, noisy=True) as s:
        owner, _ = beside_a_pinned_sequence(s)
        s.kill(owner)
        assert s.say("history", 2, "b", wait_s=10) == "INVALID_ARGUMENT no"


def test_a_step_that_names_a_version_sees_that_its_unnamed_sequence_has_expired():
    with scripted(idle_s=1) as s:
        s.say("history", 1, start=True, number=1, wait_s=0.3)
        s.say("history", 2, number=2, version="1", end=True, wait_s=0.3)
        s.say("history", 7, start=True, number=1, wait_s=4)
        assert s.say("history", 2, number=2, version="1", end=True) == "INVALID_ARGUMENT no"


def test_the_steps_of_two_versions_may_be_sent_on_one_stream_without_waiting():
    with scripted() as s:
        s.world.deployments[0].load("history", 2, on_trial=True)
        s.wait(2)
        s.say("history", 9, start=True, version="2")
        steps = ((1, "1"), (7, "2"), (2, "1"), (8, "2"))
        sent = [s.send("history", value, start=value in (1, 7), version=version, stream=1) for value, version in steps]
        s.wait(3)
        assert [each.answer for each in sent] == [[1], [7], [1, 2], [7, 8]]


def test_a_number_is_no_repeat_in_a_sequence_that_has_not_reached_it():
    with scripted() as s:
        s.world.deployments[0].load("history", 2, on_trial=True)
        s.wait(2)
        s.send("history", 1, start=True, number=1, version="1")
        s.say("history", 7, start=True, number=1, version="2", router=1)
        other = "1" if s.say("history", 5, number=2) == [7, 5] else "2"
        s.say("history", 4, start=True, number=1, version=other)
        assert s.say("history", 5, number=2) == [4, 5]
