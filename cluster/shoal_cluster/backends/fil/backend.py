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
from shoal_cluster.core.errors import ConfigError, InvalidRequest
from shoal_cluster.core.tensors import DTYPES, Array
from shoal_protos.model_config_pb2 import ModelConfig

_DEFAULT_THRESHOLD = "0.5"
_REGRESSION = 1


class ForestBackend(ArrayBackend):
    """Gives a regression's values, or a classifier's class or its probabilities."""

    own_state = OwnState.NONE

    def __init__(self, config: ModelConfig, context: ModelContext) -> None:
        super().__init__(config, context)
        if context.kind == "GPU":
            raise NoGpu("backend 'fil' runs only on the CPU; remove the instance_group")
        self._model = _open(context.directory / config.default_model_filename, context)
        self._is_classifier = context.switch("is_classifier") or context.switch("output_class")
        self._wants_probabilities = context.switch("predict_proba")
        self._threads = context.whole_number("cpu_nthread") or context.threads
        try:
            self._threshold = float(context.parameters.get("threshold", _DEFAULT_THRESHOLD))
        except ValueError:
            raise ConfigError("parameter 'threshold' must be a number, such as 0.5") from None
        _, targets, classes = self._scores(np.zeros((1, self._model.num_feature), np.float32)).shape
        if targets > 1 and (classes > 1 or self._is_classifier or self._wants_probabilities):
            raise ConfigError(f"the forest has {targets} targets, which only a regression may have; train one for each")
        # A binary classifier gives both probabilities, or only that of class 1.
        self._widths = [2, 1] if classes <= 2 else [classes]
        if self._model.get_header_accessor().get_field("task_type")[0] == _REGRESSION and not self._is_classifier:
            self._widths = [1, 2]
        if not self._wants_probabilities:
            self._widths = [1 if self._is_classifier else targets * classes]

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:
        inputs = {"input__0": TensorMetadata("FP32", (-1, self._model.num_feature))}
        complete_config(
            config, inputs, {"output__0": TensorMetadata("FP32", (-1, self._widths[0]))}, default_max_batch_size
        )

    def load(self, spec: ModelSpec) -> None:
        super().load(spec)
        if len(spec.inputs) != 1 or len(spec.outputs) != 1:
            raise ConfigError("a forest has one input and one output; Shapley values are not supported")
        (features,), (self._output,) = spec.inputs.values(), spec.outputs.values()
        if len(features.model_shape) > 2 or features.model_shape[-1] not in (-1, self._model.num_feature):
            raise ConfigError(f"the forest takes rows of {self._model.num_feature} features; change the input's dims")
        if "BYTES" in (features.datatype, self._output.datatype):
            raise ConfigError("a forest takes and gives numbers; change the data_type to TYPE_FP32")
        # Without a batch dimension, one size is that of a lone row.
        row = self._output.model_shape[len(features.model_shape) - 1 :] or (1,)
        self._width = self._widths[0] if row == (-1,) else row[0]
        if len(row) > 1 or self._width not in self._widths:
            raise ConfigError(
                f"the forest gives {self._widths[0]} for each row; change the output's dims or predict_proba"
            )

    def compute(self, inputs: dict[str, Array], outputs: list[str]) -> Mapping[str, Array]:
        (features,) = inputs.values()
        if features.shape[-1] != self._model.num_feature:
            raise InvalidRequest(
                f"the forest takes {self._model.num_feature} features, and a row has {features.shape[-1]}"
            )
        values = self._predict(np.atleast_2d(features)).astype(DTYPES[self._output.datatype])
        return {outputs[0]: values.ravel() if len(self._output.model_shape) == 1 else values}

    def _predict(self, features: Array) -> Array:
        scores = self._scores(features)
        scores = scores.reshape(len(scores), scores.shape[1] * scores.shape[2])
        is_binary, last = scores.shape[1] <= 2, scores[:, -1:]
        if self._wants_probabilities and scores.shape[1] != self._width:
            return last if self._width == 1 else np.hstack([1 - last, last])
        if self._wants_probabilities or not self._is_classifier:
            return scores
        return last > self._threshold if is_binary else scores.argmax(axis=1, keepdims=True)

    def _scores(self, features: Array) -> Array:
        """Its axes are the rows, the targets and the classes."""
        features = features.astype(self._model.input_type, copy=False)
        scores: Array = treelite.gtil.predict(self._model, features, nthread=self._threads)
        return scores


def _open(path: Path, context: ModelContext) -> Any:
    by_name = next((kind for kind, name in FILES.items() if name == path.name), "")
    if (kind := context.parameters.get("model_type", by_name).strip()) not in FILES:
        raise ConfigError(f"parameter 'model_type' is {kind!r}; use one of {', '.join(FILES)}")
    try:
        if kind == "lightgbm":
            if b"[zero_as_missing: 1]" in path.read_bytes():  # Treelite would send zeros down the wrong branches.
                raise ConfigError("zero_as_missing is not supported; train with NaN for missing values")
            return treelite.frontend.load_lightgbm_model(path)
        if kind == "treelite_checkpoint":
            return treelite.Model.deserialize(path)
        with path.open("rb") as file:
            is_legacy = file.read(1) != b"{"  # XGBoost now writes UBJSON under the older format's name too.
        if kind == "xgboost" and is_legacy:
            return treelite.frontend.load_xgboost_model_legacy_binary(path)
        lenient = context.switch("xgboost_allow_unknown_field")
        choice = {"xgboost_json": "json", "xgboost_ubj": "ubjson"}.get(kind, "inspect")
        return treelite.frontend.load_xgboost_model(path, format_choice=choice, allow_unknown_field=lenient)
    except (treelite.TreeliteError, ValueError) as error:
        raise ConfigError(f"{path.name} cannot be read as {kind}: {str(error).splitlines()[0]}") from None
