"""The connection between a running batch and whoever waits for its results."""

import threading
from collections.abc import Sequence

from shoal_cluster.core.request import Request, Response, Result
from shoal_cluster.core.tensors import Tensor


class Execution:
    """A running batch's channel for cancellations and for a decoupled model's responses. Any thread may call it."""

    takes_late_results = False
    """Whether a model that is not decoupled may `emit` a result after its batch has returned."""
    calls_sequences = False
    """Whether the model has tried to call a sequence from this batch."""

    def is_cancelled(self, index: int) -> bool:
        return False

    def has_room(self, index: int) -> bool:
        """Says whether the request's reader is keeping up."""
        return True

    def is_filler(self, index: int) -> bool:
        """Says whether the request only fills an empty slot."""
        return False

    def emit(self, index: int, result: Result) -> None:
        """Sends one result of a decoupled model. It blocks while the reader is too far behind."""
        raise NotImplementedError

    def parent_of(self, call: Request, requests: Sequence[Request]) -> Request | None:
        """Returns the request from whose key that of a call to another model derives, if there is one.

        It may block before a call to a sequence. It raises Unavailable if the call must not be made.
        """
        return requests[0] if len(requests) == 1 else None


class BufferedExecution(Execution):
    """An execution that collects all of a decoupled model's responses."""

    def __init__(self, size: int, within: Execution | None = None) -> None:
        self._within = within or Execution()
        self._results: list[list[Result]] = [[] for _ in range(size)]
        self._finals = threading.Semaphore(0)

    def is_cancelled(self, index: int) -> bool:
        return self._within.is_cancelled(index)

    def is_filler(self, index: int) -> bool:
        return self._within.is_filler(index)

    def parent_of(self, call: Request, requests: Sequence[Request]) -> Request | None:
        return self._within.parent_of(call, requests)

    def emit(self, index: int, result: Result) -> None:
        if isinstance(result, Response):  # The model may reuse its arrays for the next response.
            result.outputs = {name: Tensor(t.datatype, t.shape, bytes(t.data)) for name, t in result.outputs.items()}
        self._results[index].append(result)
        if result.final:
            self._finals.release()

    def wait(self) -> list[list[Result]]:
        """Returns the results of each request, once every request has had its final one."""
        for _ in self._results:
            self._finals.acquire()
        return self._results
