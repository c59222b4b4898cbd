"""The interface of a backend, and a base class for backends that compute on whole batches of arrays."""

import abc
import enum
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.iterations import Iterations
from shoal_cluster.backends.joining import join, split
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ConfigError, ModelError
from shoal_cluster.core.request import Request, Response, Result, SequenceId
from shoal_cluster.core.tensors import Array
from shoal_cluster.repository.cache import ModelCache
from shoal_protos.model_config_pb2 import ModelConfig


@dataclass(frozen=True, kw_only=True)
class ModelContext:
    """The files, parameters and device that the server gives to one instance of a model."""

    name: str = ""
    version: int = 1
    directory: Path = Path()
    """The version's folder."""
    parameters: Mapping[str, str] = field(default_factory=dict)
    """The config's `parameters`."""
    instance: str = ""
    kind: str = "CPU"
    """The instance group's kind: CPU, GPU, or MODEL if the model picks its own devices."""
    device_id: int = 0
    threads: int = 1
    """How many cores the instance may keep busy."""
    cache: ModelCache | None = None
    """Where a built-in backend may keep what it derives from the model's files."""

    def whole_number(self, parameter: str) -> int:
        """Returns one of `parameters` as an integer, or 0 if it is absent. Raises ConfigError if it is not a number."""
        text = self.parameters.get(parameter, "0")
        if not text.strip().isdecimal():
            raise ConfigError(f"parameter {parameter!r} is {text!r}; write a whole number")
        return int(text)

    def switch(self, parameter: str) -> bool:
        """Returns one of `parameters` as a boolean, or False if it is absent. Raises ConfigError if it is neither."""
        if (text := self.parameters.get(parameter, "false").strip().lower()) not in ("true", "false"):
            raise ConfigError(f"parameter {parameter!r} is {text!r}; write true or false")
        return text == "true"


class NoGpu(ConfigError):
    """The framework cannot use the instance's GPU. The message says what to install."""


class OwnState(enum.IntEnum):
    """Whether a model remembers things between batches that the server cannot see."""

    NONE = 0
    """Its format or its file proves that it does not."""
    POSSIBLE = 1
    CERTAIN = 2
    """Its file shows that it writes to itself."""


class Backend(abc.ABC):
    """One loaded copy of a model, behind the interface that an instance uses for every framework.

    Every method but `stage` and `readers_changed` is called on the thread that made the object.
    """

    def __init__(self, config: ModelConfig, context: ModelContext) -> None:
        self.context = context
        self.has_readiness_check: bool = type(self).is_healthy is not Backend.is_healthy
        """Whether `is_healthy` can ever return False for this model. It does not change after `load`."""

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:  # noqa: B027
        """Adds the settings that the model file implies to `config`."""

    @abc.abstractmethod
    def load(self, spec: ModelSpec) -> None:
        """Prepares the model to run under its completed config."""

    @abc.abstractmethod
    def run(self, requests: Sequence[Request], execution: Execution) -> Sequence[Result | None]:
        """Returns a result for each request, or None if a decoupled model will emit it. Raising fails them all."""

    def is_healthy(self) -> bool:
        return True

    def close(self) -> None:  # noqa: B027
        """Releases the model's resources."""

    def readers_changed(self) -> None:  # noqa: B027
        """Hears, on any thread, that a stream may have been cancelled, or that its reader may have caught up."""

    iterations: Iterations | None = None
    """The requests that the model goes on with between batches."""
    opens_streams_at_once = False
    """Whether `run` only opens streams, so that it gains nothing from larger batches."""
    answers_late = False
    """Whether a model that is not decoupled may emit a result instead of returning it."""
    tells_requests_apart = False
    """Whether the model sees which rows of a batch are one request's, so that dividing a request could matter."""
    own_state = OwnState.POSSIBLE
    """A backend that can tell from the model's file has set it once a model with sequences is loaded."""
    can_snapshot = False

    def snapshot(self, sequence_id: SequenceId) -> bytes:
        raise NotImplementedError

    def restore(self, sequence_id: SequenceId, snapshot: bytes) -> None:
        raise NotImplementedError

    def sequence_ended(self, sequence_id: SequenceId, reason: str) -> None:  # noqa: B027
        """Tells the model that no more steps of this sequence will come to this instance."""


class StagedBatch(list[Request]):
    """A batch of requests whose inputs are already joined and on the model's device."""

    inputs: dict[str, Any]


class ArrayBackend(Backend):
    """A backend that joins a batch into one array for each input, and splits the outputs by rows."""

    stages_ahead = False
    """Whether another thread should `stage` the next batch while this one computes."""

    streams = False

    def load(self, spec: ModelSpec) -> None:
        if spec.decoupled and not self.streams:
            raise ModelError("only a Python model can be decoupled; remove model_transaction_policy")
        self.spec = spec

    def stage(self, requests: Sequence[Request]) -> dict[str, Any]:
        return join(self.spec, requests)

    @abc.abstractmethod
    def compute(self, inputs: dict[str, Array], outputs: list[str]) -> Mapping[str, Array]:
        """Runs the model, and returns at least the arrays that `outputs` names."""

    def run(self, requests: Sequence[Request], execution: Execution) -> Sequence[Result | None]:
        names = sorted({name for request in requests for name in request.outputs or self.spec.outputs})
        arrays = self.compute(requests.inputs if isinstance(requests, StagedBatch) else self.stage(requests), names)
        responses = [Response({}) for _ in requests]
        for name in names:
            if name in arrays:
                for response, piece in zip(responses, split(self.spec, requests, name, arrays[name]), strict=True):
                    response.outputs[name] = piece
        return responses


def require_listed_outputs(spec: ModelSpec) -> None:
    if not spec.outputs:
        raise ConfigError("the config lists no output; describe the tensors in config.pbtxt")


def require_returned_outputs(spec: ModelSpec, arrays: object, outputs: list[str]) -> Mapping[str, Array]:
    """Returns the result of a user's `infer` method, or raises ModelError if it lacks one of `outputs`."""
    if isinstance(arrays, Iterator | AsyncIterator):
        raise ModelError(
            "infer returned a generator; yield from infer, or if it is decorated make the config decoupled"
        )
    if not isinstance(arrays, Mapping):
        raise ModelError(f"infer returned {type(arrays).__name__}; return a dict from name to array")
    if missing := [name for name in outputs if name not in arrays and name in spec.outputs]:
        raise ModelError(f"infer returned {list(arrays)} but not {missing}; return every output")
    return arrays
