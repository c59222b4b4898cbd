import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    """Returns each sequence's running sum, which the server keeps as implicit state."""

    def execute(self, requests):
        responses = []
        for request in requests:
            x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
            old = pb_utils.get_input_tensor_by_name(request, "old").as_numpy()
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("y", old + x)]))
        return responses
