import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    """Returns the mean of each image."""

    def execute(self, requests):
        responses = []
        for request in requests:
            images = pb_utils.get_input_tensor_by_name(request, "IMAGE").as_numpy()
            means = images.reshape(len(images), -1).mean(axis=1, keepdims=True)
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("MEAN", means)]))
        return responses
