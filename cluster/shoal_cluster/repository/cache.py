"""A node's copies of model folders, and of what backends derive from them.

A copy appears by one rename, so it is either complete or absent. A process that uses a copy holds a shared lock on
its folder, which keeps it from being pruned. A crash releases the lock.
"""

import contextlib
import functools
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import msgspec

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.repository import locks, remote
from shoal_cluster.repository.listing import File, is_url
from shoal_cluster.repository.revision import Revision

CHUNK_BYTES = 8 * 2**20
_LARGEST_PINNED_BYTES = 64 * 2**20

Reader: TypeAlias = Callable[[File], Iterator[bytes]]
Progress: TypeAlias = Callable[[int, int], None]


class CachedModel:
    """A local folder with a model's files, which is not pruned until it is released."""

    def __init__(self, folder: Path, lock: int | None = None) -> None:
        self.folder = folder
        self._lock = lock

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


class ModelCache:
    """A folder of copies of models, from which the least recently used are pruned when it exceeds its limit."""

    def __init__(self, folder: str, limit_bytes: int) -> None:
        self._root = Path(folder).expanduser()
        self._limit_bytes = limit_bytes

    def open(self, revision: Revision, ship: Reader, progress: Progress) -> CachedModel:
        """Returns the repository's own folder if this node sees it unchanged, and otherwise a copy."""
        if is_url(revision.location):
            return self._copy(revision, revision.files, lambda file: _download(revision, file, ship), progress)
        if all(file.is_in(Path(revision.location)) for file in revision.files):
            return CachedModel(Path(revision.location))
        return self._copy(revision, revision.files, ship, progress)

    def pin(self, revision: Revision, *, whole: bool = False) -> CachedModel:
        """Copies a revision's smaller files, so that later edits cannot reach a restarted instance."""
        small = [file for file in revision.files if whole or file.size <= _LARGEST_PINNED_BYTES]
        read = _download if is_url(revision.location) else _chunks
        return self._copy(revision, small, lambda file: read(revision, file), lambda *_: None)

    def derived(self, key: object, write: Callable[[Path], None], name: str = "derived") -> CachedModel:
        """Returns the folder that is kept under a key. `write` fills it if there is none, for one process at a time."""
        digest = hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:16]
        entry = self._root / digest
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locks.exclusive(self._root):
            entry.mkdir(exist_ok=True)
            copy = CachedModel(entry / "whole" / name, locks.share(entry))
            entry.touch()
        try:
            (entry / "writer").touch()
            with locks.exclusive(entry / "writer"):
                if not copy.folder.exists():
                    (entry / "partial" / name).mkdir(parents=True, exist_ok=True)
                    write(entry / "partial" / name)
                    (entry / "partial").rename(entry / "whole")
                    self._prune()
        except BaseException:
            copy.release()
            raise
        return copy

    def _copy(self, revision: Revision, files: list[File], read: Reader, progress: Progress) -> CachedModel:
        write = functools.partial(_write, revision=revision, files=files, read=read, progress=progress)
        return self.derived((revision.location, files), write, revision.model)

    def _prune(self) -> None:
        with locks.exclusive(self._root):
            sizes = {entry: _size(entry) for entry in self._root.iterdir() if (entry / "writer").exists()}
            total = sum(sizes.values())
            for entry in sorted(sizes, key=lambda entry: entry.stat().st_mtime):
                if total <= self._limit_bytes:
                    break
                with contextlib.suppress(BlockingIOError), locks.exclusive(entry, wait=False):
                    shutil.rmtree(entry)
                    total -= sizes[entry]


def read_chunk(revision: Revision, pinned: Path, file: File, offset: int) -> bytes:
    """Returns one chunk of a file for a node that cannot read the repository itself."""
    folder = pinned if (pinned / file.path).exists() else Path(revision.location)
    if folder != pinned and not file.is_in(folder):
        raise _changed(revision, file)
    with (folder / file.path).open("rb") as source:
        source.seek(offset)
        return source.read(CHUNK_BYTES)


def _write(folder: Path, revision: Revision, files: list[File], read: Reader, progress: Progress) -> None:
    done, total = 0, sum(file.size for file in files)
    (folder / revision.folder).mkdir(parents=True, exist_ok=True)
    for file in files:
        path = folder / file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as target:
            for chunk in read(file):
                done += target.write(chunk)
                progress(done, total)
        if path.stat().st_size != file.size:
            raise _changed(revision, file)


def _chunks(revision: Revision, file: File) -> Iterator[bytes]:
    with Path(revision.location, file.path).open("rb") as source:
        yield from iter(lambda: source.read(CHUNK_BYTES), b"")
    if not file.is_in(Path(revision.location)):
        raise _changed(revision, file)


def _download(revision: Revision, file: File, otherwise: Reader | None = None) -> Iterator[bytes]:
    """Reads an object as it was listed, or raises. `otherwise` reads one that the repository no longer has."""
    if found := remote.find_stamped(revision.location, file.path, file.stamp):
        filesystem, name = found
        with filesystem.open(name) as source:
            yield from iter(lambda: source.read(CHUNK_BYTES), b"")
        if not remote.has_stamp(filesystem, name, file.stamp):
            raise _changed(revision, file)
    elif otherwise:
        yield from otherwise(file)
    else:
        raise _changed(revision, file)


def _changed(revision: Revision, file: File) -> ConfigError:
    return ConfigError(f"{revision.location}/{file.path} has changed since the model was loaded; load it again")


def _size(entry: Path) -> int:
    return _whole_size(entry / "whole") if (entry / "whole").exists() else 0


@functools.lru_cache(maxsize=2**16)
def _whole_size(folder: Path) -> int:
    """A copy never changes, and each new one has all the others measured."""
    return sum(path.stat().st_size for path in folder.rglob("*"))
