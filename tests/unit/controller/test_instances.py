import pytest

from shoal_cluster.controller.plan.actions import Verb
from shoal_cluster.controller.plan.state import Lifecycle
from shoal_cluster.instance.spec import Condition
from shoal_cluster.scheduling.messages import Timing
from shoal_cluster.scheduling.routing_table import JournalInfo
from shoal_cluster.scheduling.statistics import Counts
from tests.support.models import option
from tests.unit.controller.conftest import node

INSTANCE = "instance m_0_0 of model 'm' version 1"
NAMED_POLICY = 'instance_group { host_policy: "p" }'


def serve(world, config=""):
    world.write(config=config)
    assert world.load() == ""
    world.take_log()
    return world.instances()[0]


def test_a_dead_instance_is_replaced_and_logged_once_however_often_it_is_reported(world):
    dead = serve(world)
    world.planner.instances.lost(dead.name, "it died", world.now)
    world.planner.instances.unresponsive(dead.name, world.now, node_answers=True)
    world.step()
    assert world.index() == [("1", "UNAVAILABLE")]
    world.planner.instances.lost(dead.name, "it died", world.now)
    world.settle()
    assert world.take_log() == [
        f"replacing {INSTANCE}: it died; starting another in 0 s",
        f"placing {INSTANCE} on node b: it takes the place of another",
    ]
    assert world.state.models["m"].restarts == 1 and world.index() == [("1", "READY")]


@pytest.mark.parametrize("cause", ["crash", "upgrade"])
def test_instances_stay_on_separate_nodes_when_they_are_replaced(world, cause):
    serve(world, "instance_group { count: 2 }")
    if cause == "crash":
        world.planner.instances.lost(world.instances()[1].name, "it died", world.now)
    else:
        world.planner.instances.generation = "new"
    world.settle()
    assert sorted(instance.node_id for instance in world.instances()) == ["a", "b"]


def test_instances_that_share_a_node_spread_to_nodes_that_come_later_and_then_stay(world):
    late, world.nodes = [world.nodes[1], node("c"), node("d")], world.nodes[:1]
    serve(world, "instance_group { count: 3 }")
    world.nodes += late
    assert world.step() == [Verb.MOVE, Verb.START_INSTANCE] and world.step() == []
    world.settle()
    assert len({instance.node_id for instance in world.instances()}) == 3
    assert world.step(600) == [] and world.planner.settled


def test_a_crash_loop_waits_for_its_backoff_and_says_why(world):
    world.planner.instances.lost(serve(world).name, "it died", world.now)
    world.step()
    world.health(*world.instances(Lifecycle.STARTING), Condition.FAILED, "disk on fire")
    assert world.step(0.49) == [Verb.REPLACE, Verb.STOP_INSTANCE]
    assert world.planner.routing_table.index[0].reason == "disk on fire" and not world.planner.settled
    assert world.step(0.02) == [Verb.START_INSTANCE]


@pytest.mark.parametrize("cause", ["node a is being drained", "its last 10 batches failed"])
def test_an_instance_that_must_go_serves_until_its_successor_is_ready_and_its_work_is_done(world, cause):
    old = serve(world)
    if "drained" in cause:
        world.nodes[0] = node("a", draining=True)
    else:
        world.health(old, Condition.UNHEALTHY, cause)
    assert [world.step(), world.step(60)] == [[Verb.REPLACE, Verb.START_INSTANCE], []]
    world.report.in_use = {old.name}
    world.settle()
    (info,) = world.planner.routing_table.revisions.values()
    assert info.draining == {old.name} and len(info.instances) == 2
    world.report.in_use = set()
    world.settle()
    assert old.name not in world.state.instances and world.planner.settled
    assert world.take_log() == [
        f"replacing {INSTANCE}: {cause}",
        f"placing {INSTANCE} on node b: it takes the place of another",
        f"draining {INSTANCE}: another instance has taken its place",
    ]


def test_an_instance_on_a_node_that_has_left_is_replaced_once(world):
    old = serve(world)
    del world.nodes[0]
    world.step()
    world.planner.instances.lost(old.name, "it died", world.now)
    assert world.step() == [Verb.STOP_INSTANCE]
    assert world.take_log()[0] == f"replacing {INSTANCE}: node a has left the cluster"


def test_an_unhealthy_instance_gives_up_its_reservation_at_once(world):
    world.configure(host_policies={"p": {"cpus": 4}})
    old = serve(world, NAMED_POLICY)
    world.health(old, Condition.UNHEALTHY, "its GPU failed")
    assert world.step() == [Verb.REPLACE, Verb.DRAIN, Verb.START_INSTANCE]


def test_a_load_moves_away_from_a_silent_node_only_if_there_is_another(world):
    world.write()
    world.begin_load()
    world.step()
    for expected in ([Verb.REPLACE, Verb.STOP_INSTANCE, Verb.START_INSTANCE], []):
        world.planner.instances.unresponsive(world.instances(Lifecycle.STARTING)[0].name, world.now, node_answers=False)
        assert world.step() == expected
    world.settle()
    assert [instance.node_id for instance in world.instances()] == ["b"] and not world.state.models["m"].restarts


def test_a_load_that_no_node_fits_says_so_once_and_fails_at_the_timeout(world):
    world.configure(host_policies={"p": {"labels": {"role": "moon"}}}, placement_timeout_secs=10)
    world.write(config=NAMED_POLICY)
    world.begin_load()
    assert [world.step(), world.step(10)] == [[Verb.WAIT_FOR_NODE, Verb.START_INSTANCE], []]
    assert world.step(0.1) == [Verb.STOP_INSTANCE, Verb.FAIL_LOAD]
    assert "lacks the label role=moon; add such a node" in world.planner.models.outcome("m")


def test_an_instance_for_a_named_gpu_starts_only_when_its_node_comes(world):
    world.write(config="instance_group { kind: KIND_GPU gpus: 1 }")
    world.begin_load()
    assert world.step() == [Verb.WAIT_FOR_NODE]
    world.nodes.append(node("g", GPU=2))
    assert world.step() == [Verb.START_INSTANCE]


@pytest.mark.parametrize(
    ("policies", "config", "gpus", "kinds"),
    [
        ({"p": {"labels": {"role": "cpu"}}}, NAMED_POLICY, 2, ["CPU"]),
        ({"p": {"resources": {"licence": 1}}}, NAMED_POLICY, 2, ["CPU"]),
        ({"gpu_0": {"labels": {"role": "cpu"}}}, "", 2, ["CPU"]),
        ({"cpu": {"labels": {"role": "cpu"}}}, "", 2, ["GPU", "GPU"]),
        ({"p": {"cpu-cores": 0}}, NAMED_POLICY, 2, ["GPU", "GPU"]),
        ({"p": {"gpus": 0.5}}, NAMED_POLICY, 2, ["GPU"]),
        ({"p": {"gpus": 0.5}}, NAMED_POLICY, 0, ["GPU"]),
        ({"gpu_0": {"gpus": 0.5}}, "", 0, ["CPU"]),
    ],
)
def test_a_group_without_a_kind_gets_gpus_only_if_its_host_policy_can_have_them(world, policies, config, gpus, kinds):
    world.nodes = [node("a", {"role": "cpu"}, licence=1), node("g", GPU=gpus)]
    world.configure(host_policies=policies)
    world.write(config=config)
    world.begin_load()
    assert [spec.kind for spec in world.state.wanted()[0].instances] == kinds


def test_a_restarted_controller_adopts_what_runs_and_replaces_what_is_gone(world):
    serve(world, "instance_group { count: 2 }")
    before = world.planner.routing_table
    world.restart()
    assert world.step() == []
    assert world.planner.routing_table.revisions == before.revisions
    assert world.planner.routing_table.serial > before.serial
    world.planner.instances.gone(world.instances()[0].name)
    assert world.step() == [Verb.START_INSTANCE]


def test_autoscaling_adds_an_instance_and_removes_it_and_then_needs_no_timer(world):
    serve(world, option("shoal.max_instances", 2) + option("shoal.scale_down_delay_secs", 4))
    assert world.planner.settled
    counts = Counts()
    counts.record_successes([1] * 10, 10, away_s=0, timing=Timing(10))
    world.report.statistics = {"m": {1: counts}}
    world.step()
    assert world.step(2) == [Verb.SCALE, Verb.START_INSTANCE]
    world.settle()
    assert not world.planner.settled
    assert [world.step(2), world.step(2)] == [[], [Verb.SCALE, Verb.DRAIN]]
    world.settle()
    assert len(world.state.instances) == 1 and world.planner.settled


@pytest.mark.parametrize("is_spread", [False, True])
def test_steps_that_wait_add_no_instance_while_one_holds_no_sequence(world, is_spread):
    world.state.journal = JournalInfo("deployment", "namespace", None)
    serve(world, "sequence_batching {} instance_group { count: 2 }" + option("shoal.max_instances", 4))
    world.report.in_use = set(list(world.state.instances)[: 1 + is_spread])
    counts = Counts()
    counts.record_successes([1] * 10, 10, away_s=0, timing=Timing(10))
    world.report.statistics = {"m": {1: counts}}
    world.step()
    assert (Verb.SCALE in world.step(2)) == is_spread


def test_the_first_request_after_a_long_rest_does_not_scale_the_model(world):
    instance = serve(world, option("shoal.max_instances", 2))
    world.report.queues = {instance.spec.revision: {0: 1}}
    world.step()
    assert world.step(3600) == []
