"""One cluster of three nodes and one server with three routers, shared by the tests of this folder."""

import os

import pytest

from benchmarks.servers import free_port
from tests.support.cluster import Cluster
from tests.support.models import PROBE, XY, write_model
from tests.support.waiting import eventually

CORE = max(os.sched_getaffinity(0))
POLICIES = f"""
head: {{labels: {{role: head}}}}
worker: {{labels: {{role: worker}}}}
pinned: {{cpu-cores: {CORE}-{CORE}}}
half-gpu: {{gpus: 0.5, accelerator-type: Z9, memory: 100MiB}}
impossible: {{labels: {{role: moon}}, cpus: 64, resources: {{licence: 1}}}}
"""


def add_worker(cluster, **options):
    return cluster.add_worker(**{"labels": {"role": "worker"}} | options)


@pytest.fixture(scope="package")
def cluster():
    with Cluster() as cluster:
        # With credentials given, the S3 client does not look for them at a cloud metadata address.
        cluster.environment |= dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "test")
        cluster.environment["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{free_port()}"
        cluster.start_head("--labels=role=head")
        add_worker(cluster)
        add_worker(cluster)
        yield cluster


@pytest.fixture(scope="package")
def shared_server(cluster, tmp_path_factory):
    policies = tmp_path_factory.mktemp("settings") / "policies.yaml"
    policies.write_text(POLICIES)
    flags = ["--routers=3", "--router-placement=apart", "--model-control-mode=explicit", "--placement-timeout-secs=12"]
    flags += [f"--host-policy-file={policies}", "--host-policy=pinned,numa-node=0"]
    with cluster.serve(tmp_path_factory.mktemp("models"), *flags) as server:
        status = server.status()
        (server.head,) = (node["id"] for node in status["nodes"] if node["labels"]["role"] == "head")
        (steady,) = (router for router in status["routers"] if router["node"] == server.head)
        assert status["controller"]["node"] == server.head
        server.http, server.grpc, server.router_pid = steady["http"], steady["grpc"], steady["pid"]
        yield server


@pytest.fixture
def server(shared_server):
    """Its own addresses are those of a router on the head, which no test kills."""
    eventually(lambda: len(shared_server.routers()) == 3, 120)
    seen = len(shared_server.log)
    yield shared_server
    print(shared_server.log[seen:])
    for row in shared_server.status()["models"]:
        if row["state"] and row["reason"] != "unloaded":
            shared_server.unload(row["name"])


@pytest.fixture
def load(server, request):
    """Writes and loads a model with a name of this test's own."""

    def load(config="", source=PROBE, tensors=XY, name="", **options):
        name = name or f"m{abs(hash(request.node.name)) % 10**8}"
        write_model(server.repository, name, tensors + config, source, **options)
        server.load(name)
        return name

    return load
