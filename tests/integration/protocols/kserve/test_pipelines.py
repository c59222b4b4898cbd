"""Ensembles and calls between models, through the stock clients."""

import numpy as np
import pytest

import shoal
from tests.support.clients import ONE, error_of, held, infer, submit
from tests.support.stateful import total
from tests.support.waiting import eventually


def test_nested_and_parallel_steps_and_only_those_that_are_needed(server, client):
    result = infer(client, "nested", {"x": ONE * 3})
    assert (result.as_numpy("y").item(), result.as_numpy("z").item()) == (12, 3)
    before = server.statistics("probe")["inference_count"]
    with shoal.connect(server.grpc) as connection:
        assert list(connection.infer("nested", {"x": ONE}, outputs=["y"])) == ["y"]
    assert server.statistics("probe")["inference_count"] == before
    assert client.is_model_ready("nested") and server.statistics("nested")["inference_count"] >= 2


def test_a_steps_error_keeps_its_status_and_names_the_ensemble(grpc_client):
    assert error_of(infer, grpc_client, "probed", {"x": ONE}, parameters={"refuse": True}) == (
        "INVALID_ARGUMENT",
        "in ensemble 'probed', no",
    )


def test_priority_timeouts_and_cancellation_reach_the_steps_and_the_rest_wait_at_the_door(
    server, grpc_client, tmp_path
):
    with held(grpc_client, "probe", tmp_path):
        assert "Request timeout expired" in error_of(infer, grpc_client, "probed", {"x": ONE}, timeout=20_000)[1]
        futures = [submit(grpc_client, "probed", priority=3) for _ in range(5)]
        eventually(lambda: (server.queued("probe"), server.queued("probed")) == (2, 3))
        assert [row["queued"] for row in server.status()["models"] if row["name"] == "probe"] == [{"3": 2}]
        for future in futures:
            future.call.cancel()
        eventually(lambda: (server.queued("probe"), server.queued("probed")) == (0, 0))


def test_correlation_ids_and_retry_keys_carry_through_an_ensemble(grpc_client):
    assert total(grpc_client, "summed", 31, 1, start=True, key=1) == 102
    assert [total(grpc_client, "summed", 31, 5, key=2) for _ in range(2)] == [112, 112]
    assert total(grpc_client, "summed", 31, 0, end=True) == 112


@pytest.mark.parametrize(
    ("parameters", "answer"),
    [({"target": "times4"}, 16), ({"target": "scale", "how": "twice"}, 16), ({"target": "repeat", "how": "stream"}, 6)],
)
def test_a_model_calls_others(server, parameters, answer):
    assert server.y("caller", 4, **parameters) == answer


def test_a_call_that_fails_is_a_response_with_an_error(server):
    assert server.ask("caller", target="nope").status_code == 404
    assert "exec(decoupled=True)" in server.ask("caller", 3, target="repeat").text


def test_a_call_inherits_priority_and_deadline(server, grpc_client, tmp_path):
    with held(grpc_client, "probe", tmp_path):
        future = submit(grpc_client, "caller", priority=1, parameters={"target": "probe"}, client_timeout=3)
        eventually(lambda: [row["queued"] for row in server.status()["models"] if row["name"] == "probe"] == [{"1": 1}])
        assert error_of(future.result, 30)[0] == "DEADLINE_EXCEEDED"
        eventually(lambda: server.queued("probe") == 0)


def test_a_trace_has_the_steps_and_calls_as_children(server):
    with shoal.connect(server.grpc) as connection:
        trace = connection.infer_async("caller", {"x": ONE}, parameters={"target": "times4"}, trace=True).result().trace
        assert connection.infer_async("caller", {"x": ONE}, parameters={"target": "times4"}).result().trace is None
    (called,) = trace.children
    assert [(child.model, child.instance, child.batch_size) for child in called.children] == [
        ("scale", "scale_0_0", 1)
    ] * 2
    times = [trace.queued, trace.batched, trace.transferred, trace.compute_started, called.queued, called.finished]
    assert np.all(np.diff([*times, trace.compute_ended, trace.finished]) > -1e-3)
    assert trace.node == server.status()["nodes"][0]["id"]
