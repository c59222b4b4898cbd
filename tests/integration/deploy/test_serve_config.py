"""The Serve configs in configs/, deployed on clusters made by `ray start`."""

import socket

import psutil
import pytest

from tests.support.clients import ONE, Traffic, infer, journals_in
from tests.support.cluster import Cluster
from tests.support.deploying import Deployed
from tests.support.models import ROOT
from tests.support.users import Users
from tests.support.waiting import eventually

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
        cluster.start_head(dashboard=True)
        yield cluster


@pytest.mark.timeout(600)
def test_deploy_redeploy_and_upgrade_under_load_call_by_handle_and_delete(cluster):
    server = Deployed(cluster, (ROOT / "configs/serve.yaml").read_text())
    server.args["grpc_max_connection_age_secs"] = 2
    server.deploy()
    server.reaches("RUNNING")
    before = server.status()
    assert [router["http"] for router in before["routers"]] == [server.http]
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
    after = server.status()["instances"]
    assert [i | {"running_s": 0} for i in after] == [i | {"running_s": 0} for i in before["instances"]]
    assert server.statistics("doubler")["inference_count"] == len(traffic.answers) + 1

    def processes():
        status = server.status()
        return {
            p["pid"] for p in (status["controller"], *status["routers"], *journals_in(status), *status["instances"])
        }

    old = processes()
    with Users("An upgrade in place", lambda: server):
        server.config["applications"][0]["runtime_env"] = {"env_vars": {"RELEASE": "2"}}
        server.deploy()
        eventually(lambda: len(now := processes()) == len(old) and not now & old, 240, longest_pause=1)
    assert all(psutil.Process(pid).environ()["RELEASE"] == "2" for pid in processes())
    server.delete()


@pytest.mark.long
def test_a_stranger_on_the_port_is_an_error_even_if_it_would_share(cluster):
    server = Deployed(cluster, (ROOT / "configs/serve.yaml").read_text())
    with socket.create_server(("127.0.0.1", server.args["grpc_port"]), reuse_port=True):
        server.deploy()
        eventually(lambda: f"cannot listen on {server.grpc}" in str(server.application()), 120)
    server.delete()
