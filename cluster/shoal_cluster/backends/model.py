"""`shoal.Model`, and the backend that runs one."""

import abc
from collections.abc import Mapping
from typing import ClassVar

from shoal_cluster.backends.base import ArrayBackend, ModelContext
from shoal_cluster.config.signatures import Signature, declare
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ModelError
from shoal_cluster.core.request import SequenceId
from shoal_cluster.core.tensors import Array
from shoal_protos.model_config_pb2 import ModelConfig


class Model(abc.ABC):
    """A model that takes a whole batch as numpy arrays. Subclass it in `<version>/model.py`.

    The server makes it without arguments and calls it from one thread. A test can do the same, with no
    server: `MyModel().infer({"x": x})`.
    """

    signatures: ClassVar[Mapping[str, Signature]] = {}
    """By name, for TensorFlow Serving's Classify, Regress and MultiInference calls."""

    def load(self, context: ModelContext) -> None:  # noqa: B027
        """Called once, before the first batch. Raising fails the load."""

    @abc.abstractmethod
    def infer(self, inputs: dict[str, Array]) -> Mapping[str, Array]:
        """Returns every output of the config, with one row for each input row. Raising fails the batch.

        A batch may run again after a crash, so it must have no effect outside the model.
        """

    def unload(self) -> None:  # noqa: B027
        """Called once when the instance is stopped in good order."""

    def sequence_ended(self, sequence_id: int | str, reason: str) -> None:  # noqa: B027
        """Forget the sequence. Why: ended, closed, expired, restarted, cancelled, moved, lost or unloaded."""

    def snapshot(self, sequence_id: int | str) -> bytes:
        """What the model keeps about a sequence. With `restore`, this lets the sequence survive a crash."""
        raise NotImplementedError

    def restore(self, sequence_id: int | str, snapshot: bytes) -> None:
        """Replaces what the model keeps about a sequence with an earlier `snapshot`."""
        raise NotImplementedError


class ModelBackend(ArrayBackend):
    keeps_state = True

    def __init__(self, config: ModelConfig, context: ModelContext, model_class: type[Model]) -> None:
        super().__init__(config, context)
        self._model_class = model_class
        self.can_snapshot = model_class.snapshot is not Model.snapshot
        if self.can_snapshot != (model_class.restore is not Model.restore):
            raise ModelError(f"{model_class.__name__} has only one of snapshot and restore; write both")

    def load(self, spec: ModelSpec) -> None:
        super().load(spec)
        spec.signatures = declare(spec, self._model_class.signatures)
        self._model = self._model_class()
        self._model.load(self.context)

    def compute(self, inputs: dict[str, Array], outputs: list[str]) -> Mapping[str, Array]:
        arrays = self._model.infer(inputs)
        if not isinstance(arrays, Mapping):
            raise ModelError(f"infer returned {type(arrays).__name__}; return a dict from name to array")
        if missing := [name for name in outputs if name not in arrays and name in self.spec.outputs]:
            raise ModelError(f"infer returned {list(arrays)} but not {missing}; return every output")
        return arrays

    def close(self) -> None:
        self._model.unload()

    def snapshot(self, sequence_id: SequenceId) -> bytes:
        return bytes(memoryview(self._model.snapshot(sequence_id)))

    def restore(self, sequence_id: SequenceId, snapshot: bytes) -> None:
        self._model.restore(sequence_id, snapshot)

    def sequence_ended(self, sequence_id: SequenceId, reason: str) -> None:
        self._model.sequence_ended(sequence_id, reason)
