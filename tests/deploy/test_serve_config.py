"""The Serve configs in configs/, deployed on a one-node cluster made by `ray start`."""

import socket

import pytest
import requests
import yaml

from benchmarks.servers import free_port
from tests.support.clients import ONE, Router, Traffic, infer
from tests.support.cluster import Cluster
from tests.support.models import ROOT
from tests.support.waiting import eventually

ACTORS = "print(json.dumps([a for a in ray.util.list_named_actors(True) if a['namespace'].startswith('shoal')]))"
CALLER = """
from ray import serve
import numpy as np

@serve.deployment(ray_actor_options={"num_cpus": 0})
class Caller:
    async def __call__(self, x):
        outputs = await serve.get_app_handle("shoal").infer.remote("doubler", {"x": np.float32([[x]])})
        return outputs["y"].item()

answer = serve.run(Caller.bind(), name="caller", route_prefix=None).remote(4).result()
serve.delete("caller")
print(answer)
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.start_head("--labels=pool=cpu", dashboard=True)
        yield cluster


class Deployed(Router):
    """A config of configs/, moved to free loopback ports and this checkout's models."""

    def __init__(self, cluster, text):
        self.cluster, self.config = cluster, yaml.safe_load(text)
        self.args = self.config["applications"][0]["args"]
        self.args["model_repository"] = str(ROOT / "configs/models")
        for protocol in ("http", "grpc", "metrics"):
            assert self.args[f"{protocol}_address"] == "0.0.0.0"
            self.args |= {f"{protocol}_address": "127.0.0.1", f"{protocol}_port": free_port()}
        super().__init__(*(f"127.0.0.1:{self.args[f'{protocol}_port']}" for protocol in ("http", "grpc")))

    def deploy(self):
        path = self.cluster.folder / "serve.yaml"
        path.write_text(yaml.dump(self.config))
        self.cluster.run("serve", "deploy", path, f"--address={self.cluster.dashboard}")

    def application(self):
        token = {"Authorization": f"Bearer {self.cluster.environment['RAY_AUTH_TOKEN']}"}
        answer = requests.get(f"{self.cluster.dashboard}/api/serve/applications/", headers=token, timeout=60)
        return answer.json()["applications"].get("shoal", {})

    def reaches(self, status):
        return eventually(lambda: (now := self.application()).get("status") == status and now, 120)

    def delete(self):
        self.config["applications"] = []
        self.deploy()
        eventually(lambda: self.cluster.drive(ACTORS) == [], 120)


def test_deploy_redeploy_under_load_call_by_handle_and_delete(cluster):
    server = Deployed(cluster, (ROOT / "configs/serve.yaml").read_text())
    server.args["grpc_max_connection_age_secs"] = 2
    server.deploy()
    server.reaches("RUNNING")
    before = server.status()
    assert [router["http"] for router in before["routers"]] == [server.http] * 2
    assert cluster.drive(CALLER) == 8

    channel = server.grpc_client()

    def send(number):
        if number % 2:
            return infer(channel, "doubler", {"x": ONE * number}).as_numpy("y").item()
        return server.y("doubler", number)

    old = {router["pid"] for router in before["routers"]}
    with Traffic(send, clients=8) as traffic:
        server.args["max_queue_bytes"] = 2**20
        server.deploy()
        eventually(lambda: not old & {router["pid"] for router in server.status()["routers"]}, 120)
        server.reaches("RUNNING")
        traffic.flows()
    assert not traffic.errors and all(answer == 2 * number for number, answer in traffic.answers)
    assert server.status()["instances"] == before["instances"]
    assert server.statistics("doubler")["inference_count"] == len(traffic.answers) + 1
    server.delete()


def test_the_rayservices_own_config_serves_and_passes_kuberays_probe(cluster):
    manifest = yaml.safe_load((ROOT / "configs/kuberay/rayservice.yaml").read_text())
    server = Deployed(cluster, manifest["spec"]["serveConfigV2"])
    server.args["drain_delay_secs"] = 3
    server.deploy()
    server.reaches("RUNNING")
    assert server.y("doubler", 2) == 4
    assert server.get("/-/healthz").text == "success"
    server.config["applications"] = []
    server.deploy()
    eventually(lambda: server.get("/-/healthz").status_code == 503)
    assert server.y("doubler", 2) == 4
    server.delete()


def test_a_stranger_on_the_port_is_an_error_even_if_it_would_share(cluster):
    server = Deployed(cluster, (ROOT / "configs/serve.yaml").read_text())
    server.args["routers"] = 1
    with socket.create_server(("127.0.0.1", server.args["grpc_port"]), reuse_port=True):
        server.deploy()
        eventually(lambda: f"cannot listen on {server.grpc}" in str(server.application()), 120)
    server.delete()
