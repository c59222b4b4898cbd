import pytest

from shoal_cluster.controller.plan.actions import Verb
from shoal_cluster.controller.plan.rollout import Verdict, decide, trial_of
from shoal_cluster.controller.plan.state import MAX_EVENTS, Lifecycle, ModelRecord, Rollout
from shoal_cluster.core.errors import FailedPrecondition, InvalidRequest
from shoal_cluster.core.request import Response
from shoal_cluster.instance.spec import Condition
from shoal_cluster.scheduling.queue import LEVEL_FULL, TIMED_OUT
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.traffic import Outcomes, Trial, choose
from tests.support.models import option

GUARDED = option("shoal.rollout_secs", 40)
ALL = "version_policy { all {} }"


def shares(world):
    revisions = world.planner.routing_table.revisions.values()
    return sorted((info.version, info.weight and round(info.weight, 6)) for info in revisions if info.current)


def report(world, **counts):
    rollout = world.state.models["m"].rollout
    world.report.trials = {rollout.candidate: Outcomes(rollout.id, **counts)}
    world.step()


@pytest.fixture
def rolling(world):
    world.write(config=GUARDED)
    world.load()
    world.write(config=GUARDED, versions=[2])
    world.load()
    return world


@pytest.mark.parametrize(
    ("new", "old", "restarts", "verdict"),
    [
        ((0, 4, 0), (100, 0), 0, Verdict.WAIT),
        ((0, 5, 0), (5, 0), 0, Verdict.WITHDRAW),
        ((90, 10, 0), (2000, 2), 0, Verdict.WITHDRAW),
        ((90, 10, 0), (1820, 180), 0, Verdict.WAIT),
        ((0, 50, 0), (0, 1000), 0, Verdict.WAIT),
        ((9900, 100, 0), (100_000, 0), 0, Verdict.WAIT),
        ((100, 0, 10), (100, 0), 0, Verdict.WAIT),
        ((100, 0, 11), (100, 0), 0, Verdict.WITHDRAW),
        ((0, 0, 0), (0, 0), 3, Verdict.WITHDRAW),
    ],
)
def test_a_candidate_is_withdrawn_only_if_it_is_clearly_worse(new, old, restarts, verdict):
    rollout = Rollout("new", ["old"], ["new"], 40, 0.1, stage_began=0)
    assert decide(rollout, Outcomes("", *new), Outcomes("", *old), restarts, 9)[0] is verdict


def test_a_candidate_that_answers_nothing_gets_no_more_and_clients_that_leave_count_as_slow():
    rollout, trial, hanging = (
        Rollout("new", ["old"], ["new"], 40, 0.1, stage_began=0),
        Trial("r", True, 0.1),
        Outcomes(),
    )
    verdicts = []
    for _ in range(20):
        hanging.begin(trial)
        hanging.record(trial, None, 5)
        verdicts.append(decide(rollout, hanging, Outcomes(), 0, 100)[0])
    assert verdicts == [Verdict.WAIT] * 19 + [Verdict.WITHDRAW]


@pytest.mark.parametrize(("stage", "verdict"), [(0, Verdict.WITHDRAW), (3, Verdict.PROMOTE)])
def test_a_burst_that_the_queue_sheds_counts_only_while_the_old_version_has_a_share(stage, verdict):
    rollout, new = Rollout("new", ["old"], ["new"], 40, None, stage=stage, stage_began=0), Outcomes()
    trial = trial_of(ModelRecord(rollout=rollout), "new")
    for result in [Response({}), LEVEL_FULL, TIMED_OUT] * 30:
        new.begin(trial)
        new.record(trial, result, 0)
    assert decide(rollout, new, Outcomes("", 500), 0, 100)[0] is verdict


def test_a_withdrawn_release_leaves_the_operators_weights(world):
    world.write(config=ALL + GUARDED, versions=[1, 2])
    world.load()
    world.planner.models.releases.split("m", {1: 1})
    world.write(config=ALL + GUARDED, versions=[3])
    world.load()
    assert shares(world) == [(1, 0.95), (2, 0), (3, 0.05)]
    world.planner.models.releases.withdraw("m", "a test asked")
    world.step()
    assert shares(world) == [(1, 1), (2, 0)]


def test_a_model_that_cannot_wake_goes_back_to_sleep(world):
    world.write(config=option("shoal.min_instances", 0))
    world.load()
    world.planner.instances.lost(world.instances()[0].name, "it died", world.now)
    for _ in range(10):
        world.settle(failing=["m"])
        world.step(10)
        for instance in world.instances(Lifecycle.STARTING):
            world.health(instance, Condition.LOADING)
        world.step()
    assert not world.state.instances and world.index() == [("1", "READY")]


def test_the_share_rises_through_restarts_and_promotion_needs_evidence(rolling):
    for share in (0.05, 0.25, 0.5, 1, 1):
        assert shares(rolling) == [(1, 1 - share), (2, share)]
        rolling.restart()
        rolling.step(10)
    report(rolling, served=20)
    assert Verb.PROMOTE in rolling.step()
    rolling.settle()
    assert shares(rolling) == [(2, None)] and [r.version for r in rolling.state.models["m"].previous] == [1]


def test_withdrawn_files_are_not_tried_again_even_after_a_restart_but_new_ones_are(rolling):
    report(rolling, failed=5)
    assert Verb.ROLL_BACK in rolling.step()
    rolling.restart()
    rolling.load()
    assert shares(rolling) == [(1, None)] and "failed 5 of 5" in rolling.state.models["m"].rolled_back
    rolling.write(config=GUARDED, versions=[3])
    rolling.load()
    assert shares(rolling) == [(1, 0.95), (3, 0.05)]


def test_a_newer_release_replaces_the_candidate_and_the_same_one_goes_on(rolling):
    rolling.step(10)
    rolling.load()
    assert shares(rolling) == [(1, 0.75), (2, 0.25)]
    rolling.write(config=GUARDED, versions=[3])
    rolling.load()
    assert shares(rolling) == [(1, 0.95), (3, 0.05)]
    with pytest.raises(FailedPrecondition):
        rolling.planner.models.releases.split("m", {1: 1})


def test_weights_change_without_a_reload(world):
    folder = world.write(config=ALL + option("shoal.traffic", "{1: 3, 2: 1}"), versions=[1, 2])
    world.load()
    before = set(world.state.instances)
    assert shares(world) == [(1, 0.75), (2, 0.25)]
    world.planner.models.releases.split("m", {2: 5})
    world.load()
    assert shares(world) == [(1, 0), (2, 1)]
    (folder / "config.pbtxt").write_text((folder / "config.pbtxt").read_text().replace("1: 3", "1: 1"))
    world.load()
    assert shares(world) == [(1, 0.5), (2, 0.5)] and set(world.state.instances) == before
    with pytest.raises(InvalidRequest, match="no version 3"):
        world.planner.models.releases.split("m", {3: 1})


def test_a_key_always_gets_the_same_version_and_keys_follow_the_weights():
    chosen = [choose({"a": 9, "b": 1}, key) for key in range(1, 2001)]
    assert chosen == [choose({"a": 9, "b": 1}, key) for key in range(1, 2001)] and 150 < chosen.count("b") < 250


@pytest.mark.parametrize("activity", ["requests", "sequences"])
def test_a_model_sleeps_only_once_it_is_idle_and_wakes_for_a_request(world, activity):
    world.write(config=option("shoal.min_instances", 0))
    world.load()
    (revision,) = world.planner.routing_table.revisions
    for number in range(1, 4):
        world.report.statistics = {"m": {1: Counts(number * (activity == "requests"))}}
        world.report.sequences = {revision: int(activity == "sequences")}
        world.step()
        world.step(59)
        assert world.instances()
    world.report.sequences = {}
    world.step()
    world.step(60)
    world.settle()
    assert not world.state.instances and world.index() == [("1", "READY")] and world.planner.settled
    world.planner.wake("m", revision, 1)
    world.step()
    assert len(world.instances(Lifecycle.STARTING)) == 1 and world.index() == [("1", "READY")]


def test_the_events_are_bounded(world):
    for number in range(2 * MAX_EVENTS):
        world.state.record(f"{number}" + " " * 10_000, number)
    assert [event.time for event in world.state.events] == list(range(MAX_EVENTS, 2 * MAX_EVENTS))
    assert len(world.state.events[0].text) < 1000
