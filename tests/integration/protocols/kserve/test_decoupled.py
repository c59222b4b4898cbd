import json
import queue

import grpc
import pytest
import tritonclient.grpc

import shoal
from shoal_protos import kserve_pb2 as pb
from tests.support.clients import ONE, error_of, facts, infer, inputs_for
from tests.support.waiting import eventually


def stream(client, model, count, **options):
    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result))
    client.async_stream_infer(model, inputs_for(tritonclient.grpc, {"x": ONE * count}), **options)
    client.stop_stream()
    return [
        reply.message()
        if isinstance(reply, Exception)
        else (None if (y := reply.as_numpy("y")) is None else y.item(), facts(reply)["triton_final_response"])
        for reply in replies.queue
    ]


def events(response):
    return [json.loads(line.removeprefix("data: ")) for line in response.text.split("\n\n") if line]


def test_any_number_of_responses_with_the_final_flag_on_request(grpc_client):
    assert stream(grpc_client, "repeat", 2) == [(0, False), (1, False)]
    assert stream(grpc_client, "repeat", 0, enable_empty_final_response=True) == [(None, True)]
    assert stream(grpc_client, "repeat", 5, parameters={"fail_at": 1}) == [(0, False), "ran dry"]


def test_later_steps_of_an_ensemble_run_for_each_response_in_order(grpc_client):
    assert stream(grpc_client, "streamed", 200, parameters={"final_at": 199}) == [(2 * n, n == 199) for n in range(200)]


def test_sequences_and_keys_work_with_decoupled_models(server, grpc_client):
    expected, before = [(0, False), (1, False), (2, False)], server.statistics("repeat")["inference_count"]
    assert [stream(grpc_client, "repeat", 3, parameters={"request_id": "same"}) for _ in range(2)] == [expected] * 2
    assert server.statistics("repeat")["inference_count"] == before + 1
    assert stream(grpc_client, "repeat_steps", 3, sequence_id=1, sequence_start=True, sequence_end=True) == expected


def test_a_unary_call_is_refused(client):
    status, message = error_of(infer, client, "repeat", {"x": ONE})
    assert status in ("501", "UNIMPLEMENTED") and "decoupled transaction policy" in message


def test_generate(server):
    reply = server.post("/v2/models/scale/generate", {"id": "a", "parameters": {"x": [1, 2]}})
    assert reply.json() == {"id": "a", "model_name": "scale", "model_version": "2", "y": [2, 4]}
    assert server.post("/v2/models/repeat/generate", {"x": 1}).json()["y"] == 0
    assert [server.post("/v2/models/repeat/generate", {"x": x}).status_code for x in (0, 2, "text")] == [400] * 3


def test_generate_stream(server):
    path = "/v2/models/repeat/generate_stream"
    response = server.post(path, {"x": 3})
    assert response.headers["Content-Type"].startswith("text/event-stream")
    assert [event["y"] for event in events(response)] == [0, 1, 2]
    assert events(server.post(path, {"x": 3, "fail_at": 1}))[1:] == [{"error": "ran dry"}]
    assert (server.post(path, {"x": 3, "fail_at": 0}).status_code, events(server.post(path, {"x": 0}))) == (500, [])


@pytest.mark.parametrize("way", ["grpc", "ensemble", "http", "client"])
def test_a_slow_reader_holds_the_model_back_and_leaving_cancels_it(server, tmp_path, way):
    progress, count = tmp_path / "progress", 20_000
    parameters = {"progress": str(progress), "width": 25_000}  # The responses total 2 GB.
    with grpc.insecure_channel(server.grpc) as channel, shoal.connect(server.grpc) as connection:
        if way == "http":
            response = server.post("/v2/models/repeat/generate_stream", {"x": count, **parameters}, stream=True)
            reader, leave = filter(None, response.iter_lines(2**16, delimiter=b"\n\n")), response.close
        elif way == "client":
            future = connection.infer_async("repeat", {"x": ONE * count}, parameters=parameters)
            reader, leave = iter(future), future.cancel
        else:
            request = pb.InferRequest(model_name="repeat" if way == "grpc" else "streamed")
            request.inputs.add(name="x", datatype="FP32", shape=[1, 1], contents={"fp32_contents": [count]})
            request.parameters["progress"].string_param, request.parameters["width"].int64_param = parameters.values()
            method = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
            reader = method(iter([request.SerializeToString()]))
            leave = reader.cancel
        for _ in range(300):
            next(reader)
            assert server.get("/v2/health/live").ok  # This makes the reader far slower than the model.
        assert 250 < len(progress.read_text()) < 1500
        leave()
        eventually((tmp_path / "progress.cancelled").exists)
