"""The connection between a running batch and whoever waits for its results."""

import logging
import threading

from shoal_cluster.backends.calls import OutgoingCalls
from shoal_cluster.core.errors import Code, InvalidRequest, ModelError
from shoal_cluster.core.request import Failure, Request, Response, Result
from shoal_cluster.core.tensors import copies_of

_opening_calls = threading.Lock()
_log = logging.getLogger(__name__)


class Execution:
    """A running batch's channel for cancellations and for a decoupled model's responses. Any thread may call it."""

    takes_late_results = False
    """Whether a model that is not decoupled may `emit` a result after its batch has returned."""
    is_alone = False
    """Whether its request must not share an iterative model's steps with others."""
    calls: OutgoingCalls | None = None
    """It is None until the model calls another."""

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

    def refuse(self, index: int, failure: Failure) -> None:
        """Ends a request that the model has never seen."""
        self.emit(index, failure)

    def spoil(self, index: int, failure: Failure) -> None:
        """Ends a request because the model has raised while it ran together with others."""
        self.emit(index, failure)

    def open_calls(self) -> OutgoingCalls:
        with _opening_calls:
            self.calls = self.calls or self._new_calls()
        return self.calls

    def _new_calls(self) -> OutgoingCalls:
        """A warm-up runs only once, so its calls need no keys."""
        return OutgoingCalls(Request({}))


class InnerExecution(Execution):
    """An execution that changes what is emitted, and leaves the rest to another."""

    def __init__(self, outer: Execution) -> None:
        self._outer = outer
        self.is_alone = outer.is_alone

    def is_cancelled(self, index: int) -> bool:
        return self._outer.is_cancelled(index)

    def has_room(self, index: int) -> bool:
        return self._outer.has_room(index)

    def is_filler(self, index: int) -> bool:
        return self._outer.is_filler(index)

    def refuse(self, index: int, failure: Failure) -> None:
        self._outer.refuse(index, failure)

    def spoil(self, index: int, failure: Failure) -> None:
        self._outer.spoil(index, failure)

    def open_calls(self) -> OutgoingCalls:
        return self._outer.open_calls()


class BufferedExecution(InnerExecution):
    """An execution that collects all of a decoupled model's responses."""

    def __init__(self, size: int, outer: Execution | None = None) -> None:
        super().__init__(outer or Execution())
        self.is_spoiled = False
        self._results: list[list[Result]] = [[] for _ in range(size)]
        self._finals = threading.Semaphore(0)

    def refuse(self, index: int, failure: Failure) -> None:
        self.spoil(index, failure)

    def spoil(self, index: int, failure: Failure) -> None:
        self.is_spoiled = True
        self.emit(index, failure)

    def emit(self, index: int, result: Result) -> None:
        if isinstance(result, Response):  # The model may reuse its arrays for the next response.
            result.outputs = copies_of(result.outputs)
        self._results[index].append(result)
        if result.final:
            self._finals.release()

    def wait(self) -> list[list[Result]]:
        """Returns the results of each request, once every request has had its final one."""
        for _ in self._results:
            self._finals.acquire()
        return self._results


def failure_of(model: str, error: BaseException) -> Failure:
    """Also logs the traceback for the operator."""
    if isinstance(error, InvalidRequest):
        return Failure.of(error)
    is_expected = isinstance(error, ModelError)
    reason = str(error) if is_expected else f"{type(error).__name__}: {error}"
    _log.error("model %r failed: %r", model, reason, exc_info=None if is_expected else error)
    return Failure.from_text(Code.INTERNAL, f"Failed to process the request(s) for model {model!r}, message: {reason}")
