"""Finds the batch that a call from a model's code belongs to, and gives the call what it inherits."""

import contextvars
import math
import threading
import weakref
from collections.abc import Sequence
from typing import ClassVar, TypeAlias

from shoal_cluster.backends.calls import OutgoingCalls
from shoal_cluster.backends.execution import Execution, InnerExecution
from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Request, Result
from shoal_cluster.core.tenants import LOWEST_PRIORITY
from shoal_cluster.core.trace import Trace

_THREADS_FAILURE = Failure(Code.INTERNAL, "a call from one of the model's threads has failed")
"""It stands for the real error, which may be another tenant's."""
_UNCHECKED = Failure(Code.INTERNAL, "one of the model's threads has made a call that belongs to no one request")


class ParentBatch:
    """The requests that one call of `execute` has been given."""

    has_seen_tenants: ClassVar[bool] = False

    def __init__(
        self,
        model: str,
        requests: Sequence[Request],
        executions: Sequence[Execution],
        *,
        blocks: bool = True,
    ) -> None:
        """`blocks` says that the instance runs nothing else until the batch's calls have been answered.

        The requests of an iterative model's step may have come in different batches, and so have several `executions`.
        """
        self.requests = requests
        self._model = model
        self.executions = executions
        self._blocks = blocks
        self.older_threads = threading.enumerate()
        self.has_returned = False
        """Whether its call of `execute` has."""
        ParentBatch.has_seen_tenants |= any(request.tenant for request in requests)

    def begin_call(self, target: str, call: Request) -> list[OutgoingCalls]:
        """Returns whom to tell of the call's result. Raises Unavailable if it must not be made."""
        owners = [execution.open_calls() for execution in self.executions]
        if len(owners) == 1:
            owners[0].begin(self._model, target, call)
        elif owners:
            _bar(call, owners)
        return owners

    def propagate_to(self, child: Request, instance: str) -> float:
        """Gives the child the batch's most urgent priority and longest timeout, and returns the latest deadline."""
        requests = self.requests
        priorities = {request.priority for request in requests}
        if 0 in priorities:  # A model's default is more urgent than a batch job.
            priorities.discard(LOWEST_PRIORITY)
        child.priority = min(filter(None, priorities), default=0)
        if len(tenants := {request.tenant for request in requests}) == 1:
            (child.tenant,) = tenants
        if requests and all(request.timeout_us for request in requests):
            child.timeout_us = child.timeout_us or max(request.timeout_us for request in requests)
        own = [instance] if self._blocks else []
        child.callers = tuple({*own, *(name for request in requests for name in request.callers)})
        if any(request.trace for request in requests):
            child.trace = Trace()
        return max((request.deadline or math.inf for request in requests), default=math.inf)

    def add_child_trace(self, trace: Trace) -> None:
        for request in self.requests:
            if request.trace:
                request.trace.children.append(trace)


parent_batch: contextvars.ContextVar[ParentBatch | None] = contextvars.ContextVar("parent_batch", default=None)
open_batches: dict[ParentBatch, None] = {}
"""The batches that have a request without its final result."""
iterating: weakref.WeakKeyDictionary[Execution, None] = weakref.WeakKeyDictionary()
"""The executions of an iterative model, whose threads may work for them between two calls of `execute`."""


class Bystander:
    """Tells an open batch only whether a call has failed, because that call may or may not be its own."""

    def __init__(self, calls: OutgoingCalls) -> None:
        self._calls = calls
        if calls.parent and calls.parent.doubted_since is not None:
            calls.note(_UNCHECKED)

    def tether_of(self, call: Request) -> None:
        return None

    def note(self, result: Result) -> None:
        if isinstance(result, Failure) or result.hides_failure:
            self._calls.note(_THREADS_FAILURE)

    def end(self, call: Request, result: Result) -> None:
        self.note(result)


Owners: TypeAlias = Sequence[OutgoingCalls | Bystander]


def current_batch() -> ParentBatch | None:
    """A task that outlives the batch which created it keeps that one's context, while it works for others."""
    batch = parent_batch.get()
    return batch if batch and (not batch.has_returned or batch in open_batches) else None


def begin_call(target: str, call: Request) -> Owners:
    """A call from a thread that the model started belongs to the only open batch that could have made it."""
    if batch := current_batch():
        return batch.begin_call(target, call)
    # The open batch may be another tenant's if its request has ended, or another request's between two turns.
    if ParentBatch.has_seen_tenants or iterating:
        return _bystanders_of(call)
    candidates = list(open_batches)
    if len(candidates) > 1 and call.sequence_id:
        matching = [b for b in candidates if any(request.sequence_id == call.sequence_id for request in b.requests)]
        candidates = matching or candidates
    if len(candidates) == 1:
        if threading.current_thread() in candidates[0].older_threads and not call.barred:
            for execution in candidates[0].executions:  # The thread may be working for nobody, and not in a second run.
                execution.open_calls().has_uncounted = True
        return candidates[0].begin_call(target, call)
    return _bystanders_of(call) if candidates else []


def _bar(call: Request, suspects: list[OutgoingCalls]) -> None:
    for calls in suspects:
        calls.has_uncounted = True
    call.barred = True


def _bystanders_of(call: Request) -> list[Bystander]:
    executions = [execution for batch in list(open_batches) for execution in batch.executions]
    executions += filter(None, (reference() for reference in iterating.keyrefs()))
    _bar(call, suspects := [execution.open_calls() for execution in dict.fromkeys(executions)])
    return list(map(Bystander, suspects))


class OpenBatch(InnerExecution):
    """An execution that keeps its batch among the open ones until each of its requests has ended."""

    def __init__(self, outer: Execution, model: str, requests: Sequence[Request], *, blocks: bool) -> None:
        super().__init__(outer)
        self.takes_late_results = outer.takes_late_results
        self.batch = ParentBatch(model, requests, (outer,), blocks=blocks)
        self._unfinished = set(range(len(requests)))
        open_batches[self.batch] = None

    def emit(self, index: int, result: Result) -> None:
        if result.final:
            self.finished([index])
        self._outer.emit(index, result)

    def spoil(self, index: int, failure: Failure) -> None:
        self.finished([index])
        self._outer.spoil(index, failure)

    def finished(self, indices: Sequence[int]) -> None:
        self._unfinished.difference_update(indices)
        if not self._unfinished:
            open_batches.pop(self.batch, None)
