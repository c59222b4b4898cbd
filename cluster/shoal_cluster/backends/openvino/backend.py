"""Runs a model with OpenVINO on the CPU."""

import sys
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from shoal_cluster.backends.base import ArrayBackend, ModelContext, NoGpu, OwnState
from shoal_cluster.backends.completion import TensorMetadata, complete_config, config_mismatches, keeps_rows_in_trial
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.tensors import DTYPES, Array
from shoal_protos.model_config_pb2 import ModelConfig

sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # Importing it reports usage to its makers.

import openvino  # noqa: E402

_DATATYPES = {"boolean": "BOOL", "string": "BYTES", "bf16": "BF16"}
_DATATYPES |= {f"f{bits}": f"FP{bits}" for bits in (16, 32, 64)}
_DATATYPES |= {
    f"{short}{bits}": f"{long}{bits}" for short, long in (("i", "INT"), ("u", "UINT")) for bits in (8, 16, 32, 64)
}
_PADDING_HINT = "if it needs whole batches, set the parameter ENABLE_BATCH_PADDING to YES"


class OpenVinoBackend(ArrayBackend):
    """The backend for OpenVINO's own format, and for any other that it reads."""

    def __init__(self, config: ModelConfig, context: ModelContext) -> None:
        super().__init__(config, context)
        if context.kind == "GPU":
            raise NoGpu("backend 'openvino' runs only on the CPU; remove the instance_group")
        self._core = openvino.Core()
        try:
            if extension := context.parameters.get("CPU_EXTENSION_PATH", "").strip():
                self._core.add_extension(extension)
            self._model = self._core.read_model(context.directory / config.default_model_filename)
        except RuntimeError as error:
            raise ConfigError(f"{config.default_model_filename} cannot be read: {_last_line(error)}") from None
        for kind, ports in (("input", self._model.inputs), ("output", self._model.outputs)):
            for index, port in enumerate(ports):
                if not port.get_names():
                    port.get_tensor().set_names({f"{kind}__{index}"})
        self._padded_rows = 0

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:
        inputs, outputs = self._tensors(config)

        def run(arrays: dict[str, Array]) -> Iterable[Array]:
            self._compile()
            return self.compute(arrays, list(outputs)).values()

        complete_config(config, inputs, outputs, default_max_batch_size, partial(keeps_rows_in_trial, inputs, run))

    def load(self, spec: ModelSpec) -> None:
        super().load(spec)
        try:
            self._fit_to(spec)
            inputs, outputs = self._tensors(spec.config)
            if self._padded_rows:
                inputs, outputs = (_with_free_rows(tensors, self._padded_rows) for tensors in (inputs, outputs))
            if mismatches := config_mismatches(spec, "the model file", inputs, outputs):
                raise ConfigError("; ".join(mismatches))
            if spec.max_batch_size > 1 and any(
                outputs[name].shape[:1] > (0,) for name in spec.outputs if name not in spec.scattered
            ):
                raise ConfigError(f"the model's outputs have a fixed number of rows; {_PADDING_HINT}")
            self._compile()
        except RuntimeError as error:
            remedy = "set max_batch_size to the rows that it was exported for" if self._padded_rows else _PADDING_HINT
            hint = f"; {remedy}" * (spec.max_batch_size > 1)
            raise ConfigError(f"OpenVINO cannot compile the model for its config: {_last_line(error)}{hint}") from None
        self.own_state = OwnState.CERTAIN if self._request.query_state() else OwnState.NONE

    def compute(self, inputs: dict[str, Array], outputs: list[str]) -> Mapping[str, Array]:
        rows = len(next(iter(inputs.values()))) if self._padded_rows else 0
        if rows < self._padded_rows:  # A copy of a real row is an input that the model can take, as zeros may not be.
            inputs = {name: array[np.minimum(range(self._padded_rows), rows - 1)] for name, array in inputs.items()}
        self._request.infer({name: _to_tensor(array) for name, array in inputs.items()}, share_outputs=True)
        results = {name: _to_array(self._request.get_tensor(name)) for name in outputs}
        return {name: array[:rows] for name, array in results.items()} if rows else results

    def _fit_to(self, spec: ModelSpec) -> None:
        """Models are often exported for one batch size, which Triton frees too unless it is asked to pad."""
        inputs = self._tensors(spec.config)[0]
        batches = spec.max_batch_size and not spec.ragged
        if self._is_set("RESHAPE_IO_LAYERS"):
            shapes = {name: list(tensor.model_shape) for name, tensor in spec.inputs.items() if name in inputs}
        else:
            shapes = {name: [-1, *tensor.shape[1:]] for name, tensor in inputs.items() if batches and tensor.shape}
        if batches and (self._is_set("ENABLE_BATCH_PADDING") or self._is_set("SKIP_OV_DYNAMIC_BATCHSIZE")):
            self._padded_rows = max(
                [spec.max_batch_size, *(tensor.shape[0] for tensor in inputs.values() if tensor.shape)]
            )
            shapes = {name: [self._padded_rows, *shape[1:]] for name, shape in shapes.items()}
        if shapes:
            self._model.reshape(shapes)

    def _compile(self) -> None:
        given = {name: value.strip() for name, value in self.context.parameters.items()}
        # OpenVINO would otherwise drop to 16 bits on processors that have them.
        precision = given.get("INFERENCE_PRECISION_HINT", "bf16" if self._is_set("HINT_BF16") else "f32")
        threads = self.context.whole_number("INFERENCE_NUM_THREADS") or self.context.threads
        properties = {"INFERENCE_NUM_THREADS": str(threads), "INFERENCE_PRECISION_HINT": precision.lower()}
        properties |= {name: given[name].upper() for name in ("PERFORMANCE_HINT", "NUM_STREAMS") if name in given}
        self._request = self._core.compile_model(self._model, "CPU", properties).create_infer_request()

    def _is_set(self, parameter: str) -> bool:
        return self.context.parameters.get(parameter, "").strip().upper() == "YES"

    def _tensors(self, config: ModelConfig) -> tuple[dict[str, TensorMetadata], dict[str, TensorMetadata]]:
        """A tensor may have several names, of which the config's is used."""
        listed = {tensor.name for tensor in config.input} | {tensor.name for tensor in config.output}

        def describe(ports: list[Any]) -> dict[str, TensorMetadata]:
            return {
                min(listed & port.get_names(), default=port.get_any_name()): TensorMetadata(
                    _DATATYPES.get(_type_of(port), _type_of(port)), _shape_of(port)
                )
                for port in ports
            }

        return describe(self._model.inputs), describe(self._model.outputs)


def _type_of(port: Any) -> str:
    return str(port.get_element_type().get_type_name())


def _shape_of(port: Any) -> tuple[int, ...]:
    """A tensor of unknown rank has an empty shape, which fits any config."""
    shape = port.get_partial_shape()
    return tuple(size.get_length() if size.is_static else -1 for size in shape) if shape.rank.is_static else ()


def _with_free_rows(tensors: dict[str, TensorMetadata], rows: int) -> dict[str, TensorMetadata]:
    return {
        name: TensorMetadata(t.datatype, (-1, *t.shape[1:])) if t.shape[:1] == (rows,) else t
        for name, t in tensors.items()
    }


def _to_tensor(array: Array) -> Any:
    if array.dtype == DTYPES["BF16"]:  # NumPy has no such type, so OpenVINO exchanges its bits as FP16.
        return openvino.Tensor(array.view(np.float16), list(array.shape), openvino.Type.bf16)
    if array.dtype == DTYPES["BYTES"]:
        return openvino.Tensor(array.astype(np.bytes_))
    return openvino.Tensor(array, shared_memory=array.size > 0)


def _to_array(tensor: Any) -> Array:
    """Copies the data, which the next batch overwrites."""
    array: Array = np.array(tensor.bytes_data if _type_of(tensor) == "string" else tensor.data)
    return array.view(DTYPES["BF16"]) if _type_of(tensor) == "bf16" else array


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1]
