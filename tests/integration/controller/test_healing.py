"""Real signals under load. The probe echoes its input, so each answer shows whose it is."""

import contextlib
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.controller.conftest import add_worker
from tests.support.clients import Gate, Traffic, submit
from tests.support.models import PROBE
from tests.support.processes import send_signal
from tests.support.waiting import eventually


@contextlib.contextmanager
def flawless_traffic(router, model):
    with Traffic(lambda number: router.y(model, number)) as traffic:
        yield traffic
        traffic.flows()
    assert not traffic.errors
    assert all(number == answer for number, answer in traffic.answers)


def pids(server, model):
    return {instance["pid"] for instance in server.instances(model)}


def replaced(server, model, gone, count):
    return eventually(lambda: len(now := pids(server, model)) == count and gone not in now, 120)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_work_of_a_killed_or_paused_instance_is_done_elsewhere(server, load, tmp_path, number):
    model, gate = load("instance_group { count: 2 } dynamic_batching {}"), Gate(tmp_path)
    with server.grpc_client() as client:
        caught = submit(client, model, parameters=gate.parameters)
        victim = gate.entered()
        with flawless_traffic(server, model):
            os.kill(victim, number)
            gate.open()
            assert caught.result(60)["pid"] != victim
            replaced(server, model, victim, 2)


def test_an_instance_that_keeps_failing_is_replaced_and_no_client_sees_it(server, load):
    model = load("instance_group { count: 2 }")
    broken = server.ask(model).json()["parameters"]["pid"]
    with flawless_traffic(server, model):
        eventually(lambda: server.ask(model, pid=broken, become_broken=True) and broken not in pids(server, model))
        replaced(server, model, broken, 2)
    assert "ValueError: boom" in server.log


@pytest.mark.long
def test_a_crash_loop_backs_off_and_readiness_tells_the_truth(server, load, tmp_path):
    fault = tmp_path / "fault"
    model = load(source=f"{PROBE}\nassert not Path({str(fault)!r}).exists(), 'disk on fire'")
    fault.touch()
    os.kill(*pids(server, model), signal.SIGKILL)
    delays = rf"{model}.*starting another in ([\d.]+) s"
    eventually(lambda: re.findall(delays, server.log)[:3] == ["0", "0.5", "1"])
    assert (server.get(f"/v2/models/{model}/ready").status_code, server.get("/v2/health/ready").status_code) == (
        400,
        400,
    )
    assert "disk on fire" in next(row["reason"] for row in server.status()["models"] if row["name"] == model)
    fault.unlink()
    assert server.y(model, 5) == 5
    eventually(lambda: server.get("/v2/health/ready").ok)


def test_traffic_flows_without_the_controller_which_then_adopts_what_runs(server, load):
    model = load("instance_group { count: 2 }")
    before, controller = pids(server, model), server.status()["controller"]["pid"]
    with flawless_traffic(server, model) as traffic:
        send_signal(controller, signal.SIGSTOP)
        traffic.flows(100)
        os.kill(controller, signal.SIGKILL)
        eventually(lambda: server.status()["controller"]["pid"] != controller)
        assert pids(server, model) == before
        os.kill(victim := before.pop(), signal.SIGKILL)
        replaced(server, model, victim, 2)
    assert server.statistics(model)["inference_count"] == len(traffic.answers)


def test_a_killed_router_is_replaced_and_takes_no_instance_with_it(server, load):
    model = load()
    before = pids(server, model)
    victim = next(router["pid"] for router in server.status()["routers"] if router["pid"] != server.router_pid)
    with flawless_traffic(server, model):
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: victim not in (r["pid"] for r in server.status()["routers"]) and len(server.routers()) == 3)
    assert [router.y(model, 3) for router in server.routers()] == [3] * 3
    assert pids(server, model) == before


@pytest.mark.parametrize(
    "fate", ["killed", pytest.param("frozen", marks=pytest.mark.long), pytest.param("drained", marks=pytest.mark.long)]
)
def test_losing_a_node_loses_no_model(cluster, server, load, fate):
    model = load('instance_group { count: 2 host_policy: "worker" } dynamic_batching {}')
    victim = server.instances(model)[0]
    node = cluster.node(victim["node"])
    with flawless_traffic(server, model) as traffic:
        {"killed": node.kill, "frozen": lambda: node.signal(signal.SIGSTOP), "drained": lambda: cluster.drain(node)}[
            fate
        ]()
        traffic.flows()
        replaced(server, model, victim["pid"], 2)
    if fate != "killed":
        node.kill()
    add_worker(cluster)
    eventually(lambda: node.id not in (known["id"] for known in server.status()["nodes"]), 120)


@pytest.mark.long
def test_a_load_goes_on_elsewhere_when_its_node_falls_silent(cluster, server, load, tmp_path):
    marker = tmp_path / "began"
    stall = f"if not os.path.exists({str(marker)!r}): Path({str(marker)!r}).touch(); time.sleep(600)"
    source = PROBE.replace("self.args = args", f"{stall}\n        self.args = args")
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(load, 'instance_group { host_policy: "worker" }', source, name="stalled")
        eventually(marker.exists, 120)
        (first,) = (i for i in server.status()["instances"] if i["model"] == "stalled")
        node = cluster.node(first["node"])
        node.signal(signal.SIGSTOP)
        try:
            assert server.y(loading.result(120), 3) == 3
        finally:
            node.kill()
            add_worker(cluster)
    assert server.instances("stalled")[0]["node"] != node.id
    eventually(lambda: node.id not in (known["id"] for known in server.status()["nodes"]), 120)


def test_an_idle_instance_is_replaced_when_its_own_readiness_check_fails(server, load, tmp_path):
    source = f"""
        import os

        class TritonPythonModel:
            def execute(self, requests): ...

            def is_ready(self):
                return not os.path.exists(f"{tmp_path}/{{os.getpid()}}")
    """
    model = load(source=source)
    (unready,) = pids(server, model)
    (tmp_path / str(unready)).touch()
    eventually(lambda: f"{model!r} version 1: its model says that it is not ready" in server.log, 30)
    replaced(server, model, unready, 1)
