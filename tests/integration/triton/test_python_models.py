import json
import os
import signal
import sys
import tarfile

import pytest
import requests

from tests.support.clients import ONE, infer
from tests.support.models import XY, option, scaler, write_model
from tests.support.pipelines import ensemble
from tests.support.triton_models import CORNERS, TOLD, tell
from tests.support.waiting import eventually

CALLS_FROM_A_THREAD = """
    import threading
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def initialize(self, args):
            thread = threading.Thread(target=self.call)
            thread.start()
            thread.join()

        def call(self):
            x = pb.Tensor("x", np.full((1, 1), 7, np.float32))
            self.y = pb.InferenceRequest(model_name="corners", inputs=[x], requested_output_names=["y"]).exec()

        def execute(self, requests):
            return [pb.InferenceResponse(self.y.output_tensors())]
"""
USES_A_PACKAGE = """
    import numpy as np, shoal, yaml

    class Packed(shoal.Model):
        def infer(self, inputs):
            return {"y": inputs["x"] * yaml.FACTOR}
"""


@pytest.fixture(scope="module", autouse=True)
def corners(server):
    write_model(server.repository, "corners", XY + TOLD + "instance_group { count: 3 }", CORNERS)
    server.load("corners")
    yield
    server.unload("corners")


def test_a_model_has_the_main_thread_a_loop_and_a_plain_command_line(server):
    facts = "[threading.current_thread() is threading.main_thread(), self.has_loop, sys.argv[1:]]"
    assert tell(server, "corners", facts) == [True, True, []]


def test_a_models_signal_handler_runs(server):
    for instance in server.instances("corners"):
        os.kill(instance["pid"], signal.SIGUSR1)
    assert eventually(lambda: tell(server, "corners", "self.signals")) == [1]


def test_a_model_may_answer_late_through_its_sender(server):
    assert server.y("corners", 4, do="late") == 5


def test_a_model_may_call_itself_while_it_has_a_free_instance(server):
    assert {server.y("corners", 2, do="recurse") for _ in range(10)} == {20}
    too_deep = server.ask("corners", 3, do="recurse")
    assert not too_deep.ok and "instance" in too_deep.text


def test_a_thread_may_call_while_its_model_loads(server, load):
    load("early", XY, CALLS_FROM_A_THREAD)
    assert server.y("early") == 7


def test_a_model_may_load_and_unload_another(server):
    write_model(server.repository, "managed", XY, scaler(3))
    ready = "pb.is_model_ready('managed')"
    assert tell(server, "corners", f"[{ready}, pb.load_model('managed'), {ready}]") == [False, None, True]
    assert server.y("managed") == 3
    assert tell(server, "corners", f"[pb.unload_model('managed'), {ready}]") == [None, False]


def test_loose_outputs_are_passed_on_with_one_warning_unless_the_config_asks_for_the_check(server, load):
    load("loose", XY, CORNERS)
    load("strict", XY + option("shoal.check_outputs", "true"), CORNERS)
    (write_model(server.repository, "around", ensemble("loose x>y")) / "1/model.py").unlink()
    server.load("around")
    for model, size in (("loose", 0), ("loose", 3), ("around", 3)):
        (y,) = server.ask(model, do="loose", size=size).json()["outputs"]
        assert (y["datatype"], y["shape"]) == ("INT64", [1, size])
    assert server.ask("strict", do="loose", size=1).status_code == 500
    assert eventually(lambda: server.log.count("model 'loose' returned output 'y'")) == 1
    server.unload("around")


def test_custom_metrics_are_summed_over_instances(server, load):
    load("counted", XY + "instance_group { count: 2 }", CORNERS)
    server.y("counted", 1, do="recurse")
    line = 'corners_total{model="counted"} 2'
    eventually(lambda: line in requests.get(f"http://{server.metrics}/metrics", timeout=30).text)


def test_matching_headers_are_forwarded_and_credentials_only_by_name(server):
    seen = tell(server, "corners", "asked", **{"X-Tenant": "a", "Authorization": "Bearer b", "Cookie": "c"})
    assert seen["X-Tenant"] == "a" and not {"authorization", "cookie"} & set(map(str.lower, seen))
    headers, asking = {"x-tenant": "a", "other": "b", "authorization": "c"}, {"do": "tell", "what": "asked"}
    reply = infer(server.grpc_client(), "corners", {"x": ONE}, headers=headers, parameters=asking)
    assert json.loads(reply.as_numpy("told")[0, 0]) == asking | {"x-tenant": "a", "authorization": "c"}


def test_a_trace_context_names_the_callers_trace(server):
    parent = f"00-{'a' * 32}-{'b' * 16}-01"
    assert "a" * 32 in tell(server, "corners", "request.trace().get_context()", traceparent=parent)


def packed(folder, python):
    (packages := folder / f"env/lib/{python}/site-packages").mkdir(parents=True)
    (packages / "yaml.py").write_text("FACTOR = 6")
    with tarfile.open(folder / "env.tar.gz", "w:gz") as archive:
        archive.add(folder / "env/lib", "lib")
    return {"env.tar.gz": (folder / "env.tar.gz").read_bytes()}


def test_a_packed_environment_goes_before_the_servers_and_must_be_for_its_python(server, load, tmp_path):
    config = XY + option("EXECUTION_ENV_PATH", "$$TRITON_MODEL_DIRECTORY/env.tar.gz")
    load("packed", config, USES_A_PACKAGE, files=packed(tmp_path / "own", f"python3.{sys.version_info.minor}"))
    assert server.y("packed") == 6
    with pytest.raises(AssertionError, match=r"EXECUTION_ENV_PATH.*is for python3\.8"):
        load("old", config, USES_A_PACKAGE, files=packed(tmp_path / "old", "python3.8"))
