"""Sequences and `request_id` through the stock Triton clients."""

import json
import queue

import numpy as np
import pytest
import tritonclient.grpc

from tests.support.clients import ONE, Gate, error_of, facts, infer, inputs_for, submit
from tests.support.stateful import step, total
from tests.support.waiting import eventually


def test_implicit_state_starts_from_its_file_and_numbers_and_strings_are_different_ids(client):
    assert [total(client, "onnx_sum", sequence_id, 1, start=True) for sequence_id in (7, "7")] == [101, 101]
    assert total(client, "onnx_sum", 7, 2, end=True) == 103
    last = step(client, "onnx_sum", "7", 5, end=True)
    assert (last.as_numpy("y").item(), last.as_numpy("new_sum")) == (106, None)
    status, message = error_of(step, client, "onnx_sum", 7, 1)
    assert status in ("400", "INVALID_ARGUMENT") and "must specify the START flag" in message and "ended" in message


@pytest.mark.parametrize(
    ("rows", "sequence_id", "statuses", "fragment"),
    [
        (1, 0, "400 INVALID_ARGUMENT", "non-zero or non-empty correlation ID"),
        (2, 1, "400 INVALID_ARGUMENT", "must specify batch-size 1"),
        (1, "text", "400 INVALID_ARGUMENT", "a number as its sequence_id"),
        (1, "x" * 129, "501 UNIMPLEMENTED", "128 bytes"),
    ],
)
def test_a_malformed_step_gets_tritons_status(client, rows, sequence_id, statuses, fragment):
    arrays = {"x": np.ones((rows, 1), np.float32)}
    status, message = error_of(infer, client, "direct", arrays, sequence_id=sequence_id, sequence_start=True)
    assert status in statuses.split() and fragment in message


def test_direct_keeps_each_sequence_in_its_row_with_fillers_and_all_four_controls(server):
    client, big = server.http_client(), 2**64 - 1
    step(client, "direct", 1, 5, start=True)
    rows = json.loads(facts(step(client, "direct", big, 3, start=True, end=True))["rows"])
    assert rows == [
        {"x": 0, "sum": 0, "start": 0, "end": False, "ready": -1, "id": 0},
        {"x": 3, "sum": 0, "start": 1, "end": True, "ready": 1, "id": big},
    ]
    assert error_of(step, client, "direct", 1, -1) == ("500", "negative")
    assert total(client, "direct", 1, 1, end=True) == 6


def test_a_stream_pipelines_more_sequences_than_there_are_slots(server, grpc_client):
    before, replies = server.statistics("onnx_sum"), queue.Queue()
    grpc_client.start_stream(lambda result, error: replies.put(error or result.as_numpy("y").item()))
    order = [(sequence_id, turn) for turn in range(10) for sequence_id in range(1, 13)]
    for sequence_id, turn in order:
        flags = {"sequence_id": sequence_id, "sequence_start": turn == 0, "sequence_end": turn == 9}
        grpc_client.async_stream_infer("onnx_sum", inputs_for(tritonclient.grpc, {"x": ONE * sequence_id}), **flags)
    grpc_client.stop_stream()
    assert list(replies.queue) == [100 + sequence_id * (turn + 1) for sequence_id, turn in order]
    after = server.statistics("onnx_sum")
    assert (
        after["inference_count"] - before["inference_count"]
        == 120
        > after["execution_count"] - before["execution_count"]
    )


def test_an_idle_sequence_expires_and_both_the_model_and_the_client_are_told(server, grpc_client):
    step(grpc_client, "private", 41, 1, start=True)
    eventually(lambda: "ended 41 expired" in server.log)
    assert "expired" in error_of(step, grpc_client, "private", 41, 1)[1]


def test_a_retry_after_the_clients_deadline_is_applied_once(server, grpc_client, tmp_path):
    gate = Gate(tmp_path)
    step(grpc_client, "direct", 9, 10, start=True)
    first = submit(grpc_client, "direct", sequence_id=9, parameters=gate.parameters | {"request_id": -5})
    gate.entered()
    first.call.cancel()
    assert error_of(step, grpc_client, "direct", 9, 1, key=-5, parameters=gate.parameters, client_timeout=0.05)
    gate.open()
    assert total(server.http_client(), "direct", 9, 1, key=-5, parameters=gate.parameters) == 11
    assert "different request" in error_of(step, grpc_client, "direct", 9, 2, key=-5)[1]
    assert [total(grpc_client, "direct", 9, 1, key=0), total(grpc_client, "direct", 9, 1, key="", end=True)] == [12, 13]


def test_a_keyed_stateless_request_runs_once_however_it_is_repeated(server, grpc_client, tmp_path):
    gate = Gate(tmp_path)
    parameters = gate.parameters | {"request_id": "order-1"}
    first = submit(grpc_client, "ordered", parameters=parameters)
    gate.entered()
    before = server.statistics("ordered")["inference_count"]
    first.call.cancel()
    repeat = submit(grpc_client, "ordered", parameters=parameters)
    gate.open()
    by_header = infer(
        server.http_client(), "ordered", {"x": ONE}, parameters=gate.parameters, headers={"Idempotency-Key": "order-1"}
    )
    assert facts(by_header) == repeat.result(30)
    assert server.statistics("ordered")["inference_count"] == before + 1
    assert server.ask("ordered", 2, **parameters).status_code == 400
    assert server.y("scale", 2, request_id="order-1") == 4  # Keys are scoped to their model.
