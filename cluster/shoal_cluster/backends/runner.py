"""Runs a batch on a backend and checks the outputs against the config."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from operator import is_
from time import perf_counter_ns
from typing import Any, NamedTuple

import msgspec
import numpy as np

from shoal_cluster.backends.base import ArrayBackend, Backend, StagedBatch
from shoal_cluster.backends.execution import BufferedExecution, Execution, InnerExecution, failure_of
from shoal_cluster.config.spec import ModelSpec, TensorSpec
from shoal_cluster.core.errors import Code, InvalidRequest
from shoal_cluster.core.request import Failure, Request, Response, Result
from shoal_cluster.core.tensors import Tensor, carry_over, fits, show_shape
from shoal_cluster.scheduling.validation import check_strings, is_checked_late

_log = logging.getLogger(__name__)
_BATCHES = 2  # These are the batch that is about to run and the one after it.


class Prefetcher:
    """A thread that stages the batch that is expected to run next.

    If that batch is overtaken, merged with another or partly cancelled, the backend stages the real one itself.
    """

    def __init__(
        self,
        prepare: Callable[[Sequence[Request]], Sequence[Request]],
        stage: Callable[[Sequence[Request]], dict[str, Any]],
    ) -> None:
        self._prepare = prepare
        self._stage = stage
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._staged: deque[tuple[Sequence[Request], Future[StagedBatch]]] = deque(maxlen=_BATCHES)

    def expect(self, requests: Sequence[Request]) -> None:
        """Starts to stage the next batch. Call it whenever that batch may have changed."""
        is_known = any(_same(expected, requests) for expected, _ in self._staged.copy())
        if not is_known and not any(tensor.reference for request in requests for tensor in request.inputs.values()):
            self._staged.append((requests, self._thread.submit(self._prefetch, requests)))

    def take(self, requests: Sequence[Request]) -> StagedBatch | None:
        for expected, staged in self._staged.copy():
            if _same(expected, requests):
                return None if staged.exception() else staged.result()
        return None

    def _prefetch(self, requests: Sequence[Request]) -> StagedBatch:
        batch = StagedBatch(self._prepare(requests))
        batch.inputs = self._stage(batch)
        return batch


def _same(first: Sequence[Request], second: Sequence[Request]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _pad(spec: ModelSpec, requests: Sequence[Request]) -> Sequence[Request]:
    """Returns copies padded to the longest request of the batch, which is cheaper than the bucket's full length."""
    padded = [msgspec.structs.replace(request, inputs=dict(request.inputs)) for request in requests]
    for name, value in spec.options.pad_inputs.items():
        if name in padded[0].inputs:
            axis = spec.inputs[name].length_axis
            longest = max(request.inputs[name].shape[axis] for request in padded)
            for request in padded:
                if (tensor := request.inputs[name]).shape[axis] < longest:
                    array = tensor.to_array()
                    filling = (*array.shape[:axis], longest - array.shape[axis], *array.shape[axis + 1 :])
                    request.inputs[name] = Tensor.from_array(
                        np.concatenate([array, np.full(filling, value, array.dtype)], axis)
                    )
    return padded


def _trim(spec: ModelSpec, original: Request, response: Response) -> None:
    """Trims outputs to the original length of the first padded input."""
    present = (name for name in spec.options.pad_inputs if name in original.inputs)
    if (source := next(present, None)) is None:
        return
    length = original.inputs[source].shape[spec.inputs[source].length_axis]
    for name in spec.options.trim_outputs:
        axis, tensor = spec.outputs[name].length_axis, response.outputs.get(name)
        if tensor and len(tensor.shape) > axis and tensor.shape[axis] > length:
            response.outputs[name] = Tensor.from_array(tensor.to_array()[(slice(None),) * axis + (slice(length),)])


class BatchResults(NamedTuple):
    """The results of one batch, and the time that each stage took."""

    results: Sequence[Result | None]
    """A result is None for a request of a decoupled model, whose responses go to the execution."""
    raised: bool
    input_ns: int
    infer_ns: int
    output_ns: int


class Runner:
    """A backend together with the steps that every backend needs: padding, reshaping, tracing and output checks."""

    def __init__(
        self, backend: Backend, spec: ModelSpec, node: str = "", fetch: Callable[[str, Tensor], Tensor] | None = None
    ) -> None:
        self.backend = backend
        self.spec = spec
        self._node = node
        self._fetch = fetch
        self._warned: set[str] = set()
        self._reshaped = {name: t for name, t in spec.inputs.items() if t.shape != t.model_shape}
        self._outputs = spec.state_outputs | spec.outputs
        self.prefetcher: Prefetcher | None = None
        if isinstance(backend, ArrayBackend) and backend.stages_ahead:
            self.prefetcher = Prefetcher(self._prepare, backend.stage)

    def fetch_inputs(self, request: Request) -> Failure | None:
        """Fetches and checks the inputs that a router could not. If it returns a failure, the request must not run."""
        try:
            for name, tensor in request.inputs.items():
                if tensor.reference and self._fetch:
                    request.inputs[name] = self._fetch(name, tensor)
                elif tensor.datatype == "BYTES" and is_checked_late(tensor) and not request.addressing:
                    check_strings(self.spec, name, tensor)
        except InvalidRequest as error:
            return Failure.of(error)
        return None

    def run(self, requests: Sequence[Request], execution: Execution | None = None) -> BatchResults:
        """Runs a batch. It never raises: an error becomes the result of the requests that it affects."""
        began, execution = perf_counter_ns(), execution or Execution()
        prepared = (self.prefetcher and self.prefetcher.take(requests)) or self._prepare(requests)
        if traces := [request.trace for request in requests if request.trace]:
            rows, now = sum(map(self.spec.rows_in, requests)), time.time()
            for trace in traces:
                trace.node, trace.instance = self._node, self.backend.context.instance
                trace.batch_size, trace.compute_started = rows, now
        if self.spec.decoupled or self.backend.answers_late:
            execution = _CheckedExecution(self, requests, execution)
        started = perf_counter_ns()
        try:
            results = self.backend.run(prepared, execution)
        except BaseException as error:  # A model that calls sys.exit must not end the thread.
            return BatchResults(
                [failure_of(self.spec.name, error)] * len(requests), True, 0, perf_counter_ns() - started, 0
            )
        computed = perf_counter_ns()
        finished = [result and self.finish(request, result) for request, result in zip(requests, results, strict=True)]
        return BatchResults(finished, False, started - began, computed - started, perf_counter_ns() - computed)

    def run_whole(self, requests: Sequence[Request]) -> tuple[list[list[Result]], BatchResults]:
        """Runs a batch and returns all the results of each request, of which a decoupled model sends several."""
        buffered = BufferedExecution(len(requests)) if self.spec.decoupled else None
        outcome = self.run(requests, buffered)
        if buffered and not outcome.raised:
            while iterations := self.backend.iterations:
                iterations.run(iterations.next_batch())
            return buffered.wait(), outcome
        return [[result] for result in outcome.results if result], outcome

    def finish(self, request: Request, result: Result) -> Result:
        """Returns the response with only the requested outputs, checked and in the shapes that clients see."""
        if isinstance(result, Failure):
            return result
        outputs = result.outputs if request.addressing else {}
        for name in () if request.addressing else request.outputs or self.spec.outputs:
            if (tensor := result.outputs.get(name)) is None:
                continue
            wanted = self._outputs[name]
            if tensor.datatype == wanted.datatype and fits(tensor.shape, wanted.model_shape):
                if wanted.shape != wanted.model_shape:
                    tensor = tensor.with_shape(carry_over(tensor.shape, wanted.model_shape, wanted.shape))
            elif self.spec.checks_outputs or name in self.spec.state_outputs:
                remedy = "correct one of them, or set the parameter shoal.check_outputs to false"
                return Failure(Code.INTERNAL, f"{self._mismatch(name, tensor, wanted)}; {remedy}")
            elif name not in self._warned and "shoal.check_outputs" not in self.spec.config.parameters:
                self._warned.add(name)
                _log.warning("%s; such outputs are passed on as they are", self._mismatch(name, tensor, wanted))
            outputs[name] = tensor
        response = Response(outputs, result.parameters, self.spec.version, None, result.final, text=result.text)
        if self.spec.options.trim_outputs and not request.addressing:
            _trim(self.spec, request, response)
        if request.trace and response.final:
            request.trace.compute_ended, response.trace = time.time(), request.trace
        return response

    def _prepare(self, requests: Sequence[Request]) -> Sequence[Request]:
        if self.spec.options.pad_inputs and not requests[0].addressing:
            requests = _pad(self.spec, requests)
        if self._reshaped and not requests[0].addressing:
            requests = list(map(self._reshape_inputs, requests))
        return requests

    def _reshape_inputs(self, request: Request) -> Request:
        inputs = dict(request.inputs)
        for name, wanted in self._reshaped.items():
            if tensor := inputs.get(name):
                inputs[name] = tensor.with_shape(carry_over(tensor.shape, wanted.shape, wanted.model_shape))
        return msgspec.structs.replace(request, inputs=inputs)

    def _mismatch(self, name: str, tensor: Tensor, wanted: TensorSpec) -> str:
        return (
            f"model {self.spec.name!r} returned output {name!r} as {tensor.datatype}{show_shape(tensor.shape)}, "
            f"but its config says {wanted.datatype}{show_shape(wanted.model_shape)}"
        )


class _CheckedExecution(InnerExecution):
    """An execution that checks a decoupled model's responses against the config. An error ends its request."""

    def __init__(self, runner: Runner, requests: Sequence[Request], execution: Execution) -> None:
        super().__init__(execution)
        self._runner = runner
        self._requests = requests
        self._ended: set[int] = set()
        self.takes_late_results = execution.takes_late_results

    def is_cancelled(self, index: int) -> bool:
        return index in self._ended or self._outer.is_cancelled(index)

    def emit(self, index: int, result: Result) -> None:
        if index not in self._ended:
            result = self._runner.finish(self._requests[index], result)
            if result.final:
                self._ended.add(index)
            self._outer.emit(index, result)
