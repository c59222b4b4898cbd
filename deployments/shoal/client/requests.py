"""The client's request object, which gives access to every option and copies no input that it need not."""

import contextlib
import enum
import math
import sys
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, TypedDict

import msgspec
import numpy as np

from shoal.client.connection import Connection, naming_key
from shoal.client.responses import Allocator, Future, Response, ResponseFuture, make_response
from shoal.client.turns import turns_of
from shoal.protocols.parameters import apply_parameters, text
from shoal_cluster.core import request as core
from shoal_cluster.core.errors import InvalidRequest, ShoalError
from shoal_cluster.core.request import mint_request_id
from shoal_cluster.core.tensors import DTYPES, Tensor, datatype_of, is_untyped, show_shape, to_tensor
from shoal_cluster.core.trace import Trace


@dataclass(frozen=True)
class Input:
    """One input of a request, in the form in which the caller gave it."""

    name: str
    data: Any
    dims: Sequence[int] | None

    async def to_tensor(self, connection: Connection, model: str, version: str) -> Tensor:
        data, shape = self.data, None if self.dims is None else tuple(map(int, self.dims))
        is_reference = (ray := sys.modules.get("ray")) and isinstance(data, ray.ObjectRef)
        is_raw = isinstance(data, bytes | bytearray) or (isinstance(data, memoryview) and data.format == "B")
        if is_untyped(data):
            datatypes = await connection.datatypes(model, version)
            return self._with_dims(to_tensor(self.name, data, datatypes.get(self.name, "")))
        if not is_reference and not is_raw:
            return self._with_dims(self._from_array())
        if shape is None and is_raw:
            raise InvalidRequest(f"input {self.name!r} is a plain buffer, which has no shape; give its dims")
        # A buffer or an ObjectRef has no datatype of its own, so the model's is assumed.
        datatype = "" if shape is None else (await connection.datatypes(model, version)).get(self.name, "UINT8")
        if is_reference:
            return await connection.refer_to(data, datatype, shape)
        return Tensor(datatype, shape or (), memoryview(data).cast("B") if len(data) else b"")

    def _from_array(self) -> Tensor:
        try:
            foreign = hasattr(self.data, "__dlpack__") and not isinstance(self.data, np.ndarray)
            array = np.from_dlpack(self.data) if foreign else np.asarray(self.data)
            datatype = datatype_of(array.dtype)
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            raise InvalidRequest(f"input {self.name!r} must be an array in host memory: {error}") from None
        if datatype == "BYTES" or not array.size or not array.flags.c_contiguous:
            return to_tensor(self.name, array)
        return Tensor(datatype, array.shape, array.reshape(-1).view(DTYPES["UINT8"]).data)

    def _with_dims(self, tensor: Tensor) -> Tensor:
        if self.dims is None:
            return tensor
        if math.prod(self.dims) != (size := math.prod(tensor.shape)):
            raise InvalidRequest(
                f"input {self.name!r} has {size} elements, which dims {show_shape(self.dims)} do not hold"
            )
        return tensor.with_shape(tuple(map(int, self.dims)))


class SequenceFlags(enum.Flag):
    """Marks a request as the first step of its sequence, the last, or both."""

    NONE = 0
    START = 1
    END = 2


class RequestOptions(TypedDict, total=False):
    """Keywords that set the attributes of a `Request`. `start` and `end` add to its flags."""

    id: str
    request_id: int | str | None
    correlation_id: int | str
    flags: SequenceFlags
    start: bool
    end: bool
    priority: int
    timeout_s: float
    parameters: Mapping[str, bool | int | float | str]
    outputs: Sequence[str]
    allocator: Allocator | None
    trace: bool


@dataclass(eq=False)
class Request:
    """An inference request, made by `Server.create_request`. Setting a wrong value raises InvalidRequest."""

    _connection: Connection = field(repr=False)
    model: str
    version: int | None = None
    id: str = ""
    """The response carries the same ID."""
    request_id: int | str | None = None
    """Requests with the same key are applied once. 0 means no key. With None, a sequence's step gets a new key."""
    correlation_id: int | str = 0
    flags: SequenceFlags = SequenceFlags.NONE
    priority: int = 0
    """1 is the most urgent, 0 the model's default, and `LOWEST_PRIORITY` that of batch jobs."""
    timeout_s: float = 0
    """The request may wait this long in a queue. 0 means no limit."""
    parameters: Mapping[str, bool | int | float | str] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    """If it is empty, every output is returned."""
    allocator: Allocator | None = None
    trace: bool = False
    """Whether the final response carries a `Trace`."""

    def __post_init__(self) -> None:
        self._inputs: dict[tuple[str, str], Input] = {}
        self._validated()
        self._submitted = False

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name not in self.__dataclass_fields__:
            raise AttributeError(f"a request has no attribute {name!r}")
        if name in ("parameters", "outputs"):  # Immutable copies cannot be changed without being checked.
            value = MappingProxyType(dict(value)) if name == "parameters" else tuple(value)
        checked = not name.startswith("_") and hasattr(self, "_submitted")
        if checked:
            self._require_unsubmitted()
        before = vars(self).get(name)
        super().__setattr__(name, value)
        try:
            if checked:
                self._validated()
        except InvalidRequest:
            super().__setattr__(name, before)
            raise

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._inputs))

    def add_input(self, name: str, data: Any, *, dims: Sequence[int] | None = None, policy: str | None = None) -> None:
        """Takes an array, a DLPack tensor, a buffer with its `dims`, or an ObjectRef.

        With `policy`, it is the buffer for the instances under that host policy. Leave the data as it is until
        the future's `inputs_released` is done.
        """
        self._require_unsubmitted()
        if (name, policy or "") in self._inputs:
            raise InvalidRequest(f"input {name!r} has that buffer already; remove it first")
        self._inputs[name, policy or ""] = Input(name, data, None if dims is None else tuple(dims))

    def remove_input(self, name: str) -> list[Any]:
        """Removes an input and returns its buffers."""
        self._require_unsubmitted()
        if name not in self.inputs:
            raise InvalidRequest(f"the request has no input {name!r}; its inputs are {self.inputs}")
        return [self._inputs.pop(key).data for key in list(self._inputs) if key[0] == name]

    def remove_all_inputs(self) -> list[Any]:
        self._require_unsubmitted()
        return [buffer for name in self.inputs for buffer in self.remove_input(name)]

    def infer(self) -> Response:
        future = self.infer_async()
        try:
            return future.result()
        finally:
            future.cancel()

    def infer_async(self) -> ResponseFuture:
        """Submits the request, which can be done once. Steps of one sequence run in the order of these calls."""
        self._require_unsubmitted()
        self._submitted, released = True, Future()
        released.set_running_or_notify_cancel()  # This stops one waiter from cancelling it for the others.
        buffers = [entry.data for entry in self._inputs.values()]

        def release() -> None:
            if not released.done():
                released.set_result(buffers)

        return ResponseFuture(self._responses(release), released, release)

    async def _responses(self, release: Callable[[], None]) -> AsyncGenerator[Response, None]:
        request, version = self._validated(), "" if self.version is None else str(self.version)
        is_own_key = request.number is not None and not (request.start and request.end)
        if self.request_id is None and self.correlation_id and not is_own_key:
            request.request_id = mint_request_id()
        turns, sequence = turns_of(self._connection), (self.model, self.correlation_id)
        turn = turns.take(sequence, request, is_new=self.request_id is None)
        async with turn if self.correlation_id else contextlib.nullcontext():
            by_policy: dict[str, dict[str, Tensor]] = {}
            for (name, policy), entry in self._inputs.items():
                by_policy.setdefault(policy, {})[name] = await entry.to_tensor(self._connection, self.model, version)
            request.inputs = by_policy.pop("", {})
            request.by_policy = by_policy or None
            request.may_split = any(tensor.shape[:1] > (1,) for tensor in request.inputs.values())
            while True:
                sent = msgspec.structs.replace(request, inputs=dict(request.inputs))  # A gateway changes its request.
                try:
                    async with contextlib.aclosing(
                        self._connection.responses(self.model, version, sent, release)
                    ) as responses:
                        with naming_key(request.request_id):
                            async for response in responses:
                                response.stepped |= bool(self.correlation_id)
                                yield make_response(self.model, self.id, response, self.allocator)
                                response.acknowledge()
                    return
                except ShoalError as error:
                    if "sequence_step" in self.parameters or not turns.lose_count(sequence, request, error):
                        raise

    def _validated(self) -> core.Request:
        """Returns the server's form of this request without its inputs, checked as a router would check it."""
        if not isinstance(self.timeout_s, int | float) or not 0 <= self.timeout_s < 1e12:
            raise InvalidRequest("timeout_s must be a number of seconds, or 0 for none")
        if not isinstance(self.flags, SequenceFlags):
            raise InvalidRequest("flags must be made of SequenceFlags.START and SequenceFlags.END")
        request = core.Request({}, tuple(self.outputs), text("id", str(self.id)), trace=Trace() if self.trace else None)
        reserved = {
            "priority": self.priority,
            "timeout": math.ceil(self.timeout_s * 1e6),
            "request_id": self.request_id or 0,
            "sequence_id": self.correlation_id,
            "sequence_start": SequenceFlags.START in self.flags,
            "sequence_end": SequenceFlags.END in self.flags,
        }
        if taken := sorted(reserved.keys() & self.parameters.keys()):
            raise InvalidRequest(f"the parameters {taken} are reserved; use the request's own attributes")
        apply_parameters(request, {**self.parameters, **reserved})
        return request

    def _require_unsubmitted(self) -> None:
        if self._submitted:
            raise InvalidRequest("the request has been submitted, and can be neither changed nor submitted again")
