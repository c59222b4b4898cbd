"""The arbiter of a Redis journal's views, in Ray's key-value store."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from time import monotonic
from typing import TypeVar

import msgspec

from shoal_cluster.runtime import ray_internals
from shoal_cluster.runtime.journal.engine import Unreachable
from shoal_cluster.runtime.journal.views import Grant

T = TypeVar("T")

_NAMESPACE = "shoal.journal"  # It is no one server's, because the journal outlives each and may serve several.
_TIMEOUT_S = 3
_LOOK_EVERY_S = 2
_LOOK_S = 0.2


class RayArbiter:
    """Its calls run on a thread of their own, because Ray's wait for as long as the head is down."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "arbiter")
        self._call: Future[object] | None = None
        self._looked_at = monotonic()

    def latest(self, birth: str) -> Grant | None:
        return self._run(partial(self._latest, birth), _TIMEOUT_S)

    def propose(self, birth: str, grant: Grant) -> Grant:
        def put() -> Grant:
            key = f"{birth}/{grant.number:012}"
            ray_internals.kv_put(_NAMESPACE, key, msgspec.msgpack.encode(grant), False)
            for old in self._keys(birth)[:-2]:
                ray_internals.kv_delete(_NAMESPACE, old)
            return self._latest(birth) or grant

        return self._run(put, _TIMEOUT_S)

    def overrules(self, birth: str, term: str) -> bool:
        if monotonic() < self._looked_at + _LOOK_EVERY_S:
            return False
        self._looked_at = monotonic()
        try:
            latest = self._run(partial(self._latest, birth), _LOOK_S)
        except Unreachable:
            return False
        return latest is not None and latest.term != term

    def _keys(self, birth: str) -> list[str]:
        return sorted(ray_internals.kv_keys(_NAMESPACE, f"{birth}/"))

    def _latest(self, birth: str) -> Grant | None:
        while keys := self._keys(birth):
            if data := ray_internals.kv_get(_NAMESPACE, keys[-1]):
                return msgspec.msgpack.decode(data, type=Grant)
        return None

    def _run(self, work: Callable[[], T], timeout_s: float) -> T:
        silent = Unreachable("Ray's head, which records the changes among its replicas, does not answer")
        if self._call and not self._call.done():
            raise silent
        self._call = call = self._thread.submit(work)  # type: ignore[assignment]
        try:
            return call.result(timeout_s)
        except Exception:  # Ray raises errors of several kinds when it gives up on its head.
            raise silent from None
