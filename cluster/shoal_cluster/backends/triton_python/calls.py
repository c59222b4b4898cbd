"""The requests of Triton's Python API: those that `execute` receives, and those that call other models (BLS)."""

import asyncio
import concurrent.futures
import json
import math
import operator
import os
import queue
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Protocol

import msgspec

from shoal_cluster.backends.calls import OutgoingCalls, refused_call
from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.triton_python.messages import (
    InferenceResponse,
    Tensor,
    Text,
    TritonModelException,
    as_str,
    checked_parameters,
)
from shoal_cluster.backends.triton_python.parents import Owners, begin_call, current_batch
from shoal_cluster.backends.triton_python.sender import InferenceResponseSender
from shoal_cluster.core import tensors
from shoal_cluster.core.errors import Code, ShoalError
from shoal_cluster.core.reply import CallbackReply, Reply
from shoal_cluster.core.request import Failure, Parameters, Request, Response, Result, SequenceId
from shoal_cluster.sequences.tether import Tether

RELEASE_ALL, RESCHEDULE = 1, 2
_MAX_KEPT_BYTES = 64 * 2**20
_LEAST_RESPONSE_BYTES = 1024


class Caller(Protocol):
    """The client through which a model sends requests to other models."""

    instance: str
    """The name of the instance that it belongs to."""

    def manage(self, method: str, *arguments: object) -> None:
        """Calls the controller, and raises its ShoalError."""

    def is_ready(self, model: str, version: str) -> bool: ...

    def leads_to_sequences(self, model: str) -> bool:
        """Says whether a request to the model could reach a sequence."""

    def submit(
        self, model: str, version: str, request: Request, reply: Reply, deadline: float, tether: Tether | None
    ) -> None:
        """Sends a request, whose results go to `reply`. Any thread may call it."""

    async def close(self) -> None: ...


caller: Caller | None = None
"""The instance sets this before the model loads."""


def _forget_caller() -> None:
    """A forked process lacks the threads that would answer its calls."""
    global caller
    caller = None


os.register_at_fork(after_in_child=_forget_caller)


def require_caller() -> Caller:
    if caller is None:
        raise TritonModelException("only the process in which a server runs the model can call it; use threads instead")
    return caller


class CorrelationId:
    """A wrapper that a model may put around a correlation ID."""

    def __init__(self, value: SequenceId = 0) -> None:
        self.value = value


class InferenceTrace:
    """A request's place in its trace. Models pass it to the requests that they make, which are traced without it."""

    def __init__(self, traceparent: str = "") -> None:
        self._traceparent = traceparent

    def get_context(self, mode: str = "opentelemetry") -> str | None:
        """Returns the W3C trace context as JSON, if the request has one."""
        return json.dumps({"traceparent": self._traceparent}) if self._traceparent and mode == "opentelemetry" else None


class ResponseIterator:
    """An iterator over the responses of a call to another model. As in Triton, a later loop gets them all again."""

    def __init__(self, model: str, version: str, request: Request) -> None:
        caller = require_caller()
        self._parent = current_batch()
        deadline = self._parent.propagate_to(request, caller.instance) if self._parent else math.inf
        self._results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self._first: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._first.set_running_or_notify_cancel()
        self._reply = CallbackReply(partial(_take, self._results, self._first))
        self._kept: list[Result] = []
        self._kept_bytes = 0
        self._again: Iterator[Result] = iter(())
        self._owners: Owners = ()
        self.ended = False
        try:
            request.check_types()
            request.barred = not caller.leads_to_sequences(model)  # Such a call then needs no confirmation.
            owners = self._owners = begin_call(model, request)
        except ShoalError as error:
            self._reply.send(Failure.of(error))
        else:
            self._reply.on_final = partial(_end_call, owners, request)
            self._reply.sender = id(owners[0]) if owners and isinstance(owners[0], OutgoingCalls) else None
            caller.submit(
                model, version, request, self._reply, deadline, owners[0].tether_of(request) if owners else None
            )

    async def first_arrival(self) -> None:
        await asyncio.wrap_future(self._first)

    def __iter__(self) -> Iterator[InferenceResponse]:
        if self.ended and not operator.length_hint(self._again):
            if self._kept_bytes > _MAX_KEPT_BYTES:
                raise TritonModelException("the responses were too large to keep for another loop; put them in a list")
            self._again = iter(self._kept)
        return self

    def __next__(self) -> InferenceResponse:
        if self.ended:
            return InferenceResponse.of(next(self._again))
        result = self._results.get()
        if isinstance(result, Response) and not result.final:
            for owner in self._owners:
                owner.note(result)
            result.acknowledge()
        else:
            self.ended = True
            if isinstance(result, Response) and result.trace and self._parent:
                self._parent.add_child_trace(result.trace)
        self._keep(result)
        return InferenceResponse.of(result)

    def cancel(self) -> None:
        """Asks the other model to stop. If it has begun to answer, whatever it still sends can be read."""
        if self._reply.ask_to_stop:
            self._reply.ask_to_stop()

    def _keep(self, result: Result) -> None:
        size_bytes = tensors.size_of(result.outputs) if isinstance(result, Response) else 0
        self._kept_bytes += max(size_bytes, _LEAST_RESPONSE_BYTES)
        self._kept.append(result)
        if self._kept_bytes > _MAX_KEPT_BYTES:
            self._kept.clear()

    def __del__(self) -> None:
        if not getattr(self, "ended", True):
            self._reply.cancel()


class InferenceRequest:
    """A request that a model has received, or one that it builds in order to call another model."""

    __slots__ = ("_all_outputs", "_execution", "_index", "_request", "_target", "release_flags", "sender", "tensors")
    _execution: Execution
    _index: int
    sender: InferenceResponseSender | None

    def __init__(
        self,
        request_id: Text = "",
        correlation_id: SequenceId | bytes | CorrelationId = 0,
        inputs: Iterable[Tensor] | None = None,
        requested_output_names: Iterable[Text] | None = None,
        model_name: Text | None = None,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: object = None,
        trace: object = None,
        parameters: Parameters | str | None = None,
    ) -> None:
        if inputs is None or requested_output_names is None or model_name is None:
            raise TypeError("an InferenceRequest needs inputs, requested_output_names and model_name")
        if None in (inputs := list(inputs)):
            subject = f"Input tensor for request with id {request_id!r} and model name {model_name!r}"
            raise TritonModelException(f"{subject} should not be empty.")
        if isinstance(correlation_id, float):  # It would be rounded into another sequence's.
            raise TritonModelException("Correlation ID must be integer or string")
        self.tensors = {tensor.name(): tensor for tensor in inputs}
        self.release_flags = RELEASE_ALL
        self._all_outputs: list[str] = []
        self._target = (as_str(model_name), "" if int(model_version) < 0 else str(int(model_version)))
        outputs = tuple(map(as_str, requested_output_names))
        self._request = Request({}, outputs, as_str(request_id), checked_parameters(parameters or {}) or None)
        correlation_id = correlation_id.value if isinstance(correlation_id, CorrelationId) else correlation_id
        self._request.timeout_us = int(timeout)
        self._request.sequence_id = (
            as_str(correlation_id) if isinstance(correlation_id, str | bytes) else int(correlation_id)
        )
        self.set_flags(flags)

    @classmethod
    def received(cls, request: Request, all_outputs: list[str], execution: Execution, index: int) -> "InferenceRequest":
        self = cls.__new__(cls)
        self._request, self._all_outputs, self._execution, self._index = request, all_outputs, execution, index
        self.tensors, self.sender, self.release_flags = {}, None, RELEASE_ALL
        for name, tensor in request.inputs.items():
            self.tensors[name] = Tensor(name, tensor.take_array())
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

    def set_release_flags(self, flags: int) -> None:
        self.release_flags = int(flags)

    def trace(self) -> InferenceTrace:
        return InferenceTrace(self._request.traceparent)

    def parameters(self) -> str:
        return json.dumps(self._request.parameters or {})

    def requested_output_names(self) -> list[str]:
        return list(self._request.outputs or self._all_outputs)

    def is_cancelled(self) -> bool:
        return self._execution.is_cancelled(self._index)

    def get_response_sender(self, *, decoupled: bool = False) -> InferenceResponseSender:
        self.sender = self.sender or InferenceResponseSender(self._execution, self._index, decoupled)
        return self.sender

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        responses = self._submit()
        return responses if decoupled else self._single_response(responses)

    async def async_exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        responses = self._submit()
        await responses.first_arrival()  # A loop over the responses blocks, so other requests get their turn here.
        return responses if decoupled else self._single_response(responses)

    def _single_response(self, responses: ResponseIterator) -> InferenceResponse:
        first = next(responses)
        if responses.ended:
            return first
        model = self._target[0]
        problem = f"Model {model} is using the decoupled transaction policy; use exec(decoupled=True)"
        return InferenceResponse.of(refused_call(model, Failure(Code.UNIMPLEMENTED, problem)))

    def _submit(self) -> ResponseIterator:
        inputs = {name: tensors.Tensor.from_array(tensor.on_host()) for name, tensor in self.tensors.items()}
        return ResponseIterator(*self._target, msgspec.structs.replace(self._request, inputs=inputs))


def _end_call(owners: Owners, call: Request, result: Result) -> None:
    for calls in owners:
        calls.end(call, result)


def _take(results: "queue.SimpleQueue[Result]", first: "concurrent.futures.Future[None]", result: Result) -> None:
    """It holds no reference to the iterator, whose deletion cancels the call."""
    results.put(result)
    if not first.done():
        first.set_result(None)
