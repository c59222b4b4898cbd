"""MiniLM behind the Python backend, which is the only one that the Triton on PyPI has."""

import os

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    """Returns the mean token embedding of each sentence, running the whole batch at once."""

    def initialize(self, args):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 2
        path = os.path.join(args["model_repository"], args["model_version"], "minilm.onnx")
        self.session = onnxruntime.InferenceSession(path, options)

    def execute(self, requests):
        pieces = [pb_utils.get_input_tensor_by_name(request, "input_ids").as_numpy() for request in requests]
        ids = np.concatenate(pieces)
        mask = np.sign(ids)  # Token 0 is padding.
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        weights = (mask / mask.sum(axis=1, keepdims=True)).astype(np.float32)
        embeddings = np.einsum("rt,rtd->rd", weights, self.session.run(None, feeds)[0])
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor("embedding", rows)])
            for rows in np.split(embeddings, np.cumsum([len(piece) for piece in pieces[:-1]], dtype=int))
        ]
