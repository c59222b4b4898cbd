"""The batcher with real clients, while a gate keeps the only instance busy."""

import json
import socket

import numpy as np
import pytest

from tests.support.clients import ONE, Gate, error_of, held, infer, submit
from tests.support.waiting import eventually


def test_waiting_requests_batch_by_shape_and_a_bad_one_fails_alone(server, grpc_client, tmp_path):
    with held(grpc_client, "queues", tmp_path):
        futures = [submit(grpc_client, "queues", np.ones((1, 1 + n % 2), np.float32)) for n in range(6)]
        assert error_of(submit(grpc_client, "queues", ONE.astype(np.int8)).result, 30)[0] == "INVALID_ARGUMENT"
        eventually(lambda: server.queued("queues") == 6)
    assert [future.result(30)["batch"] for future in futures] == [3] * 6


def test_a_full_queue_refuses_exactly_and_an_urgent_request_overtakes_it(server, grpc_client, tmp_path):
    with held(grpc_client, "queues", tmp_path):
        low = [submit(grpc_client, "queues", priority=3) for _ in range(10)]
        eventually(lambda: server.queued("queues") == 10)
        status, message = error_of(infer, grpc_client, "queues", {"x": ONE}, priority=3)
        assert status == "UNAVAILABLE" and "Exceeds maximum queue size" in message
        urgent = submit(grpc_client, "queues", priority=1)
        eventually(lambda: server.queued("queues") == 11)
    assert urgent.result(30)["turn"] < min(future.result(30)["turn"] for future in low)


@pytest.mark.parametrize("rows", [1, 8], ids=["queued", "staged"])
def test_timeouts_deadlines_cancellations_and_hangups_drop_waiting_work(server, grpc_client, tmp_path, rows):
    x, first = np.ones((rows, 1), np.float32), submit(grpc_client, "queues").result(30)["turn"]
    with held(grpc_client, "queues", tmp_path):
        assert error_of(infer, grpc_client, "queues", {"x": x}, timeout=20_000) == (
            "UNAVAILABLE",
            "Request timeout expired",
        )
        assert error_of(infer, grpc_client, "queues", {"x": x}, client_timeout=0.05)[0] == "DEADLINE_EXCEEDED"
        eventually(lambda: server.queued("queues") == 0)

        cancelled = submit(grpc_client, "queues", x)
        eventually(lambda: server.queued("queues") == 1)
        cancelled.call.cancel()
        eventually(lambda: server.queued("queues") == 0)

        body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}]})
        with socket.create_connection(server.http.split(":")) as connection:
            connection.sendall(
                f"POST /v2/models/queues/infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            eventually(lambda: server.queued("queues") == 1)
        eventually(lambda: server.queued("queues") == 0)
    assert submit(grpc_client, "queues").result(30)["turn"] == first + 2  # Only the holder ran in between.


def test_preserve_ordering_holds_back_a_reply_that_finishes_early(server, grpc_client, tmp_path):
    gate, done = Gate(tmp_path), server.statistics("ordered")["inference_count"]
    first = submit(grpc_client, "ordered", parameters=gate.parameters)
    gate.entered()
    second = submit(grpc_client, "ordered")
    eventually(lambda: server.statistics("ordered")["inference_count"] == done + 1)
    assert not second.done()
    gate.open()
    assert first.result(30)["pid"] != second.result(30)["pid"]
