"""A step is applied once and in order whatever its neighbours and callers do, and its status says whether it was."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import shoal
from tests.support.calling import DRIVER, PICKY, RELAY, SUMS
from tests.support.clients import ONE, Gate, error_of, infer
from tests.support.models import write_model
from tests.support.pipelines import ensemble
from tests.support.serving import Served
from tests.support.stateful import DIGITS, IO, StepStream, sequences, step, total
from tests.support.waiting import eventually

WINDOW_S = 12
MANY = "oldest { max_candidate_sequences: 64 }"
EIGHT = IO.replace("4", "8") + "dynamic_batching { max_queue_delay_microseconds: 200000 }"
ODD_OUTPUTS = """
max_batch_size: 1
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
output { name: "half" data_type: TYPE_FP16 dims: 1 }
output { name: "text" data_type: TYPE_STRING dims: 1 }
"""
ODD = """
    import numpy as np
    import shoal

    class Odd(shoal.Model):
        count = 0

        def infer(self, inputs):
            self.count += 1
            y = np.float32([[self.count]])
            return {"y": y, "half": y.astype(np.float16), "text": np.array([[b"\\xff"]], object)}
"""
TEXT = """
max_batch_size: 1
input { name: "text_input" data_type: TYPE_STRING dims: 1 }
output { name: "text_output" data_type: TYPE_STRING dims: 1 }
"""
CHAT = """
    import shoal

    class Chat(shoal.Model):
        turns = 0

        def infer(self, inputs):
            self.turns += 1
            if inputs["text_input"].item() == b"fail":
                raise ValueError("no")
            return {"text_output": [[str(self.turns)]]}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    write_model(repository, "digits", IO + sequences("", MANY), DIGITS)
    write_model(repository, "sums", IO + sequences("", MANY), SUMS)
    write_model(repository, "one_slot", IO + sequences("", "oldest { max_candidate_sequences: 1 }"), SUMS)
    write_model(repository, "outer", EIGHT, RELAY)
    write_model(repository, "inner", EIGHT, RELAY)
    write_model(repository, "twins", IO + "instance_group { count: 2 }", RELAY)
    write_model(repository, "stateful_relay", IO + sequences("", MANY), RELAY)
    write_model(repository, "driver", IO, DRIVER)
    write_model(repository, "picky", IO, PICKY)
    write_model(repository, "odd", ODD_OUTPUTS + sequences(""), ODD)
    write_model(repository, "chat", TEXT + sequences(""), CHAT)
    (write_model(repository, "checked", ensemble("picky x>a", "sums a>y", tensors=IO)) / "1/model.py").unlink()
    flags = (f"--retry-window-secs={WINDOW_S}", "--http-header-forward-pattern=x-trace", "--routers=2")
    with Served(repository, *flags) as served:
        yield served


@pytest.fixture
def client(server):
    with server.grpc_client() as client:
        yield client


def relayed(client, model, route, sequence, x=1, flags=0, **parameters):
    parameters |= {"route": route, "sequence": sequence, "flags": flags}
    return infer(client, model, {"x": ONE * x}, parameters=parameters).as_numpy("y").item()


def test_a_neighbour_that_raises_repeats_no_step_through_nested_callers(client):
    for sequence in range(101, 108):
        assert total(client, "sums", sequence, 0, start=True) == 0

    def call(sequence):
        if sequence == 108:
            return error_of(relayed, client, "outer", "inner sums", 108, flags=1, raises="outer")[0]
        return relayed(client, "outer", "inner sums", sequence, request_id=sequence)

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(call, range(101, 109))) == [1] * 7 + ["INTERNAL"]
    assert [total(client, "sums", sequence, 0) for sequence in range(101, 108)] == [1] * 7


@pytest.mark.parametrize("options", [{}, {"thread": True}], ids=["from execute", "from a thread"])
def test_a_caller_that_dies_after_its_call_repeats_no_step_even_without_a_key(client, tmp_path, options):
    assert relayed(client, "twins", "sums", 110, flags=1, **options) == 1
    (tmp_path / "fate").touch()
    assert relayed(client, "twins", "sums", 110, fate=str(tmp_path / "fate"), **options) == 2
    assert total(client, "sums", 110, 0) == 2 and not (tmp_path / "fate").exists()


@pytest.mark.parametrize(("model", "route"), [("twins", "digits"), ("stateful_relay", "inner digits")])
def test_a_streams_steps_keep_their_order_through_calling_models(server, client, model, route):
    eventually(lambda: len(server.instances("twins")) == 2)
    stream = StepStream(client, model)
    for x in range(1, 7):
        stream.send(120, x, start=x == 1, end=x == 6, parameters={"route": route, "delay_s": 0.1 * (x % 2)})
    assert stream.read(6) == [1, 12, 123, 1234, 12345, 123456]


@pytest.mark.parametrize(
    ("model", "bad", "parameters"),
    [("checked", 10, {}), ("twins", 10, {"refuses": "twins"}), ("sums", np.ones(2), {})],
    ids=["a member fails", "a caller fails", "a wrong shape"],
)
def test_no_step_of_a_stream_runs_after_one_that_was_not_applied(client, model, bad, parameters):
    stream, route = StepStream(client, model), {"route": "sums"}
    stream.send(130, 1, start=True, parameters=route)
    stream.send(130, bad, parameters=route | parameters)
    stream.send(130, 100, parameters=route)
    first, second, third = stream.read(3)
    assert first == 1 and "one of its steps was refused" in third
    assert "the step was not applied" in second or "unexpected shape" in second
    assert total(client, "sums", 130, 0) == 1


def test_a_keyed_step_that_times_out_holds_back_the_next_until_it_is_sent_again(server, client, tmp_path):
    stream, gate = StepStream(client, "sums"), Gate(tmp_path)
    stream.send(140, 1, start=True, parameters={"request_id": 1} | gate.parameters)
    gate.entered()
    stream.send(140, 10, timeout=100_000, parameters={"request_id": 2})
    stream.send(140, 100, parameters={"request_id": 3})
    eventually(lambda: server.statistics("sums")["inference_stats"]["fail"]["count"] and not server.queued("sums"))
    gate.open()
    first, second, third = stream.read(3)
    assert first == 1 and "timeout" in second and "must be sent again first" in third
    for key, x in ((2, 10), (3, 100)):
        stream.send(140, x, parameters={"request_id": key})
    assert stream.read(2) == [11, 111]


@pytest.mark.parametrize(("model", "route"), [("sums", ""), ("checked", ""), ("outer", "inner sums")])
def test_numbered_steps_run_once_and_in_order_through_several_routers(server, model, route):
    one, other = server.routers()

    def send(router, number, x):
        flags = {"sequence_id": f"numbered {model}", "sequence_start": number == 1, "sequence_step": number}
        response = router.ask(model, x, route=route, **flags)
        return response.json()["outputs"][0]["data"][0] if response.ok else response.headers["Shoal-Applied"]

    sent = [(one, 1, 1), (other, 3, 100), (other, 2, 20), (one, 2, 20), (other, 1, 1), (one, 3, 100), (other, 3, 100)]
    assert [send(*each) for each in sent] == [1, "no", 21, 21, 1, 121, 121]


@pytest.mark.parametrize("pause_s", [0, WINDOW_S / 4], ids=["within the window", "past it"])
def test_a_caller_that_dies_while_it_drives_a_sequence_is_right_or_unknown(server, tmp_path, pause_s):
    (tmp_path / "fate").touch()
    response = server.ask("driver", steps=6, pause_s=pause_s, fate=str(tmp_path / "fate"), sequence=150 + int(pause_s))
    if pause_s:
        assert (response.status_code, response.headers["Shoal-Applied"]) == (500, "unknown")
    else:
        assert response.json()["outputs"][0]["data"] == [6]


def test_a_bad_step_costs_its_batch_mates_neither_a_step_nor_their_sequences(server, client, tmp_path):
    for sequence in (160, 161, 162, 163):
        step(client, "sums", sequence, 1, start=True)
    gate = Gate(tmp_path)
    with ThreadPoolExecutor(4) as threads:
        threads.submit(step, client, "sums", 160, 1, parameters=gate.parameters)
        gate.entered()
        sent = []
        for sequence, x in ((161, 5), (162, -1), (163, 7)):
            sent.append(threads.submit(server.ask, "sums", x, sequence_id=sequence))
            eventually(lambda: server.queued("sums") == len(sent))
        gate.open()
    before, bad, after = (future.result() for future in sent)
    assert [response.json()["outputs"][0]["data"] for response in (before, after)] == [[6], [8]]
    assert "negative in a batch of 1" in bad.text and bad.headers["Shoal-Applied"] == "yes"
    eventually(lambda: "negative in a batch of 3" in server.log)
    os.kill(server.instances("sums")[0]["pid"], signal.SIGKILL)
    assert [total(client, "sums", sequence, 1) for sequence in (161, 162, 163)] == [7, 2, 9]


def test_a_replay_that_crashes_ends_its_sequence_and_no_other(server, client, tmp_path):
    step(client, "sums", 170, 1, start=True, parameters={"deadly": str(tmp_path / "deadly")})
    step(client, "sums", 171, 1, start=True)
    (tmp_path / "deadly").touch()
    os.kill(server.instances("sums")[0]["pid"], signal.SIGKILL)
    assert "sequence lost" in error_of(step, client, "sums", 170, 1)[1]
    assert total(client, "sums", 171, 1) == 2


def test_a_caller_that_waits_for_a_slot_does_not_hang_the_slots_holder(client):
    assert relayed(client, "inner", "one_slot", 1, flags=1) == 1
    assert "no slot is free" in error_of(relayed, client, "inner", "one_slot", 2, flags=1)[1]
    assert [relayed(client, "inner", "one_slot", 1, flags=2), relayed(client, "inner", "one_slot", 2, flags=3)] == [
        2,
        1,
    ]


def test_a_reply_that_json_cannot_carry_says_whether_its_step_was_applied(server):
    def ask(output):
        inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]
        parameters = {"sequence_id": 1, "sequence_start": True}
        return server.post(
            "/v2/models/odd/infer", {"inputs": inputs, "outputs": [{"name": output}], "parameters": parameters}
        )

    refused, unwritten, counted = map(ask, ("half", "text", "y"))
    assert [(r.status_code, r.headers["Shoal-Applied"]) for r in (refused, unwritten)] == [(400, "no"), (500, "yes")]
    assert "the step was applied" in unwritten.text and counted.json()["outputs"][0]["data"] == [2]


def test_a_forwarded_header_may_differ_in_a_repeat(server):
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]}
    body["parameters"] = {"sequence_id": 180, "sequence_start": True, "request_id": 1}
    for model in ("sums", "checked"):
        first, repeat = (server.post(f"/v2/models/{model}/infer", body, headers={"x-trace": trace}) for trace in "12")
        assert first.ok and repeat.json() == first.json()


def test_openais_own_retries_run_no_turn_twice(server):
    client = openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="none")

    def say(prompt, conversation="talk", **headers):
        headers["Shoal-Conversation"] = conversation
        return client.completions.create(model="chat", prompt=prompt, extra_headers=headers).choices[0].text

    assert say("hello", "talk; start") == "1"
    with pytest.raises(openai.InternalServerError):
        say("fail")
    assert say("hello") == "3"
    with pytest.raises(openai.InternalServerError, match="may or may not"):
        say("hello", **{"x-stainless-retry-count": "1"})  # It sends this after a broken connection.
    assert say("hello", "talk; start") == "4"


def test_shoals_client_goes_on_when_another_connection_has_sent_steps(server, client):
    with shoal.connect(server.grpc) as connection:

        def send(x, **options):
            return connection.infer("digits", {"x": ONE * x}, correlation_id=190, **options)["y"].item()

        assert [send(1, start=True), total(client, "digits", 190, 2), send(3), send(4)] == [1, 12, 123, 1234]
        with pytest.raises(shoal.ModelError) as raised:
            connection.infer("checked", {"x": ONE * 10}, correlation_id=191, start=True)
        assert raised.value.applied is shoal.Applied.NO


def test_shoals_client_repeats_no_step_of_a_caller_when_its_router_dies(server, client, tmp_path):
    """It is last, because the server's first router may be the one that dies."""
    assert total(client, "sums", 200, 1, start=True) == 1
    dying, other = (router for router in server.status()["routers"] if "grpc" in router)
    (tmp_path / "fate").write_text(str(dying["pid"]))
    parameters = {"route": "sums", "sequence": 200, "flags": 0, "fate": str(tmp_path / "fate")}
    with shoal.connect([dying["grpc"], other["grpc"]]) as connection:
        assert connection.infer("inner", {"x": ONE}, parameters=parameters)["y"].item() == 2
        assert connection.infer("sums", {"x": ONE}, correlation_id=200)["y"].item() == 3
    assert not (tmp_path / "fate").exists()
