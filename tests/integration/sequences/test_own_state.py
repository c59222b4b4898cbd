"""Models of every backend that keep a running sum inside themselves, under real kills, freezes and drains."""

import contextlib
import os
import signal
import warnings

import pytest
import torch

from tests.support.clients import error_of
from tests.support.cluster import Cluster
from tests.support.models import option
from tests.support.processes import send_signal
from tests.support.stateful import sequences, step, total
from tests.support.summing import CONFIG, TENSORS, WRITERS, install_plugin, write_summing
from tests.support.waiting import eventually

TWO = "instance_group { count: 2 }"
ON_A_WORKER = 'instance_group { host_policy: "worker" }'


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    install_plugin(site := tmp_path_factory.mktemp("site"))
    with Cluster() as cluster:
        cluster.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        cluster.start_head()
        yield cluster


@pytest.fixture(scope="module")
def shared_server(cluster, tmp_path_factory):
    policies = tmp_path_factory.mktemp("settings") / "policies.yaml"
    policies.write_text("worker: {labels: {role: worker}}")
    flags = ["--model-control-mode=explicit", "--instance-wait-secs=3", f"--host-policy-file={policies}"]
    with cluster.serve(tmp_path_factory.mktemp("models"), *flags) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    for model in {instance["model"] for instance in shared_server.status()["instances"]}:
        shared_server.unload(model)


@pytest.fixture
def client(server):
    with server.grpc_client() as client:
        yield client


def pids_of(server, model):
    return [instance["pid"] for instance in server.instances(model)]


def kill_and_await_replacements(server, model):
    pids = pids_of(server, model)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: len(set(pids_of(server, model)) - set(pids)) == len(pids))


@contextlib.contextmanager
def frozen(pid):
    send_signal(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def set_groups(server, model, config, groups):
    (server.repository / model / "config.pbtxt").write_text(config + groups)
    server.load(model)


def three_steps(client, model, sequence_id=1):
    return [total(client, model, sequence_id, 10, start=turn == 0) for turn in range(3)]


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.long] if kind == "exported" else []) for kind in WRITERS]
)
def test_the_sum_survives_a_kill_a_freeze_and_the_removal_of_its_instance(server, client, kind):
    write_summing(server.repository, kind, kind)
    server.load(kind)
    assert total(client, kind, 9, 1000, start=True, end=True) == 1000
    assert three_steps(client, kind) == [10, 20, 30]

    kill_and_await_replacements(server, kind)
    assert total(client, kind, 1, 10) == 40

    (owner,) = pids_of(server, kind)
    set_groups(server, kind, CONFIG, TWO)
    with frozen(owner):
        assert total(client, kind, 1, 10) == 50
    assert total(client, kind, 1, 10) == 60

    # An instance has one slot, so each of the two holds a sequence when one of them has to go.
    assert total(client, kind, 2, 1, start=True) == 1
    set_groups(server, kind, CONFIG, "")
    eventually(lambda: server.instances(kind, "draining"))
    assert [total(client, kind, 1, 10), total(client, kind, 2, 1)] == [70, 2]
    assert [total(client, kind, 1, 10, end=True), total(client, kind, 2, 1, end=True)] == [80, 3]
    eventually(lambda: len(server.instances(kind, None)) == 1)


class Buffer(torch.nn.Module):
    """It has no control inputs, so nothing ever resets its sum."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 1))

    def forward(self, x):
        self.total += x
        return self.total


def test_a_buffer_without_controls_is_replayed_unless_it_held_an_earlier_sequences_sum(server, client):
    (version := server.repository / "buffer/1").mkdir(parents=True)
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(Buffer()), version / "model.pt")
    set_groups(server, "buffer", TENSORS + sequences("", "direct {}"), "")
    assert three_steps(client, "buffer") == [10, 20, 30]
    kill_and_await_replacements(server, "buffer")
    assert total(client, "buffer", 1, 10, end=True) == 40

    assert three_steps(client, "buffer", 2) == [50, 60, 70]
    kill_and_await_replacements(server, "buffer")
    assert "sequence lost" in error_of(step, client, "buffer", 2, 10)[1]


def test_a_sum_whose_log_is_too_long_is_lost(server, client):
    write_summing(server.repository, "long_log", "openvino", CONFIG + option("shoal.max_replay_bytes", 100))
    server.load("long_log")
    assert three_steps(client, "long_log") == [10, 20, 30]
    kill_and_await_replacements(server, "long_log")
    assert "sequence lost" in error_of(step, client, "long_log", 1, 10)[1]


@pytest.mark.long
def test_the_sums_survive_a_drained_node_and_its_end(cluster, server, client):
    node = cluster.add_worker(labels={"role": "worker"})
    models = [write_summing(server.repository, f"drained_{kind}", kind, CONFIG + ON_A_WORKER).name for kind in WRITERS]
    for model in models:
        server.load(model)
        assert three_steps(client, model) == [10, 20, 30]

    cluster.add_worker(labels={"role": "worker"})
    cluster.drain(node)
    for model in models:
        eventually(lambda model=model: {i["node"] for i in server.instances(model)} - {node.id}, 120)
        assert total(client, model, 1, 10) == 40
    node.kill()
    eventually(lambda: node.id not in (instance["node"] for instance in server.status()["instances"]), 120)
    assert [total(client, model, 1, 10) for model in models] == [50] * len(models)
