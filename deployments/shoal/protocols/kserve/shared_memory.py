"""Triton's system shared memory extension, through which a client on this machine passes tensors."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from shoal.protocols.parameters import count, text
from shoal_cluster.core.errors import AlreadyExists, InvalidRequest, ModelError, NotFound, Unsupported
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tensors import Buffer

MAX_REGIONS = 4096
_OBJECTS = Path("/dev/shm")


class Region(msgspec.Struct, frozen=True):
    """A range of a POSIX shared memory object that a client has registered under a name."""

    key: str
    byte_size: int
    offset: int = 0
    name: str = ""


@dataclass(frozen=True)
class RegionSlice:
    """The bytes of a region that hold one tensor.

    They are read and written as a file, not mapped, so that a client that shrinks its object cannot crash the router.
    """

    tensor: str
    key: str
    offset: int
    size: int

    def read(self) -> bytes:
        with _opened(self.key, self.offset + self.size) as descriptor:
            return os.pread(descriptor, self.size, self.offset)

    def write(self, data: Buffer) -> None:
        if len(data) > self.size:
            raise ModelError(
                f"shared memory for output {self.tensor!r} should be at least {len(data)} bytes, not {self.size}"
            )
        with _opened(self.key, self.offset + self.size) as descriptor:
            os.pwrite(descriptor, data, self.offset)


class Regions:
    """The registered regions. Each is a file, so that all the routers that share this machine's ports see it."""

    def __init__(self, folder: Path, allowed: bool, max_input_bytes: int) -> None:
        self._folder = folder
        self._allowed = allowed
        self._max_input_bytes = max_input_bytes

    @classmethod
    def of(cls, settings: Settings, router_folder: Path) -> "Regions":
        return cls(router_folder / "regions", settings.allow_client_shm, settings.max_queue_bytes)

    def register(self, region: Region) -> None:
        self._require_allowed()
        self._folder.mkdir(exist_ok=True)
        with _opened(text("key", region.key), count("offset", region.offset) + count("byte_size", region.byte_size)):
            pass
        if len(os.listdir(self._folder)) >= MAX_REGIONS:
            raise InvalidRequest(f"{MAX_REGIONS} shared memory regions are registered; unregister some")
        with tempfile.NamedTemporaryFile(dir=self._folder, prefix=".", buffering=0) as draft:
            draft.write(msgspec.json.encode(region))
            try:
                os.link(draft.name, self._path(region.name))
            except FileExistsError:
                raise AlreadyExists(
                    f"shared memory region {region.name!r} already in manager; unregister it first"
                ) from None

    def unregister(self, name: str = "") -> None:
        for path in [self._path(name)] if name else self._folder.glob("*.json"):
            path.unlink(missing_ok=True)

    def status(self, name: str = "") -> list[Region]:
        if name:
            return [self._find(name)]
        return sorted((msgspec.json.decode(p.read_bytes(), type=Region) for p in self._folder.glob("*.json")), key=repr)

    def slice_for(self, tensor: str, parameters: Mapping[str, Any]) -> RegionSlice | None:
        if (name := parameters.get("shared_memory_region")) is None:
            return None
        self._require_allowed()
        region = self._find(text("shared_memory_region", str(name)))
        offset = count("shared_memory_offset", parameters.get("shared_memory_offset", 0))
        size = count("shared_memory_byte_size", parameters.get("shared_memory_byte_size"))
        if offset + size > region.byte_size:
            raise InvalidRequest(
                f"tensor {tensor!r} ends at byte {offset + size} of region {name!r}, which has {region.byte_size}"
            )
        return RegionSlice(tensor, region.key, region.offset + offset, size)

    def read(self, tensor: str, parameters: Mapping[str, Any]) -> bytes | None:
        source = self.slice_for(tensor, parameters)
        if source and source.size > self._max_input_bytes:
            raise InvalidRequest(f"input {tensor!r} is larger than --max-queue-bytes; send less or raise it")
        return source.read() if source else None

    def _require_allowed(self) -> None:
        if not self._allowed:
            raise Unsupported("shared memory is off; start the server with --allow-client-shm")

    def _path(self, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()}.json"

    def _find(self, name: str) -> Region:
        try:
            return msgspec.json.decode(self._path(name).read_bytes(), type=Region)
        except FileNotFoundError:
            raise NotFound(f"Unable to find system shared memory region: {name!r}") from None


@contextlib.contextmanager
def _opened(key: str, size: int) -> Iterator[int]:
    name = key.lstrip("/")
    try:
        if "/" in name:
            raise ValueError("a key is a name, not a path")
        descriptor = os.open(_OBJECTS / name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"Unable to open shared memory region: {key!r}: {error}") from None
    try:
        if (actual := os.fstat(descriptor).st_size) < size:
            raise InvalidRequest(f"shared memory object {key!r} has {actual} bytes, not the {size} that are asked for")
        yield descriptor
    finally:
        os.close(descriptor)
