"""Runs a `shoal.Model`."""

from collections.abc import Mapping

from shoal_cluster.backends.base import ArrayBackend, ModelContext, require_listed_outputs, require_returned_outputs
from shoal_cluster.backends.model import Model
from shoal_cluster.config.signatures import declare
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ModelError
from shoal_cluster.core.request import SequenceId
from shoal_cluster.core.tensors import Array
from shoal_protos.model_config_pb2 import ModelConfig


class ModelBackend(ArrayBackend):
    """The backend that runs a `shoal.Model`."""

    keeps_state = True

    def __init__(self, config: ModelConfig, context: ModelContext, model_class: type[Model]) -> None:
        super().__init__(config, context)
        self._model_class = model_class
        self.can_snapshot = model_class.snapshot is not Model.snapshot
        if self.can_snapshot != (model_class.restore is not Model.restore):
            raise ModelError(f"{model_class.__name__} has only one of snapshot and restore; write both")

    def load(self, spec: ModelSpec) -> None:
        require_listed_outputs(spec)
        super().load(spec)
        spec.signatures = declare(spec, self._model_class.signatures)
        self._model = self._model_class()
        self._model.load(self.context)

    def compute(self, inputs: dict[str, Array], outputs: list[str]) -> Mapping[str, Array]:
        return require_returned_outputs(self.spec, self._model.infer(inputs), outputs)

    def close(self) -> None:
        self._model.unload()

    def snapshot(self, sequence_id: SequenceId) -> bytes:
        return bytes(memoryview(self._model.snapshot(sequence_id)))

    def restore(self, sequence_id: SequenceId, snapshot: bytes) -> None:
        self._model.restore(sequence_id, snapshot)

    def sequence_ended(self, sequence_id: SequenceId, reason: str) -> None:
        self._model.sequence_ended(sequence_id, reason)
