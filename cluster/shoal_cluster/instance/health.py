"""Decides when an instance that still answers is broken, and should be replaced."""

from collections.abc import Callable, Sequence

import msgspec

from shoal_cluster.backends.calls import OutgoingCalls
from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.runner import BatchResults, Runner
from shoal_cluster.core.errors import Applied
from shoal_cluster.core.request import Failure, Request, Response
from shoal_cluster.core.tensors import size_of

_MAX_SAMPLE_BYTES = 16 * 2**20
_decode = msgspec.msgpack.Decoder(Request).decode


class HealthCheck:
    """Counts failed batches. A run of them may be the clients' fault, so it looks for evidence before it gives up."""

    def __init__(self, runner: Runner, on_failure: Callable[[], object] = lambda: None) -> None:
        self.peer_served = False
        """Whether another instance has served a request that this one has failed."""
        self.is_needed: Callable[[], bool] = lambda: False
        """Says whether it holds a sequence that has not failed, which other clients' bad steps must not cost."""
        self._runner = runner
        self._on_failure = on_failure
        self._failures = 0
        self._raised = False
        self._sample = b""
        """A request that the model has served. It is run again to tell a broken model from bad inputs."""
        self._wants_sample = not (runner.spec.stateful or runner.spec.decoupled)

    def run(self, requests: Sequence[Request], execution: Execution) -> BatchResults:
        candidate = self._wants_sample and _copy_of(requests[0])  # The model may change its inputs in place.
        outcome = self._runner.run(requests, execution)
        calls = execution.calls
        if calls and calls.is_void:
            return outcome
        if candidate and isinstance(outcome.results[0], Response) and not (calls and calls.applied is not Applied.NO):
            self._sample, self._wants_sample = candidate, False
        if not isinstance(outcome.results[0], Failure) or not all(isinstance(r, Failure) for r in outcome.results):
            self._failures = 0
        elif any(isinstance(result, Failure) and result.is_fault for result in outcome.results):
            self._failures, self._raised = self._failures + 1, outcome.raised
            self._on_failure()
        return outcome

    def problem(self) -> str:
        """Returns why this instance should be replaced, or "" if it is healthy."""
        if self._failures >= self._runner.spec.options.max_consecutive_failures:
            failed = f"its last {self._failures} batches failed"
            if self.peer_served:
                return f"{failed}, and another instance served what it could not"
            if self._sample and isinstance(self._runner.run([_decode(self._sample)], NoEffects()).results[0], Failure):
                return f"{failed}, and so did a request that it had served before"
            if self._raised and not self._sample and not self.is_needed():
                return failed
            self._failures = 0 if self._sample else self._failures
        try:
            return "" if self._runner.backend.is_healthy() else "its model says that it is not ready"
        except Exception as error:
            return f"its model's readiness check raised {error!r}"


class NoEffects(Execution):
    """The execution of a request that no client has sent, which therefore must not advance a sequence."""

    def _new_calls(self) -> OutgoingCalls:
        return OutgoingCalls(None)


def _copy_of(request: Request) -> bytes:
    if size_of(request.inputs) > _MAX_SAMPLE_BYTES:
        return b""
    return msgspec.msgpack.encode(msgspec.structs.replace(request, deadline=None, trace=None, request_id=0))
