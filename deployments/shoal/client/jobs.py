"""Runs a model over many rows, with just enough of them in flight to keep its instances busy."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import math
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, TypeAlias, TypeVar

import msgspec

from shoal.client.connection import Connection, start, wait
from shoal.protocols.parameters import count
from shoal_cluster.config.spec import Capacity, TensorSpec
from shoal_cluster.core.errors import (
    Applied,
    Cancelled,
    Code,
    InvalidRequest,
    ModelError,
    NotFound,
    OutcomeUnknown,
    ShoalError,
)
from shoal_cluster.core.request import Request
from shoal_cluster.core.rows import join_rows
from shoal_cluster.core.tensors import Array, Tensor, to_tensor

T = TypeVar("T")
Answer: TypeAlias = dict[str, Array] | ShoalError
"""One row's outputs, or why it has none."""
_Row: TypeAlias = dict[str, Tensor] | InvalidRequest
_Chunk: TypeAlias = concurrent.futures.Future[list[Answer]]

_FIRST_BACKOFF_S = 0.05
_MAX_BACKOFF_S = 1
_RECOUNT_S = 2
_READ_AHEAD = 4
"""Answers wait for earlier ones up to this many times the rows in flight, so one slow batch idles no instance."""
_ROWS_OWN = (Code.INVALID_ARGUMENT, Code.INTERNAL, Code.UNKNOWN, Code.OUT_OF_RANGE, Code.RESOURCE_EXHAUSTED)


@dataclass
class BatchJob:
    """One model, and how its rows are to be run."""

    connection: Connection
    model: str
    version: str
    priority: int
    outputs: Sequence[str]
    wait_s: float
    batches_per_instance: int = 2
    """One runs, and one waits at the instance."""
    capacity: Capacity = field(init=False)

    def __post_init__(self) -> None:
        """Raises ShoalError if no row could succeed."""
        count("priority", self.priority)
        self._has_found_model = False
        self.capacity = wait(self._patiently(partial(self.connection.capacity, self.model, self.version)))
        self._has_found_model = True
        self._recount: concurrent.futures.Future[None] | None = None
        self._counted = monotonic()
        if not self.capacity.is_plain:
            raise InvalidRequest(f"model {self.model!r} has sequences or streams its answers; use infer_async")
        self.require_known("output", self.outputs, self.capacity.outputs)

    @property
    def batch_rows(self) -> int:
        return max(self.capacity.max_batch_size, 1)

    @property
    def required_inputs(self) -> list[str]:
        return [name for name, wanted in self.capacity.inputs.items() if not wanted.optional]

    def require_known(self, kind: str, names: Iterable[str], known: Mapping[str, TensorSpec]) -> None:
        if unknown := [name for name in names if name not in known]:
            raise InvalidRequest(f"model {self.model!r} has no {kind} {unknown[0]!r}; its {kind}s are {list(known)}")

    def run(self, rows: Iterable[Any]) -> Generator[Answer, None, None]:
        """Yields an answer for each row, in order, or raises an error that is no row's own."""
        source, chunks = map(self._tensors_of, rows), deque[_Chunk]()
        try:
            while batch := list(itertools.islice(source, self.batch_rows)):
                chunks.append(start(self._answers(batch)))
                yield from self._make_room(chunks)
            while chunks:
                yield from chunks[0].result()
                chunks.popleft()
        finally:
            for future in filter(None, [self._recount, *chunks]):
                future.cancel()

    def _make_room(self, chunks: deque[_Chunk]) -> Iterator[Answer]:
        if monotonic() > self._counted + _RECOUNT_S and (not self._recount or self._recount.done()):
            self._counted, self._recount = monotonic(), start(self._count_instances())
        limit = self.batches_per_instance * self.capacity.instances
        while True:
            running = [future for future in chunks if not future.done()]
            if chunks and chunks[0] not in running:
                yield from chunks.popleft().result()
            elif len(running) < limit and len(chunks) < _READ_AHEAD * limit:
                return
            else:
                concurrent.futures.wait(running, return_when=concurrent.futures.FIRST_COMPLETED)

    async def _count_instances(self) -> None:
        with contextlib.suppress(ShoalError):  # The rows themselves wait for the model, or report it.
            self.capacity = await self.connection.capacity(self.model, self.version)

    async def _answers(self, rows: list[_Row]) -> list[Answer]:
        """Halves a batch that fails, until each bad row is alone."""
        try:
            request = Request(_joined(rows), tuple(self.outputs), priority=self.priority, may_split=True)
            request.ensure_key()
            return self._by_row(await self._patiently(partial(self._infer, request)), len(rows))
        except ShoalError as error:
            if error.code not in _ROWS_OWN or error.retryable or error.applied is Applied.UNKNOWN:
                raise
            if len(rows) == 1 or error.applied:
                return [error] * len(rows)
        middle = len(rows) // 2
        return await self._answers(rows[:middle]) + await self._answers(rows[middle:])

    async def _infer(self, request: Request) -> dict[str, Tensor]:
        sent, own = monotonic(), msgspec.structs.replace(request, inputs=dict(request.inputs))
        try:
            (response,) = [
                each async for each in self.connection.responses(self.model, self.version, own, lambda: None)
            ]
        except OutcomeUnknown:
            request.doubt(sent)
            raise
        return response.outputs

    async def _patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        """Repeats a call while the server or the model is away. A tenant's limit is waited for without end."""
        backoff_s, until = _FIRST_BACKOFF_S, math.inf
        while True:
            try:
                return await call()
            except ShoalError as error:
                is_unloaded = self._has_found_model and isinstance(error, NotFound)
                until = math.inf if error.retry_after_s else min(until, monotonic() + self.wait_s)
                if not (error.retryable or is_unloaded or isinstance(error, OutcomeUnknown | Cancelled)):
                    raise
                if monotonic() >= until:
                    raise
                await asyncio.sleep(error.retry_after_s or backoff_s)
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)

    def _tensors_of(self, row: Any) -> _Row:
        """Copies the row at once, as its iterable may reuse it."""
        try:
            self.require_known("input", named := self._named(row), self.capacity.inputs)
            return {name: self._tensor_of(name, value) for name, value in named.items()}
        except InvalidRequest as error:
            return error

    def _named(self, row: Any) -> Mapping[str, Any]:
        if isinstance(row, Mapping):
            return row
        if len(names := self.required_inputs) != 1:
            raise InvalidRequest(f"model {self.model!r} takes {names}; make each row a dict with those keys")
        return {names[0]: row}

    def _tensor_of(self, name: str, value: Any) -> Tensor:
        """A plain string or number may stand for an array of one."""
        wanted = self.capacity.inputs[name]
        tensor = to_tensor(name, [value], wanted.datatype)
        shape = tensor.shape if self.capacity.max_batch_size else tensor.shape[1:]
        return tensor.with_shape(shape + (1,) * (len(wanted.shape) - len(shape)))

    def _by_row(self, outputs: dict[str, Tensor], rows: int) -> list[Answer]:
        arrays = {name: tensor.to_array() for name, tensor in outputs.items()}
        if not self.capacity.max_batch_size:
            return [arrays]
        if odd := [name for name, array in arrays.items() if array.shape[:1] != (rows,)]:
            raise ModelError(f"output {odd[0]!r} of model {self.model!r} does not have a row for each row of input")
        return [{name: array[row] for name, array in arrays.items()} for row in range(rows)]


def _joined(rows: list[_Row]) -> dict[str, Tensor]:
    """Raises InvalidRequest if the rows cannot be one batch."""
    valid = [row for row in rows if not isinstance(row, InvalidRequest)]
    if len(valid) < len(rows):
        raise next(row for row in rows if isinstance(row, InvalidRequest))
    if len({frozenset((name, t.datatype, t.shape) for name, t in row.items()) for row in valid}) > 1:
        raise InvalidRequest("the rows differ in their inputs")
    return join_rows(valid) if len(valid) > 1 else valid[0]
