"""The requests of Triton's Python API: those that `execute` receives, and those that call other models (BLS)."""

import asyncio
import contextvars
import json
import math
import queue
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import msgspec

from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.triton_python.messages import (
    InferenceResponse,
    Tensor,
    TritonModelException,
    checked_parameters,
)
from shoal_cluster.core import tensors
from shoal_cluster.core.errors import Code, ShoalError
from shoal_cluster.core.reply import CallbackReply, Reply
from shoal_cluster.core.request import Failure, KeyOrigin, Parameters, Request, Response, Result, SequenceId, derive_key
from shoal_cluster.core.trace import Trace

_FINAL = 1
_NEEDS_DECOUPLED = Failure(
    Code.UNIMPLEMENTED, "that model has a decoupled transaction policy; use exec(decoupled=True)"
)


class Caller(Protocol):
    """The client through which a model sends requests to other models."""

    def submit(self, model: str, version: str, request: Request, reply: Reply, deadline: float) -> None:
        """Sends a request, whose results go to `reply`. Any thread may call it."""

    async def close(self) -> None: ...


caller: Caller | None = None
"""The instance sets this once the model has loaded."""


class ParentBatch:
    """The batch that a model is executing while it calls other models."""

    def __init__(self, model: str, requests: Sequence[Request], execution: Execution) -> None:
        self._model = model
        self.requests = requests
        self._execution = execution
        self._calls: Counter[tuple[int, str, SequenceId]] = Counter()

    def give_key(self, target: str, child: Request) -> None:
        """Raises Unavailable if the call must not be made."""
        parent = self._execution.parent_of(child, self.requests)
        # No client repeats a minted key, so only a call to a sequence needs one.
        if parent and (child.sequence_id or parent.key_origin is not KeyOrigin.MINTED):
            self._calls[kind := (id(parent), target, child.sequence_id)] += 1
            derive_key(child, self._model, parent, target, child.sequence_id, self._calls[kind])

    def propagate_to(self, child: Request) -> float:
        """Gives the child the batch's most urgent priority and longest timeout, and returns the latest deadline."""
        requests = self.requests
        child.priority = min((request.priority for request in requests if request.priority), default=0)
        if all(request.timeout_us for request in requests):
            child.timeout_us = child.timeout_us or max(request.timeout_us for request in requests)
        if any(request.trace for request in requests):
            child.trace = Trace()
        return max(request.deadline or math.inf for request in requests)

    def add_child_trace(self, trace: Trace) -> None:
        for request in self.requests:
            if request.trace:
                request.trace.children.append(trace)


parent_batch: contextvars.ContextVar[ParentBatch | None] = contextvars.ContextVar("parent_batch", default=None)


class InferenceResponseSender:
    """The object through which a model sends the responses to one request."""

    def __init__(self, execution: Execution, index: int, decoupled: bool) -> None:
        self._execution = execution
        self._index = index
        self._decoupled = decoupled
        self.closed = False
        self.response: InferenceResponse | None = None

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if self.closed:
            raise TritonModelException("Unable to send response. Response sender has been closed.")
        if response is None and not flags & _FINAL:
            raise TritonModelException("send needs a response, or the flag TRITONSERVER_RESPONSE_COMPLETE_FINAL")
        if self._decoupled:
            result = response.to_result() if response else Response({})
            if isinstance(result, Response):
                result.final = bool(flags & _FINAL)
            self._execution.emit(self._index, result)
        elif response and self.response:
            raise TritonModelException("only a decoupled model may send more than one response")
        else:
            self.response = response or self.response
        self.closed = bool(flags & _FINAL)

    def is_cancelled(self) -> bool:
        return self._execution.is_cancelled(self._index)

    def __del__(self) -> None:
        if self._decoupled and not self.closed:
            # Without a final response the client would wait forever. Another thread sends it, because the garbage
            # collector may have called this method while this thread holds the link's lock.
            threading.Thread(target=self._execution.emit, args=(self._index, Response({})), daemon=True).start()


class Responses:
    """An iterator over the responses of a call to another model."""

    def __init__(self, model: str, version: str, request: Request) -> None:
        if caller is None:
            raise TritonModelException("other models cannot be called before this one has loaded")
        self._parent = parent_batch.get()
        deadline = self._parent.propagate_to(request) if self._parent else math.inf
        self._results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self._reply = CallbackReply(self._results.put)
        self.ended = False
        try:
            request.check_types()
            if self._parent:
                self._parent.give_key(model, request)
        except ShoalError as error:
            self._reply.send(Failure.of(error))
        else:
            caller.submit(model, version, request, self._reply, deadline)

    def __iter__(self) -> Iterator[InferenceResponse]:
        return self

    def __next__(self) -> InferenceResponse:
        if self.ended:
            raise StopIteration
        result = self._results.get()
        if isinstance(result, Response) and not result.final:
            result.acknowledge()
        else:
            self.ended = True
            if isinstance(result, Response) and result.trace and self._parent:
                self._parent.add_child_trace(result.trace)
        return InferenceResponse.of(result)

    def cancel(self) -> None:
        self._reply.cancel()
        self._results.put(Failure(Code.CANCELLED, "the request was cancelled"))

    def __del__(self) -> None:
        if not getattr(self, "ended", True):
            self._reply.cancel()


class InferenceRequest:
    """A request that a model has received, or one that it builds in order to call another model."""

    __slots__ = ("_all_outputs", "_execution", "_index", "_request", "_target", "sender", "tensors")
    _execution: Execution
    _index: int
    sender: InferenceResponseSender | None

    def __init__(
        self,
        *,
        inputs: Iterable[Tensor],
        requested_output_names: Iterable[str],
        model_name: str,
        request_id: str = "",
        correlation_id: SequenceId = 0,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: object = None,
        trace: object = None,
        parameters: Parameters | str | None = None,
    ) -> None:
        self.tensors = {tensor.name(): tensor for tensor in inputs}
        self._all_outputs: list[str] = []
        self._target = (model_name, "" if int(model_version) < 0 else str(model_version))
        self._request = Request(
            {}, tuple(requested_output_names), request_id, checked_parameters(parameters or {}) or None
        )
        self._request.timeout_us = int(timeout)
        self._request.sequence_id = correlation_id if isinstance(correlation_id, str) else int(correlation_id)
        self.set_flags(flags)

    @classmethod
    def received(cls, request: Request, all_outputs: list[str], execution: Execution, index: int) -> "InferenceRequest":
        self = cls.__new__(cls)
        self._request, self._all_outputs, self._execution, self._index = request, all_outputs, execution, index
        self.tensors = {name: Tensor(name, tensor.take_array()) for name, tensor in request.inputs.items()}
        self.sender = None
        return self

    def inputs(self) -> list[Tensor]:
        return list(self.tensors.values())

    def request_id(self) -> str:
        return self._request.id

    def correlation_id(self) -> SequenceId:
        return self._request.sequence_id

    def flags(self) -> int:
        return self._request.start | self._request.end << 1

    def set_flags(self, flags: int) -> None:
        self._request.start, self._request.end = bool(flags & 1), bool(flags & 2)

    def timeout(self) -> int:
        return self._request.timeout_us

    def trace(self) -> None:
        """Returns None. Models pass this value to the requests that they make, which Shoal traces without it."""

    def parameters(self) -> str:
        return json.dumps(self._request.parameters or {})

    def requested_output_names(self) -> list[str]:
        return list(self._request.outputs or self._all_outputs)

    def is_cancelled(self) -> bool:
        return self._execution.is_cancelled(self._index)

    def get_response_sender(self, *, decoupled: bool = False) -> InferenceResponseSender:
        self.sender = self.sender or InferenceResponseSender(self._execution, self._index, decoupled)
        return self.sender

    def exec(self, decoupled: bool = False) -> InferenceResponse | Responses:
        responses = self._submit()
        return responses if decoupled else _single_response(responses)

    async def async_exec(self, decoupled: bool = False) -> InferenceResponse | Responses:
        responses = self._submit()
        return responses if decoupled else await asyncio.to_thread(_single_response, responses)

    def _submit(self) -> Responses:
        inputs = {name: tensors.Tensor.from_array(tensor.as_numpy()) for name, tensor in self.tensors.items()}
        return Responses(*self._target, msgspec.structs.replace(self._request, inputs=inputs))


def _single_response(responses: Responses) -> InferenceResponse:
    first = next(responses)
    if responses.ended:
        return first
    responses.cancel()
    return InferenceResponse.of(_NEEDS_DECOUPLED)
