import grpc
import numpy as np
import pytest

import shoal
from benchmarks.servers import free_port
from shoal_protos import tensorflow_pb2 as pb
from tests.support.clients import ONE
from tests.support.waiting import eventually


@pytest.fixture
def connection(server):
    with shoal.connect(server.grpc) as connection:
        yield connection


@pytest.fixture
def master(server):
    def call(method, request):
        return channel.unary_unary(f"/tensorflow.MasterService/{method}")(request.SerializeToString(), timeout=30)

    with grpc.insecure_channel(server.grpc) as channel:
        yield call


def refusal(call, *arguments):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments)
    return caught.value.code().name, caught.value.details()


def test_a_session_on_a_stateful_model_is_a_sequence_and_a_repeat_is_applied_once(connection):
    with connection.create_session("onnx_sum") as one, connection.create_session("onnx_sum") as other:
        add, add_elsewhere = (session.make_callable(["x"], ["y"]) for session in (one, other))
        totals = [add(ONE, request_id=42), add(ONE, request_id=42), add(ONE), add_elsewhere(ONE * 5, request_id=42)]
    assert np.ravel(totals).tolist() == [101, 101, 102, 105]
    with pytest.raises(shoal.Aborted, match="it was closed"):
        add(ONE)


def test_closing_a_session_tells_a_model_that_keeps_its_own_state(server, connection):
    with connection.create_session("private") as session:
        assert session.make_callable(["x"], ["y"])(ONE)[0].item() == 1
    eventually(lambda: " closed" in server.log)


def test_a_session_pins_a_version_and_feeds_and_fetches_go_by_position(connection):
    with connection.create_session("scale", version=1) as session:
        assert session.make_callable(["x"], ["y"])(ONE)[0].item() == 1
    with connection.create_session("echo") as session:
        echo = session.make_callable(["BYTES"], ["out_BYTES", "out_INT8", "out_BYTES"])
        assert [array.shape for array in echo([["é", ""]])] == [(1, 2), (1, 0), (1, 2)]
        assert echo([["é"]])[0].item() == "é".encode()


def test_wrong_names_counts_and_handles_get_clear_errors(connection, master):
    with pytest.raises(shoal.NotFound, match="unknown model"):
        connection.create_session("nope")
    with connection.create_session("scale") as session, connection.create_session("scale") as other:
        with pytest.raises(shoal.NotFound, match=r"no output 'z'; its outputs are \['y'\]"):
            session.make_callable(["x"], ["z"])
        with pytest.raises(shoal.InvalidRequest, match="also needs the feeds"):
            session.make_callable([], ["y"])
        double = session.make_callable(["x"], ["y"])
        with pytest.raises(shoal.InvalidRequest, match="takes 1 feeds"):
            double(ONE, ONE)
        with pytest.raises(shoal.InvalidRequest, match="expects 'FP32'"):
            double(ONE.astype(int))
        foreign = pb.RunCallableRequest(session_handle=other.handle, handle=double.handle)
        assert "belongs to another" in refusal(master, "RunCallable", foreign)[1]
        double.release()
        double.release()
        with pytest.raises(shoal.InvalidRequest, match="released"):
            double(ONE)
    for handle in ("", "é", "A" + session.handle[1:-4], session.handle):
        assert refusal(master, "CloseSession", pb.SessionRef(session_handle=handle))[0] == "ABORTED"
    assert refusal(master, "CreateSession", pb.CreateSessionRequest(target="grpc://x"))[0] == "UNIMPLEMENTED"


def test_make_callable_honours_its_request_id(connection, master):
    with connection.create_session("scale") as session:
        request = pb.MakeCallableRequest(session_handle=session.handle, options={"feed": ["x"], "fetch": ["y"]})
        assert master("MakeCallable", request) != master("MakeCallable", request)
        request.request_id = -1
        assert master("MakeCallable", request) == master("MakeCallable", request)


def test_the_client_moves_on_to_a_router_that_answers(server):
    nobody = f"127.0.0.1:{free_port()}"
    with shoal.connect([nobody, server.grpc]) as connection:
        assert connection.infer("scale", {"x": ONE}, version=1)["y"].item() == 1
        assert (
            connection.infer("onnx_sum", {"x": ONE}, correlation_id=2**64 - 1, start=True, end=True)["y"].item() == 101
        )
    with shoal.connect(nobody, retry_for_s=0.1) as connection, pytest.raises(shoal.Unavailable):
        connection.infer("scale", {"x": ONE})
