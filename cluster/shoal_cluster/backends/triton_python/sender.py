"""The response sender of Triton's Python API."""

import threading

from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.triton_python.messages import InferenceResponse, TritonModelException
from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Response, Result

FINAL = 1
_NO_RESPONSE = Failure(
    Code.INTERNAL, "execute returned no response, and none was sent; return a list with one for each request"
)


class InferenceResponseSender:
    """The object through which a model sends the responses to one request, from any thread."""

    def __init__(self, execution: Execution, index: int, decoupled: bool) -> None:
        self._execution = execution
        self._index = index
        self._decoupled = self._emits = decoupled
        self._lock = threading.Lock()
        self._answered = threading.Event() if not decoupled else None
        self._result: Result | None = None
        self.closed = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if self.closed:
            raise TritonModelException("Unable to send response. Response sender has been closed.")
        if response is None and not flags & FINAL:
            raise TritonModelException("send needs a response, or the flag TRITONSERVER_RESPONSE_COMPLETE_FINAL")
        if self._decoupled:
            result = response.to_result() if response else Response({})
            if isinstance(result, Response):
                result.final = bool(flags & FINAL)
            self._execution.emit(self._index, result)
        elif response and self._result:
            raise TritonModelException("Non-decoupled model cannot send more than one response.")
        elif not self._result:
            self._answer(response.to_result() if response else _NO_RESPONSE)
        self.closed = bool(flags & FINAL)

    @property
    def has_answered(self) -> bool:
        """Whether a model that is not decoupled has sent its one response."""
        return self._result is not None

    def is_cancelled(self) -> bool:
        return self._execution.is_cancelled(self._index)

    def result_after_execute(self) -> Result | None:
        """For a model that is not decoupled, returns its one result, or None if that will be emitted later."""
        assert self._answered
        with self._lock:
            self._emits = not self._result and self._execution.takes_late_results
            if self._emits:
                return None
        self._answered.wait()
        return self._result

    def _answer(self, result: Result) -> None:
        assert self._answered
        with self._lock:
            self._result = result
            if self._emits:
                self._execution.emit(self._index, result)
        self._answered.set()

    def __del__(self) -> None:
        if self._emits and not (self.closed or self._result):
            # Without a final response the client would wait forever. Another thread sends it, because the garbage
            # collector may have called this method while this thread holds the link's lock.
            last = Response({}) if self._decoupled else _NO_RESPONSE
            threading.Thread(target=self._execution.emit, args=(self._index, last), daemon=True).start()
