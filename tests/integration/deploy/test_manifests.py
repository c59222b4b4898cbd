"""The files that cannot run here are held to their own schemas."""

import json
import shutil
import subprocess

import pytest
import requests
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from benchmarks.peers import from_conda_forge
from benchmarks.servers import free_port
from shoal.app import build
from shoal_cluster.core.host_policy import read_policies
from shoal_cluster.core.settings import Settings
from tests.support.models import ROOT
from tests.support.waiting import eventually

CRD = ROOT.parent / "shared/corpus/kuberay/ray.io_rayservices.yaml"
SERVICES = "/apis/ray.io/v1/namespaces/default/rayservices?fieldValidation=Strict&dryRun=All"


def rayservice():
    return yaml.safe_load((ROOT / "configs/kuberay/rayservice.yaml").read_text())


@pytest.mark.parametrize("name", ["on-premises", "aws"])
def test_ray_accepts_the_cluster_files(name):
    config = prepare_config(yaml.safe_load((ROOT / f"configs/ray-up/{name}.yaml").read_text()))
    validate_config(config)
    with pytest.raises(Exception, match="misspelt"):
        validate_config(config | {"misspelt": 1})


def test_the_example_policies_load():
    policies = read_policies(str(ROOT / "configs/host_policies.yaml"), ["socket0,cpu-cores=2-3,5"])
    assert (policies["socket0"].numa_node, policies["socket0"].cores()) == (0, {2, 3, 5})
    assert policies["large-memory"].memory_bytes() == 16 * 2**30


def test_only_the_routers_pods_can_be_endpoints_and_the_others_have_their_own_probe():
    spec = rayservice()["spec"]
    targets = {port["targetPort"] for port in spec["serveService"]["spec"]["ports"]}
    settings = Settings.from_mapping(yaml.safe_load(spec["serveConfigV2"])["applications"][0]["args"])
    for group in spec["rayClusterConfig"]["workerGroupSpecs"]:
        (container,) = group["template"]["spec"]["containers"]
        has_router = group["labels"] == settings.router_label_selector()
        assert {port["name"] for port in container.get("ports", [])} & targets == (targets if has_router else set())
        assert ("readinessProbe" in container) != has_router


def test_a_deleted_pod_has_the_time_that_its_router_may_need():
    spec = rayservice()["spec"]
    args = yaml.safe_load(spec["serveConfigV2"])["applications"][0]["args"]
    router = build({key: value for key, value in args.items() if "token" not in key})._bound_deployment
    pod = spec["rayClusterConfig"]["workerGroupSpecs"][0]["template"]["spec"]
    variables = {entry["name"]: entry["value"] for entry in pod["containers"][0]["env"]}
    drain_s = float(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    assert router._deployment_config.graceful_shutdown_timeout_s < drain_s < pod["terminationGracePeriodSeconds"]


def test_the_dockerfile_copies_what_exists():
    lines = (ROOT / "configs/kuberay/Dockerfile").read_text().splitlines()
    sources = [word for line in lines if line.startswith("COPY") for word in line.split()[1:-1]]
    assert {"protos", "cluster", "deployments"} < set(sources) and all((ROOT / name).exists() for name in sources)


@pytest.fixture
def kubernetes(tmp_path):
    """Posts to a real kube-apiserver with its etcd, both on loopback."""
    programs = from_conda_forge("kubernetes", "kubernetes-server", "etcd")
    store, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    subprocess.run(["openssl", "genrsa", "-out", tmp_path / "key", "2048"], check=True)
    (tmp_path / "tokens").write_text("secret,admin,admin,system:masters\n")
    commands = [
        f"etcd --listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peer}",
        f"kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
        f"--secure-port={port} --cert-dir=. --token-auth-file=tokens --endpoint-reconciler-type=none "
        "--service-account-issuer=test --service-account-key-file=key --service-account-signing-key-file=key",
    ]
    with (tmp_path / "log").open("w") as log:
        processes = [subprocess.Popen(f"{programs}/{c}".split(), cwd=tmp_path, stderr=log) for c in commands]

    def post(path, body):
        headers = {"Authorization": "Bearer secret", "Content-Type": "application/json"}
        try:
            url, certificate = f"https://127.0.0.1:{port}{path}", str(tmp_path / "apiserver.crt")
            return requests.post(url, json.dumps(body), headers=headers, verify=certificate, timeout=60)
        except OSError:
            assert all(process.poll() is None for process in processes), (tmp_path / "log").read_text()[-2000:]
            return None

    yield post
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.skipif(not CRD.exists() or not shutil.which("micromamba"), reason="needs KubeRay's CRD and micromamba")
def test_a_real_api_server_accepts_the_rayservice(kubernetes):
    definition = yaml.load(CRD.read_text(), yaml.CSafeLoader)
    eventually(lambda: kubernetes("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition), 120)
    manifest = rayservice()
    eventually(lambda: kubernetes(SERVICES, manifest).status_code not in (404, 503))
    accepted = kubernetes(SERVICES, manifest)
    assert accepted.status_code == 201, accepted.text
    manifest["spec"]["rayClusterConfig"]["authOptions"]["mdoe"] = "token"
    assert "unknown field" in kubernetes(SERVICES, manifest).text
