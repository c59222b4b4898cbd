import json
import os
import threading
from pathlib import Path

import triton_python_backend_utils as pb


def stall_at_nine(number):
    """Under the recording script, a number that ends in 9 is never answered."""
    if number % 10 == 9 and "STALLED" in os.environ:
        Path(os.environ["STALLED"], str(int(number))).touch()
        threading.Event().wait()


def call(model, x, **options):
    inputs = [pb.Tensor("x", x)]
    response = pb.InferenceRequest(model_name=model, inputs=inputs, requested_output_names=["y"], **options).exec()
    if response.has_error():
        raise pb.TritonModelException(response.error().message())
    return response.output_tensors()[0].as_numpy()


class TritonPythonModel:
    """Passes each request through `jitter` to a sequence of `implicit`."""

    def execute(self, requests):
        numbers = [self.forward(request) for request in requests]
        stall_at_nine(numbers[-1].item())
        return [pb.InferenceResponse([pb.Tensor("y", number), pb.Tensor("after", number)]) for number in numbers]

    def forward(self, request):
        x = pb.get_input_tensor_by_name(request, "x").as_numpy()
        asked = json.loads(request.parameters())
        sequence_id = request.correlation_id() or asked["sequence"]
        flags = request.flags() or asked.get("flags", 0)
        return call("implicit", x if asked.get("plain") else call("jitter", x), correlation_id=sequence_id, flags=flags)
