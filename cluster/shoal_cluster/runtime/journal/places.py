"""A journal in one or several places, among which the models are divided by their names.

Each of several places has a mark that names its position and the whole list, so that a changed list is refused instead
of looking for a model's records where they are not. A mark is the name of an entry that holds nothing.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence

from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.journal.engine import JournalEngine, JournalError
from shoal_cluster.runtime.journal.sqlite import SqliteEngine
from shoal_cluster.scheduling.routing_table import JournalInfo
from shoal_cluster.sequences.journal import MAX_TICK_MS, Batch, Results

CHANGED_LIST = "a changed list would lose records"
_NEVER_STANDS_STILL_MS = 2**40


@functools.lru_cache(maxsize=4096)
def place_of(model: str, places: int) -> int:
    """The journal's format includes this. A model's release is noted in the same place as its sequences."""
    return int(_digest(model.partition("/")[0]), 16) % places


def open_files(paths: Sequence[str], namespace: str, settings: Settings) -> "Places":
    limits = _limits(settings, len(paths))
    return Places([SqliteEngine(path, durable=bool(settings.journal), **limits) for path in paths], namespace)  # type: ignore[arg-type]


def open_urls(info: JournalInfo, settings: Settings) -> "Places":
    # The client library is slow to import.
    from shoal_cluster.runtime.journal.arbiter import RayArbiter
    from shoal_cluster.runtime.journal.valkey import ValkeyEngine

    limits = _limits(settings, len(info.urls))
    engines = [
        ValkeyEngine(url, info.username, info.password, arbiter=RayArbiter(), **limits)  # type: ignore[arg-type]
        for url in info.urls
    ]
    return Places(engines, info.namespace)


class Places:
    """Gives each batch of one server to its model's engine. Its methods raise JournalError."""

    def __init__(self, engines: Sequence[JournalEngine], namespace: str) -> None:
        self._engines = engines
        self._prefix = f"{namespace}/"
        self.location = ", ".join(engine.location for engine in engines)
        self._is_checked = False

    def on_progress(self, progressed: Callable[[], None]) -> None:
        for engine in self._engines:
            engine.progressed = progressed

    def execute(self, batch: Batch) -> Results:
        if not self._is_checked:
            self.models()
        results = self._engine_of(batch.model).execute(batch)
        self._share_losses()
        return results

    def models(self) -> dict[str, int]:
        """Returns the name of each model in any place, with the milliseconds since its last batch."""
        found = [engine.models() for engine in self._engines]
        self._check_marks(found)
        self._is_checked = True
        return {name: idle_ms for models in found for name, idle_ms in models.items() if "//" not in name}

    def delete(self, model: str) -> None:
        self._engine_of(model).delete(model)

    def describe(self) -> tuple[int, str]:
        sizes, survives = zip(*(engine.describe() for engine in self._engines), strict=True)
        self._share_losses()
        return sum(sizes), "; or in part ".join(dict.fromkeys(survives))

    def close(self) -> None:
        for engine in self._engines:
            engine.close()

    def _engine_of(self, name: str) -> JournalEngine:
        return self._engines[place_of(name.partition("/")[2], len(self._engines))]

    def _share_losses(self) -> None:
        """A pipeline whose count has gone back would step its members again, so their sequences must end too."""
        latest = max(engine.generation for engine in self._engines)
        for engine in self._engines:
            if engine.generation < latest:
                engine.follow_loss(latest)

    def _check_marks(self, found: list[dict[str, int]]) -> None:
        """A place's URL may change while it has its mark. One that has been emptied is known by its URL."""
        own = [[name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)] for names in found]
        marks = [{name for name in names if name.startswith("/")} for names in own]
        if len(self._engines) == 1 and not any(marks):
            return
        given = [_digest(engine.location) for engine in self._engines]
        recorded = next((mark.split("/")[2:] for some in marks for mark in some), given)
        if len(recorded) != len(given):
            raise self._changed(f"was divided among {len(recorded)} places")
        if any(own) and not any(marks):
            raise self._changed("has the records of a journal that was not divided")
        wanted = ["/".join(("", str(position), *recorded)) for position in range(len(given))]
        for position, mark in enumerate(wanted):
            if marks[position] != {mark} and (marks[position] or recorded[position] != given[position]):
                raise self._changed(f"had another place than {self._engines[position].location} in that position")
        for engine, mark, present in zip(self._engines, wanted, marks, strict=True):
            if not present:
                engine.execute(Batch(self._prefix + mark, 0, 0, 0, []))

    def _changed(self, problem: str) -> JournalError:
        return JournalError(
            f"at {self.location} {problem}, and {CHANGED_LIST}; "
            "give --journal the earlier list in its order, or places that are empty"
        )


def _limits(settings: Settings, places: int) -> dict[str, int]:
    """A caller's key and those of its calls may be in different places, which must agree on how old they are."""
    tick_ms = MAX_TICK_MS if places == 1 else _NEVER_STANDS_STILL_MS
    return {"max_log_bytes": settings.journal_bytes // places, "max_server_tick_ms": tick_ms}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
