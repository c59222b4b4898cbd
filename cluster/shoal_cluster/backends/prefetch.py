"""Uploads the next batch to the GPU while the model computes the current one."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from operator import is_
from typing import Any

from shoal_cluster.backends.base import StagedBatch
from shoal_cluster.core.request import Request

_BATCHES = 2  # These are the batch that is about to run and the one after it.


class Prefetcher:
    """A thread that stages the batch that is expected to run next.

    If that batch is overtaken, merged with another or partly cancelled, the backend stages the real one itself.
    """

    def __init__(
        self,
        prepare: Callable[[Sequence[Request]], Sequence[Request]],
        stage: Callable[[Sequence[Request]], dict[str, Any]],
    ) -> None:
        self._prepare = prepare
        self._stage = stage
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._staged: deque[tuple[Sequence[Request], Future[StagedBatch]]] = deque(maxlen=_BATCHES)

    def expect(self, requests: Sequence[Request]) -> None:
        """Starts to stage the next batch. Call it whenever that batch may have changed."""
        is_known = any(_same(expected, requests) for expected, _ in self._staged.copy())
        if not is_known and not any(tensor.reference for request in requests for tensor in request.inputs.values()):
            self._staged.append((requests, self._thread.submit(self._prefetch, requests)))

    def take(self, requests: Sequence[Request]) -> StagedBatch | None:
        for expected, staged in self._staged.copy():
            if _same(expected, requests):
                return None if staged.exception() else staged.result()
        return None

    def _prefetch(self, requests: Sequence[Request]) -> StagedBatch:
        batch = StagedBatch(self._prepare(requests))
        batch.inputs = self._stage(batch)
        return batch


def _same(first: Sequence[Request], second: Sequence[Request]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))
