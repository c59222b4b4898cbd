"""A repository whose models all sleep: shared processes, their crashes, and the memory budget."""

import os
import shutil
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.models import XY, onnx_model, onnx_scaler, option, scaler, write_model
from tests.support.processes import send_signal
from tests.support.serving import Served
from tests.support.stateful import IO, ONNX_SUM, STATE, sequences, total
from tests.support.waiting import eventually

MIB = 2**20
BUDGET_MIB = 700
LARGE = [f"large{number}" for number in range(28)]
BRIEF = option("shoal.scale_down_delay_secs", 0.2)
# It adds 1 to x, as many times as x says.
COUNTING = """g (float[1, 1] x) => (float[1, 1] y) {
    times = Cast <to = 7> (x)
    y = Loop (times, , x) <body = b (int64 i, bool go, float[1, 1] a) => (bool more, float[1, 1] c) {
        one = Constant <value_float = 1.0> () more = Identity(go) c = Add(a, one)
    }>
}"""
ONE_BY_ONE = (
    'input { name: "x" data_type: TYPE_FP32 dims: [1, 1] } output { name: "y" data_type: TYPE_FP32 dims: [1, 1] }'
)
HEAVY = """
    import numpy as np
    import shoal

    class Heavy(shoal.Model):
        def load(self, context):
            self.table = np.ones({} * 2**20, np.uint8)

        def infer(self, inputs):
            return {{"y": inputs["x"]}}
"""
CALLER = """
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            return [pb.InferenceRequest(model_name="large0", inputs=r.inputs(), requested_output_names=["y"]).exec()
                    for r in requests]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("many")
    for number in range(6):
        write_model(root, f"small{number}", XY, onnx_scaler(number))
    first = write_model(root, LARGE[0], XY, onnx_scaler(8, 75 * MIB))
    for name in LARGE[1:]:
        shutil.copytree(first, root / name, copy_function=os.link)
    write_model(root, "brief", XY + BRIEF, onnx_scaler(3, MIB))
    write_model(root, "unconfigured", None, onnx_scaler(4))
    write_model(root, "bound", XY + 'instance_group { host_policy: "first" kind: KIND_CPU }', onnx_scaler(5))
    write_model(root, "awake", XY + option("shoal.min_instances", 1) + "instance_group { count: 1 }", onnx_scaler(6))
    write_model(root, "python", XY, scaler(7))
    write_model(root, "caller", XY, CALLER)
    write_model(root, "summer", IO + sequences(STATE % ""), onnx_model(ONNX_SUM))
    write_model(root, "hangs", ONE_BY_ONE + option("shoal.max_execution_secs", 1), onnx_model(COUNTING))
    write_model(root, "crashes", ONE_BY_ONE + option("shoal.max_execution_secs", 4), onnx_model(COUNTING))
    flags = ["--sleep-after-secs=600", f"--model-memory-bytes={BUDGET_MIB * MIB}", "--model-control-mode=explicit"]
    flags += ["--rollback-bytes=0", "--load-model=*", f"--host-policy=first,cpu-cores={min(os.sched_getaffinity(0))}"]
    with Served(root, *flags) as served:
        yield served


def pid_of(server, model):
    (instance,) = eventually(lambda: server.instances(model))
    return instance["pid"]


def is_asleep(server, model):
    return not server.instances(model, None)


def test_models_that_run_no_code_of_their_own_share_a_process_under_their_policy(server):
    answers = {"small2": 2, "small3": 3, "unconfigured": 4, "bound": 5, "awake": 6, "python": 7}
    assert {model: server.y(model) for model in answers} == answers
    pids = {model: pid_of(server, model) for model in answers}
    assert pids["small2"] == pids["small3"] == pids["unconfigured"] and len(set(pids.values())) == 4
    assert psutil.Process(pids["bound"]).cpu_affinity() == [min(os.sched_getaffinity(0))]


def test_a_model_that_goes_to_sleep_leaves_nothing_in_its_shared_process(server):
    def wake_and_sleep():
        assert server.y("brief") == 3
        eventually(lambda: is_asleep(server, "brief"))
        return process.num_fds(), process.num_threads()

    assert server.y("small1") == 1
    process = psutil.Process(pid_of(server, "small1"))
    first, *_, last = [wake_and_sleep() for _ in range(4)]
    assert max(after - before for before, after in zip(first, last, strict=True)) < 3  # Ray's own come and go.
    assert pid_of(server, "small1") == process.pid


@pytest.mark.parametrize("model", ["hangs", "crashes"])
def test_a_model_that_ends_a_shared_process_is_moved_out_and_its_neighbours_answer(server, model):
    assert (server.y(model, 2), server.y("small1"), server.y("small2")) == (4, 1, 2)
    shared = pid_of(server, model)
    assert pid_of(server, "small1") == shared
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(server.ask, model, 1e15)
        if model == "crashes":
            eventually(lambda: server.instances(model)[0]["running_s"])
            os.kill(shared, signal.SIGSEGV)
        while psutil.pid_exists(shared):
            assert server.y("small1") == 1
        assert (server.y("small1"), server.y("small2")) == (1, 2)
        assert not endless.result().ok
    assert server.y(model, 2) == 4
    (moved,), (neighbour,) = server.instances(model), server.instances("small1")
    assert (moved["shared"], neighbour["shared"], neighbour["restarts"]) == (False, True, 0)
    cause = "it passed the time limit of 1 s" if model == "hangs" else "it crashed with SIGSEGV"
    assert f"model {model!r} version 1: its shared process died: {cause}" in server.log
    server.unload(model)


@pytest.mark.parametrize("victim", ["killed", "frozen", "controller"])
def test_shared_models_outlive_the_loss_of_their_process_and_of_the_controller(server, victim):
    assert (server.y("small4"), server.y("small5")) == (4, 5)
    shared = pid_of(server, "small4")
    pid = server.status()["controller"]["pid"] if victim == "controller" else shared
    send_signal(pid, signal.SIGSTOP if victim == "frozen" else signal.SIGKILL)
    assert (server.y("small4"), server.y("small5"), server.y("brief")) == (4, 5, 3)
    assert (pid_of(server, "small4") == shared) == (victim == "controller")
    assert pid_of(server, "small5") == pid_of(server, "small4")


def test_three_times_the_budget_is_served_at_once_and_a_sequence_keeps_its_instance(server):
    client = server.grpc_client()
    assert total(client, "summer", 1, 5, start=True) == 5
    kept, most = {model: pid_of(server, model) for model in ("summer", "awake")}, 0
    with ThreadPoolExecutor(len(LARGE) + 1) as pool:
        answers = [pool.submit(server.y, model) for model in (*LARGE, "caller")]
        while not all(answer.done() for answer in answers):
            pids = {instance["pid"] for instance in server.status()["instances"] if instance["pid"]}
            most = max(most, sum(map(private_bytes, pids)))
    assert [answer.result() for answer in answers] == [8] * len(answers)
    assert 0 < most <= (BUDGET_MIB + 150) * MIB  # The model that `caller` waits for may pass the budget.
    assert {model: pid_of(server, model) for model in kept} == kept and total(client, "summer", 1, 1, end=True) == 6
    eventually(lambda: server.status()["nodes"][0]["memory_used_bytes"] <= BUDGET_MIB * MIB)


def private_bytes(pid):
    try:
        return (memory := psutil.Process(pid).memory_info()).rss - memory.shared
    except psutil.NoSuchProcess:
        return 0


@pytest.mark.parametrize("source", [onnx_scaler, HEAVY], ids=["by its files", "once it is measured"])
def test_a_model_that_can_never_fit_fails_at_once_and_says_so(server, source):
    large = source(1, BUDGET_MIB * MIB) if callable(source) else source.format(BUDGET_MIB)
    write_model(server.repository, name := f"huge{callable(source)}", XY, large)
    answer = server.post(f"/v2/repository/models/{name}/load")
    assert answer.status_code == 400 and "raise --model-memory-bytes" in answer.text
    server.unload(name)
    assert server.y("small1") == 1


def test_a_model_that_cannot_wake_says_why_at_once_and_leaves_the_server_ready(tmp_path):
    write_model(tmp_path, "huge", XY, HEAVY.format(300))
    write_model(tmp_path, "broken", XY, b"junk")
    with Served(tmp_path, "--sleep-after-secs=2", f"--model-memory-bytes={300 * MIB}") as server:
        for model, words in {"huge": "needs at least", "broken": "ONNX Runtime cannot open"}.items():
            for _ in range(2):
                answer = server.ask(model)
                assert answer.status_code == 503 and words in answer.text and server.is_ready()
        eventually(lambda: all("the last wake failed" in row["reason"] for row in server.status()["models"]))
        assert server.log.count("replacing instance huge") == 1


def test_the_other_runtimes_share_processes_too(tmp_path):
    import tensorflow as tf
    import torch

    from tests.support.summing import import_openvino

    def folder(name):
        (path := tmp_path / name / "1").mkdir(parents=True)
        (path.parent / "config.pbtxt").write_text(XY)
        return path

    class Tripler(torch.nn.Module):
        def forward(self, x):
            return 3 * x

    openvino, module = import_openvino(), tf.Module()
    x = openvino.opset13.parameter([-1, -1], openvino.Type.f32, name="x")
    (y := openvino.opset13.add(x, x)).output(0).set_names({"y"})
    negate = tf.function(lambda x: {"y": -x}, input_signature=[tf.TensorSpec([None, None], name="x")])
    for copy in "ab":
        with warnings.catch_warnings(action="ignore"):
            torch.jit.save(torch.jit.script(Tripler()), folder(f"torch_{copy}") / "model.pt")
        openvino.save_model(openvino.Model([y], [x]), folder(f"openvino_{copy}") / "model.xml")
        tf.saved_model.save(module, folder(f"tensorflow_{copy}") / "model.savedmodel", signatures=negate)
    with Served(tmp_path, "--sleep-after-secs=600", "--model-control-mode=explicit", "--load-model=*") as server:
        for backend, answer in {"torch": 3, "openvino": 2, "tensorflow": -1}.items():
            first, second = f"{backend}_a", f"{backend}_b"
            assert server.y(first) == server.y(second) == answer and pid_of(server, first) == pid_of(server, second)
            server.unload(first)
            eventually(lambda first=first: is_asleep(server, first))
            assert server.y(second) == answer
