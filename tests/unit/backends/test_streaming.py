import numpy as np

from shoal.cli.main import main
from tests.support import streaming
from tests.support.models import XY, scaler, write_model
from tests.support.pipelines import DECOUPLED
from tests.support.specs import request_of, runner_of

HALVES = """
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def initialize(self, args):
            self.left = {}

        def execute(self, requests):
            return list(map(self.halve, requests))

        def halve(self, request):
            key, x = request.correlation_id(), pb.get_input_tensor_by_name(request, "x").as_numpy()
            self.left[key] = (x if request.flags() & 1 else self.left[key]) / 2
            if self.left[key] < 1:
                return pb.InferenceResponse([pb.Tensor("y", self.left[key])])
            request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
"""
PICKY = """
    import shoal

    class Picky(shoal.IterativeModel):
        def join(self, stream):
            if stream.inputs["x"] < 0:
                raise ValueError("a secret")

        def step(self, streams):
            if any(stream.inputs["x"] == 0 for stream in streams):
                raise ValueError("a secret")
            for stream in streams:
                stream.send({"y": stream.inputs["x"]}, final=True)
"""


def finals(folder, *values):
    requests = [request_of({"x": np.float32([[x]])}, sequence_id=n + 1, start=True) for n, x in enumerate(values)]
    last = [results[-1] for results in runner_of(folder).run_whole(requests)[0]]
    return [getattr(result, "message", None) or result.outputs["y"].to_array().item() for result in last]


def test_a_model_that_is_not_decoupled_may_reschedule_only_if_its_config_says_so(tmp_path):
    iterative = write_model(tmp_path, "a", XY + "sequence_batching { iterative_sequence: true }", HALVES)
    assert finals(iterative, 12, 1) == [0.75, 0.5]
    refused, served = finals(write_model(tmp_path, "b", XY, HALVES), 12, 1)
    assert "not configured to handle such a flag" in refused and served == 0.5


def test_an_error_on_joining_fails_one_stream_and_an_error_in_a_shared_step_is_quoted_to_none(tmp_path):
    folder = write_model(tmp_path, "m", XY, PICKY)
    failed, served = finals(folder, -1, 2)
    assert "a secret" in failed and served == 2
    assert ["a secret" in message for message in finals(folder, 0, 2)] == [False, False]


def test_check_and_load_agree_on_what_may_be_decoupled(tmp_path):
    streams = write_model(tmp_path, "streams", streaming.TEXT + DECOUPLED, streaming.WORDS)
    assert main(["check", str(streams)]) == 0 and runner_of(streams).spec.decoupled
    returns = write_model(tmp_path, "returns", XY + DECOUPLED, scaler(1))
    (responses,), _ = runner_of(returns).run_whole([request_of({"x": np.float32([[1]])})])
    assert main(["check", str(returns)]) == 0 and [bool(response.outputs) for response in responses] == [True, False]
