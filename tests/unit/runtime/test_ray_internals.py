"""Tests that Ray's private parts are used in one module, and that a Ray which lacks one is reported clearly."""

import ast
import io
import os
import re

import pytest
import ray
from ray._private import node, ray_constants, state, worker

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.runtime import ray_internals
from tests.support.models import ROOT

UNSTABLE = re.compile(r"_(?!_\w+__$).*|experimental|run_many|RunTarget|worker|global_worker|core_worker")
UNSTABLE_TEXT = re.compile(r"\bray(\.\w+)*\.(_[a-z]|experimental)|__internal_head__|max_surge_percent")


def private_uses(source):
    """Returns the numbers of the lines that import, read or pass something of Ray's that is private or unstable."""
    tree, from_ray, lines = ast.parse(source), {"ray"}, set()

    def is_from_ray(expression):
        while isinstance(expression, ast.Attribute | ast.Call | ast.Subscript):
            expression = expression.func if isinstance(expression, ast.Call) else expression.value
        return isinstance(expression, ast.Name) and expression.id in from_ray

    for item in ast.walk(tree):
        if isinstance(item, ast.Import | ast.ImportFrom):
            for alias in item.names:
                parts = ".".join(filter(None, [getattr(item, "module", ""), alias.name])).split(".")
                if parts[0] == "ray":
                    from_ray.add(alias.asname or alias.name)
                    lines.update(item.lineno for part in parts if UNSTABLE.fullmatch(part))
        elif isinstance(item, ast.Assign) and ast.unparse(item.value).endswith("get_runtime_context()"):
            from_ray.update(map(ast.unparse, item.targets))
    for item in ast.walk(tree):
        if (
            (isinstance(item, ast.Attribute) and is_from_ray(item) and UNSTABLE.fullmatch(item.attr))
            or (isinstance(item, ast.keyword) and (item.arg or "").startswith(("_", "max_surge_percent")))
            or (isinstance(item, ast.Constant) and UNSTABLE_TEXT.search(str(item.value)))
        ):
            lines.add(item.lineno)
    return sorted(lines)


def test_only_one_module_uses_private_parts_of_ray():
    files = [file for folder in ("cluster", "deployments", "examples") for file in (ROOT / folder).rglob("*.py")]
    found = {file.name: lines for file in files if (lines := private_uses(file.read_text()))}
    assert found.pop("ray_internals.py")
    assert found == {}


@pytest.mark.parametrize(
    "source",
    [
        "import ray._private.worker",
        "from ray import _raylet",
        "from ray.experimental import internal_kv",
        "from ray.serve._private.replica import Replica",
        "import ray as r; r._private.state",
        "from ray import serve; serve.run_many([])",
        "from ray import serve; serve.delete('a', _blocking=False)",
        "context = ray.get_runtime_context(); context.worker",
        "importlib.import_module('ray._private.node')",
        "options = {'max_surge_percent': 100}",
    ],
)
def test_each_kind_of_private_use_is_noticed(source):
    assert private_uses(source) == [1]


@pytest.fixture
def change_ray(monkeypatch):
    """Returns a monkeypatch for Ray's modules. No test may start Ray, and all that Shoal replaces is put back."""
    ray_internals._find.cache_clear()
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was started"))
    for owner, names in (
        (ray_constants, ["ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"]),
        (node.Node, ["start_monitor", "start_api_server"]),
        (worker, ["print_worker_logs"]),
    ):
        for name in names:
            monkeypatch.setattr(owner, name, getattr(owner, name))
    yield monkeypatch
    ray_internals._find.cache_clear()


def test_a_missing_part_is_named(change_ray):
    ray_internals.require_supported_ray()
    ray_internals._find.cache_clear()
    change_ray.delattr(state.GlobalState, "get_draining_nodes")
    with pytest.raises(ConfigError, match=rf"Ray {ray.__version__} has no ray._private.state.state.get_draining_nodes"):
        ray_internals.require_supported_ray()


def test_a_missing_parameter_is_named(change_ray):
    change_ray.setattr(ray.util.scheduling_strategies, "NodeAffinitySchedulingStrategy", lambda node_id, soft: None)
    with pytest.raises(ConfigError, match=r"no parameter _spill_on_unavailable of .*NodeAffinitySchedulingStrategy"):
        ray_internals.require_supported_ray()


@pytest.mark.parametrize(("owner", "name"), [(ray_constants, "ENABLE_RAY_CLUSTER"), (node.Node, "start_api_server")])
def test_an_embedded_ray_that_cannot_be_kept_offline_is_not_started(change_ray, tmp_path, owner, name):
    change_ray.delattr(owner, name)
    with pytest.raises(ConfigError, match=name):
        ray_internals.start_minimal_ray(str(tmp_path))


def test_an_embedded_ray_that_would_take_an_outer_address_is_not_started(change_ray, tmp_path):
    change_ray.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1")
    with pytest.raises(ConfigError, match="no loopback mode"):
        ray_internals.start_minimal_ray(str(tmp_path))


def test_an_older_ray_leaves_the_prefix_off_json_log_lines(change_ray):
    change_ray.delattr(ray_constants, "RAY_DISABLE_WORKER_LOG_PREFIX", raising=False)
    change_ray.setitem(os.environ, "RAY_DISABLE_WORKER_LOG_PREFIX", "1")
    ray_internals.apply_log_prefix_variable()
    worker.print_worker_logs({"pid": 1, "lines": ["{}"]}, printed := io.StringIO(), False)
    assert printed.getvalue() == "{}\n"
