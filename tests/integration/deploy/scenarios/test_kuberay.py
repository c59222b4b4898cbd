"""The RayService manifest under a stand-in for the operator, with tokens and GCS fault tolerance."""

import contextlib
import shutil

import pytest
import yaml

from tests.support.clients import journals_in
from tests.support.kuberay import Operator
from tests.support.machines import Rack
from tests.support.models import ROOT, XY, scaler, write_model
from tests.support.users import Admin, Users
from tests.support.valkey import Valkey
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(1800)
SECRETS = {"shoal-tokens": {"token": "user", "admin-token": "admin"}, "redis": {"password": "s3cret"}}
MODELS = ("doubler", "counter")
SLOW_S = 400


def edit(operator, **changes):
    """Changes the application in `serveConfigV2`. A dict is merged into the one that it has."""
    config = yaml.safe_load(operator.spec["serveConfigV2"])
    (application,) = config["applications"]
    application |= {key: application.get(key, {}) | value for key, value in changes.items()}
    operator.spec["serveConfigV2"] = yaml.dump(config)


@contextlib.contextmanager
def applied(**args):
    """Applies the manifest, with smaller pods and a copy of the example models that has two instances of each."""
    spec = yaml.safe_load((ROOT / "configs/kuberay/rayservice.yaml").read_text())["spec"]
    spec["rayClusterDeletionDelaySeconds"] = 10
    spec["rayClusterConfig"]["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["resources"]["limits"][
        "cpu"
    ] = 1
    durable = ("--appendonly", "yes", "--appendfsync", "always", "--requirepass", SECRETS["redis"]["password"])
    with Rack(7) as rack, Valkey(rack.folder, *durable, address=(rack.network.addresses[0], 6379)):
        for name in MODELS:
            folder = shutil.copytree(ROOT / "configs/models" / name, rack.folder / "models" / name)
            with (folder / "config.pbtxt").open("a") as config:
                config.write("instance_group { count: 2 }")
        operator = Operator(rack, spec, SECRETS, {"redis": rack.network.addresses[0]})
        edit(operator, args={"model_repository": str(rack.folder / "models"), **args})
        yield operator


def users(scenario, operator):
    eventually(lambda: len(operator.endpoints()) == 2, SLOW_S)
    return Users(scenario, operator.service, "user")


def actors(operator):
    """Identifies every process of the server, once all its instances are ready."""
    status = operator.service("admin").status()
    processes = [status["controller"], *status["routers"], *journals_in(status), *status["instances"]]
    complete = [i["state"] for i in status["instances"]] == ["ready"] * 4 and len(processes) == 8
    return {(process["node"], process["pid"]) for process in processes} if complete else set()


def kill(operator, server, instance):
    address = next(node["address"] for node in server.status()["nodes"] if node["id"] == instance["node"])
    (pod,) = (pod for pod in operator.active.workers if pod.machine.address == address)
    pod.machine.run(f"kill -9 {instance['pid']}")
    eventually(lambda: instance["id"] not in [other["id"] for other in server.status()["instances"]])


def test_pods_that_arrive_late_each_get_a_router_that_asks_for_a_token():
    with applied() as operator:
        operator.schedulable = 1
        with operator:
            (first,) = eventually(lambda: operator.pending and operator.pending.workers, SLOW_S)
            eventually(lambda: first.ready, SLOW_S)
            assert not operator.active
            operator.schedulable = 2
            with users("KubeRay, first deploy", operator):
                for pod in operator.endpoints():
                    answers = [Admin(pod.machine.address, token).ask("doubler") for token in ("", "wrong", "user")]
                    assert [answer.status_code for answer in answers] == [401, 401, 200]
                routers = operator.service("admin").status()["routers"]
                assert len({router["node"] for router in routers}) == len(routers) == 2


@pytest.mark.long
def test_a_deleted_pod_a_changed_serve_config_and_a_new_cluster_fail_no_request():
    with applied() as operator, operator:
        with users("KubeRay, a deleted pod", operator):
            operator.endpoints()[0].delete()
            eventually(lambda: len(operator.endpoints()) == 2 and actors(operator), SLOW_S)

        before = actors(operator)
        with users("KubeRay, a changed serveConfigV2", operator):
            edit(operator, args={"max_execution_secs": 60}, runtime_env={"env_vars": {"RELEASE": "2"}})
            eventually(lambda: (now := actors(operator)) and not now & before, SLOW_S, longest_pause=2)

        old = operator.active
        with users("KubeRay, a changed rayClusterConfig", operator):
            operator.spec["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"][0]["image"] = "newer"
            eventually(lambda: not any(pod.machine.is_on for pod in (old.head, *old.workers)), 2 * SLOW_S)


@pytest.mark.long
def test_requests_and_steps_go_on_while_the_head_is_lost_and_then_a_worker_too():
    with applied(model_control_mode="explicit", load_model="*") as operator, operator:
        eventually(lambda: len(operator.endpoints()) == 2, SLOW_S)
        kept, lost = operator.endpoints()
        server = Admin(kept.machine.address, "admin")
        # A model whose instances are all on the lost pod would have to wait for the head.
        eventually(lambda: all(len({i["node"] for i in server.instances(m)}) == 2 for m in MODELS), SLOW_S)

        for scenario, victims in (("Loss of the head", []), ("Loss of the head and a worker", [lost])):
            with Users(scenario, lambda: server, "user", conversations=4) as traffic:
                operator.may_start_head = False
                operator.active.head.machine.switch_off()
                traffic.flows(200)
                for pod in victims:
                    pod.deleted = True
                    pod.machine.switch_off()
                traffic.flows(200)
                operator.may_start_head = True
                eventually(lambda: server.get("/shoal/status").ok, SLOW_S, longest_pause=2)
                eventually(lambda: len(operator.endpoints()) == 2 and actors(operator), SLOW_S, longest_pause=2)

        write_model(operator.rack.folder / "models", "triple", XY, scaler(3))
        server.load("triple")
        kill(operator, server, *server.instances("triple"))
        assert server.y("triple") == 3
