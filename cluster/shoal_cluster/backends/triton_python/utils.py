"""The module that a model gets from `import triton_python_backend_utils`. The names are Triton's."""

import enum
import json
import logging
from typing import Any

import numpy as np

from shoal_cluster.backends.triton_python import calls
from shoal_cluster.backends.triton_python.calls import CorrelationId, InferenceRequest, InferenceTrace, ResponseIterator
from shoal_cluster.backends.triton_python.messages import (
    InferenceResponse,
    Tensor,
    Text,
    TritonError,
    TritonModelException,
    as_str,
)
from shoal_cluster.backends.triton_python.metrics import Metric, MetricFamily, MetricKind
from shoal_cluster.backends.triton_python.sender import InferenceResponseSender
from shoal_cluster.config.spec import config_type, wire_type
from shoal_cluster.core import tensors
from shoal_cluster.core.errors import ShoalError
from shoal_cluster.core.tensors import DTYPES, Array
from shoal_protos.model_config_pb2 import DataType

__all__ = [
    "CorrelationId",
    "InferenceRequest",
    "InferenceResponse",
    "InferenceResponseSender",
    "InferenceTrace",
    "Metric",
    "MetricFamily",
    "MetricKind",
    "ResponseIterator",
    "Tensor",
    "TritonError",
    "TritonModelException",
]

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2
MemoryType = enum.IntEnum("MemoryType", {"TRITONSERVER_MEMORY_CPU": 0, "TRITONSERVER_MEMORY_GPU": 1})
TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU = MemoryType
COUNTER, GAUGE, HISTOGRAM = MetricKind
TRITON_STRING_TO_NUMPY = {DataType.Name(config_type(name)): dtype.type for name, dtype in DTYPES.items()}

model_directory = ""
loading = ""
"""The name of this instance's model, until it has loaded."""
_log = logging.getLogger("shoal_cluster.model")


def get_model_dir() -> str:
    return model_directory


def load_model(model_name: Text, config: Text = "", files: dict[str, bytes] | None = None) -> None:
    if files and not config:
        raise TritonModelException("files need a config too")
    if files:
        paths = {path.removeprefix("file:"): bytes(data) for path, data in files.items()}
        _manage("load_upload", model_name, as_str(config), paths)
    else:
        _manage("load", model_name, as_str(config) or None)


def unload_model(model_name: Text, unload_dependents: bool = False) -> None:
    _manage("unload", model_name, bool(unload_dependents))


def is_model_ready(model_name: Text, model_version: Text | int = "") -> bool:
    version = as_str(model_version) if isinstance(model_version, str | bytes) else str(model_version)
    return calls.require_caller().is_ready(as_str(model_name), "" if version == "-1" else version)


def _manage(method: str, model: Text, *arguments: object) -> None:
    if as_str(model) == loading:
        raise TritonModelException("a model cannot load or unload itself while it is loading")
    try:
        calls.require_caller().manage(method, as_str(model), *arguments)
    except ShoalError as error:
        raise TritonModelException(str(error)) from None


def __getattr__(name: str) -> Any:
    if name in ("shared_memory", "SharedMemory"):
        raise AttributeError(f"{name} describes the pool between Triton and its stub, and Shoal has no such pool")
    raise AttributeError(f"module 'triton_python_backend_utils' has no attribute {name!r}")


def get_input_tensor_by_name(inference_request: InferenceRequest, name: Text) -> Tensor | None:
    return inference_request.tensors.get(name if type(name) is str else as_str(name))


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_response.output_tensors() if tensor.name() == name), None)


def get_input_config_by_name(model_config: dict[str, Any], name: str) -> dict[str, Any] | None:
    return next((entry for entry in model_config.get("input", ()) if entry["name"] == name), None)


def get_output_config_by_name(model_config: dict[str, Any], name: str) -> dict[str, Any] | None:
    return next((entry for entry in model_config.get("output", ()) if entry["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: dict[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return DTYPES[wire_type(data_type)].type


def numpy_to_triton_type(data_type: Any) -> int:
    return config_type(tensors.datatype_of(np.dtype(data_type)))


def serialize_byte_tensor(input_tensor: Array) -> Any:
    return bytes(tensors.Tensor.from_array(input_tensor).data)


def deserialize_bytes_tensor(encoded_tensor: Any) -> Array:
    return np.array(list(tensors.unpack_strings(bytes(encoded_tensor))), np.object_)


class PreferredMemory:
    """A preference for where a called model's outputs go. It has no effect: they always arrive in host memory."""

    def __init__(self, preferred_memory_type: int = TRITONSERVER_MEMORY_CPU, preferred_device_id: int = 0) -> None:
        self.preferred_memory_type, self.preferred_device_id = preferred_memory_type, preferred_device_id


class Logger:
    """The functions with which a model writes to the server's log."""

    class LogLevel(enum.IntEnum):
        """Triton's log levels, with the values of Python's."""

        VERBOSE = logging.DEBUG
        INFO = logging.INFO
        WARNING = logging.WARNING
        ERROR = logging.ERROR

    VERBOSE, INFO, WARNING, ERROR = LogLevel

    @staticmethod
    def log(message: str, level: int = logging.INFO) -> None:
        _log.log(level, "%s", message)

    @staticmethod
    def log_verbose(message: str) -> None:
        _log.debug("%s", message)

    @staticmethod
    def log_info(message: str) -> None:
        _log.info("%s", message)

    @staticmethod
    def log_warn(message: str) -> None:
        _log.warning("%s", message)

    @staticmethod
    def log_error(message: str) -> None:
        _log.error("%s", message)


class ModelConfig:
    """The config that `auto_complete_config` receives, which it may add to but not contradict."""

    def __init__(self, model_config_json: str) -> None:
        self._config: dict[str, Any] = json.loads(model_config_json)

    def __str__(self) -> str:
        return json.dumps(self._config)

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (written := self._config["max_batch_size"]) > max_batch_size:
            raise ValueError(f"the config has max_batch_size {written}, above the model's {max_batch_size}")
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for scheduler in ("sequence_batching", "ensemble_scheduling"):
            if scheduler in self._config:
                raise ValueError(f"the config has {scheduler}, so it cannot have dynamic_batching")
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, Any]) -> None:
        if transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError(f"a transaction policy takes only decoupled, not {list(transaction_policy_dict)}")
        if self._config.setdefault("model_transaction_policy", transaction_policy_dict) != transaction_policy_dict:
            raise ValueError("the config has another model_transaction_policy")

    def add_input(self, input: dict[str, Any]) -> None:
        self._add("input", input, {"optional", "allow_ragged_batch", "format", "reshape"})

    def add_output(self, output: dict[str, Any]) -> None:
        self._add("output", output, {"reshape"})

    def _add(self, kind: str, tensor: dict[str, Any], allowed: set[str]) -> None:
        if tensor.keys() - allowed != {"name", "data_type", "dims"}:
            raise ValueError(f"an {kind} takes name, data_type and dims, not {list(tensor)}")
        written = next((entry for entry in self._config[kind] if entry["name"] == tensor["name"]), None)
        if written is None:
            self._config[kind].append(tensor)
            return
        for key, value in tensor.items():
            if written.get(key) not in (value, None, False, [], "TYPE_INVALID", "FORMAT_NONE"):
                raise ValueError(f"{kind} {tensor['name']!r} has {key} {written[key]} in the config, not {value}")
        written.update(tensor)
