import json
import os
import shutil
import signal

from tests.support.clients import Gate, Traffic, error_of, submit
from tests.support.models import PROBE, XY, scaler, write_model
from tests.support.pipelines import ensemble
from tests.support.serving import shoal
from tests.support.waiting import eventually

WARMUP = """model_warmup {
    name: "w" batch_size: 1 inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 zero_data: true } } }"""


def test_a_load_or_unload_holds_at_every_router_when_it_returns(server):
    write_model(server.repository, "triple", XY, scaler(3))
    assert {"name": "triple"} in server.http_client().get_model_repository_index()
    assert shoal("load", "triple", "--url", server.http).returncode == 0
    assert [router.y("triple") for router in server.routers()] == [3] * 3
    status = json.loads(shoal("status", "--json", "--url", server.http).stdout)
    assert [row["state"] for row in status["models"] if row["name"] == "triple"] == ["READY"]

    assert shoal("unload", "triple", "--url", server.http).returncode == 0
    assert [router.ask("triple").status_code for router in server.routers()] == [404] * 3
    index = server.http_client().get_model_repository_index()
    assert {"name": "triple", "version": "1", "state": "UNAVAILABLE", "reason": "unloaded"} in index
    eventually(lambda: not server.instances("triple", None))
    assert "failed to poll from model repository" in error_of(server.grpc_client().load_model, "../triple")[1]


def test_a_config_given_with_the_load_replaces_the_file(server, load):
    model, client = load(), server.grpc_client()
    override = server.get(f"/v2/models/{model}/config").json() | {"max_batch_size": 3}
    client.load_model(model, config=json.dumps(override))
    assert client.get_model_config(model).config.max_batch_size == 3
    assert "max_batch_sise" in error_of(client.load_model, model, config='{"max_batch_sise": 1}')[1]
    assert client.is_model_ready(model)


def test_a_new_version_warms_up_beside_the_old_and_no_request_fails(server, load):
    model = load("dynamic_batching {}", scaler(1))
    warmed = scaler("self.__dict__.setdefault('factor', 2 if inputs['x'].item() == 0 else -1)")
    with Traffic(lambda _: server.y(model)) as traffic:
        load(WARMUP, warmed, version=2)
        assert [router.y(model) for router in server.routers()] == [2] * 3
        eventually(lambda: [instance["version"] for instance in server.instances(model, None)] == ["2"])
    assert not traffic.errors and {answer for _, answer in traffic.answers} == {1, 2}


def test_instances_share_one_actor_class_since_ray_never_forgets_one(server, load):
    me = "__import__('ray').get_runtime_context().current_actor"
    identity = f"[os.getpid(), {me}._ray_actor_creation_function_descriptor.function_hash]"
    first, second = (server.report(load(version=version), identity) for version in (1, 2))
    assert first[0] != second[0] and first[1] == second[1]


def test_requests_that_wait_for_the_old_version_finish_on_it(server, load, tmp_path):
    model, gate = load(), Gate(tmp_path)
    with server.grpc_client() as client:
        futures = [submit(client, model, parameters=gate.parameters) for _ in range(4)]
        old = gate.entered()
        load(version=2)
        assert server.ask(model).json()["model_version"] == "2"
        gate.open()
        assert [future.result(30)["pid"] for future in futures] == [old] * 4


def test_a_broken_or_half_copied_version_leaves_the_old_one_serving(server, load):
    model = load(source=scaler(1))
    (server.repository / model / "2").mkdir()
    assert "no version folder has a file" in error_of(server.http_client().load_model, model)[1]
    write_model(server.repository, model, XY, PROBE[: PROBE.index("requests):")], version=2)
    assert not server.post(f"/v2/repository/models/{model}/load").ok
    assert server.y(model) == 1 and server.get("/v2/health/ready").ok


def test_changing_only_the_count_keeps_the_instances(server, load):
    model = load()
    (first,) = server.instances(model)
    (server.repository / model / "config.pbtxt").write_text(XY + "instance_group { count: 2 }")
    server.load(model)
    assert first in (instances := server.instances(model)) and len(instances) == 2
    assert server.get(f"/v2/models/{model}/config").json()["instance_group"][0]["count"] == 2


def test_a_restarted_instance_gets_the_files_as_they_were_loaded(server, load):
    weights = os.urandom(9 * 2**20)
    model = load('instance_group { host_policy: "worker" }', files={"1/weights": weights})
    shutil.rmtree(server.repository / model)
    os.kill(server.instances(model)[0]["pid"], signal.SIGKILL)
    assert (
        server.report(model, "Path(pb_utils.get_model_dir(), 'weights').read_bytes()[-9:].hex()") == weights[-9:].hex()
    )


def test_an_ensemble_loads_its_members_is_checked_against_them_and_can_take_them_along(server):
    client = server.grpc_client()
    write_model(server.repository, "member", XY, scaler(3))
    write_model(server.repository, "outer", ensemble("member x>y"))
    write_model(server.repository, "wrong", ensemble("member x>y", tensors=XY.replace("FP32", "INT8")))
    write_model(server.repository, "circle", ensemble("circle x>y"))
    client.load_model("outer")
    assert [router.y("outer") for router in server.routers()] == [3] * 3
    assert "make them agree" in error_of(client.load_model, "wrong")[1]
    assert "a step of itself" in error_of(client.load_model, "circle")[1]
    client.unload_model("outer", unload_dependents=True)
    assert not client.is_model_ready("member")


def test_the_other_versions_serve_when_one_fails_and_the_log_says_each_thing_once(server):
    config = XY + "version_policy { all {} }"
    folder = write_model(server.repository, "mixed", config, scaler(1))
    write_model(server.repository, "mixed", config, "raise ValueError('bad weights')", version=2)
    (folder / "3").mkdir()
    client = server.http_client()
    message = error_of(client.load_model, "mixed")[1]
    assert "bad weights" in message and "'3/model.py' is not in the model's folder" in message
    assert [router.y("mixed") for router in server.routers()] == [1] * 3
    rows = [row for row in client.get_model_repository_index() if row["name"] == "mixed"]
    assert [(row["version"], row["state"]) for row in rows] == [
        ("1", "READY"),
        ("2", "UNAVAILABLE"),
        ("3", "UNAVAILABLE"),
    ]
    assert server.get("/v2/health/ready").ok

    os.kill(server.instances("mixed")[0]["pid"], signal.SIGKILL)
    eventually(lambda: "it takes the place of another" in server.log.rpartition("loaded model 'mixed'")[2])
    assert server.y("mixed") == 1
    server.unload("mixed")
    instance = "instance mixed_0_0 of model 'mixed' version"
    eventually(lambda: f"draining {instance} 1: its model was unloaded" in server.log)
    expected = {
        "INFO loaded model 'mixed' version 1: a client asked for it": 1,
        "ERROR failed to load model 'mixed'": 1,
        f"INFO placing {instance} 1 on node": 2,
        f"INFO placing {instance} 2 on node": 1,
        f"WARNING replacing {instance}": 1,
        "INFO unloaded model 'mixed' version 1: a client asked for it": 1,
        f"INFO draining {instance}": 1,
    }
    assert {line: server.log.count(line) for line in expected} == expected
