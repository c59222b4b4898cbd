"""Nodes that come on demand, and who reads the GPUs of nodes without a router."""

from shoal_cluster.controller.plan.metrics import gpu_nodes_to_read
from shoal_cluster.scheduling.routing_table import Report
from tests.unit.controller.conftest import node


def bring_a_gpu_node(world):
    world.write("hungry", "instance_group { kind: KIND_GPU }")
    world.begin_load("hungry")
    world.step()
    assert [spec.model for spec in world.planner.instances.waiting_for_a_device()] == ["hungry"]
    world.nodes += [node("g", GPU=1), node("unasked", CPU=4)]
    world.settle()
    assert world.serving("hungry") == [1] and not world.planner.instances.waiting_for_a_device()


def test_a_node_that_came_for_one_model_gets_no_other_even_after_a_restart(world):
    bring_a_gpu_node(world)
    world.restart()
    world.write(config="instance_group { count: 6 }")
    world.load()
    own = {(i.spec.kind, i.node_id) for i in world.instances() if i.spec.model == "m"}
    assert own == {("CPU", "a"), ("CPU", "b"), ("CPU", "unasked")}


def test_a_node_with_a_router_is_there_to_stay(world):
    bring_a_gpu_node(world)
    world.report.about["node"] = "g"
    world.settle()
    assert not world.state.on_demand


def test_a_model_whose_gpu_node_dies_asks_for_another(world):
    bring_a_gpu_node(world)
    del world.nodes[2]
    world.step()
    assert world.planner.instances.waiting_for_a_device() and not world.state.on_demand


def test_one_endpoint_reads_the_gpu_nodes_that_have_none_except_those_that_should_go_idle(world):
    bring_a_gpu_node(world)
    world.nodes += [node("fixed", GPU=2), node("routed", GPU=1)]
    reports = [Report(about={"node": name, "metrics": ":8002"}) for name in ("a", "routed")]

    def read_by(name):
        return gpu_nodes_to_read(world.state, reports, world.nodes, name, ":8002")

    assert (read_by("a"), read_by("routed")) == ({"g", "fixed"}, set())
    world.planner.models.unload("hungry", "a test asked")
    world.settle()
    assert read_by("a") == {"fixed"}
