"""Answers a gateway's requests from its response cache, and counts the hits and misses.

A request is cached only if it is certain which revisions will serve it, and its key names them. An ensemble's steps
find their members later, so its key also says since when each member's revisions have been as they are. If they change
while the request runs, even back again, its response is stored under a key that no request will have.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable
from time import perf_counter_ns
from typing import NamedTuple

import msgspec

from shoal_cluster.config.ensemble import EnsembleStep, steps_of
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Request, Response, Result
from shoal_cluster.core.tenants import name_of
from shoal_cluster.core.tensors import copies_of, size_of
from shoal_cluster.routing.served_model import ServedModel
from shoal_cluster.scheduling.messages import Timing
from shoal_cluster.scheduling.routing_table import RoutingTable

_ENTRY_BYTES = 1024  # This is roughly the memory of an entry without its tensors.


def cache_key(revisions: str, request: Request) -> bytes | None:
    """Returns None for a request whose response must not be shared. Triton's key ignores shapes and parameters."""
    if request.by_policy or request.trace or any(tensor.reference for tensor in request.inputs.values()):
        return None
    facts = (
        revisions,
        request.inputs,
        request.outputs,
        request.parameters,
        request.addressing,
        name_of(request.tenant),
    )
    return hashlib.sha256(msgspec.msgpack.encode(facts, order="deterministic")).digest()


class ResponseCache:
    """A bounded table of responses, which drops the one that was used longest ago."""

    def __init__(self, max_bytes: int) -> None:
        self._room_bytes = self._max_bytes = max_bytes
        self._entries: OrderedDict[bytes, tuple[Response, int]] = OrderedDict()

    def get(self, key: bytes) -> Response | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        response = self._entries[key][0]
        return Response(dict(response.outputs), response.parameters, response.version)

    def put(self, key: bytes, response: Response) -> None:
        size_bytes = _ENTRY_BYTES + size_of(response.outputs) + len(msgspec.msgpack.encode(response.parameters))
        if key in self._entries or size_bytes > self._max_bytes:
            return
        self._room_bytes -= size_bytes
        while self._room_bytes < 0:
            self._room_bytes += self._entries.popitem(last=False)[1][1]
        # A view would keep its whole batch alive.
        outputs = copies_of(response.outputs)
        self._entries[key] = Response(outputs, response.parameters, response.version), size_bytes


class _Lineup(NamedTuple):
    """The current revisions of one model."""

    versions: dict[str, int]
    """The version of each revision."""
    since: int
    """How many routing tables had come before the one that brought them."""


class CachedAnswers:
    """The cache of one gateway."""

    def __init__(self, max_bytes: int, resolve: Callable[[str, str], ServedModel]) -> None:
        self._cache = ResponseCache(max_bytes)
        self._resolve = resolve
        self._lineups: dict[str, _Lineup] = {}
        self._tables = 0

    def update(self, table: RoutingTable) -> None:
        current: dict[str, dict[str, int]] = {}
        for revision, info in table.revisions.items():
            if info.current:
                current.setdefault(info.model, {})[revision] = info.version
        earlier = self._lineups
        self._lineups = {}
        for model, versions in current.items():
            is_unchanged = model in earlier and earlier[model].versions == versions
            self._lineups[model] = earlier[model] if is_unchanged else _Lineup(versions, self._tables)
        self._tables += 1

    def answer(self, served: ServedModel, request: Request, reply: Reply) -> bool:
        """Returns whether it was a hit. On a miss, it has the reply store the response."""
        counts, began_ns = served.counts, perf_counter_ns()
        # A candidate's response may come from the old version.
        revisions = None if served.baseline else self._revisions_behind(served)
        if revisions is None or (key := cache_key(revisions, request)) is None:
            return False
        response, lookup_ns = self._cache.get(key), perf_counter_ns() - began_ns
        if response:
            counts.cache_hits, counts.cache_hit_ns = counts.cache_hits + 1, counts.cache_hit_ns + lookup_ns
            counts.record_successes([lookup_ns / 1e9], 0, lookup_ns / 1e9, Timing())
            reply.send(response)
            return True

        def store(result: Result) -> None:
            if isinstance(result, Response) and not (result.stepped or result.called):
                counts.cache_misses, counts.cache_miss_ns = counts.cache_misses + 1, counts.cache_miss_ns + lookup_ns
                self._cache.put(key, result)

        reply.on_final = store
        return False

    def _revisions_behind(self, served: ServedModel) -> str | None:
        """Returns None if a step at any depth could go to more than one revision, or to none."""
        names = [served.revision]
        for step in steps_of(served.spec.config):
            behind = self._has_one_revision(step) and self._revisions_behind(self._resolve(step.model, step.version))
            if not behind:
                return None
            names.append(f"{self._lineups[step.model].since} {behind}")
        return " ".join(names)

    def _has_one_revision(self, step: EnsembleStep) -> bool:
        """Among several, the choice depends on weights, on readiness, and on whether a candidate fails."""
        versions = self._lineups[step.model].versions.values() if step.model in self._lineups else ()
        return sum(step.version in ("", str(version)) for version in versions) == 1
