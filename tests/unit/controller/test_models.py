import pytest

from shoal_cluster.controller.plan.actions import Verb
from shoal_cluster.controller.plan.ensembles import closes_cycle
from shoal_cluster.controller.plan.state import Lifecycle
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance.spec import Condition
from shoal_cluster.repository.revision import read_model
from shoal_protos.serving_pb2 import ListedModel
from tests.support.pipelines import ensemble

ALL = "version_policy { all {} }"
LATEST_TWO = "version_policy { latest { num_versions: 2 } }"


def test_a_load_an_update_and_an_unload_are_each_logged_once_with_the_reason(world):
    world.write()
    assert world.load() == ""
    world.write(versions=[2])
    world.load()
    world.planner.models.unload("m", "a test is done")
    world.settle()
    assert world.take_log() == [
        "placing instance m_0_0 of model 'm' version 1 on node a: its version is loading",
        "loaded model 'm' version 1: a test asked",
        "placing instance m_0_0 of model 'm' version 2 on node b: its version is loading",
        "loaded model 'm' version 2: a test asked",
        "unloaded model 'm' version 1: the last load selected other versions",
        "draining instance m_0_0 of model 'm' version 1: its revision was replaced",
        "unloaded model 'm' version 2: a test is done",
        "draining instance m_0_0 of model 'm' version 2: its model was unloaded",
    ]
    assert not world.state.instances and not world.state.models["m"].loaded


def test_a_settled_plan_does_nothing_however_often_it_runs_or_the_model_is_loaded_again(world):
    world.write()
    world.load()
    world.take_log()
    table = world.planner.routing_table
    world.load()
    assert world.step(3600) == [] and world.take_log() == []
    assert world.planner.settled and world.planner.routing_table is table


def test_a_version_serves_only_once_all_its_instances_are_ready(world):
    world.write(config="instance_group { count: 2 }")
    world.begin_load()
    world.step()
    for instance in world.instances(Lifecycle.STARTING):
        assert world.index() == [("1", "LOADING")] and not world.planner.settled
        world.health(instance, Condition.READY)
        world.step()
    assert world.index() == [("1", "READY")]


def test_an_old_version_stays_for_as_long_as_a_router_uses_it(world):
    world.write()
    world.load()
    (old,) = world.instances()
    world.report.in_use = {old.spec.revision}
    world.write(versions=[2])
    world.load()
    assert world.serving() == [2] and old.phase is Lifecycle.READY and not world.planner.settled
    world.report.in_use = set()
    world.settle()
    assert old.name not in world.state.instances


def test_the_other_versions_serve_when_one_fails_in_its_instance(world):
    world.write(config=ALL, versions=[1, 2, 3])
    assert world.load(failing=[2]) == "version 2: bad weights"
    assert world.index() == [("1", "READY"), ("2", "UNAVAILABLE"), ("3", "READY")]
    assert world.serving() == [1, 3] and not world.planner.routing_table.failed
    assert [line for line in world.take_log() if not line.startswith("placing")] == [
        "loaded model 'm' versions 1, 3: a test asked",
        "failed to load model 'm' (a test asked): version 2: bad weights",
    ]
    assert world.load() == "" and world.serving() == [1, 2, 3]


@pytest.mark.parametrize("broken", [1, 2])
def test_the_other_versions_serve_when_one_lacks_its_model_file(world, broken):
    folder = world.write(config=ALL, versions=[1, 2])
    (folder / f"{broken}/model.py").rename(folder / f"{broken}/weights")
    assert f"'{broken}/model.py' is not in the model's folder" in world.load()
    assert world.serving() == [3 - broken] and (str(broken), "UNAVAILABLE") in world.index()
    with pytest.raises(ConfigError, match="is not in the model's folder"):
        read_model("m", [str(folder)], Settings(), gpu_count=0)


def test_a_model_fails_when_all_its_versions_do(world):
    world.write(config=ALL, versions=[1, 2])
    assert world.load(failing=[1, 2]).count("bad weights") == 2
    assert world.planner.routing_table.failed == ["m"] and not world.state.instances
    assert world.index() == [("1", "UNAVAILABLE"), ("2", "UNAVAILABLE")]


@pytest.mark.parametrize(
    ("config", "added", "failing", "serving"),
    [
        ("", [3], [3], [2]),
        (LATEST_TWO, [3], [3], [1, 2]),
        (LATEST_TWO, [3, 4], [3, 4], [1, 2]),
        (LATEST_TWO, [3, 4], [3], [2, 4]),
    ],
)
def test_a_serving_version_stays_in_place_of_each_new_one_that_fails(world, config, added, failing, serving):
    world.write(config=config, versions=[1, 2])
    world.load()
    world.write(config=config, versions=added)
    assert "bad weights" in world.load(failing=failing)
    assert world.serving() == serving


def test_a_version_whose_new_files_fail_goes_on_serving_its_old_ones(world):
    folder = world.write(config=ALL, versions=[1, 2])
    world.load()
    before = {instance.name for instance in world.instances()}
    (folder / "1/model.py").write_text("raise ValueError")
    world.load(failing=[1])
    assert world.serving() == [1, 2] and {instance.name for instance in world.instances()} == before


@pytest.mark.parametrize(
    ("failing", "labels", "serving"), [(["n"], {}, []), ([2], {"stable": 2}, []), ([2], {"stable": 1}, [1])]
)
def test_a_model_list_takes_over_unless_a_whole_model_or_a_labelled_version_fails(world, failing, labels, serving):
    world.write()
    world.write("n", ALL, [1, 2])
    world.begin_load(atomic=True)
    assert "bad weights" in world.load("n", failing, atomic=True, listed=ListedModel(version_labels=labels))
    assert world.serving() == world.serving("n") == serving
    assert not world.planner.routing_table.failed and len(world.state.instances) == 2 * len(serving)


def test_an_unload_ends_a_load_in_progress(world):
    world.write()
    world.begin_load()
    world.step()
    world.planner.models.cancel_load("m")
    assert world.step() == [Verb.FAIL_LOAD, Verb.STOP_INSTANCE]
    assert world.planner.models.outcome("m") == "it was unloaded while it loaded"


def test_a_restarted_controller_sees_a_cycle_through_the_ensembles_that_serve(world):
    world.write("leaf")
    world.write("lower", tensors=ensemble("leaf x>y"))
    world.write("upper", tensors=ensemble("lower x>y"))
    assert [world.load(name) for name in ("leaf", "lower", "upper")] == [""] * 3
    world.restart()
    assert closes_cycle("lower", {"lower": ["upper"]}, world.state)
    assert closes_cycle("leaf", {"leaf": ["new"], "new": ["upper"]}, world.state)
    assert not closes_cycle("top", {"top": ["upper", "lower"]}, world.state)
