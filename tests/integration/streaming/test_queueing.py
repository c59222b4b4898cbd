"""Streams wait in the router's queue, move after a kill, and cost nothing while they are idle."""

import contextlib
import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import requests

import shoal
from tests.integration.streaming.test_streams import text
from tests.support import streaming
from tests.support.models import XY, option, write_model
from tests.support.pipelines import DECOUPLED
from tests.support.waiting import eventually

BOUNDED = streaming.TEXT.replace("priority_level: 2", "priority_level: 2 default_queue_policy { max_queue_size: 2 }")
TWO = "instance_group { count: 2 }"
PACED = 'yield time.sleep(0.01) or {"text_output": [["."]]}'
AUDIO = """
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                sender = request.get_response_sender()
                for _ in range(int(pb.get_input_tensor_by_name(request, "x").as_numpy().item())):
                    sender.send(pb.InferenceResponse([pb.Tensor("y", np.zeros((1, 2**18), np.float32))]))
                sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture
def serve(server):
    def load(config, source):
        write_model(server.repository, "m", config, source)
        server.load("m")

    yield load
    server.unload("m")
    eventually(lambda: not server.instances("m", None))


def begun(call):
    """Waits for a stream's first response. It is cancelled once what this returns is closed."""
    next(responses := iter(call))
    return responses


def words(call):
    return (response["text_output"].item().decode().strip() for response in call)


@pytest.mark.parametrize(
    ("source", "limit"),
    [(streaming.WORDS, 2), (streaming.ASYNC_WORDS, 2), (streaming.STEPPED, 4096)],
    ids=["generator", "async", "iterative"],
)
def test_streams_beyond_the_limit_wait_under_the_queue_policy(server, api, serve, source, limit):
    serve(BOUNDED + option("shoal.max_open_streams", limit), source.replace('yield {"text_output": [["."]]}', PACED))
    running = [begun(api.infer_async("m", text("forever"), priority=1)) for _ in range(2)]
    first, second = (api.infer_async("m", text("forever")) for _ in range(2))
    eventually(lambda: server.queued("m") == 2)
    with pytest.raises(shoal.Unavailable, match="maximum queue size"):
        list(api.infer_async("m", text("forever")))
    urgent = api.infer_async("m", text("forever"), priority=1)
    eventually(lambda: server.queued("m") == 3)
    for next_in, waiting in [(urgent, 2), (first, 1), (second, 0)]:
        running.pop(0).close()
        running.append(begun(next_in))
        eventually(lambda waiting=waiting: server.queued("m") == waiting)
    for responses in running:
        responses.close()


def test_a_streaming_model_scales_up_for_those_that_wait_and_stays_up_while_it_is_full(server, api, serve):
    scaling = option("shoal.max_instances", 2) + option("shoal.scale_down_delay_secs", 1)
    serve(streaming.TEXT + scaling, streaming.STEPPED)
    calls = [iter(api.infer_async("m", text(name))) for name in "abcd"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: len(list(itertools.islice(call, 600))), calls)) == [600] * 4
    assert len(server.instances("m")) == 2
    for call in calls:
        call.close()
    eventually(lambda: len(server.instances("m", None)) == 1)


def test_after_a_kill_streams_move_to_the_peer_without_waiting_for_the_reload(server, api, serve, tmp_path):
    source = streaming.ASYNC_WORDS.replace(
        "self.turns = 0", f"self.turns = 0\n            while os.path.exists('{tmp_path}/slow'): time.sleep(0.01)"
    )
    serve(streaming.TEXT + TWO, source)
    streams = [words(api.infer_async("m", text(f"a wait:{tmp_path}/go b"))) for _ in range(40)]
    assert [next(stream) for stream in streams] == ["a"] * 40
    (tmp_path / "slow").touch()
    os.kill(server.instances("m")[0]["pid"], signal.SIGKILL)
    (tmp_path / "go").touch()
    assert [list(stream) for stream in streams] == [["b"]] * 40 and len(server.instances("m")) == 1
    (tmp_path / "slow").unlink()


@pytest.mark.parametrize("leave", ["os._exit(1)", "__import__('ctypes').CDLL(None).exit(1)"], ids=["python", "native"])
def test_a_request_that_makes_its_model_exit_does_not_reach_the_peer_at_once(server, api, serve, leave):
    exits = server.log.count("it exited by itself")
    serve(streaming.TEXT + TWO, streaming.WORDS.replace("os.abort()", leave))
    with ThreadPoolExecutor() as pool:
        poison = pool.submit(list, api.infer_async("m", text("crash")))
        while not poison.done():
            assert server.instances("m")
    assert "crashed an instance" in str(poison.exception()) and server.log.count("it exited by itself") > exits


def test_an_idle_generator_is_not_polled_and_its_client_gets_keep_alives(server, api, serve):
    serve(streaming.TEXT, streaming.ASYNC_WORDS.replace("sleep(0.01)", "sleep(3600)"))
    idle = [begun(api.infer_async("m", text("a wait:never"))) for _ in range(200)]
    process = psutil.Process(server.instances("m")[0]["pid"])
    url, body = f"http://{server.http}/v2/models/m/generate_stream", {"text_input": "a wait:never"}
    with requests.post(url, json=body, headers=server._headers, stream=True, timeout=60) as answer:
        lines = filter(None, answer.iter_lines())
        assert next(lines).startswith(b"data: ")
        before = process.cpu_times()
        assert next(lines) == b": keep-alive"
        # Polling each of them for that long would take about a second.
        assert sum(process.cpu_times()[:2]) - sum(before[:2]) < 0.4
    for responses in idle:
        responses.close()


def test_a_slow_reader_does_not_hold_the_models_thread(server, api, serve):
    serve(XY.replace("dims: 1", "dims: -1") + DECOUPLED, AUDIO)
    url = f"http://{server.http}/v2/models/m/generate_stream"
    with contextlib.closing(
        requests.post(url, json={"x": 24}, headers=server._headers, stream=True, timeout=60)
    ) as slow:
        assert len(list(api.infer_async("m", {"x": np.float32([[1]])}))) == 1
        assert slow.content.count(b"data: ") == 24 and b"error" not in slow.content


def test_a_new_sequence_waits_for_whichever_instance_has_room_first(server, api, serve, tmp_path):
    sequences = "sequence_batching { oldest { max_candidate_sequences: 16 } max_sequence_idle_microseconds: 60000000 }"
    config = streaming.TEXT.partition("dynamic_batching")[0] + sequences + TWO + option("shoal.max_open_streams", 1)
    serve(config, streaming.ASYNC_WORDS)

    def start(number, prompt):
        return words(api.infer_async("m", text(prompt), correlation_id=number, start=True, end=True))

    long, short = (start(number, f"pid wait:{tmp_path}/{number}") for number in (1, 2))
    pids = [next(long), next(short)]
    later = [start(number, "pid") for number in range(3, 9)]
    (tmp_path / "2").touch()
    assert [list(turn) for turn in later] == [[pids[1]]] * 6 and pids[0] != pids[1]
    (tmp_path / "1").touch()
    assert list(long) == list(short) == []
