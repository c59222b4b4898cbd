"""Runs a `shoal.Model`."""

import bisect
import itertools
from collections.abc import Mapping, Sequence

from shoal_cluster.backends.base import ArrayBackend, ModelContext, require_listed_outputs, require_returned_outputs
from shoal_cluster.backends.coroutines import ModelLoop
from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.model import REFUSED_ROWS, Model
from shoal_cluster.config.signatures import declare
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import Code, ModelError
from shoal_cluster.core.request import Failure, Request, Result, SequenceId
from shoal_cluster.core.tensors import Array
from shoal_protos.model_config_pb2 import ModelConfig


class ModelBackend(ArrayBackend):
    """The backend that runs a `shoal.Model`."""

    def __init__(self, config: ModelConfig, context: ModelContext, model_class: type[Model]) -> None:
        super().__init__(config, context)
        self._model_class = model_class
        self._async = ModelLoop()
        self.can_snapshot = model_class.snapshot is not Model.snapshot
        if self.can_snapshot != (model_class.restore is not Model.restore):
            raise ModelError(f"{model_class.__name__} has only one of snapshot and restore; write both")

    def load(self, spec: ModelSpec) -> None:
        require_listed_outputs(spec)
        super().load(spec)
        spec.signatures = declare(spec, self._model_class.signatures)
        self._model = self.make_model()
        self._async.call(self._model.load, self.context)

    def make_model(self) -> Model:
        return self._model_class()

    def run(self, requests: Sequence[Request], execution: Execution) -> Sequence[Result | None]:
        try:
            results = super().run(requests, execution)
        except ModelError:
            if not all(refusals := self._refusals(requests)):
                raise
            return refusals  # A model that refuses every request has no outputs to return.
        else:
            if REFUSED_ROWS not in vars(self._model):
                return results
            return [refusal or result for refusal, result in zip(self._refusals(requests), results, strict=True)]
        finally:
            vars(self._model).pop(REFUSED_ROWS, None)

    def compute(self, inputs: dict[str, Array], outputs: list[str]) -> Mapping[str, Array]:
        return require_returned_outputs(self.spec, self._async.call(self._model.infer, inputs), outputs)

    def _refusals(self, requests: Sequence[Request]) -> list[Failure | None]:
        ends = list(itertools.accumulate(map(self.spec.rows_in, requests)))
        refusals: list[Failure | None] = [None] * len(requests)
        for row, message in sorted(vars(self._model).get(REFUSED_ROWS, {}).items(), reverse=True):
            if not 0 <= row < ends[-1]:
                raise ModelError(f"infer refused row {row} of a batch of {ends[-1]}; count the rows from 0")
            refusals[bisect.bisect(ends, row)] = Failure.from_text(Code.INVALID_ARGUMENT, message)
        return refusals

    def close(self) -> None:
        self._async.call(self._model.unload)

    def snapshot(self, sequence_id: SequenceId) -> bytes:
        return bytes(memoryview(self._async.call(self._model.snapshot, sequence_id)))

    def restore(self, sequence_id: SequenceId, snapshot: bytes) -> None:
        self._async.call(self._model.restore, sequence_id, snapshot)

    def sequence_ended(self, sequence_id: SequenceId, reason: str) -> None:
        self._async.call(self._model.sequence_ended, sequence_id, reason)
