"""Joins the key and value caches of several requests into one batch, padded on the left."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
import transformers


class Caches:
    """The batch's cache is kept from step to step, and is rebuilt only when a request joins or leaves."""

    def __init__(self) -> None:
        self._apart: dict[Hashable, list[tuple[Any, Any]]] = {}
        """The keys and values of each layer, for the requests that are not in the batch."""
        self._rows: list[Hashable] = []
        self._cache: Any = None
        self._mask: Any = None

    def add(self, request: Hashable, cache: Any) -> None:
        self._apart[request] = [(layer.keys, layer.values) for layer in cache.layers]

    def remove(self, request: Hashable) -> None:
        if request in self._rows:
            self._take_apart()
        self._apart.pop(request, None)

    def for_batch(self, requests: Sequence[Hashable]) -> tuple[Any, Any]:
        """Returns the cache, and an attention mask that covers one more token."""
        if list(requests) != self._rows:
            self._take_apart()
            self._join([self._apart.pop(request) for request in requests])
            self._rows = list(requests)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._cache, self._mask

    def _take_apart(self) -> None:
        for row, request in enumerate(self._rows):
            own = (slice(row, row + 1), slice(None), slice(-int(self._mask[row].sum()), None))
            self._apart[request] = [(layer.keys[own], layer.values[own]) for layer in self._cache.layers]
        self._rows, self._cache, self._mask = [], None, None

    def _join(self, caches: list[list[tuple[Any, Any]]]) -> None:
        first_keys = [cache[0][0] for cache in caches]
        longest = max(keys.shape[2] for keys in first_keys)

        def stacked(tensors: Sequence[Any]) -> Any:
            return torch.cat([torch.nn.functional.pad(t, (0, 0, longest - t.shape[2], 0)) for t in tensors])

        self._cache = transformers.DynamicCache()
        for index, layer in enumerate(zip(*caches, strict=True)):
            self._cache.update(*map(stacked, zip(*layer, strict=True)), index)
        rows = [[0] * (longest - keys.shape[2]) + [1] * keys.shape[2] for keys in first_keys]
        self._mask = torch.tensor(rows, device=first_keys[0].device)
