"""The controller stops, comes back, or meets processes and data of another release."""

import os
import signal
import textwrap

import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.support.clients import error_of
from tests.support.models import XY, option, scaler, write_model
from tests.support.pipelines import ensemble
from tests.support.processes import send_signal
from tests.support.waiting import eventually


def test_a_cycle_of_ensembles_is_refused_after_a_restart(server):
    write_model(server.repository, "leaf", XY, scaler(3))
    write_model(server.repository, "lower", ensemble("leaf x>y"))
    write_model(server.repository, "upper", ensemble("lower x>y"))
    server.load("upper")
    os.kill(controller := server.status()["controller"]["pid"], signal.SIGKILL)
    eventually(lambda: server.status()["controller"]["pid"] != controller)
    write_model(server.repository, "lower", ensemble("upper x>y"))
    assert "a step of itself" in error_of(server.grpc_client().load_model, "lower")[1]
    assert server.y("upper") == 3


def test_metrics_are_served_without_the_controller_and_no_counter_falls(server, load):
    model, status = load(), server.status()
    address = next(router["metrics"] for router in status["routers"] if router["pid"] == server.router_pid)

    def scrape():
        response = requests.get(f"http://{address}/metrics", timeout=5)
        assert response.status_code == 200
        families = text_string_to_metric_families(response.text)
        own = [s for f in families for s in f.samples if s.labels in ({}, {"model": model, "version": "1"})]
        values = {sample.name: sample.value for sample in own}
        return values["shoal_controller_up"], values["nv_inference_request_success_total"]

    server.y(model)
    assert scrape() == (1, 1)
    send_signal(status["controller"]["pid"], signal.SIGSTOP)
    try:
        server.y(model)
        assert scrape() == (0, 2)
    finally:
        os.kill(status["controller"]["pid"], signal.SIGCONT)
    eventually(lambda: scrape() == (1, 2))


def test_a_load_on_a_worker_of_another_release_fails_by_name(server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("from shoal_cluster.core import formats\nformats.FORMAT_VERSION = 99")
    environment = option("shoal.runtime_env", f"{{env_vars: {{PYTHONPATH: '{tmp_path}'}}}}")
    write_model(server.repository, "foreign", XY + environment)
    message = error_of(server.grpc_client().load_model, "foreign")[1]
    assert "this release of Shoal has version 99" in message and "check that node" in message


def test_another_release_is_refused_while_it_runs_and_replaced_once_it_has_stopped(cluster, server):
    script = """
        import asyncio, time, msgspec
        from shoal_cluster.controller.launch import start_controller
        from shoal_cluster.controller.checkpoint import DeploymentSpec
        from shoal_cluster.core.errors import ConfigError
        from shoal_cluster.core.settings import Settings
        from shoal_cluster.routing.gateway import open_gateway
        from shoal_cluster.runtime import ray_internals, subscription
        from shoal_cluster.runtime.actors import find_actor, start_actor

        def refusal(action):
            try:
                action()
            except ConfigError as error:
                return str(error)

        class Older:
            async def ping(self):  # Without an async method, Ray would start a thread for each concurrent call.
                pass

        old_controller, _ = (start_actor(Older, "old", name) for name in ("controller", "m_0_0/1/x"))
        for key in ("format", "controller"):
            ray_internals.kv_put("shoal-old", key, msgspec.msgpack.encode([1, {"serial": 7}]), True)
        deployment = DeploymentSpec(Settings(name="old"), 0, "", on_head=True)
        running = refusal(lambda: start_controller(deployment))

        ray.kill(old_controller)
        while find_actor("old", "controller"):
            time.sleep(0.05)
        controller = start_controller(deployment)
        started = ray.get(controller.configure.remote(deployment, "old")) is None
        while find_actor("old", "m_0_0/1/x"):
            time.sleep(0.05)

        subscription.FORMAT_VERSION = 99
        driver = refusal(lambda: asyncio.run(open_gateway(ray.get(controller.settings.remote()))))
        ray.get(controller.shut_down.remote())
        ray.kill(controller)
        print(json.dumps([running, started, driver]))
    """
    running, started, driver = cluster.drive(textwrap.dedent(script))
    assert "the running server 'old' has format version 1" in running
    assert started
    assert "the caller has format version 99" in driver
