"""Notices which models' files have changed."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.repository.listing import list_files, list_folders

Found: TypeAlias = dict[str, list[str]]
_SETTLE_S = 1


class Watcher:
    """Compares each scan of the models' folders with the one before."""

    def __init__(self) -> None:
        self._scanned: dict[str, object] | None = None

    async def remember(self, found: Found) -> None:
        self._scanned = await asyncio.to_thread(_scan, found)

    async def changes(self, find: Callable[[], Awaitable[Found]]) -> tuple[set[str] | None, set[str]]:
        """Returns the models that have changed and then stayed the same for a moment, and all that exist.

        The first result is None if nothing differs at all.
        """
        scanned = await asyncio.to_thread(_scan, await find())
        if scanned == self._scanned:
            return None, set(scanned)
        await asyncio.sleep(_SETTLE_S)
        again, before = await asyncio.to_thread(_scan, await find()), self._scanned or {}
        changed = {name: files for name, files in again.items() if scanned.get(name) == files != before.get(name)}
        found = scanned.keys() | again.keys()
        self._scanned = {name: files for name, files in before.items() if name in found} | changed
        return set(changed), found


def _scan(found: Found) -> dict[str, object]:
    return {name: list(map(_contents, places)) for name, places in found.items()}


def _contents(place: str) -> object:
    try:
        return list_files(place), sorted(list_folders(place))
    except ConfigError:  # Loading it will say why, and the other models are still watched.
        return None
