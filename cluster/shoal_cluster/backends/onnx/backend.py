"""Runs ONNX models with ONNX Runtime."""

import ctypes
import importlib.util
import logging
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime

from shoal_cluster.backends.base import ArrayBackend, ModelContext, NoGpu, OwnState
from shoal_cluster.backends.completion import TensorMetadata, complete_config, config_mismatches, keeps_rows_in_trial
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.request import Request
from shoal_cluster.core.tensors import DTYPES, Array, Shape
from shoal_protos.model_config_pb2 import ModelConfig

if TYPE_CHECKING:
    from shoal_cluster.backends.onnx.gpu import BoundSession

_log = logging.getLogger(__name__)
_DATATYPES = {"float": "FP32", "double": "FP64", "float16": "FP16", "bfloat16": "BF16", "string": "BYTES"}
_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
_ONNX_BFLOAT16 = 16
_CUDA = "CUDAExecutionProvider"
_FATAL_CUDA_ERROR = re.compile(r"CUDA failure (214|7\d\d|999)\b")  # After these, the process must be restarted.


class OnnxBackend(ArrayBackend):
    """The backend that runs an ONNX file in one ONNX Runtime session."""

    own_state = OwnState.NONE

    def __init__(self, config: ModelConfig, context: ModelContext) -> None:
        super().__init__(config, context)
        path = context.directory / config.default_model_filename
        if path.is_dir():  # The model keeps its weights in separate files.
            path /= "model.onnx"
        self._path, self._options = path, _options(config, context)
        self._graphs = context.kind == "GPU" and config.optimization.cuda.graphs
        try:
            self._session = self._open()
        except NoGpu:
            raise
        except ConfigError as error:  # It refuses graphs for a model with control flow, or with nodes on the CPU.
            if not self._graphs:
                raise
            self._reopen_without_graphs(str(error.__cause__))
        self._cuda_failed = False
        self.has_readiness_check = _CUDA in self._session.get_providers()
        self._inputs = {node.name: node for node in self._session.get_inputs()}
        self._defaults = {node.name: node for node in self._session.get_overridable_initializers()}
        self._outputs = {node.name: node for node in self._session.get_outputs()}
        self._has_bfloat16 = any("bfloat16" in node.type for node in (self._inputs | self._outputs).values())
        self._scalars: set[str] = set()

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:
        inputs, outputs = _describe(self._inputs), _describe(self._outputs)

        def keeps_rows() -> bool:
            first, *others = (node.shape[0] for node in (self._inputs | self._outputs).values())
            has_one_symbol = bool(first) and all(size == first for size in others)
            if self._graphs:  # A trial would be captured.
                return True
            return keeps_rows_in_trial(
                inputs, lambda arrays: self._run_from_host(arrays, list(outputs)).values(), if_unknown=has_one_symbol
            )

        complete_config(config, inputs, outputs, default_max_batch_size, keeps_rows)

    def load(self, spec: ModelSpec) -> None:
        super().load(spec)
        inputs, outputs, defaults = map(_describe, (self._inputs, self._outputs, self._defaults))
        if mismatches := config_mismatches(spec, "the ONNX file", inputs, outputs, defaults):
            raise ConfigError("; ".join(mismatches))
        # A config cannot describe a scalar, so it has dims: [1] for one.
        self._scalars = {
            name
            for name, node in (self._inputs | self._outputs).items()
            if not node.shape and (known := (spec.inputs | spec.outputs).get(name)) and known.model_shape == (1,)
        }
        self._bound = self._bind_to_gpu()
        self.stages_ahead = self._bound is not None

    def stage(self, requests: Sequence[Request]) -> dict[str, Any]:
        return self._bound.gpu.upload(self.spec, requests) if self._bound else super().stage(requests)

    def is_healthy(self) -> bool:
        return not self._cuda_failed and (not self._bound or self._bound.gpu.is_healthy())

    def compute(self, inputs: dict[str, Array], outputs: list[str]) -> Mapping[str, Array]:
        try:
            return self._bound.run(inputs, outputs) if self._bound else self._run_from_host(inputs, outputs)
        except Exception as error:
            self._cuda_failed |= bool(_FATAL_CUDA_ERROR.search(str(error)))
            raise

    def _open(self) -> Any:
        providers = _providers(self.context, graphs=self._graphs)
        try:
            session = onnxruntime.InferenceSession(self._path, self._options, providers)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            raise ConfigError(f"ONNX Runtime cannot open {self._path}; copy or export it again: {error}") from error
        if len(providers) > 1 and _CUDA not in session.get_providers():  # It silently falls back to the CPU.
            raise NoGpu("ONNX Runtime cannot start CUDA; install the CUDA and cuDNN that it needs")
        return session

    def _reopen_without_graphs(self, reason: str) -> None:
        self._graphs = False
        self._session = self._open()
        _log.warning("model %r runs without CUDA graphs: %s", self.context.name, reason)

    def _run_from_host(self, inputs: dict[str, Array], outputs: list[str]) -> Mapping[str, Array]:
        for name, array in inputs.items():
            if array.dtype == np.object_:
                array = np.array([item.decode() for item in array.flat], np.object_).reshape(array.shape)
            inputs[name] = array.reshape(()) if name in self._scalars else array
        run = self._run_with_bfloat16 if self._has_bfloat16 else self._session.run
        results = zip(outputs, run(outputs, inputs), strict=True)
        return {name: array.reshape(-1) if name in self._scalars else array for name, array in results}

    def _bind_to_gpu(self) -> "BoundSession | None":
        """Returns a session on PyTorch's GPU memory, or None if ONNX Runtime must copy each batch itself."""
        if _CUDA not in self._session.get_providers():
            return None
        has_strings = any("string" in node.type for node in (self._inputs | self._outputs).values())
        if importlib.util.find_spec("torch") and not (has_strings or self._has_bfloat16 or self._scalars):
            import torch

            from shoal_cluster.backends.device import Gpu
            from shoal_cluster.backends.onnx.gpu import BoundSession

            if torch.cuda.is_available():
                return BoundSession(self._session, self.spec, Gpu(self.context), graphs=self._graphs)
        if self._graphs:
            self._reopen_without_graphs("they need PyTorch's CUDA build, and no string, BF16 or scalar tensor")
        return None

    def _run_with_bfloat16(self, outputs: list[str], inputs: dict[str, Array]) -> Sequence[Array]:
        """Runs through OrtValues, because ONNX Runtime's plain call supports only numpy's own types."""
        values = {name: _to_value(array) for name, array in inputs.items()}
        return list(map(_from_value, self._session.run_with_ort_values(outputs, values)))


def _to_value(array: Array) -> Any:
    if array.dtype == DTYPES["BF16"]:
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def _from_value(value: Any) -> Any:
    if value.element_type() != _ONNX_BFLOAT16:
        return value.numpy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, DTYPES["BF16"]).reshape(value.shape())


def _options(config: ModelConfig, context: ModelContext) -> Any:
    number = context.whole_number
    options = onnxruntime.SessionOptions()
    # Left at 0, ONNX Runtime would pin its threads to cores of its own choice, whatever the host policy.
    options.intra_op_num_threads = number("intra_op_thread_count") or context.threads
    options.inter_op_num_threads = number("inter_op_thread_count") or context.threads
    if number("execution_mode"):
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    if level := _LEVELS.get(config.optimization.graph.level):
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    # Threads that spin between batches take the cores that the router needs to prepare the next batch.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if sum(group.count for group in config.instance_group) > 1:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _providers(context: ModelContext, *, graphs: bool) -> list[Any]:
    if context.kind != "GPU":
        return ["CPUExecutionProvider"]
    if _CUDA not in onnxruntime.get_available_providers():
        raise NoGpu("this ONNX Runtime has no CUDA; install onnxruntime-gpu in place of onnxruntime")
    onnxruntime.preload_dlls()  # Otherwise it does not find the CUDA libraries that pip installs.
    return [(_CUDA, {"device_id": context.device_id, "enable_cuda_graph": int(graphs)}), "CPUExecutionProvider"]


def _shape(node: Any) -> Shape:
    return tuple(size if isinstance(size, int) and size > 0 else -1 for size in node.shape)


def _datatype(node: Any) -> str:
    element = node.type.removeprefix("tensor(").removesuffix(")")
    datatype: str = _DATATYPES.get(element, element.upper())
    return datatype if datatype in DTYPES else node.type


def _describe(nodes: Mapping[str, Any]) -> dict[str, TensorMetadata]:
    return {name: TensorMetadata(_datatype(node), _shape(node)) for name, node in nodes.items()}
