"""Runs the requests of an iterative sequence again for as long as the model reschedules them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from shoal_cluster.backends.execution import BufferedExecution, Execution
from shoal_cluster.backends.iterations import Iterations, Stream
from shoal_cluster.backends.stepping import Controls
from shoal_cluster.backends.triton_python.calls import RESCHEDULE, InferenceRequest
from shoal_cluster.backends.triton_python.messages import InferenceResponse
from shoal_cluster.backends.triton_python.parents import ParentBatch, iterating, open_batches, parent_batch
from shoal_cluster.backends.triton_python.sender import InferenceResponseSender
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ModelError
from shoal_cluster.core.request import Request, Result
from shoal_cluster.core.tensors import copies_of

NOT_ITERATIVE = (
    "Request is released with TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, while the model is not configured to handle "
    "such a flag; set iterative_sequence in its sequence_batching"
)


@dataclass
class _Progress:
    """What a request keeps from one step to the next."""

    steps: int = 0
    sender: InferenceResponseSender | None = None


class Rescheduler:
    """Calls `execute` for each step of the open requests."""

    def __init__(self, spec: ModelSpec, execute: Callable[[list[InferenceRequest]], object]) -> None:
        self._spec, self._execute, self._controls = spec, execute, Controls(spec)
        self.iterations = Iterations(spec, self._enter, self._step, max_rows=max(spec.max_batch_size, 1))

    def run(self, requests: Sequence[Request], execution: Execution) -> Sequence[Result | None]:
        """A model that is not decoupled takes its batch to the end."""
        iterating[execution] = None
        if self._spec.decoupled:
            return self.iterations.add(requests, execution)
        self.iterations.add(requests, buffered := BufferedExecution(len(requests), execution))
        while self.iterations:
            self.iterations.run(self.iterations.next_batch())
        if buffered.is_spoiled:
            raise ModelError("a step of the batch failed")
        return [results[-1] for results in buffered.wait()]

    def _enter(self, stream: Stream) -> None:
        stream.state = _Progress()

    def _step(self, streams: list[Stream]) -> None:
        calls = list(map(self._call_for, streams))
        requests, executions = [stream.request for stream in streams], [stream.execution for stream in streams]
        batch = ParentBatch(self._spec.name, requests, executions)
        parent_batch.set(batch)
        open_batches[batch] = None
        try:
            responses = self._execute(list(calls)) or [None] * len(calls)
        finally:
            batch.has_returned = True
            parent_batch.set(None)
            del open_batches[batch]
        if not isinstance(responses, list) or len(responses) != len(calls):
            raise ModelError("execute must return None, or a list with a response or None for each request")
        for stream, call, response in zip(streams, calls, responses, strict=True):
            if isinstance(response, InferenceResponse):
                stream.emit(response.to_result())
            elif call.release_flags != RESCHEDULE and not self._spec.decoupled:
                raise ModelError("execute returned None for a request that it did not reschedule")
            elif call.release_flags != RESCHEDULE or (call.sender and call.sender.closed):
                stream.done, stream.state = True, None  # Its sender has the last word, perhaps from another thread.

    def _call_for(self, stream: Stream) -> InferenceRequest:
        """Only the first step has START. A request that is a sequence of its own never has END, as in Triton."""
        sent, progress = stream.request, stream.state
        starts, progress.steps = sent.start and not progress.steps, progress.steps + 1
        inputs = copies_of(sent.inputs)
        request = msgspec.structs.replace(sent, inputs=inputs, start=starts, end=sent.end and not sent.start)
        self._controls.add(request, ready=True)
        call = InferenceRequest.received(request, list(self._spec.outputs), stream.execution, stream.index)
        if self._spec.decoupled:
            progress.sender = progress.sender or InferenceResponseSender(stream.execution, stream.index, decoupled=True)
            call.sender = progress.sender
        return call
