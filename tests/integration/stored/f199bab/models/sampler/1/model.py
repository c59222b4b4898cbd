import random

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    """Streams the last draw of the step before, and then two draws from its seed."""

    def initialize(self, args):
        self.last = {}

    def execute(self, requests):
        for request in requests:
            generator = random.Random(pb.get_input_tensor_by_name(request, "seed").as_numpy().item())
            draws = [self.last.get(request.correlation_id(), 0), generator.random(), generator.random()]
            self.last[request.correlation_id()] = draws[-1]
            sender = request.get_response_sender()
            for draw in draws:
                sender.send(pb.InferenceResponse([pb.Tensor("y", np.float32([[draw]]))]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
