"""The smoke suite, which checks the installed Shoal on whichever Ray, grpcio and Python run it."""

import os
import queue
import signal
import subprocess
import sys

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc

from examples import embed, generate, text_embeddings
from tests.support.clients import ONE, infer, inputs_for
from tests.support.cluster import Cluster
from tests.support.deploying import Deployed
from tests.support.models import ROOT
from tests.support.serving import Served, alive
from tests.support.waiting import eventually

# Ray is imported before Shoal has set its environment variables, as in most users' scripts.
DRIVER = """
import sys
import numpy as np, ray, shoal

class Total(shoal.Model):
    def infer(self, inputs):
        return {"total": inputs["x"].sum(axis=1)}

with shoal.serve(allow_http=False, allow_grpc=False, allow_metrics=False, cache_dir=sys.argv[1]) as server:
    server.load(Total, inputs={"x": (np.float32, [-1])}, outputs={"total": (np.float32, [])})
    total = server.infer("Total", {"x": ray.put(np.ones((1, 500_000), np.float32))})["total"].item()
    print("result", total, ray.util.get_node_ip_address())
"""


class Serving:
    """The tests that every way of starting Shoal must pass. A subclass provides the `server` fixture."""

    def test_http_and_unary_grpc(self, server):
        for client in (server.http_client(), server.grpc_client()):
            with client:
                result = infer(client, "add_sub", {"a": np.int32([[5, 7]]), "b": np.int32([[1, 2]])})
                assert result.as_numpy("sum").tolist() == [[6, 9]]
                assert result.as_numpy("difference").tolist() == [[4, 5]]

    def test_streaming_grpc(self, server):
        replies = queue.SimpleQueue()
        with server.grpc_client() as client:
            client.start_stream(lambda result, error: replies.put(error or result.as_numpy("y").item()))
            for number in range(5):
                client.async_stream_infer("doubler", inputs_for(tritonclient.grpc, {"x": ONE * number}))
            assert {replies.get(timeout=60) for _ in range(5)} == {0, 2, 4, 6, 8}

    def test_a_sequence_applies_a_repeated_request_id_once_and_survives_its_instance(self, server):
        def step(request_id, delta, **flags):
            inputs, parameters = {"delta": np.int64([[delta]])}, {"request_id": request_id}
            result = infer(client, "counter", inputs, parameters=parameters, **flags)
            return result.as_numpy("total").item()

        with server.grpc_client() as client:
            assert step("a", 1, sequence_id=7, sequence_start=True) == 1
            assert [step("b", 10, sequence_id=7) for _ in range(2)] == [11, 11]
            killed = {instance["pid"] for instance in server.instances("counter")}
            for pid in killed:
                os.kill(pid, signal.SIGKILL)
            eventually(lambda: {instance["pid"] for instance in server.instances("counter")} - killed, 120)
            assert step("b", 10, sequence_id=7) == 11
            assert step("c", 100, sequence_id=7, sequence_end=True) == 111


def uses_socket_link(server):
    """Returns whether the stateless model's instance has accepted a connection on its Unix socket."""
    sockets = psutil.Process(server.instances("doubler")[0]["pid"]).net_connections("unix")
    return sum(f"/shoal-{os.getuid()}/" in socket.laddr for socket in sockets) > 1


class TestShoalServe(Serving):
    """Tests `shoal serve` on its embedded Ray."""

    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        with Served(ROOT / "configs/models") as served:
            yield served

    def test_it_uses_the_socket_link(self, server):
        assert server.y("doubler", 21) == 42
        assert uses_socket_link(server)

    def test_the_embedded_ray_stays_on_loopback(self, server):
        processes = alive(psutil.Process(server.process.pid).children(recursive=True))
        ends = [(p.name(), end.ip) for p in processes for c in p.net_connections() for end in (c.laddr, c.raddr) if end]
        assert ends and {end for end in ends if end[1] not in ("127.0.0.1", "::ffff:127.0.0.1")} == set()
        assert not [part for p in processes for part in p.cmdline() if part.endswith(("/dashboard.py", "/monitor.py"))]

    def test_the_embedded_ray_refuses_a_caller_without_its_token(self, server):
        processes = psutil.Process(server.process.pid).children(recursive=True)
        (gcs,) = (process for process in alive(processes) if process.name() == "gcs_server")
        (port,) = {c.laddr.port for c in gcs.net_connections() if c.status == psutil.CONN_LISTEN}
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            get_cluster_id = channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")
            assert get_cluster_id(b"", 30, [("authorization", f"Bearer {gcs.environ()['RAY_AUTH_TOKEN']}")])
            assert get_cluster_id.future(b"", 30).code() == grpc.StatusCode.UNAUTHENTICATED

    def test_it_stops_cleanly(self, server):
        processes = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert alive(processes) == [] and "Traceback" not in server.log and "FutureWarning" not in server.log


class TestServeDeploy(Serving):
    """Tests `serve deploy` on a cluster from `ray start`, with the Ray-call link."""

    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        with Cluster() as cluster:
            cluster.start_head(dashboard=True)
            deployed = Deployed(cluster, (ROOT / "configs/serve.yaml").read_text())
            deployed.args |= {"routers": 1, "local_link": "ray"}
            deployed.args |= {"cache_dir": str(cluster.folder / "cache"), "grpc_max_connection_age_secs": 1}
            deployed.deploy()
            deployed.reaches("RUNNING")
            yield deployed

    def test_it_uses_the_ray_call_link(self, server):
        assert server.y("doubler", 21) == 42
        assert not uses_socket_link(server)

    def test_a_redeploy_replaces_the_router_and_keeps_the_instances(self, server):
        before = server.status()
        old_router = psutil.Process(before["routers"][0]["pid"])
        server.args["max_queue_bytes"] = 2**20
        server.deploy()
        eventually(lambda: not alive([old_router]), 120)
        server.reaches("RUNNING")
        assert server.y("doubler", 21) == 42
        assert server.status()["instances"] == before["instances"]


def test_a_driver_script_passes_an_object_ref(tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"}
    output = subprocess.check_output([sys.executable, "-c", DRIVER, tmp_path], env=variables, text=True, timeout=200)
    assert "result 500000.0 127.0.0.1" in output


def test_the_examples_tokenize():
    a_cat = [101, 1037, 4937, 102]
    assert embed.token_ids(embed.load_tokenizer(), "A cat").tolist() == a_cat

    model = text_embeddings.Tokenize()
    model.load(None)
    assert model.infer({"text": [b"A cat"]})["input_ids"].tolist() == a_cat

    tokenizer = generate.load_tokenizer()
    assert tokenizer.encode("Hello world").ids == [15496, 995]
    assert tokenizer.decode([995]) == " world"
