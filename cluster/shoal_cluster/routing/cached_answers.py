"""Answers a gateway's requests from its response cache, and counts the hits and misses."""

from collections.abc import Callable
from time import perf_counter_ns

from shoal_cluster.config.ensemble import steps_of
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Request, Response, Result
from shoal_cluster.routing.served_model import ServedModel
from shoal_cluster.scheduling.messages import Timing
from shoal_cluster.scheduling.response_cache import ResponseCache, cache_key


class CachedAnswers:
    """The cache of one gateway."""

    def __init__(self, max_bytes: int, resolve: Callable[[str, str], ServedModel]) -> None:
        self._cache = ResponseCache(max_bytes)
        self._resolve = resolve

    def answer(self, served: ServedModel, request: Request, reply: Reply) -> bool:
        """Returns whether it was a hit. On a miss, it has the reply store the response."""
        counts, began_ns = served.counts, perf_counter_ns()
        # A candidate's response may come from the old version.
        if served.baseline or (key := cache_key(self._revisions_behind(served), request)) is None:
            return False
        response, lookup_ns = self._cache.get(key), perf_counter_ns() - began_ns
        if response:
            counts.cache_hits, counts.cache_hit_ns = counts.cache_hits + 1, counts.cache_hit_ns + lookup_ns
            counts.record_successes([lookup_ns / 1e9], 0, lookup_ns / 1e9, Timing())
            reply.send(response)
            return True

        def store(result: Result) -> None:
            if isinstance(result, Response) and not result.stepped:
                counts.cache_misses, counts.cache_miss_ns = counts.cache_misses + 1, counts.cache_miss_ns + lookup_ns
                self._cache.put(key, result)

        reply.on_final = store
        return False

    def _revisions_behind(self, served: ServedModel) -> str:
        """An ensemble's responses also depend on the revisions of its members."""
        members = (self._resolve(step.model, step.version) for step in steps_of(served.spec.config))
        return " ".join([served.revision, *map(self._revisions_behind, members)])
