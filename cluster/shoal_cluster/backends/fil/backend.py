"""Runs a forest on the CPU with Treelite, which is also what reads these files in Triton."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import treelite

from shoal_cluster.backends.base import ArrayBackend, ModelContext, NoGpu, OwnState
from shoal_cluster.backends.completion import TensorMetadata, complete_config
from shoal_cluster.backends.fil import FILES
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.tensors import DTYPES, Array
from shoal_protos.model_config_pb2 import ModelConfig

_DEFAULT_THRESHOLD = "0.5"


class ForestBackend(ArrayBackend):
    """Gives a regression's values, or a classifier's class or its probabilities."""

    own_state = OwnState.NONE

    def __init__(self, config: ModelConfig, context: ModelContext) -> None:
        super().__init__(config, context)
        if context.kind == "GPU":
            raise NoGpu("backend 'fil' runs only on the CPU; remove the instance_group")
        self._model = _open(context.directory / config.default_model_filename, context)
        self._is_classifier = _switch(context, "is_classifier") or _switch(context, "output_class")
        self._wants_probabilities = _switch(context, "predict_proba")
        self._threads = context.whole_number("cpu_nthread") or context.threads
        try:
            self._threshold = float(context.parameters.get("threshold", _DEFAULT_THRESHOLD))
        except ValueError:
            raise ConfigError("parameter 'threshold' must be a number, such as 0.5") from None
        self._width = self._predict(np.zeros((1, self._model.num_feature), np.float32)).shape[1]

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:
        inputs = {"input__0": TensorMetadata("FP32", (-1, self._model.num_feature))}
        complete_config(
            config, inputs, {"output__0": TensorMetadata("FP32", (-1, self._width))}, default_max_batch_size
        )

    def load(self, spec: ModelSpec) -> None:
        super().load(spec)
        if len(spec.inputs) != 1 or len(spec.outputs) != 1:
            raise ConfigError("a forest has one input and one output; Shapley values are not supported")
        (features,), (self._output,) = spec.inputs.values(), spec.outputs.values()
        if features.model_shape[-1] not in (-1, self._model.num_feature):
            raise ConfigError(f"the forest has {self._model.num_feature} features; change the input's dims")
        if self._output.model_shape[1:] not in ((), (-1,), (self._width,)):
            raise ConfigError(f"the forest gives {self._width} for each row; change the output's dims or predict_proba")

    def compute(self, inputs: dict[str, Array], outputs: list[str]) -> Mapping[str, Array]:
        (features,) = inputs.values()
        values = self._predict(np.atleast_2d(features)).astype(DTYPES[self._output.datatype])
        return {outputs[0]: values.ravel() if len(self._output.model_shape) == 1 else values}

    def _predict(self, features: Array) -> Array:
        features = features.astype(self._model.input_type, copy=False)
        scores: Array = treelite.gtil.predict(self._model, features, nthread=self._threads).reshape(len(features), -1)
        is_binary = scores.shape[1] == 1
        if self._wants_probabilities:
            return np.hstack([1 - scores, scores]) if is_binary else scores
        if not self._is_classifier:
            return scores
        return scores > self._threshold if is_binary else scores.argmax(axis=1, keepdims=True)


def _switch(context: ModelContext, parameter: str) -> bool:
    if (text := context.parameters.get(parameter, "false").strip().lower()) not in ("true", "false"):
        raise ConfigError(f"parameter {parameter!r} is {text!r}; write true or false")
    return text == "true"


def _open(path: Path, context: ModelContext) -> Any:
    by_name = next((kind for kind, name in FILES.items() if name == path.name), "")
    if (kind := context.parameters.get("model_type", by_name).strip()) not in FILES:
        raise ConfigError(f"parameter 'model_type' is {kind!r}; use one of {', '.join(FILES)}")
    try:
        if kind == "lightgbm":
            return treelite.frontend.load_lightgbm_model(path)
        if kind == "treelite_checkpoint":
            return treelite.Model.deserialize(path)
        if kind == "xgboost":
            return treelite.frontend.load_xgboost_model_legacy_binary(path)
        lenient = _switch(context, "xgboost_allow_unknown_field")
        choice = "json" if kind == "xgboost_json" else "ubjson"
        return treelite.frontend.load_xgboost_model(path, format_choice=choice, allow_unknown_field=lenient)
    except treelite.TreeliteError as error:
        raise ConfigError(f"{path.name} cannot be read as {kind}: {str(error).splitlines()[0]}") from None
