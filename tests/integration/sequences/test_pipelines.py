"""Steps that reach a sequence through other models, or stream their responses, are applied once and in order."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shoal
from tests.support.clients import ONE, Gate, error_of, infer, submit
from tests.support.models import PROBE, XY, scaler, write_model
from tests.support.pipelines import DECOUPLED, ensemble
from tests.support.serving import Served
from tests.support.stateful import DIGITS, FORWARDER, IMPLICIT, IO, STATE, StepStream, sequences, step, total
from tests.support.waiting import eventually

TWO = "instance_group { count: 2 }"
PAIRS = "dynamic_batching { preferred_batch_size: 2 max_queue_delay_microseconds: 20000000 }"
LATE = """
    import json, os, threading, time
    from pathlib import Path
    import numpy as np
    import triton_python_backend_utils as pb

    FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL

    class TritonPythonModel:
        '''Sends each step's digits so far at once. It ends a step that asks to `linger` only with the next one.'''

        def initialize(self, args):
            self.numbers, self.lingering = {}, {}

        def execute(self, requests):
            for request in requests:
                sender, key = request.get_response_sender(), request.correlation_id()
                asked, before = json.loads(request.parameters()), 0 if request.flags() & 1 else self.numbers[key]
                y = self.numbers[key] = 10 * before + request.inputs()[0].as_numpy()
                if earlier := self.lingering.pop(key, None):
                    earlier.send(pb.InferenceResponse([pb.Tensor("y", -y)]), FINAL)
                sender.send(pb.InferenceResponse([pb.Tensor("y", y)]))
                if "linger" in asked:
                    self.lingering[key] = sender
                elif "until_cancelled" in asked:
                    threading.Thread(target=self.wait, args=(sender, Path(asked["until_cancelled"]))).start()
                else:
                    sender.send(flags=FINAL)

        def wait(self, sender, path):
            while not sender.is_cancelled():
                time.sleep(0.002)
            path.touch()
            sender.send(flags=FINAL)
"""
ON_DEMAND = """
    import os
    from pathlib import Path
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        '''Starts its sequence only when it is told that it must, and then dies once.'''

        def execute(self, requests):
            for flags in (0, 1):
                response = pb.InferenceRequest(
                    model_name="digits", inputs=requests[0].inputs(), requested_output_names=["y"],
                    correlation_id=90, flags=flags,
                ).exec()
                if not (response.has_error() and "START" in response.error().message()):
                    break
            if not (died := Path(requests[0].request_id())).exists():
                died.touch()
                os._exit(1)
            return [response]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    write_model(repository, "digits", IO + sequences("", "oldest { max_candidate_sequences: 64 }"), DIGITS)
    write_model(
        repository, "two_slots", XY + sequences(STATE % "", "oldest { max_candidate_sequences: 2 }", 1), IMPLICIT
    )
    write_model(repository, "late", IO + DECOUPLED + sequences(""), LATE)
    write_model(
        repository,
        "probe",
        XY + TWO + "dynamic_batching { preserve_ordering: true }",
        PROBE,
    )
    write_model(repository, "pairs", IO + TWO + PAIRS, FORWARDER)
    write_model(repository, "slots", IO + sequences(STATE % "", "direct {}"), FORWARDER)
    write_model(repository, "on_demand", IO, ON_DEMAND)
    write_model(repository, "double", XY, scaler(2))
    for name, config in {
        "ordered": ensemble("probe x>same", "digits same>y", tensors=IO),
        "crowded": ensemble("two_slots x>y", tensors=IO, extra="max_inflight_requests: 4"),
        "checked": ensemble("digits x>number", "probe number>y", tensors=IO),
        "doubled": ensemble("double x>y"),
    }.items():
        (write_model(repository, name, config) / "1/model.py").unlink()
    with Served(repository, "--max-queue-bytes=2000000") as served:
        yield served


@pytest.fixture
def client(server):
    with server.grpc_client() as client:
        yield client


@pytest.mark.parametrize(("fate", "keyed"), [("dies", True), ("dies", False), ("holds the GIL", True)])
def test_a_caller_that_fails_after_its_call_runs_again_without_repeating_it(server, client, tmp_path, fate, keyed):
    eventually(lambda: len(server.instances("pairs")) == 2)

    def call(sequence, x):
        parameters = {"target": "digits", "sequence": sequence, "fate": str(tmp_path / "fate")}
        parameters["request_id"] = f"{tmp_path.name[-20:]} {sequence} {x}" * keyed
        return infer(client, "pairs", {"x": ONE * x}, parameters=parameters).as_numpy("y").item()

    answers = []
    with ThreadPoolExecutor(2) as threads:
        for x in (1, 2, 3):
            if x == 2:
                (tmp_path / "fate").write_text(fate)
            answers += threads.map(call, (1, 2), (x, x))
    assert answers == [1, 1, 12, 12, 123, 123] and (tmp_path / "fate.1").exists()


def test_a_caller_that_raises_after_its_call_keeps_that_error_and_its_one_step(server, client, tmp_path):
    eventually(lambda: len(server.instances("pairs")) == 2)
    assert total(client, "digits", 91, 1, start=True) == 1
    (tmp_path / "fate").write_text("raises")
    parameters = {"target": "digits", "sequence": 91, "fate": str(tmp_path / "fate"), "request_id": "raises"}
    for _ in range(2):
        code, message = error_of(infer, client, "pairs", {"x": ONE * 2}, parameters=parameters)
        assert code == "INTERNAL" and "as told" in message
    assert total(client, "digits", 91, 3) == 123


def test_a_call_that_was_refused_in_the_first_run_is_not_applied_in_the_second(client, tmp_path):
    error = error_of(infer, client, "on_demand", {"x": ONE * 5}, request_id=str(tmp_path / "died"))
    assert "cannot be checked" in str(error) and total(client, "digits", 90, 6) == 56


def test_a_step_in_the_second_slot_calls_a_sequence_once(client, tmp_path):
    parameters = {"target": "digits", "sequence": 30, "fate": str(tmp_path / "fate")}
    step(client, "slots", 1, 1, start=True, parameters=parameters | {"sequence": 31})
    assert total(client, "slots", 2, 1, start=True, key=1, parameters=parameters) == 1
    (tmp_path / "fate").write_text("dies")
    assert [total(client, "slots", 2, x, key=x, parameters=parameters) for x in (2, 3)] == [12, 123]
    assert (tmp_path / "fate.1").exists()


@pytest.mark.parametrize("keyed", [False, True])
def test_an_ensemble_keeps_the_order_of_a_sequences_steps(server, client, tmp_path, keyed):
    stream, gate = StepStream(client, "ordered"), Gate(tmp_path)
    for x in (1, 2, 3, 4):
        parameters = {"request_id": x * keyed} | (gate.parameters if x == 2 else {})
        stream.send(40 + keyed, x, start=x == 1, end=x == 4, priority=1 + x % 2, parameters=parameters)
    gate.entered()
    eventually(lambda: server.queued("ordered") == 2)
    gate.open()
    assert stream.read(4) == [1, 12, 123, 1234]


def test_steps_that_wait_for_a_slot_do_not_keep_live_sequences_out_of_an_ensemble(client):
    stream = StepStream(client, "crowded")
    for turn in range(12):
        for sequence_id in range(1, 31):
            stream.send(sequence_id, 1, start=turn == 0, end=turn == 11)
    assert stream.read(360) == [turn + 1 for turn in range(12) for _ in range(30)]


def test_an_ensemble_that_times_out_after_its_step_is_finished_by_a_repeat(server, client, tmp_path):
    assert total(client, "checked", 50, 1, start=True) == 1
    for gate in (gates := [Gate(tmp_path), Gate(tmp_path)]):
        submit(client, "probe", parameters=gate.parameters)
        gate.entered()
    status, message = error_of(step, client, "checked", 50, 2, key=7, timeout=200_000)
    for gate in gates:
        gate.open()
    assert status == "UNKNOWN" and "may or may not have been applied" in message
    assert [total(client, "checked", 50, 2, key=7), total(client, "checked", 50, 3)] == [12, 123]


def test_a_step_that_is_refused_for_its_size_ends_a_sequence_whose_later_steps_were_sent(server, client, tmp_path):
    stream, gate = StepStream(client, "two_slots"), Gate(tmp_path)
    stream.send(60, 1, start=True, parameters=gate.parameters)
    gate.entered()
    stream.send(60, np.ones(600_000))
    stream.send(60, 3)
    eventually(lambda: server.statistics("two_slots")["inference_stats"]["fail"]["count"])
    gate.open()
    first, refused, behind = stream.read(3)
    assert first == 1 and "--max-queue-bytes" in refused and "one of its steps was refused" in behind


def test_sessions_on_one_ensemble_have_keys_of_their_own(server):
    with shoal.connect(server.grpc) as connection:
        one, other = (connection.create_session("doubled").make_callable(["x"], ["y"]) for _ in range(2))
        assert [one(ONE, request_id=1)[0].item(), other(ONE * 5, request_id=1)[0].item()] == [2, 10]


def test_a_decoupled_step_streams_while_later_steps_and_other_sequences_run(client):
    stream = StepStream(client, "late")
    stream.send(70, 1, start=True, parameters={"linger": True})
    assert stream.read(1) == [1]
    stream.send(71, 7, start=True, end=True)
    assert stream.read(1) == [7]
    stream.send(70, 2, end=True)
    assert sorted(stream.read(2)) == [-12, 12]


def test_a_decoupled_step_hears_of_its_cancellation(server, client, tmp_path):
    stream = StepStream(client, "late")
    stream.send(72, 1, start=True, parameters={"until_cancelled": str(tmp_path / "cancelled")})
    assert stream.read(1) == [1]
    client.stop_stream(cancel_requests=True)
    eventually((tmp_path / "cancelled").exists)


def test_a_decoupled_sequence_is_replayed_and_its_repeat_gets_every_response(server, client):
    stream = StepStream(client, "late")
    stream.send(73, 1, start=True, parameters={"request_id": 1}, enable_empty_final_response=True)
    assert stream.read(2) == [1, None]
    os.kill(server.instances("late")[0]["pid"], signal.SIGKILL)
    stream.send(73, 1, start=True, parameters={"request_id": 1})
    stream.send(73, 2, end=True)
    assert stream.read(2) == [1, 12]
