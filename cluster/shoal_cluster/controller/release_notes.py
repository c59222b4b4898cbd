"""Keeps each model's rollbacks and traffic weights in a `--journal`, and brings them back after a restart."""

import asyncio
import contextlib
import logging
from collections.abc import Collection
from pathlib import Path

import msgspec
from msgspec.structs import replace

from shoal_cluster.controller.clock import now
from shoal_cluster.controller.journal import call_journal
from shoal_cluster.controller.pins import Pins
from shoal_cluster.controller.plan.planner import Planner
from shoal_cluster.controller.plan.releases import split_of, stable_of
from shoal_cluster.controller.plan.state import ModelRecord, ModelVersion
from shoal_cluster.controller.stored_release import Mark, StoredRelease, StoredRevision, contents_of, mark_of
from shoal_cluster.core.errors import ConfigError, Unavailable
from shoal_cluster.core.formats import pack, unpack
from shoal_cluster.repository.listing import is_url, list_files
from shoal_cluster.repository.revision import Revision
from shoal_cluster.runtime.journal.actor import UNREACHABLE
from shoal_cluster.runtime.journal.places import CHANGED_LIST
from shoal_cluster.sequences.census import RELEASE
from shoal_cluster.sequences.journal import Batch, Found, Lookup, Note, Results
from shoal_cluster.sequences.journal_client import limits_of

_RETRY_S = 0.1
_log = logging.getLogger(__name__)


class ReleaseNotes:
    """Of servers that share a journal, each reads the notes when it starts, and the last to change one wins."""

    def __init__(self, planner: Planner, pins: Pins) -> None:
        self._planner = planner
        self._state = planner.state
        self._pins = pins
        self._known: dict[str, StoredRelease] | None = None
        """The notes as they were first read, or last written by this controller."""
        self._unstored: set[str] = set()
        self._unchecked: set[str] = set()
        self._marks: dict[str, Mark] = {}
        self._has_waited = False
        self._reading = asyncio.Lock()
        self._writing = asyncio.Lock()

    async def wait_for_notes(self) -> None:
        """Waits for a journal that is starting or out of reach, but only once, as other traffic needs no journal."""
        async with self._reading:
            deadline = now() + self._planner.settings.instance_wait_secs
            while self._planner.settings.journal and self._known is None and not self._has_waited:
                try:
                    await self.read()
                except Unavailable as error:
                    if CHANGED_LIST in str(error):  # It cannot heal, so no release that was rolled back may serve.
                        raise ConfigError(str(error)) from None
                    is_starting = not self._state.journal and not self._state.journal_error
                    if UNREACHABLE not in str(error) or (now() > deadline and not is_starting):
                        self._has_waited = True
                        _log.error("releases that were rolled back may serve again until it works, as %s", error)
                    await asyncio.sleep(_RETRY_S)

    @property
    def are_read(self) -> bool:
        return self._known is not None

    async def read(self) -> None:
        """Reads all the notes at first. Later it finds those that the journal has lost, for `store` to write again."""
        async with self._writing:
            serving = [name for name in self._known or () if self._state.serving_versions(name)]
            packed = await call_journal(
                self._planner.settings.name, "read_releases", serving if self.are_read else None
            )
            notes, error = unpack(packed, tuple[dict[str, bytes], str], "the journal")
            if error:
                raise Unavailable(f"the journal {error}")
            stored = {name: _decode(name, note) for name, note in notes.items()}
            if self._known is None:
                self._known = stored
            for name in serving:
                if stored.get(name, StoredRelease()).serial < self._known[name].serial:
                    self._unstored.add(name)

    async def recall(self, name: str, offered: list[ModelVersion], *, asked: bool) -> list[Revision]:
        """Takes in a model's stored release. Returns what must serve instead of `offered`, if that was rolled back.

        Raises ConfigError if the files of those revisions cannot be had.
        """
        stored = (self._known or {}).get(name)
        model = self._state.change(name)
        if not stored or (model.recalled and model.serving):
            model.recalled |= self.are_read or asked
            return []
        revisions = sorted((version.revision for version in offered), key=lambda revision: revision.version)
        for old in (*stored.stable, *stored.previous):
            self._marks.setdefault(old.mark.id, old.mark)
        rejected = [await self._id_among(revisions, mark) for mark in stored.rejected]
        is_undone = stored.went_back and await self._all_match(revisions, stored.previous)
        goes_back = not asked and (is_undone or revisions[-1].id in rejected)
        instead = await self._fetch(name, stored, revisions[-1].location) if goes_back else []
        is_same = goes_back or await self._all_match(revisions, stored.stable)

        self._state.change(name).recalled = True  # A step may have passed while files were read.
        model.rejected = list(dict.fromkeys([*rejected, *model.rejected]))
        if not model.serving or not model.weights:
            model.weights = stored.weights if goes_back or split_of(offered) == stored.split else {}
        if goes_back or not (model.unloaded_versions or (model.serving and model.previous)):
            model.rolled_back = stored.rolled_back if is_same else ""
            model.went_back = stored.went_back and is_same
            model.previous = [old.revision(name) for old in (stored.previous if is_same else stored.stable)]
        if goes_back and is_undone:
            model.previous = revisions  # Their files may be newer copies than the stored ones.
        return instead

    async def store(self, name: str | None = None) -> None:
        """Stores the release of one model, or of any that has changed. Raises Unavailable if it cannot."""
        if self._known is None or (name and not self._state.models[name].recalled):
            raise Unavailable(f"the journal {self._state.journal_error or UNREACHABLE}")
        async with self._writing:
            self._unchecked |= self._planner.take_planned()
            for each in [name] if name else sorted(self._unchecked | self._unstored):
                known = self._known.get(each, StoredRelease())
                release = await self._describe(self._state.models[each], known)
                if release != known or each in self._unstored:
                    self._known[each] = await self._write(each, release)
                    self._unstored.discard(each)
                self._unchecked.discard(each)

    def keep_only(self, revisions: Collection[str]) -> None:
        """Forgets the marks of other revisions, unless they are rejected."""
        rejected = {key for model in self._state.models.values() for key in model.rejected}
        self._marks = {key: mark for key, mark in self._marks.items() if key in revisions or key in rejected}

    async def _describe(self, model: ModelRecord, known: StoredRelease) -> StoredRelease:
        model = replace(model)  # It may change while files are read.
        is_unloaded = bool(model.unloaded_versions) and not model.serving
        if is_unloaded and known.rolled_back:  # It keeps what to serve instead of the rejected files.
            return replace(known, weights={})
        if is_unloaded:
            return StoredRelease(known.serial)
        if not model.recalled or not model.serving or (model.load and model.load.is_rollback):
            return known
        if not (model.rejected or model.previous or model.weights or model.rollout):
            return StoredRelease(known.serial)
        # A candidate's files are read now, as they may be gone when it is withdrawn.
        for version in model.serving:
            await self._mark(version.revision)
        marks = {mark.id: mark for mark in known.rejected}
        if (last := model.last_rejected) and last.id in model.rejected and last.id not in marks:
            await self._mark(last)
        marks |= {key: self._marks[key] for key in model.rejected if key in self._marks}
        stable = stable_of(model)
        return StoredRelease(
            serial=known.serial,
            stable=[StoredRevision.of(version.revision, await self._mark(version.revision)) for version in stable],
            previous=[StoredRevision.of(revision, await self._mark(revision)) for revision in model.previous],
            went_back=model.went_back,
            rejected=[marks.get(key, Mark(key)) for key in model.rejected],
            rolled_back=model.rolled_back,
            weights=model.weights,
            split=split_of(stable),
        )

    async def _write(self, name: str, release: StoredRelease) -> StoredRelease:
        while True:
            found = await self._execute(name, Lookup(b"", note=True))
            assert isinstance(found, Found)
            release = replace(release, serial=max(release.serial, _decode(name, found.note).serial) + 1)
            if await self._execute(name, Note(b"", found.note, release.encode())):
                return release

    async def _execute(self, name: str, operation: Lookup | Note) -> object:
        settings = self._planner.settings
        batch = Batch(name + RELEASE, 0, *limits_of(settings), [operation])
        results = unpack(await call_journal(settings.name, "execute", pack(batch)), Results, "the journal")
        if results.error:
            raise Unavailable(f"the journal {results.error}")
        return results.results[0]

    async def _mark(self, revision: Revision) -> Mark:
        if revision.id not in self._marks:
            self._marks[revision.id] = mark_of(revision, await self._contents(revision))
        return self._marks[revision.id]

    async def _contents(self, revision: Revision) -> str:
        if sum(file.size for file in revision.files) <= self._planner.settings.rollback_bytes or not revision.files:
            with contextlib.suppress(ConfigError):
                return await asyncio.to_thread(lambda: contents_of(revision, self._pins.pin(revision)))
        return ""

    async def _matches(self, revision: Revision, mark: Mark) -> bool:
        """Local files that have new times and cannot be compared count as the same, which errs toward a rejection."""
        own = mark_of(revision)
        if own.id == mark.id or (own.outline, own.stamps) == (mark.outline, mark.stamps):
            return True
        if own.outline != mark.outline:
            return False
        if mark.contents and (contents := await self._contents(revision)):
            return contents == mark.contents
        return not is_url(revision.location)  # A copy changes a file's time, but not an object's ETag.

    async def _id_among(self, revisions: list[Revision], mark: Mark) -> str:
        """Returns the ID that the marked revision has now, if it is one of these, and otherwise its old one."""
        for revision in revisions:
            if await self._matches(revision, mark):
                self._marks[revision.id] = mark_of(revision, mark.contents)
                return revision.id
        return mark.id

    async def _all_match(self, revisions: list[Revision], stored: list[StoredRevision]) -> bool:
        if len(revisions) != len(stored):
            return False
        return all([await self._matches(new, old.mark) for new, old in zip(revisions, stored, strict=True)])

    async def _fetch(self, name: str, stored: StoredRelease, location: str) -> list[Revision]:
        revisions = [await self._find_files(old.revision(name), old.mark, location) for old in stored.stable]
        if not revisions or not all(revisions):
            raise ConfigError(
                f"model {name!r}: {stored.rolled_back or 'its release was rolled back'}, and the files that served "
                "instead are neither in --cache-dir nor in the repository; put those back or release new ones, or "
                "accept the rejected ones with `shoal load` in explicit mode"
            )
        return list(filter(None, revisions))

    async def _find_files(self, revision: Revision, mark: Mark, location: str) -> Revision | None:
        """Returns a revision whose files are in the cache, or in the repository, perhaps as newer copies."""
        with contextlib.suppress(ConfigError):
            await self._pins.complete([revision])
            copy = await asyncio.to_thread(self._pins.pin, revision)
            missing = [file for file in revision.files if not (copy / file.path).exists()]
            if is_url(revision.location) or all(file.is_in(Path(revision.location)) for file in missing):
                return revision
        self._pins.release(revision.id)
        paths = {file.path for file in revision.files}
        files = [file for file in await asyncio.to_thread(list_files, location) if file.path in paths]
        copied = replace(revision, location=location, files=files)
        if mark.contents and mark_of(copied).outline == mark.outline and await self._contents(copied) == mark.contents:
            self._marks[copied.id] = mark_of(copied, mark.contents)
            return copied
        self._pins.release(revision.id)
        return None


def _decode(name: str, note: bytes) -> StoredRelease:
    try:
        return StoredRelease.decode(note)
    except msgspec.DecodeError as error:
        _log.error("the journal's note of the rollbacks of model %r is damaged, and is ignored: %s", name, error)
        return StoredRelease()
