"""Runs a model with OpenVINO on the CPU."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from shoal_cluster.backends.base import ArrayBackend, ModelContext, NoGpu, OwnState
from shoal_cluster.backends.completion import TensorMetadata, complete_config, config_mismatches
from shoal_cluster.backends.openvino import PROPERTIES
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.tensors import Array, datatype_of
from shoal_protos.model_config_pb2 import ModelConfig

sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # Importing it reports usage to its makers.

import openvino  # noqa: E402


class OpenVinoBackend(ArrayBackend):
    """The backend for OpenVINO's own format, and for any other that it reads."""

    def __init__(self, config: ModelConfig, context: ModelContext) -> None:
        super().__init__(config, context)
        if context.kind == "GPU":
            raise NoGpu("backend 'openvino' runs only on the CPU; remove the instance_group")
        self._core = openvino.Core()
        try:
            self._model = self._core.read_model(context.directory / config.default_model_filename)
        except RuntimeError as error:
            raise ConfigError(f"{config.default_model_filename} cannot be read: {_last_line(error)}") from None
        for index, port in enumerate(self._model.outputs):
            if not port.get_names():
                port.get_tensor().set_names({f"output__{index}"})

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:
        complete_config(config, *self._tensors(config), default_max_batch_size)

    def load(self, spec: ModelSpec) -> None:
        super().load(spec)
        parameters = self.context.parameters
        # OpenVINO would otherwise drop to 16 bits on processors that have them.
        properties = {"INFERENCE_NUM_THREADS": str(self.context.threads), "INFERENCE_PRECISION_HINT": "f32"}
        properties |= {name: parameters[name] for name in PROPERTIES if name in parameters}
        inputs = self._tensors(spec.config)[0]
        free = {name: tensor.model_shape for name, tensor in spec.inputs.items() if name in inputs}
        try:
            # Models are often exported for one batch size, which Triton frees in the same way.
            if parameters.get("RESHAPE_IO_LAYERS", "").upper() == "YES":
                self._model.reshape({name: list(shape) for name, shape in free.items()})
            elif spec.max_batch_size and not spec.ragged:
                self._model.reshape({name: [-1, *inputs[name].shape[1:]] for name in free})
            if mismatches := config_mismatches(spec, "the model file", *self._tensors(spec.config)):
                raise ConfigError("; ".join(mismatches))
            self._request = self._core.compile_model(self._model, "CPU", properties).create_infer_request()
        except RuntimeError as error:
            raise ConfigError(f"OpenVINO cannot compile the model for its config: {_last_line(error)}") from None
        self.own_state = OwnState.CERTAIN if self._request.query_state() else OwnState.NONE

    def compute(self, inputs: dict[str, Array], outputs: list[str]) -> Mapping[str, Array]:
        results = self._request.infer(inputs, share_inputs=True)
        return {name: results[name] for name in outputs}

    def _tensors(self, config: ModelConfig) -> tuple[dict[str, TensorMetadata], dict[str, TensorMetadata]]:
        """A tensor may have several names, of which the config's is used."""
        listed = {tensor.name for tensor in config.input} | {tensor.name for tensor in config.output}

        def describe(ports: list[Any]) -> dict[str, TensorMetadata]:
            return {
                min(listed & port.get_names(), default=port.get_any_name()): TensorMetadata(
                    datatype_of(np.dtype(port.get_element_type().to_dtype())),
                    tuple(size.get_length() if size.is_static else -1 for size in port.get_partial_shape()),
                )
                for port in ports
            }

        return describe(self._model.inputs), describe(self._model.outputs)


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1]
