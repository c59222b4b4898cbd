import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    """Appends a digit. It also appends a 7, but answers with an error. It raises at an 8, and appends nothing."""

    def initialize(self, args):
        self.numbers = {}

    def execute(self, requests):
        return [self.answer(request.correlation_id(), request.inputs()[0].as_numpy().item()) for request in requests]

    def answer(self, sequence_id, x):
        if x == 8:
            raise ValueError("not an 8")
        number = self.numbers[sequence_id] = 10 * self.numbers.get(sequence_id, 0) + x
        if x == 7:
            return pb.InferenceResponse(error=pb.TritonError("not a 7"))
        outputs = {
            "y": np.float32([[number]]),
            "floats": np.float32([number / np.arange(1, 101)]),
            "halves": np.float16([number % 100 / np.arange(1, 201)]),
            "integers": np.int32([number + np.arange(100)]),
            "id": np.array([[str(sequence_id).encode()]], np.object_),
        }
        return pb.InferenceResponse([pb.Tensor(name, array) for name, array in outputs.items()])
