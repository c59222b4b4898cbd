"""Slices, seen through models that give the size of each row's batch."""

import os
import signal

import numpy as np
import pytest
import tritonclient.grpc

import shoal
from tests.integration.sharing.clients import column, connect
from tests.support.clients import error_of, inputs_for
from tests.support.waiting import eventually

ROWS = np.arange(1, 65)


def test_one_priority_gets_whole_batches_and_a_hopeless_deadline_is_refused(server):
    with connect(server) as api:
        for _ in range(3):
            assert set(api.infer("triton_rows", column(ROWS), priority=3)["y"][:, 1]) == {64}
    inputs, headers = inputs_for(tritonclient.grpc, column(ROWS)), {"authorization": "Bearer admin"}
    with server.grpc_client() as client:
        status, message = error_of(client.infer, "triton_rows", inputs, client_timeout=0.6, headers=headers, priority=3)
    assert status == "DEADLINE_EXCEEDED" and "was not run" in message


@pytest.mark.parametrize("model", ["rows", "triton_rows", "piped_rows"])
def test_urgent_requests_at_one_router_pass_through_the_bulk_requests_of_another(server, model):
    with connect(server) as online, connect(server, router=1) as job:
        online.infer(model, column([0]), priority=1)
        bulk = [job.infer_async(model, column(ROWS + 64 * n), priority=3) for n in range(4)]
        sizes = []
        while not bulk[-1].done():
            sizes.append(online.infer(model, column([0]), priority=1)["y"][0, 1])
        answers = np.concatenate([each.result()["y"] for each in bulk])
    assert answers[:, 0].tolist() == list(range(1, 257))
    assert np.median(answers[:, 1]) <= 5 and np.median(sizes) == 1 and len(sizes) > 12


def test_a_model_for_which_a_requests_rows_belong_together_gets_them_together(server):
    with connect(server) as api:
        for model in ("shares", "longest"):
            api.infer(model, column([1]), priority=1)
        np.testing.assert_allclose(api.infer("shares", column(ROWS), priority=3)["y"][:, 0], ROWS / ROWS.sum(), 1e-6)
        assert api.infer("longest", column(ROWS), priority=3)["y"].tolist() == [[row] * 64 for row in ROWS]
    eventually(lambda: server.log.count("urgent requests wait for whole ones") == 2)


def test_a_row_that_raises_in_a_late_slice_fails_only_its_request(server):
    with connect(server) as api:
        api.infer("rows", column([0]), priority=1)
        sent = [api.infer_async("rows", column([n] * 15 + [-1 if n == 2 else n]), priority=3) for n in range(6)]
        with pytest.raises(shoal.ModelError, match="negative"):
            sent.pop(2).result()
        assert [each.result()["y"][:, 0].tolist() for each in sent] == [[n] * 16 for n in (0, 1, 3, 4, 5)]


def test_a_request_whose_instance_is_killed_between_slices_is_answered_whole(server):
    with connect(server) as api:
        (instance,) = server.instances("rows")
        api.infer("rows", column([0]), priority=1)
        bulk = api.infer_async("rows", column(range(256)), priority=3, request_id="killed")
        for _ in range(3):
            api.infer("rows", column([0]), priority=1)
        os.kill(instance["pid"], signal.SIGKILL)
        assert bulk.result()["y"][:, 0].tolist() == list(range(256))
