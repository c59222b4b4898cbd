"""The public names of Triton's `triton_python_backend_utils`."""

import functools

import ml_dtypes
import numpy as np
import pytest
import torch

from shoal_cluster.backends.triton_python import utils

NAMES = {
    "": """CorrelationId InferenceRequest InferenceResponse InferenceResponseSender InferenceTrace Logger MemoryType
        Metric MetricFamily MetricKind ModelConfig PreferredMemory ResponseIterator Tensor TritonError
        TritonModelException TRITON_STRING_TO_NUMPY TRITONSERVER_MEMORY_CPU TRITONSERVER_MEMORY_GPU
        TRITONSERVER_REQUEST_FLAG_SEQUENCE_START TRITONSERVER_REQUEST_FLAG_SEQUENCE_END
        TRITONSERVER_RESPONSE_COMPLETE_FINAL TRITONSERVER_REQUEST_RELEASE_ALL TRITONSERVER_REQUEST_RELEASE_RESCHEDULE
        deserialize_bytes_tensor serialize_byte_tensor get_input_config_by_name get_output_config_by_name
        get_input_tensor_by_name get_output_tensor_by_name get_model_dir is_model_ready load_model unload_model
        numpy_to_triton_type triton_string_to_numpy triton_to_numpy_type using_decoupled_model_transaction_policy""",
    "InferenceRequest": """inputs request_id correlation_id flags set_flags timeout parameters trace exec async_exec
        requested_output_names get_response_sender is_cancelled set_release_flags""",
    "InferenceResponse": "output_tensors has_error error parameters",
    "InferenceResponseSender": "send is_cancelled",
    "InferenceTrace": "get_context",
    "ResponseIterator": "__iter__ __next__ cancel",
    "Tensor": "name as_numpy triton_dtype to_dlpack is_cpu shape from_dlpack __dlpack__ __dlpack_device__",
    "TritonError": """code message UNKNOWN INTERNAL NOT_FOUND INVALID_ARG UNAVAILABLE UNSUPPORTED ALREADY_EXISTS
        CANCELLED""",
    "Logger": "log log_info log_warn log_error log_verbose INFO WARNING ERROR VERBOSE",
    "Metric": "increment set observe value",
    "MetricFamily": "Metric COUNTER GAUGE HISTOGRAM",
    "ModelConfig": "as_dict add_input add_output set_max_batch_size set_dynamic_batching set_model_transaction_policy",
}


@pytest.mark.parametrize(("owner", "names"), NAMES.items())
def test_every_name_exists(owner, names):
    found = functools.reduce(getattr, owner.split(), utils)
    assert [name for name in names.split() if not hasattr(found, name)] == []


def test_the_pool_of_tritons_stub_is_refused_with_the_reason():
    with pytest.raises(AttributeError, match="no such pool"):
        _ = utils.shared_memory


def test_a_bf16_tensor_crosses_dlpack_both_ways():
    sent = torch.from_dlpack(utils.Tensor("x", np.array([1.5, -2], ml_dtypes.bfloat16)).to_dlpack())
    assert sent.dtype == torch.bfloat16 and sent.tolist() == [1.5, -2]
    back = utils.Tensor.from_dlpack("y", torch.utils.dlpack.to_dlpack(2 * sent))
    assert back.as_numpy().astype(np.float32).tolist() == [3, -4]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_tensor_crosses_dlpack_both_ways():
    tensor = utils.Tensor.from_dlpack("y", torch.arange(3, device="cuda"))
    assert torch.from_dlpack(tensor.to_dlpack()).tolist() == [0, 1, 2]


def test_a_metric_refuses_what_its_kind_cannot_do():
    family = utils.MetricFamily("refusing_total", "", utils.MetricFamily.COUNTER)
    counter = family.Metric({"a": "b"})
    counter.increment(2)
    for misuse in (lambda: counter.increment(-1), lambda: counter.set(1), lambda: counter.observe(1)):
        with pytest.raises(utils.TritonModelException):
            misuse()
    assert counter.value() == 2
