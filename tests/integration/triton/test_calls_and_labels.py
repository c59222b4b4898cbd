"""Calls between models, labels and custom metrics, as Triton's models and clients rely on them."""

import queue

import numpy as np
import pytest
import requests
import tritonclient.grpc

from tests.support.clients import ONE, infer, inputs_for
from tests.support.models import XY, option, scaler, write_model
from tests.support.pipelines import DECOUPLED, REPEAT, ensemble
from tests.support.triton_models import CORNERS, TOLD, attempt
from tests.support.waiting import eventually

HEEDS_LATE = """
    import time
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            for number in (1, 2, 3):
                sender.send(pb.InferenceResponse([pb.Tensor("y", np.float32([[number]]))]), number == 3)
                while number == 1 and not sender.is_cancelled():
                    time.sleep(0.01)
"""
MEETS = """
    import threading
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        four = threading.Barrier(4, timeout=60)

        def execute(self, requests):
            threading.Thread(target=self.meet, args=(requests[0].get_response_sender(),)).start()

        def meet(self, sender):
            self.four.wait()
            sender.send(pb.InferenceResponse([]), 1)
"""
LOOPS = """
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        async def execute(self, requests):
            call = pb.InferenceRequest(model_name="meets", inputs=requests[0].inputs(), requested_output_names=["y"])
            list(await call.async_exec(decoupled=True))
            y = pb.Tensor("y", call.inputs()[0].as_numpy())
            requests[0].get_response_sender().send(pb.InferenceResponse([y]), 1)
"""
CALLS_AT_THE_END = """
    import json
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def initialize(self, args):
            self.note = json.loads(args["model_config"])["parameters"]["note"]["string_value"]

        def execute(self, requests):
            self.inputs, self.sender = requests[0].inputs(), requests[0].get_response_sender()
            self.sender.send(pb.InferenceResponse([]))

        def finalize(self):
            # A key that derives from a request's is a string.
            asked = {"do": "tell", "what": "request._request.barred or isinstance(request._request.request_id, str)"}
            call = pb.InferenceRequest(
                model_name="corners", inputs=self.inputs, requested_output_names=["told"], parameters=asked
            )
            with open(self.note, "wb") as note:
                note.write(call.exec().output_tensors()[0].as_numpy().item())
"""
IN_A_POOL = """
import multiprocessing, __main__
def work(_):
    return call("repeat").exec().has_error()
__main__.work, work.__module__ = work, "__main__"
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map_async(work, [1]).get(60)
"""
LABELLED = XY.replace('"y"', '"y" label_filename: "labels.txt"')


@pytest.fixture(scope="module")
def corners(server):
    for name, config, source in (("corners", XY + TOLD, CORNERS), ("repeat", XY + DECOUPLED, REPEAT)):
        write_model(server.repository, name, config, source)
        server.load(name)
    yield server
    server.unload("corners")
    server.unload("repeat")


def test_a_second_loop_gets_the_responses_again(corners):
    code = "responses = call('repeat').exec(decoupled=True); result = [values(responses), values(responses)]"
    assert attempt(corners, code) == [[[0], [1], [2], []]] * 2


def test_a_cancelled_call_tells_the_model_and_passes_on_what_it_still_sends(corners, load):
    load("heeds", XY + DECOUPLED, HEEDS_LATE)
    code = "responses = call('heeds').exec(True); next(responses); responses.cancel(); result = values(responses)"
    assert attempt(corners, code) == [[2], [3]]


def test_an_async_models_loops_over_its_calls_do_not_keep_other_requests_from_theirs(server, load):
    load("meets", XY + DECOUPLED, MEETS)
    load("loops", XY + DECOUPLED, LOOPS)
    client, results = server.grpc_client(), queue.Queue()
    client.start_stream(lambda result, error: results.put(error or result.as_numpy("y").item()))
    for number in range(4):
        client.async_stream_infer("loops", inputs_for(tritonclient.grpc, {"x": ONE * number}))
    assert {results.get(timeout=50) for _ in range(4)} == {0, 1, 2, 3}
    client.stop_stream()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (IN_A_POOL, "only the process in which a server runs the model"),
        ("result = values([call('nope').exec()])[0]", "Model nope - Error when running inference: Failed for execute"),
        ("result = values([call('repeat').exec()])[0]", "Model repeat - Error when running inference: Model repeat is"),
        ("call('repeat', correlation_id=1.5)", "Correlation ID must be integer or string"),
        ("kept = family('a'); family('a', kind='GAUGE')", "Error when creating MetricFamily"),
        ("family('b').Metric().increment(1)", "Failed to increment metric value: Invalid metric operation"),
    ],
    ids=["pool", "unknown", "decoupled", "id", "kind", "deleted"],
)
def test_a_misuse_fails_at_once_in_tritons_words(corners, code, words):
    assert attempt(corners, code).startswith(words)


def test_a_call_from_finalize_belongs_to_no_request(corners, tmp_path):
    write_model(corners.repository, "leaving", XY + DECOUPLED + option("note", tmp_path / "note"), CALLS_AT_THE_END)
    corners.load("leaving")
    client, results = corners.grpc_client(), queue.Queue()
    client.start_stream(lambda result, error: results.put(result))
    client.async_stream_infer("leaving", inputs_for(tritonclient.grpc, {"x": ONE}))
    results.get(timeout=60)
    client.stop_stream(cancel_requests=True)
    corners.unload("leaving")
    assert eventually(lambda: (tmp_path / "note").exists() and (tmp_path / "note").read_text()) == "false"


def test_the_client_gets_the_first_of_two_responses(corners):
    assert corners.y("corners", 1, do="twice") == 2


def test_a_metric_has_its_first_description_and_tritons_bucket_names(corners):
    code = """self.kept = [family('sizes', text, 'HISTOGRAM') for text in ('first', 'second')]
self.kept[1].Metric(buckets=[0.5, 1.0]).observe(1)"""
    assert attempt(corners, code) is None
    page = eventually(
        lambda: "sizes_count" in (text := requests.get(f"http://{corners.metrics}/metrics").text) and text
    )
    assert "# HELP sizes first" in page and 'sizes_bucket{le="1"} 1\n' in page


def test_an_ensemble_has_its_members_labels_and_follows_them(server, load):
    def classes(model):
        outputs = [tritonclient.grpc.InferRequestedOutput("y", class_count=2)]
        return (
            infer(server.grpc_client(), model, {"x": np.float32([[0, 1]])}, outputs=outputs).as_numpy("y")[0].tolist()
        )

    load("birds", LABELLED, scaler(1), files={"labels.txt": b"heron\negret\n"})
    load("inner", ensemble("birds x>y"))
    load("outer", ensemble("inner x>y"))
    load("own", ensemble("birds x>y", tensors=LABELLED), files={"labels.txt": b"a\nb\n"})
    assert classes("outer") == classes("birds") == [b"1.000000:1:egret", b"0.000000:0:heron"]
    assert classes("own")[0] == b"1.000000:1:b"
    write_model(server.repository, "birds", None, scaler(1), files={"labels.txt": b"heron\nibis\n"})
    server.load("birds")
    assert classes("outer")[0] == b"1.000000:1:ibis"
    write_model(
        server.repository,
        "birds",
        LABELLED + option("shoal.rollout_secs", 600),
        scaler(1),
        2,
        {"labels.txt": b"heron\nstork"},
    )
    server.load("birds")
    assert classes("outer") == classes("birds") == [b"1.000000:1", b"0.000000:0:heron"]
