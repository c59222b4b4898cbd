"""Brings the next batch onto the GPU while the model computes the one before."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from operator import is_
from typing import Any

from shoal_cluster.backends.base import StagedBatch
from shoal_cluster.core.request import Request

_BATCHES = 2  # The one that is about to be taken, and the next.


class Lookahead:
    """Only a guess: a batch that is overtaken, joined with another or partly cancelled is simply staged again."""

    def __init__(
        self,
        prepare: Callable[[Sequence[Request]], Sequence[Request]],
        stage: Callable[[Sequence[Request]], dict[str, Any]],
    ) -> None:
        self._prepare = prepare
        self._stage = stage
        self._thread = ThreadPoolExecutor(1, "lookahead")
        self._ahead: deque[tuple[Sequence[Request], Future[StagedBatch]]] = deque(maxlen=_BATCHES)

    def expect(self, requests: Sequence[Request]) -> None:
        """Call it with the next batch, whenever that may have changed."""
        is_known = any(expected is requests for expected, _ in self._ahead.copy())
        if not is_known and not any(tensor.reference for request in requests for tensor in request.inputs.values()):
            self._ahead.append((requests, self._thread.submit(self._bring, requests)))

    def take(self, requests: Sequence[Request]) -> StagedBatch | None:
        for expected, staged in self._ahead.copy():
            if len(expected) == len(requests) and all(map(is_, expected, requests)):
                return None if staged.exception() else staged.result()
        return None

    def _bring(self, requests: Sequence[Request]) -> StagedBatch:
        batch = StagedBatch(self._prepare(requests))
        batch.inputs = self._stage(batch)
        return batch
