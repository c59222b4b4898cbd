"""Runs a batch on a backend and holds what comes back to the config."""

import logging
from collections.abc import Sequence
from time import perf_counter_ns
from typing import NamedTuple

import msgspec

from shoal_cluster.backends.base import Backend
from shoal_cluster.config.spec import ModelSpec, TensorSpec
from shoal_cluster.errors import Code, ModelError
from shoal_cluster.request import Failure, Request, Response, Result
from shoal_cluster.tensors import Tensor, carry_over, fits, show_shape

_log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    results: Sequence[Result]
    raised: bool
    input_ns: int
    infer_ns: int
    output_ns: int


class Runner:
    def __init__(self, backend: Backend, spec: ModelSpec) -> None:
        self.backend = backend
        self.spec = spec
        self._consecutive_failures = 0
        self._reshaped = {name: t for name, t in spec.inputs.items() if t.shape != t.model_shape}
        self._outputs = spec.state_outputs | spec.outputs

    @property
    def recoverable(self) -> bool:
        """A model that declares state is taken at its word that it has no other."""
        visible = bool(self.spec.state_outputs) or self.backend.can_snapshot or not self.backend.keeps_state
        return visible and self.spec.options.replicate_state

    def complaint(self) -> str:
        """Why this instance should be replaced, if it should."""
        if self._consecutive_failures >= self.spec.options.max_consecutive_failures:
            return f"its last {self._consecutive_failures} batches failed"
        try:
            return "" if self.backend.is_healthy() else "its model says that it is not ready"
        except Exception as error:
            return f"its model's readiness check raised {error!r}"

    def run(self, requests: Sequence[Request]) -> Outcome:
        """Never raises: whatever goes wrong becomes the result of the requests it concerns."""
        began = perf_counter_ns()
        if self._reshaped:
            requests = list(map(self._reshape_inputs, requests))
        prepared = perf_counter_ns()
        try:
            results = self.backend.run(requests)
        except BaseException as error:  # A model that calls sys.exit must not end the thread.
            self._consecutive_failures += 1
            return Outcome([self.failure(error)] * len(requests), True, 0, perf_counter_ns() - prepared, 0)
        self._consecutive_failures = 0
        computed = perf_counter_ns()
        results = list(map(self._finish, requests, results))
        return Outcome(results, False, prepared - began, computed - prepared, perf_counter_ns() - computed)

    def failure(self, error: BaseException) -> Failure:
        """Logs the traceback for the operator and words the error for the client."""
        ours = isinstance(error, ModelError)
        reason = str(error) if ours else f"{type(error).__name__}: {error}"
        _log.error("model %r failed: %r", self.spec.name, reason, exc_info=None if ours else error)
        message = f"Failed to process the request(s) for model {self.spec.name!r}, message: {reason}"
        return Failure.saying(Code.INTERNAL, message)

    def _reshape_inputs(self, request: Request) -> Request:
        inputs = dict(request.inputs)
        for name, wanted in self._reshaped.items():
            if tensor := inputs.get(name):
                inputs[name] = tensor.with_shape(carry_over(tensor.shape, wanted.shape, wanted.model_shape))
        return msgspec.structs.replace(request, inputs=inputs)

    def _finish(self, request: Request, result: Result) -> Result:
        if isinstance(result, Failure):
            return result
        outputs = {}
        for name in request.outputs or self.spec.outputs:
            if (tensor := result.outputs.get(name)) is None:
                continue
            wanted = self._outputs[name]
            if tensor.datatype == wanted.datatype and fits(tensor.shape, wanted.model_shape):
                if wanted.shape != wanted.model_shape:
                    tensor = tensor.with_shape(carry_over(tensor.shape, wanted.model_shape, wanted.shape))
            elif self.spec.options.check_outputs or name in self.spec.state_outputs:
                return self._wrong_output(name, tensor, wanted)
            outputs[name] = tensor
        return Response(outputs, result.parameters, self.spec.version)

    def _wrong_output(self, name: str, tensor: Tensor, wanted: TensorSpec) -> Failure:
        return Failure(
            Code.INTERNAL,
            f"model {self.spec.name!r} returned output {name!r} as {tensor.datatype}{show_shape(tensor.shape)}, "
            f"but its config says {wanted.datatype}{show_shape(wanted.model_shape)}; correct one of them, "
            "or set the parameter shoal.check_outputs to false",
        )
