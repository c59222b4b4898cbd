"""Ray's autoscaler, on its fake provider with the node types of aws.yaml. A fake node is a raylet on the head."""

import shutil

import pytest
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE

from tests.support.machines import HOME, Rack
from tests.support.models import ROOT, XY, option, write_model
from tests.support.users import Admin, Users
from tests.support.waiting import eventually

SIZES = {"head": {"CPU": 2}, "large": {"CPU": 2}, "gpu": {"CPU": 2, "GPU": 1}}
PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
# An external provider has no defaults, and a fake node runs no commands.
COMMANDS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
UNUSED = {f"{name}_commands": [] for name in COMMANDS} | {"file_mounts": {}, "cluster_synced_files": []}
SLOW_S = 400


def start(head, repository):
    cluster = yaml.safe_load((ROOT / "configs/ray-up/aws.yaml").read_text())
    kinds = {
        FAKE_HEAD_NODE_TYPE if name == "head" else name: {"max_workers": 0, **kind, "resources": SIZES[name]}
        for name, kind in cluster["available_node_types"].items()
    }
    provider = {"type": "external", "module": PROVIDER, "use_node_id_as_ip": True, "disable_node_updaters": True}
    provider["disable_launch_config_check"] = True
    cluster = {key: cluster[key] for key in ("cluster_name", "max_workers", "auth")} | UNUSED
    cluster |= {"provider": provider, "available_node_types": kinds, "head_node_type": FAKE_HEAD_NODE_TYPE}
    head.write(f"{HOME}/cluster.yaml", yaml.dump(cluster | {"idle_timeout_minutes": 0.25}))
    config = yaml.safe_load((ROOT / "configs/serve.yaml").read_text())
    args = config["applications"][0]["args"]
    args |= {
        "model_repository": str(repository),
        "model_control_mode": "explicit",
        "load_model": ["doubler", "counter"],
    }
    args["host_policies"] |= {"core": {"cpus": 1}, "l4": {"gpus": 1, "accelerator_type": "L4"}}
    head.write(f"{HOME}/serve.yaml", yaml.dump(config))
    head.environment |= {"RAY_AUTH_TOKEN": "test", "RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
    identity = f"RAY_CLOUD_INSTANCE_ID={FAKE_HEAD_NODE_ID} RAY_OVERRIDE_NODE_ID_FOR_TESTING={FAKE_HEAD_NODE_ID}"
    head.run(f"{identity} ray start --head --num-cpus=2 --autoscaling-config=cluster.yaml && serve deploy serve.yaml")


def write_models(repository):
    shutil.copytree(ROOT / "configs/models", repository)
    source, config = repository / "counter/1/model.py", repository / "counter/config.pbtxt"
    source.write_text(source.read_text().replace("return", "__import__('time').sleep(0.1)\n        return"))
    scaling = option("shoal.max_instances", 3) + option("shoal.scale_down_delay_secs", 5)
    config.write_text(config.read_text().replace("64", "1", 1) + 'instance_group { host_policy: "core" }' + scaling)
    write_model(repository, "reserving", XY + 'instance_group { host_policy: "l4" }')
    write_model(repository, "naming", XY + "instance_group { kind: KIND_GPU }")
    write_model(repository, "ordinary", XY)


@pytest.mark.long
@pytest.mark.timeout(2400)
def test_nodes_come_with_load_and_for_gpu_models_and_go_again():
    with Rack(1) as rack:
        write_models(rack.folder / "models")
        start(head := rack.switch_on(), rack.folder / "models")
        server = Admin(head.address)

        def added():
            return [node["labels"].get("tier", "gpu") for node in server.status()["nodes"] if "pool" in node["labels"]]

        def wait_for(condition):
            eventually(condition, SLOW_S, longest_pause=2)

        wait_for(server.is_ready)
        with Users("The autoscaler", lambda: server, conversations=0):
            with Users("The autoscaler, busy conversations", lambda: server, conversations=12, pause_s=0):
                wait_for(lambda: len(server.instances("counter")) == 3)
                assert added() == ["large"]
                # New sequences go to the instance that has the fewest.
                slow = Users("The autoscaler, slow conversations", lambda: server, pause_s=2).__enter__()
            try:
                wait_for(lambda: not added())
            finally:
                slow.__exit__(None)
            assert next(row for row in server.status()["models"] if row["name"] == "counter")["sequences"] >= 2

            for model in ("reserving", "naming"):
                server.load(model)
                assert added() == ["gpu"] and server.report(model, "self.args['model_instance_kind']") == "GPU"
                server.load("ordinary")
                assert server.report("ordinary", "self.args['model_instance_kind']") == "CPU"
                server.unload(model)
                wait_for(lambda: not added())
                server.unload("ordinary")
