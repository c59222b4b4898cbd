import subprocess
import zipfile

import pytest
import requests

from tests.integration.controller.conftest import CORE, add_worker
from tests.support.models import ROOT, XY, onnx_scaler, option, write_model
from tests.support.serving import SHOAL, shoal
from tests.support.waiting import eventually

EVERY_THREAD = "sorted({core for t in os.listdir('/proc/self/task') for core in os.sched_getaffinity(int(t))})"
POOLS = "[pool['num_threads'] for pool in __import__('threadpoolctl').threadpool_info()]"

FAKE_NVML = """
from types import SimpleNamespace

NVMLError = AttributeError  # This GPU measures only its memory.
nvmlInit = nvmlDeviceGetCount = lambda: 1
nvmlDeviceGetHandleByIndex, nvmlDeviceGetUUID = int, "GPU-{}".format
nvmlDeviceGetMemoryInfo = lambda gpu: SimpleNamespace(total=8, used=5)
"""


def test_instances_spread_over_the_nodes(server, load):
    model = load("instance_group { count: 3 }")
    instances = server.instances(model)
    assert len({instance["node"] for instance in instances}) == 3
    assert {instance["host_policy"] for instance in instances} == {"cpu"}
    table = shoal("status", "--url", server.http).stdout
    assert all(word in table for word in (model, str(instances[0]["pid"]), "role=worker", "half-gpu", server.grpc))


def test_a_policy_binds_every_thread_and_memory_and_sizes_the_pools(server, load):
    model = load('instance_group { host_policy: "pinned" }')
    assert server.report(model, EVERY_THREAD) == [CORE]
    assert set(server.report(model, POOLS)) == {1}
    assert server.report(model, "os.environ['OMP_NUM_THREADS']") == "1"
    assert server.report(model, "Path('/proc/thread-self/numa_maps').read_text().split()[1]") == "bind:0"


def test_a_policy_that_no_node_satisfies_says_what_is_missing(server):
    write_model(server.repository, "unplaceable", XY + 'instance_group { host_policy: "impossible" }')
    run = shoal("load", "unplaceable", "--url", server.http)
    progress, *_, verdict = run.stderr.splitlines()
    assert run.returncode == 1
    for message in (progress, verdict):
        assert "host policy 'impossible'" in message and "role=moon" in message and "64 of CPU" in message


@pytest.mark.long
def test_a_waiting_instance_is_demand_for_the_autoscaler_and_takes_the_node_that_comes(cluster, tmp_path):
    """It has a server of its own, because the shared one gives up on a load sooner than a node may start."""
    write_model(tmp_path, "wide", XY + 'instance_group { count: 2 kind: KIND_GPU host_policy: "half-gpu" }')
    flags = [f"--host-policy=half-gpu,{setting}" for setting in ("gpus=0.5", "accelerator-type=Z9", "memory=100MiB")]
    with cluster.serve(tmp_path, "--name=patient", "--model-control-mode=explicit", *flags) as server:
        loading = subprocess.Popen([SHOAL, "load", "wide", "--url", server.http])
        eventually(lambda: "'GPU': 0.5" in cluster.run("ray", "status", f"--address={cluster.address}"))
        (tmp_path / "pynvml.py").write_text(FAKE_NVML)
        fake = {"PYTHONPATH": str(tmp_path)}
        node = add_worker(cluster, num_gpus=1, labels={"ray.io/accelerator-type": "Z9"}, env_vars=fake)
        try:
            assert loading.wait(100) == 0
            assert [instance["node"] for instance in server.instances("wide")] == [node.id] * 2
            facts = "[os.environ['CUDA_VISIBLE_DEVICES'], self.args['model_instance_kind']]"
            assert server.report("wide", facts) == ["0", "GPU"]
            line = f'nv_gpu_memory_used_bytes{{gpu_uuid="GPU-0",node="{node.id[:8]}"}} 5'
            (router,) = server.status()["routers"]
            eventually(lambda: line in requests.get(f"http://{router['metrics']}/metrics", timeout=30).text)
            server.unload("wide")
        finally:  # While the cluster has a GPU, other tests' models would default to it.
            cluster.drain(node)
            eventually(lambda: node.id not in (n["id"] for n in server.status()["nodes"] if not n["draining"]))
            node.kill()


@pytest.mark.long
def test_a_model_brings_its_own_packages(server, load, tmp_path):
    wheel = tmp_path / "only_mine-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("only_mine.py", "ANSWER = 42")
        archive.writestr("only_mine-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: only-mine\nVersion: 1")
        archive.writestr("only_mine-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        archive.writestr("only_mine-1.dist-info/RECORD", "")
    # Not under `pip`, for which Ray would copy this whole environment with its gigabytes of frameworks.
    environment = f"{{py_modules: ['{wheel.as_uri()}'], env_vars: {{MOOD: good}}}}"
    model = load(option("shoal.runtime_env", environment))
    assert server.report(model, "[__import__('only_mine').ANSWER, os.environ['MOOD']]") == [42, "good"]


def test_the_example_sends_each_policys_buffer_to_an_instance_on_another_node(cluster, server):
    cluster.environment["RAY_ADDRESS"] = cluster.address
    lines = cluster.run("python", ROOT / "examples/per_policy_inputs.py").splitlines()
    near, far, both = (line.split()[1:] for line in lines if line.startswith(("near", "far")))
    assert (near[:2], far[:2]) == (["1000.0", "near_0"], ["2000.0", "far_0"])
    assert near[2] != far[2] and both in (near, far)


def test_sleeping_models_share_a_process_on_the_nodes_of_their_policy_and_wake_through_any_router(server, load):
    config = option("shoal.min_instances", 0) + option("shoal.scale_down_delay_secs", 2)
    config += 'instance_group { count: 1 kind: KIND_CPU host_policy: "worker" }'
    models = [load(config, onnx_scaler(factor), name=f"sleeper{factor}") for factor in range(3)]
    eventually(lambda: not server.status()["instances"])
    assert [router.y(model) for router, model in zip(server.routers(), models, strict=True)] == [0, 1, 2]
    places = {(instance["node"], instance["pid"]) for instance in server.status()["instances"]}
    assert 0 < len(places) == len(dict(places)) and server.head not in dict(places)
