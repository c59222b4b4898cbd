"""Which sleeping models start, and which make room for them."""

import pytest

from shoal_cluster.controller.plan.memory import default_budget
from shoal_cluster.controller.plan.state import Fault, Lifecycle
from shoal_cluster.instance.spec import Condition, ProcessMemory
from shoal_cluster.runtime.memory import limit_bytes
from shoal_cluster.scheduling.routing_table import FOR_A_CALLER
from tests.support.models import XY, onnx_scaler, option, write_model
from tests.unit.controller.conftest import node

MIB, GIB = 2**20, 2**30
SIZE = 300 * MIB


@pytest.fixture
def world(world):
    """It has room for three of its models, which are asleep."""
    world.nodes = [node("a")]
    world.configure(sleep_after_secs=600, model_memory_bytes=1000 * MIB, max_wakes=2)
    for name in "abcdef":
        world.write(name)
        world.load(name, scale=0)
    return world


def revision_of(world, name):
    return world.state.serving_versions(name)[0].revision.id


def ask(world, name, priority=100):
    world.planner.wake(name, revision_of(world, name), priority)


def starting(world):
    return [instance.spec.model for instance in world.instances(Lifecycle.STARTING) if instance.launched]


def awake(world):
    return sorted(instance.spec.model for instance in world.instances())


def run(world, takes_bytes=SIZE):
    """Steps only as events would, and returns the models in the order in which they have started."""
    started = []
    for _ in range(12):
        world.step(0.01, on_timer=False)
        for instance in world.instances(Lifecycle.STARTING):
            if instance.launched:
                started.append(instance.spec.model)
                world.health(instance, Condition.READY, takes_bytes=takes_bytes)
    return started


def wake(world, names, **options):
    for name in names:
        ask(world, name)
        run(world, **options)


def use(world, *names):
    world.report.in_use = {revision_of(world, name) for name in names}
    world.step(0.01)


def test_the_least_recently_used_idle_model_makes_room(world):
    wake(world, "abc")
    use(world, "a")
    use(world)
    wake(world, "d")
    assert awake(world) == ["a", "c", "d"]


@pytest.mark.parametrize("hold", ["in_use", "sequences"])
def test_a_wake_waits_while_every_model_is_busy_unless_a_model_calls_it(world, hold):
    wake(world, "abc")
    busy = {revision_of(world, name): 1 for name in "abc"}
    setattr(world.report, hold, set(busy) if hold == "in_use" else busy)
    world.step()
    wake(world, "d")
    assert awake(world) == ["a", "b", "c"]
    ask(world, "e", FOR_A_CALLER)
    assert run(world) == ["e"]
    setattr(world.report, hold, type(getattr(world.report, hold))())
    assert run(world) == ["d"] and len(awake(world)) == 3


def test_wakes_are_bounded_and_go_by_priority_and_the_first_of_a_kind_starts_alone(world):
    for name, priority in zip("abcde", (5, 4, 3, 2, 6), strict=True):
        ask(world, name, priority)
    world.step()
    assert starting(world) == ["d"]
    world.health(world.instances(Lifecycle.STARTING)[3], Condition.READY, takes_bytes=MIB)
    ask(world, "e", 1)
    world.step()
    assert starting(world) == ["c", "e"] and run(world, MIB) == ["c", "e", "a", "b"]


def test_a_model_goes_no_lower_than_its_least_count(world):
    limits = option("shoal.min_instances", 1) + option("shoal.max_instances", 2)
    world.write("kept", limits + "instance_group { count: 2 }")
    world.begin_load("kept")
    run(world)
    wake(world, "abc")
    assert awake(world) == ["b", "c", "kept"]


def test_a_process_that_grows_past_the_budget_puts_an_idle_model_to_sleep(world):
    wake(world, "abc")
    use(world, "a")
    world.planner.instances.memory.measured(world.instances()[0].name, "a", ProcessMemory(2 * SIZE, 64 * GIB))
    world.settle()
    assert awake(world) == ["a", "c"]


def test_a_model_that_cannot_fit_beside_those_that_never_sleep_is_refused_without_another_try(world):
    world.write("kept", option("shoal.min_instances", 1))
    world.begin_load("kept")
    run(world, 2 * SIZE)
    wake(world, "a", takes_bytes=2 * SIZE)
    world.step(60)
    assert not run(world) and awake(world) == ["kept"]
    refusal = world.planner.routing_table.revisions[revision_of(world, "a")].refusal
    assert "needs at least 600 MiB, and no node can ever give it more than 400 MiB" in refusal


def test_a_wake_goes_to_the_node_that_has_room(world):
    wake(world, "abc")
    world.nodes.append(node("b"))
    wake(world, "def")
    assert awake(world) == list("abcdef")


def test_under_the_default_budget_a_model_that_cannot_sleep_neither_waits_nor_is_refused(world):
    world.nodes = [node("a", memory=GIB)]
    world.configure()
    world.write("kept", "instance_group { count: 6 }")
    world.begin_load("kept")
    world.step()
    assert len(starting(world)) == 6 and run(world, GIB) and not world.planner.models.outcome("kept")


def test_a_step_for_one_model_looks_at_no_other(world):
    wake(world, "ab")
    serial = world.planner.routing_table.serial
    wake(world, "c")
    assert world.planner.take_planned() and not run(world) and not world.planner.take_planned()
    assert world.planner.tables.since(serial)[1] == {"c"}


@pytest.mark.parametrize(("limit_gib", "budget_gib"), [(2, 0.5), (10, 6.5), (100, 78.5)])
def test_the_default_budget_leaves_room_for_the_server(limit_gib, budget_gib):
    assert default_budget(limit_gib * GIB) == budget_gib * GIB


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slice/service", {"slice/service/memory.max": "max", "slice/memory.max": "1000"}),
        ("0::/", {"memory.max": "1000\n"}),
        ("4:memory:/pod/box\n1:cpu:/\n0::/", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_a_nodes_limit_is_the_least_of_its_cgroups(tmp_path, membership, files):
    for path, text in (files | {"cgroup": membership}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert limit_bytes(tmp_path / "cgroup", tmp_path) == 1000


def test_a_wake_waits_for_as_long_as_a_load_may_take_and_then_says_why_it_has_failed(world):
    world.configure(sleep_after_secs=600, model_memory_bytes=1000 * MIB, placement_timeout_secs=1)
    wake(world, "abc")
    use(world, *"abcd")
    world.step()
    world.step(3590)
    assert world.index()[3] == ("1", "READY")
    world.step(20)
    assert "which busy models hold" in world.planner.routing_table.index[3].reason


def test_a_wake_takes_what_is_left_beside_a_model_that_has_grown(world):
    wake(world, "a")
    world.state.models["a"].footprints[revision_of(world, "a")].peak_bytes = 900 * MIB
    world.step(600)
    world.write("kept", option("shoal.min_instances", 1))
    world.begin_load("kept")
    world.settle()
    world.planner.instances.memory.measured(world.instances()[0].name, "a", ProcessMemory(SIZE, 64 * GIB))
    wake(world, "a")
    assert awake(world) == ["a", "kept"]


def test_an_unhealthy_instance_does_not_keep_its_own_successor_waiting(world):
    wake(world, "a", takes_bytes=2 * SIZE)
    world.health(old := world.instances()[0], Condition.UNHEALTHY, "it is broken")
    assert run(world, 2 * SIZE) == ["a"] and old not in world.instances()


def test_a_model_that_hangs_while_it_is_first_measured_holds_up_the_others_only_briefly(world):
    use(world, "a", "b")
    world.step()
    assert starting(world) == ["a"]
    world.step(31)
    assert starting(world) == ["a", "b"]


def test_a_model_whose_shared_process_keeps_dying_before_it_has_loaded_gets_its_own(world):
    write_model(world.repository, "onnx", XY, onnx_scaler(2))
    world.begin_load("onnx", scale=1)
    for _ in range(2):
        world.step()
        (instance,) = world.instances(Lifecycle.STARTING)
        assert instance.is_shared
        world.planner.instances.displaced(instance.name, Fault("it got SIGKILL"), world.now, is_suspect=False)
    world.step()
    assert not world.instances(Lifecycle.STARTING)[0].is_shared
