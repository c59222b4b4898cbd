"""Lists and reads the files of a repository, which is a local folder or an fsspec URL."""

import functools
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import fsspec
import msgspec

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.repository.remote import is_in_a_bucket, open_location, stamp_of

_SAMPLE_BYTES = 2**16
_IGNORED_NAMES = {"__pycache__", "__MACOSX", ".DS_Store", ".git", ".ipynb_checkpoints", "Thumbs.db", "lost+found"}


class File(msgspec.Struct, frozen=True, array_like=True, order=True):
    """One file of a model, with enough metadata to notice when it changes."""

    path: str
    """The path relative to the model's folder."""
    size: int
    stamp: str
    """The ETag, or the modification time with a checksum."""

    def is_in(self, folder: Path) -> bool:
        try:
            return self == _local_file(folder, self.path)
        except OSError:
            return False


def is_url(location: str) -> bool:
    return "://" in location


def absolute(location: str) -> str:
    location = location.removeprefix("file://")
    return location.rstrip("/") if is_url(location) else os.path.abspath(os.path.expanduser(location))


def find_models(repositories: Iterable[str]) -> dict[str, list[str]]:
    """Returns the locations of each model's folder. A model with more than one location fails to load."""
    found: dict[str, list[str]] = {}
    for repository in dict.fromkeys(map(absolute, repositories)):
        try:
            names = _folders(repository)
        except Exception as error:  # Each fsspec driver has exceptions of its own.
            raise ConfigError(f"cannot read the model repository {repository}: {error}") from None
        for name in sorted(names):
            if not name.startswith(".") and name not in _IGNORED_NAMES:
                found.setdefault(name, []).append(f"{repository}/{name}")
    return found


def list_files(location: str) -> list[File]:
    try:
        files = _remote_files(location) if is_url(location) else _local_files(Path(location))
        return sorted(file for file in files if not any(map(_is_ignored, file.path.split("/"))))
    except Exception as error:
        raise ConfigError(f"cannot list {location}: {error}") from None


def list_folders(location: str) -> list[str]:
    try:
        return _folders(location)
    except Exception as error:
        raise ConfigError(f"cannot list {location}: {error}") from None


def read_file(location: str, path: str) -> bytes:
    try:
        filesystem, root = open_location(location)
        data: bytes = filesystem.cat_file(f"{root}/{path}")
    except Exception as error:
        raise ConfigError(f"cannot read {location}/{path}: {error}") from None
    return data


def _is_ignored(name: str) -> bool:
    # Kubernetes volumes hold "..data" folders; macOS leaves "._" files on foreign disks.
    return name in _IGNORED_NAMES or name.startswith(("..", "._"))


def _folders(location: str) -> list[str]:
    if not is_url(location):
        return [entry.name for entry in Path(location).iterdir() if entry.is_dir()]
    filesystem, root = open_location(location)
    try:
        entries = filesystem.ls(root, detail=True)
    except FileNotFoundError:
        if is_in_a_bucket(location):
            return []
        raise
    names = (entry["name"].rstrip("/") for entry in entries if entry["type"] != "file")
    return [name.rpartition("/")[2] for name in names if name != root]


def _local_file(folder: Path, path: str) -> File:
    status = (folder / path).stat()
    checksum = _checksum(folder / path, status.st_size, status.st_ctime_ns)
    return File(path, status.st_size, f"{status.st_mtime_ns}.{checksum}")


@functools.lru_cache(maxsize=2**16)
def _checksum(path: Path, size_bytes: int, changed_ns: int) -> int:
    """Covers both ends of a file. A reproducible build gives every file one time, and an edit may keep the size."""
    try:
        with path.open("rb") as file:
            start = file.read(_SAMPLE_BYTES)
            file.seek(max(size_bytes - _SAMPLE_BYTES, len(start)))
            return zlib.crc32(start + file.read(_SAMPLE_BYTES))
    except PermissionError:  # The model may not need it.
        return 0


def _local_files(folder: Path) -> Iterator[File]:
    if folder.is_file():  # A model may be one file.
        yield _local_file(folder.parent, folder.name)
        return
    # fsspec does not follow links to folders, and people link their version folders.
    for parent, folders, names in os.walk(folder, onerror=_raise_unless_gone, followlinks=True):
        folders[:] = [name for name in folders if not _is_ignored(name)]
        for path in (Path(parent, name) for name in names):
            if path.is_file():
                yield _local_file(folder, path.relative_to(folder).as_posix())


def _raise_unless_gone(error: OSError) -> None:
    """A folder that cannot be read would otherwise be skipped, and a part of the model served."""
    if not isinstance(error, FileNotFoundError):
        raise error


def _remote_files(location: str) -> Iterator[File]:
    filesystem, root = open_location(location)
    entries = filesystem.find(root, detail=True).items() if is_in_a_bucket(location) else _walk(filesystem, root)
    for name, entry in entries:
        path = name.removeprefix(root).lstrip("/")
        if path and not name.endswith("/"):
            size = entry["size"] if entry.get("size") is not None else _measure(filesystem, name)
            yield File(path, size, stamp_of(entry))


def _walk(filesystem: fsspec.AbstractFileSystem, folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """fsspec's own recursion skips the subfolders that it cannot read. A bucket is listed in one piece."""
    for _, folders, files in filesystem.walk(folder, maxdepth=1, detail=True, on_error=_raise_unless_gone):
        yield from ((entry["name"], entry) for entry in files.values())
        for entry in folders.values():
            yield from _walk(filesystem, entry["name"])


def _measure(filesystem: fsspec.AbstractFileSystem, name: str) -> int:
    """Some listings, such as a web server's, have no sizes."""
    size: int | None = filesystem.size(name)
    return len(filesystem.cat_file(name)) if size is None else size
