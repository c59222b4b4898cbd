"""The request object, as a Ray driver and over gRPC."""

import asyncio
import concurrent.futures
import contextlib
import json

import numpy as np
import pytest

import shoal
from tests.support.clients import ONE, Gate
from tests.support.waiting import eventually

X = np.float32([[1, 2, 3]])


class OnlyDlpack:
    """A tensor that can be read only through DLPack."""

    __dlpack__, __dlpack_device__ = staticmethod(X.__dlpack__), staticmethod(X.__dlpack_device__)


def queued(server, model):
    return sum(sum(row["queued"].values()) for row in server.status()["models"] if row["name"] == model)


@contextlib.contextmanager
def held(server, model, folder, policy=None):
    gate, request = Gate(folder), server.create_request(model)
    request.parameters = gate.parameters
    request.add_input("x", ONE, policy=policy)
    holder = request.infer_async()
    gate.entered()
    try:
        yield
    finally:
        gate.open()
    holder.result(30)


def test_the_one_liner_blocks_or_is_awaited_even_inside_a_running_loop(server):
    async def notebook_cell():
        blocking = server.infer("double", {"x": X})["y"]
        return [
            blocking,
            *(r["y"] for r in await asyncio.gather(*(server.infer_async("double", {"x": X}) for _ in range(9)))),
        ]

    assert [y.tolist() for y in asyncio.run(notebook_cell())] == [[[2, 4, 6]]] * 10


def test_every_attribute_reads_back_and_reaches_the_model(server):
    request = server.create_request("probe", 1, priority=2, start=True)
    request.flags |= shoal.SequenceFlags.END
    request.id, request.timeout_s, request.parameters = "mine", 1.5, {"a": True, "b": -1, "c": 0.5, "d": "é"}
    assert (request.version, request.priority, request.correlation_id, request.request_id) == (1, 2, 0, None)
    assert request.flags == shoal.SequenceFlags.START | shoal.SequenceFlags.END
    request.add_input("x", X)
    response = request.infer()
    assert (response.id, response.version, response.parameters["timeout"]) == ("mine", 1, 1_500_000)
    assert json.loads(response.parameters["asked"]) == request.parameters


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("priority", -1),
        ("timeout_s", -1),
        ("parameters", {"a": b"bytes"}),
        ("parameters", {"priority": 1}),
        ("flags", 1),
    ],
)
def test_a_wrong_value_is_refused_when_it_is_set(server, name, value):
    request = server.create_request("probe")
    before = getattr(request, name)
    with pytest.raises(shoal.InvalidRequest):
        setattr(request, name, value)
    assert getattr(request, name) == before


@pytest.mark.parametrize(
    ("data", "dims"),
    [
        (X[0], [1, 3]),
        (np.float32([[1, 0, 2, 0, 3]])[:, ::2], None),
        (X.tobytes(), [1, 3]),
        (X.data, None),
        (OnlyDlpack(), None),
    ],
    ids=["reshaped", "strided", "bytes", "memoryview", "dlpack"],
)
def test_inputs_of_every_kind_come_back_when_they_are_released(server, data, dims):
    request = server.create_request("double")
    request.add_input("x", data, dims=dims)
    future = request.infer_async()
    assert future.result(30)["y"].tolist() == [[2, 4, 6]]
    assert future.inputs_released.result(30)[0] is data


def test_inputs_can_be_removed_until_the_request_is_submitted(server):
    request, other = server.create_request("nope"), X.copy()
    request.add_input("x", X)
    request.add_input("x", other, policy="a")
    request.add_input("z", ONE)
    assert [id(buffer) for buffer in request.remove_input("x")] == [id(X), id(other)]
    assert (request.remove_all_inputs(), request.inputs) == ([ONE], [])
    request.add_input("x", X)
    future = request.infer_async()
    with pytest.raises(shoal.NotFound) as caught:
        future.result(30)
    assert not caught.value.retryable and future.inputs_released.result(30)[0] is X
    for change in (request.infer, lambda: request.remove_input("x"), lambda: setattr(request, "priority", 1)):
        with pytest.raises(shoal.InvalidRequest, match="has been submitted"):
            change()


def test_a_buffer_for_a_policy_goes_to_its_instance_and_holds_up_no_other(server, tmp_path):
    def ask(**buffers):
        request = server.create_request("twins", trace=True)
        for policy, value in buffers.items():
            request.add_input("x", ONE * value, policy=None if policy == "plain" else policy)
        return request.infer_async()

    with held(server, "twins", tmp_path, policy="a"):
        waiting = ask(a=1)
        assert [ask(**buffers).result(30)["y"].item() for buffers in ({"a": 1, "b": 2}, {"a": 1, "plain": 3})] == [2, 3]
        assert not waiting.done()
    assert (waiting.result(30)["y"].item(), waiting.result().trace.instance) == (1, "twins_0_0")
    with pytest.raises(shoal.InvalidRequest, match=r"only for the host policies \['c'\]"):
        ask(c=1).result(30)


def test_outputs_land_in_the_callers_buffers_which_come_back_with_an_error_too(server):
    pool, asked = bytearray(64), []
    response = server.infer_async("double", {"x": X}, allocator=lambda *wanted: asked.append(wanted) or pool).result(30)
    assert asked == [("y", np.float32, (1, 3))] and response.buffers["y"] is pool
    assert np.frombuffer(pool, np.float32)[:3].tolist() == [2, 4, 6] and np.shares_memory(response["y"], pool)
    small = np.empty(1, np.float32)
    with pytest.raises(shoal.ShoalError, match="output 'y'") as caught:
        server.infer("double", {"x": X}, allocator=lambda *_: small)
    assert caught.value.buffers["y"] is small


def test_a_waiting_request_can_time_out_or_be_cancelled(server, tmp_path):
    with held(server, "probe", tmp_path):
        with pytest.raises(shoal.Unavailable, match="timeout expired") as caught:
            server.infer("probe", {"x": X}, timeout_s=0.02)
        assert caught.value.retryable
        future = server.infer_async("probe", {"x": X})
        eventually(lambda: queued(server, "probe") == 1)
        future.cancel()
        with pytest.raises(concurrent.futures.CancelledError):
            future.result(30)
        assert future.inputs_released.result(30)[0] is X
        eventually(lambda: queued(server, "probe") == 0)


def test_several_responses_are_iterated_over(server):
    async def collect():
        return [response["y"].item() async for response in server.infer_async("repeat", {"x": ONE * 100})]

    assert [response["y"].item() for response in server.infer_async("repeat", {"x": ONE * 100})] == list(range(100))
    assert asyncio.run(collect()) == list(range(100))
    with pytest.raises(shoal.InvalidRequest, match="iterate"):
        server.infer("repeat", {"x": ONE * 2})
    with pytest.raises(shoal.ModelError, match="ran dry"):
        list(server.infer_async("repeat", {"x": ONE * 5}, parameters={"fail_at": 2}))


def test_steps_run_in_the_order_of_submission_and_sessions_work_too(server):
    futures = [server.infer_async("sum", {"x": ONE}, correlation_id="s", start=n == 0, end=n == 19) for n in range(20)]
    assert [future.result(30)["y"].item() for future in futures] == list(range(1, 21))
    with server.create_session("sum") as session:
        add = session.make_callable(feed=["x"], fetch=["y"])
        assert add(ONE, request_id=42) == asyncio.run(add.call_async(ONE, request_id=42)) == [ONE]
