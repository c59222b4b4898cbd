import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    """Returns each sequence's running sum, which it keeps in its own memory."""

    def initialize(self, args):
        self.sums = {}

    def execute(self, requests):
        responses = []
        for request in requests:
            x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
            total = x + self.sums.pop(request.correlation_id(), 0)
            if not request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
                self.sums[request.correlation_id()] = total
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("y", total)]))
        return responses
