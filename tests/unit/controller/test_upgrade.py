"""How a changed deployment reaches the instances and the journal."""

import re

import msgspec
import pytest

from shoal_cluster.controller.plan.actions import Verb
from shoal_cluster.controller.plan.state import Lifecycle
from shoal_cluster.controller.upgrade import generation_of, journal_change
from shoal_cluster.core.settings import Settings, Trait
from shoal_cluster.instance.spec import Condition
from shoal_cluster.scheduling.routing_table import JOURNAL, Report, SyncRequest
from tests.support.models import ROOT
from tests.unit.controller.conftest import node
from tests.unit.controller.test_journal import INFO


def upgrade(world, *configs):
    """Loads a model for each config, and then changes the generation."""
    for name, config in zip("mn", configs, strict=False):
        world.write(name, config)
        assert world.load(name) == ""
    world.planner.instances.generation = "new"


def generations(world):
    return sorted(instance.generation for instance in world.instances())


def test_instances_are_replaced_one_at_a_time_and_each_serves_until_its_successor_does(world):
    upgrade(world, "instance_group { count: 2 }", "")
    for _ in range(3):
        world.step()
        assert world.step(60).count(Verb.UPGRADE) == 0 and len(world.instances()) == 3
        (successor,) = world.instances(Lifecycle.STARTING)
        world.health(successor, Condition.READY)
    world.settle()
    assert generations(world) == ["new"] * 3 and world.planner.settled and not world.state.models["m"].restarts


def test_code_that_cannot_load_a_model_stops_at_the_first_instance_and_all_go_on_serving(world):
    upgrade(world, "instance_group { count: 2 }", "")
    for _ in range(3):
        world.now += 60
        world.settle(failing=["m", "n"])
    assert generations(world) == [""] * 3 and [action.verb for action in world.actions].count(Verb.UPGRADE) == 1


@pytest.mark.parametrize(("count", "expected"), [(2, ["new"] * 3), (1, ["", "new"])])
def test_on_full_nodes_an_instance_makes_room_only_if_its_model_has_another(world, count, expected):
    world.configure(host_policies={"p": {"cpus": 4}})
    world.nodes = [node(name, CPU=4) for name in "ab"[:count]]
    upgrade(world, f'instance_group {{ count: {count} host_policy: "p" }}', "")
    for _ in range(30):
        world.step()
        assert any(instance.spec.model == "m" for instance in world.instances())
        for instance in world.instances(Lifecycle.STARTING):
            if instance.node_id:
                world.health(instance, Condition.READY)
    assert generations(world) == expected


def test_an_outdated_journal_is_replaced_until_it_reports_the_new_generation(world):
    def report(number, generation):
        info = msgspec.structs.replace(INFO, generation=generation)
        world.planner.subscribers.heard(SyncRequest(JOURNAL, Report(journal=info), number), world.now)

    report(1, "old")
    assert world.step() == []
    upgrade(world)
    assert [world.step(), world.step(9), world.step(1)] == [[Verb.UPGRADE_JOURNAL], [], [Verb.UPGRADE_JOURNAL]]
    report(2, "new")
    assert world.step(10) == [] and world.planner.settled


def test_the_generation_changes_with_every_setting_that_instances_and_the_journal_read():
    folders = ("instance", "backends", "runtime", "sequences")
    source = "".join(p.read_text() for name in folders for p in (ROOT / "cluster/shoal_cluster" / name).rglob("*.py"))
    read = set(re.findall(r"settings\.(\w+)", source)).intersection(Settings.__struct_fields__)
    in_the_revision, of_routers = {"default_max_batch_size", "disable_auto_complete_config"}, {"max_queue_bytes"}
    undeclared = read - set(Settings.having(Trait.READ_AT_START))
    assert undeclared <= {"name", "host_policies", "grpc_max_input_size"} | in_the_revision | of_routers
    generation = generation_of("code", Settings())
    assert generation == generation_of("code", Settings(http_port=1))
    assert generation not in (generation_of("other", Settings()), generation_of("code", Settings(link_ports="1-2")))


def test_the_journal_may_change_its_password_but_not_its_place():
    running = Settings(journal=["redis://:old@here"])
    assert journal_change(running, Settings(journal=["redis://:new@here"])) is None
    refusal = str(journal_change(running, Settings()))
    assert "from redis://here to the default" in refusal and "old" not in refusal
