"""`shoal.BackendModel`, which a third party's backend subclasses, and the backend that runs one."""

import abc
from collections.abc import Mapping
from pathlib import Path

from shoal_cluster.backends.base import ArrayBackend, ModelContext, require_listed_outputs, require_returned_outputs
from shoal_cluster.backends.completion import TensorMetadata, complete_config, config_mismatches
from shoal_cluster.config.registration import BackendRegistration, import_implementation
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.tensors import Array
from shoal_protos.model_config_pb2 import ModelConfig


class BackendModel(abc.ABC):
    """A model file that a third party's backend has opened. Name the subclass in a `shoal.BackendRegistration`.

    The server makes one for each instance of each model, and calls it from one thread. Batching, padding, warm-up and
    sequence state are the server's work. If the config declares `state`, that arrives as input tensors, and the model
    must keep nothing else between batches. Otherwise it may, and a sequence is recovered by running its steps again.
    """

    inputs: Mapping[str, TensorMetadata] = {}
    """The inputs that the file describes, by name. Set it together with `outputs` in `__init__`, or set neither.

    With them, the server completes a partial or missing config and refuses one that contradicts the file.
    """
    outputs: Mapping[str, TensorMetadata] = {}
    """The outputs that the file describes, by name."""

    @abc.abstractmethod
    def __init__(self, path: Path, context: ModelContext) -> None:
        """Opens the model file or folder at `path`. Raising fails the load."""

    @abc.abstractmethod
    def infer(self, inputs: dict[str, Array]) -> Mapping[str, Array]:
        """Returns every output of the config, with one row for each input row. Raising fails the batch.

        A batch may run again after a crash, so it must have no effect outside the model.
        """

    def is_ready(self) -> bool:
        """The server calls this between batches, and replaces the instance if it returns False or raises."""
        return True

    def unload(self) -> None:  # noqa: B027
        """The server calls this once when it stops the instance gracefully."""


def import_model_class(registration: BackendRegistration) -> type[BackendModel]:
    """Raises ConfigError if the registration does not lead to a subclass of `BackendModel`."""
    found = import_implementation(registration)
    if not (isinstance(found, type) and issubclass(found, BackendModel)):
        raise ConfigError(
            f"backend {registration.name!r} is broken: {registration.implementation} is not a subclass of "
            "shoal.BackendModel; repair its package"
        )
    return found


class ThirdPartyBackend(ArrayBackend):
    """The backend that runs a `shoal.BackendModel`."""

    def __init__(self, config: ModelConfig, context: ModelContext, model_class: type[BackendModel]) -> None:
        super().__init__(config, context)
        self._model = model_class(context.directory / config.default_model_filename, context)
        self.has_readiness_check = model_class.is_ready is not BackendModel.is_ready

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:
        if self._model.outputs:
            complete_config(config, self._model.inputs, self._model.outputs, default_max_batch_size)

    def load(self, spec: ModelSpec) -> None:
        require_listed_outputs(spec)
        super().load(spec)
        inputs, outputs = self._model.inputs, self._model.outputs
        if outputs and (mismatches := config_mismatches(spec, "the model file", inputs, outputs)):
            raise ConfigError("; ".join(mismatches))

    def compute(self, inputs: dict[str, Array], outputs: list[str]) -> Mapping[str, Array]:
        return require_returned_outputs(self.spec, self._model.infer(inputs), outputs)

    def is_healthy(self) -> bool:
        return self._model.is_ready()

    def close(self) -> None:
        self._model.unload()
