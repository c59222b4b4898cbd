"""Large inputs and outputs are not copied around a model, and a model may still write to both."""

import numpy as np
import pytest

from shoal_cluster.core.request import Request
from shoal_cluster.core.tensors import LARGE_BYTES, Tensor
from tests.support.models import XY, write_model
from tests.support.pipelines import DECOUPLED
from tests.support.specs import runner_of

IN_PLACE = {
    "shoal.Model": """
        import shoal

        class Model(shoal.Model):
            def infer(self, inputs):
                inputs["x"] += 1
                return {"y": inputs["x"]}
    """,
    "TritonPythonModel": """
        import triton_python_backend_utils as pb

        class TritonPythonModel:
            def execute(self, requests):
                x = requests[0].inputs()[0].as_numpy()
                x += 1
                return [pb.InferenceResponse([pb.Tensor("y", x)])]
    """,
}
REUSES_ITS_ARRAY = """
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            x, sender = requests[0].inputs()[0].as_numpy(), requests[0].get_response_sender()
            for last in (0, 1):
                x += 1
                sender.send(pb.InferenceResponse([pb.Tensor("y", x)]), last)
"""


def request_in(buffer):
    return Request({"x": Tensor("FP32", (1, len(buffer) // 4), buffer)})


@pytest.mark.parametrize("kind", IN_PLACE)
def test_a_model_works_in_the_buffer_that_arrived_and_its_output_leaves_from_there(tmp_path, kind):
    runner, buffer = runner_of(write_model(tmp_path, "m", XY, IN_PLACE[kind])), np.zeros(LARGE_BYTES, np.uint8)
    for data in (buffer.data, bytes(LARGE_BYTES)):
        output = runner.run([request_in(data)]).results[0].outputs["y"]
        assert (output.to_array() == 1).all()
        assert np.shares_memory(np.frombuffer(output.data, np.uint8), buffer) == isinstance(data, memoryview)


def test_responses_that_are_kept_for_a_commit_hold_what_was_sent(tmp_path):
    runner = runner_of(write_model(tmp_path, "m", XY + DECOUPLED, REUSES_ITS_ARRAY))
    (responses,), _ = runner.run_whole([request_in(bytes(LARGE_BYTES))])
    assert [response.outputs["y"].to_array().mean() for response in responses] == [1, 2]
