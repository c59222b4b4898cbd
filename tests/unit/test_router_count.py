from types import SimpleNamespace

import pytest
import ray

from shoal.router_count import OnePerNode
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.host_policy import parse_selector
from shoal_cluster.core.settings import Settings


@pytest.mark.parametrize(
    ("nodes", "running", "target", "wanted"),
    [
        pytest.param("a b", 1, 1, 2, id="a node has come"),
        pytest.param("a gpu", 1, 1, 1, id="a node that does not match"),
        pytest.param("a b", 4, 2, 2, id="old and new routers overlap"),
        pytest.param("a dead", 2, 2, 2, id="Serve has not noticed a death"),
        pytest.param("a dead", 1, 2, 1, id="Serve has noticed it"),
        pytest.param("a draining", 2, 2, 1, id="a node is leaving"),
    ],
)
def test_there_is_a_router_for_each_matching_node(monkeypatch, nodes, running, target, wanted):
    listed = [{"NodeID": name, "Alive": name != "dead", "Labels": {"pool": name}} for name in nodes.split()]
    monkeypatch.setattr(ray, "nodes", lambda: listed)
    monkeypatch.setattr(ray, "draining", lambda: {"draining": 0}, raising=False)
    policy = OnePerNode({"pool": parse_selector("!in(gpu, large)")}, "ray:draining")
    context = SimpleNamespace(current_time=0, running_replicas=[0] * running, target_num_replicas=target)
    assert policy(context) == (wanted, {})


@pytest.mark.parametrize(("placement", "label", "remedy"), [("each", "cpu", "KEY=VALUE"), ("here", "a=b", "=each")])
def test_a_label_that_cannot_apply_is_refused(placement, label, remedy):
    with pytest.raises(ConfigError, match=remedy):
        Settings.from_mapping({"router_placement": placement, "router_label": label})
