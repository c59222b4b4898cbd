import pytest

from shoal_cluster.config.defaults import fill_identity
from shoal_protos.model_config_pb2 import ModelConfig

SEARCH_ORDER = [
    ("model.savedmodel", "tensorflow", "tensorflow_savedmodel"),
    ("saved_model.pb", "tensorflow", "tensorflow_savedmodel"),
    ("saved_model.pbtxt", "tensorflow", "tensorflow_savedmodel"),
    ("model.graphdef", "tensorflow", "tensorflow_graphdef"),
    ("model.plan", "tensorrt", "tensorrt_plan"),
    ("model.onnx", "onnxruntime", "onnxruntime_onnx"),
    ("model.xml", "openvino", ""),
    ("model.pt", "pytorch", "pytorch_libtorch"),
    ("model.pt2", "pytorch", "torch_aoti"),
    ("model.py", "python", ""),
]


@pytest.mark.parametrize("first", range(len(SEARCH_ORDER)))
def test_the_first_file_in_tritons_order_implies_the_backend(first):
    fill_identity(config := ModelConfig(), "m", {filename for filename, _, _ in SEARCH_ORDER[first:]})
    assert (config.default_model_filename, config.backend, config.platform) == SEARCH_ORDER[first]
