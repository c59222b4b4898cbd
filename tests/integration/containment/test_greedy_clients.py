import contextlib
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest

from shoal_protos import kserve_pb2 as pb
from tests.integration.containment.conftest import MIB
from tests.support import hostile
from tests.support.clients import infer
from tests.support.waiting import eventually


def answered(server):
    return server.statistics("bulky")["inference_count"]


def wait_until_dropped(server, sockets):
    ports = {connection.getsockname()[1] for connection in sockets}
    router = psutil.Process(server.status()["routers"][0]["pid"])
    eventually(lambda: ports.isdisjoint(c.raddr.port for c in router.net_connections() if c.raddr))


def test_a_stream_that_is_read_late_is_slowed_and_loses_nothing(server):
    before = answered(server)
    with hostile.unread_stream(server, 400, MIB) as responses:
        eventually(lambda: answered(server) > before + 8 and not server.queued("bulky"))
        assert answered(server) < before + 64
        assert sum(len(response) > MIB for response in responses) == 400


def test_clients_that_never_read_are_dropped_and_one_that_reads_is_served(server):
    before = answered(server)
    small_window = [("grpc.http2.lookahead_bytes", 2**16), ("grpc.http2.bdp_probe", 0)]
    stream = hostile.unread_stream(server, 6000, MIB, options=small_window)
    with stream as responses, hostile.unread_pipelines(server, 8, 8 * MIB) as sockets:
        with server.http_client() as client:
            assert infer(client, "bulky", {"x": np.float32([[8 * MIB, 0]])}).as_numpy("y").nbytes == 8 * MIB
        wait_until_dropped(server, sockets)
        # The stream may have stalled after those, and nothing shows its end but reading it.
        with hostile.unread_pipelines(server, 1, 8 * MIB) as later:
            wait_until_dropped(server, later)
        assert answered(server) < before + 100
        with pytest.raises(grpc.RpcError):
            sum(1 for _ in responses)


def test_pipelined_requests_are_all_answered_in_order(server):
    with hostile.unread_pipelines(server, 1, MIB, count=100) as (connection,), connection.makefile("rb") as stream:
        for _ in range(100):
            headers = dict(line.partition(b": ")[::2] for line in iter(stream.readline, b"\r\n"))
            assert len(stream.read(int(headers[b"Content-Length"]))) > MIB


def test_one_clients_burst_of_large_calls_is_taken_a_few_at_a_time(server):
    assert hostile.burst(server, 60, 2 * MIB).count(grpc.StatusCode.OK) >= 30


def test_stalled_uploads_give_way_to_one_that_moves(server):
    with hostile.stalled_uploads(server, 9, 8 * MIB) as sockets, server.http_client() as client:
        assert infer(client, "echo", {"x": np.ones((1, MIB // 4), np.float32)}).as_numpy("y").sum() == MIB // 4
        assert b"--max-queue-bytes" in sockets[0].recv(1000)


@contextlib.contextmanager
def paused_helpers(server):
    router = psutil.Process(server.status()["routers"][0]["pid"])
    helpers = [child for child in router.children() if "spawn_main" in "".join(child.cmdline())]
    assert helpers
    for helper in helpers:
        helper.suspend()
    try:
        yield helpers
    finally:
        for helper in helpers:
            with contextlib.suppress(psutil.NoSuchProcess):
                helper.resume()


def test_heavy_requests_are_converted_outside_the_router(server):
    heavy = hostile.heavy_requests(server, scale=0.1)
    sizes = {name: send() for name, send in heavy.items()}
    del heavy["strings in raw gRPC"]  # Its instance does that work.
    with ThreadPoolExecutor(len(heavy)) as pool:
        with paused_helpers(server):
            waiting = {name: pool.submit(send) for name, send in heavy.items()}
            assert [server.y("echo", number) for number in range(200)] == list(range(200))
            assert not any(future.done() for future in waiting.values())
        assert all(future.result() == sizes[name] for name, future in waiting.items())


def test_a_helper_that_dies_is_replaced(server):
    body = hostile.json_body(values := list(range(100_000)))
    assert server.post("/v2/models/echo/infer", body).json()["outputs"][0]["data"] == values
    with paused_helpers(server) as helpers:
        for helper in helpers:
            os.kill(helper.pid, signal.SIGKILL)
    assert eventually(lambda: server.post("/v2/models/echo/infer", body)).json()["outputs"][0]["data"] == values


def test_a_heavy_message_keeps_its_place_in_a_stream_and_its_error_has_its_id(server):
    def message(name, count, declared):
        tensor = pb.Tensor(name="x", datatype="FP32", shape=[1, declared], contents={"fp32_contents": [1] * count})
        return pb.InferRequest(model_name="echo", id=name, inputs=[tensor]).SerializeToString()

    messages = [message("a", 100_000, 100_000), message("b", 1, 1), message("c", 100_000, 5), message("d", 1, 1)]
    with hostile.channel_to(server) as channel:
        stream = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")(iter(messages), timeout=60)
        replies = [(r.infer_response.id, bool(r.error_message)) for r in map(pb.StreamResponse.FromString, stream)]
    assert replies == [("a", False), ("b", False), ("c", True), ("d", False)]


def test_many_strings_that_are_malformed_fail_their_sender(server):
    tensor = {"name": "x", "datatype": "BYTES", "shape": [1, 10_000], "parameters": {"binary_data_size": 39_996}}
    head = json.dumps({"inputs": [tensor]}).encode()
    reply = server.post(
        "/v2/models/words/infer", head + bytes(39_996), headers={"Inference-Header-Content-Length": str(len(head))}
    )
    assert reply.status_code == 400 and "got 9999" in reply.text
