"""The RayService's own Serve config, on a cluster whose head and worker are set up as the manifest's pods are."""

import pytest
import requests
import yaml

from tests.support.cluster import Cluster
from tests.support.deploying import Deployed
from tests.support.models import ROOT
from tests.support.waiting import eventually

SPEC = yaml.safe_load((ROOT / "configs/kuberay/rayservice.yaml").read_text())["spec"]
ROUTER_PODS = SPEC["rayClusterConfig"]["workerGroupSpecs"][0]
BODY = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [2]}]}


@pytest.fixture(scope="module")
def cluster():
    """Only the head has the token variables, and only the worker may run routers."""
    with Cluster() as cluster:
        plain = cluster.environment
        cluster.environment = plain | {"SHOAL_TOKEN": "head-user", "SHOAL_ADMIN_TOKEN": "head-admin"}
        cluster.start_head(dashboard=True)
        cluster.environment = plain
        cluster.add_worker(labels=ROUTER_PODS["labels"])
        yield cluster


def deployed(cluster):
    server = Deployed(cluster, SPEC["serveConfigV2"])
    server.args |= {"routers": 1, "journal": "", "ready_delay_secs": 0}
    return server


def statuses(server, path, *tokens):
    return [server.post(path, BODY, headers={"Authorization": f"Bearer {token}"}).status_code for token in tokens]


def test_every_pod_mounts_the_token_files():
    args = yaml.safe_load(SPEC["serveConfigV2"])["applications"][0]["args"]
    manual = (ROOT / "docs/deploying/kuberay.md").read_text()
    for group in (SPEC["rayClusterConfig"]["headGroupSpec"], *SPEC["rayClusterConfig"]["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        ((mount,), (volume,)) = pod["containers"][0]["volumeMounts"], pod["volumes"]
        assert mount["name"] == volume["name"] and not volume["secret"].get("optional")
        assert f"create secret generic {volume['secret']['secretName']}" in manual
        for path in (args["token_file"], args["admin_token_file"]):
            folder, _, key = path.rpartition("/")
            assert folder == mount["mountPath"] and f"--from-literal={key}=" in manual


def test_it_opens_no_port_without_its_tokens_and_with_them_serves_and_passes_kuberays_probe(cluster):
    server = deployed(cluster)
    server.deploy()
    assert server.args["token_file"] in server.reaches("DEPLOY_FAILED")["message"]
    with pytest.raises(requests.ConnectionError):
        server.get("/-/healthz")

    (cluster.folder / "token_file").write_text("user")
    (cluster.folder / "admin_token_file").write_text("admin")
    server.args["drain_delay_secs"] = 5
    server.deploy()
    server.reaches("RUNNING")
    assert statuses(server, "/v2/models/doubler/infer", "", "head-user", "user") == [401, 401, 200]
    assert statuses(server, "/v2/models/doubler/trace/setting", "", "user") == [401, 403]
    assert server.get("/-/healthz").text == "success"
    # The `serve` command can take longer to exit than the drain delay lasts.
    server.call_api("PUT", server.config | {"applications": []})
    eventually(lambda: server.get("/-/healthz").status_code == 503)
    answer = server.post("/v2/models/doubler/infer", BODY, headers={"Authorization": "Bearer user"})
    assert answer.json()["outputs"][0]["data"] == [4]
    server.delete()


def test_tokens_that_are_set_only_on_the_head_protect_routers_on_workers(cluster):
    server = deployed(cluster)
    del server.args["token_file"], server.args["admin_token_file"]
    server.args |= {"drain_delay_secs": 0, "model_control_mode": "explicit"}
    server.deploy()
    server.reaches("RUNNING")
    assert statuses(server, "/v2/repository/index", "", "head-user") == [401, 200]
    assert statuses(server, "/v2/repository/models/doubler/unload", "", "head-user", "head-admin") == [401, 403, 200]
