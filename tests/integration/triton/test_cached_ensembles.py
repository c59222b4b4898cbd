"""The response cache gives only what the revisions that would serve a request have given."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import shoal
from tests.support.clients import Gate
from tests.support.models import XY, option, scaler, write_model
from tests.support.pipelines import CALLER, ensemble
from tests.support.waiting import eventually

CACHED = "response_cache { enable: true }"
ALL = "version_policy { all {} }"


@pytest.fixture
def api(server):
    with shoal.connect(server.grpc) as api:
        yield api


@pytest.fixture
def name(request):
    """Gives the models of each test names of their own."""
    return lambda role: f"{role}{abs(hash(request.node.name)) % 10**8}"


@pytest.fixture
def nested(load, name):
    """Loads a cached ensemble whose only step is another ensemble, which has the given steps."""

    def nested(*steps):
        load(name("inner"), ensemble(*steps))
        load(name("outer"), ensemble(f"{name('inner')} x>y") + CACHED)
        return name("outer")

    return nested


def hits(server, model):
    return server.statistics(model)["inference_stats"]["cache_hit"]["count"]


def answers(server, model, count=100):
    """Returns the factors by which the model multiplies a range of inputs."""
    return {server.y(model, x) / x for x in range(1, count + 1)}


def release(server, model, config, factor, version):
    write_model(server.repository, model, config, scaler(factor), version)
    server.load(model)


@pytest.mark.parametrize("version", [1, 2], ids=["in-place", "new-version"])
def test_a_member_that_is_rolled_back_leaves_no_answer(server, api, load, name, nested, version):
    member = name("member")
    config = XY + option("shoal.rollout_secs", 600)
    load(member, config, scaler(2))
    outer = nested(f"{member} x>y")
    release(server, member, config, 3, version)
    inputs = range(1, 201)
    eventually(lambda: 3 in {server.y(outer, x) / x for x in inputs})
    api.rollback(member)
    eventually(lambda: len(server.instances(member, None)) == 1)
    assert [answers(server, outer, len(inputs)) for _ in range(2)] == [{2}, {2}]
    assert hits(server, outer) == len(inputs)


def test_a_members_weights_decide_every_request(server, api, load, name, nested):
    member = name("member")
    load(member, XY + ALL, scaler(2))
    release(server, member, XY + ALL, 3, 2)
    outer = nested(f"{member} x>y")
    assert answers(server, outer) == {3}
    api.set_traffic(member, {1: 1, 2: 1})
    assert {server.y(outer) for _ in range(100)} == {2, 3}
    for version, factor in ((1, 2), (2, 3)):
        api.set_traffic(member, {version: 1})
        assert answers(server, outer) == {factor}


def test_a_step_that_names_its_version_is_cached_among_several(server, load, name):
    member = name("member")
    config = XY + ALL + option("shoal.traffic", "{1: 1, 2: 1}")
    write_model(server.repository, member, config, scaler(2))
    load(member, config, scaler(3), version=2)
    load(name("outer"), ensemble(f"{member} x>y").replace("version: -1", "version: 1") + CACHED)
    assert [server.y(name("outer")) for _ in range(3)] == [2, 2, 2]
    assert hits(server, name("outer")) == 2


def test_what_the_old_version_served_for_a_failing_candidate_is_not_the_candidates(server, load, name, nested):
    member = name("member")
    config = XY + option("shoal.rollout_secs", 600)
    load(member, config, scaler(2))
    outer = nested(f"{member} x>y")
    release(server, member, config, "1 / 0", 2)
    assert [server.y(outer) for _ in range(3)] == [2, 2, 2]
    assert hits(server, outer) == 0


def test_a_member_that_changes_while_a_request_runs_and_changes_back(server, api, load, name, nested, tmp_path):
    member = name("member")
    gate = Gate(tmp_path)
    load(name("probe"), XY)
    load(member, XY, scaler(2))
    outer = nested(f"{name('probe')} x>held", f"{member} held>y")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.y, outer, **gate.parameters)
        gate.entered()
        release(server, member, XY, 3, 2)
        gate.open()
        assert running.result() == 3
    api.rollback(member)
    assert [server.y(outer, **gate.parameters) for _ in range(2)] == [2, 2]
    assert hits(server, outer) == 1


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_model_that_calls_another_follows_its_changes(server, load, name, nested, is_nested):
    callee = name("callee")
    load(callee, XY, scaler(2))
    load(name("caller"), XY + CACHED, CALLER)
    model = nested(f"{name('caller')} x>y") if is_nested else name("caller")
    assert server.y(model, target=callee) == 2
    release(server, callee, XY, 3, 2)
    eventually(lambda: server.y(model, target=callee) == 3, 10)
