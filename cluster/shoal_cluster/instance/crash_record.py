"""A file in which a process's instances note their running batches, so that its death can be explained afterwards."""

import contextlib
import ctypes
import faulthandler
import mmap
import os
import re
import signal
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil

from shoal_cluster.core.request import KeyOrigin, Request
from shoal_cluster.instance.spec import MAX_SHARING, Death
from shoal_cluster.instance.thread import TIME_LIMIT_SIGNAL
from shoal_cluster.runtime.actors import private_folder

_OOM_KILLS = struct.Struct("<q")
_BATCH = struct.Struct("<iH")  # Its size, and the length of its IDs.
_LOADING = -1
_PAGE_BYTES = 4096
_NAME_BYTES = 1024
_STACK_OFFSET = (1 + MAX_SHARING) * _PAGE_BYTES
_KEPT_S = 600
_MAX_IDS = 16
_MAX_ID_CHARACTERS = 40
_MAX_STACK_BYTES = 4000
_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
}


class CrashRecord:
    """A page has the node's count of OOM kills, and each other is an instance's. A dying process adds its stack."""

    def __init__(self) -> None:
        _remove_unread_records()
        self._path = _path(os.getpid())
        self._file = self._path.open("w+b", buffering=0)
        self._file.truncate(_STACK_OFFSET)
        self._file.seek(_STACK_OFFSET)
        self._pages = memoryview(mmap.mmap(self._file.fileno(), _STACK_OFFSET))
        self.refresh()
        faulthandler.enable(self._file, all_threads=False)
        faulthandler.register(TIME_LIMIT_SIGNAL, self._file, all_threads=False, chain=True)
        os._exit = partial(self._exit, os.getpid(), os._exit)
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p  # The name must outlive Python.
        libc["__cxa_atexit"](libc.unlink, ctypes.c_void_p(libc.strdup(bytes(_sign_of_life(os.getpid())))), None)

    def _exit(self, pid: int, end: Callable[[int], NoReturn], status: int) -> NoReturn:
        if os.getpid() == pid:  # A forked child inherits this function.
            _sign_of_life(pid).unlink(missing_ok=True)
        end(status)

    def refresh(self) -> None:
        """Call it now and then, so that an earlier OOM kill on this node is not taken for this process's."""
        _OOM_KILLS.pack_into(self._pages, 0, _oom_kills())
        os.utime(self._file.fileno())
        _sign_of_life(os.getpid()).touch()

    def page_for(self, instance: str) -> "InstancePage":
        return InstancePage(next(page for page in _instance_pages(self._pages) if not page[0]), instance)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
        _sign_of_life(os.getpid()).unlink(missing_ok=True)


class InstancePage:
    """One instance's part of the record: its name, and then what it is doing."""

    def __init__(self, page: memoryview, instance: str) -> None:
        self._name, self._batch = page[:_NAME_BYTES], page[_NAME_BYTES:]
        self._name[:] = instance.encode()[-_NAME_BYTES:].ljust(_NAME_BYTES, b"\0")
        self.end()

    def begin(self, requests: Sequence[Request]) -> None:
        data = b""
        for request in requests:
            if request.id or request.request_id or request.sequence_id:
                ids = [str(name)[:_MAX_ID_CHARACTERS] for each in requests[:_MAX_IDS] if (name := _name_of(each))]
                data = msgspec.msgpack.encode(ids)
                self._batch[_BATCH.size : _BATCH.size + len(data)] = data
                break
        _BATCH.pack_into(self._batch, 0, len(requests), len(data))

    def begin_loading(self) -> None:
        _BATCH.pack_into(self._batch, 0, _LOADING, 0)

    def end(self) -> None:
        _BATCH.pack_into(self._batch, 0, 0, 0)

    def release(self) -> None:
        self._name[0] = 0


def take_record(pid: int, instances: list[str]) -> dict[str, Death] | None:
    """Reads and deletes the record of a process that has died on this node."""
    try:
        data = _path(pid).read_bytes()
        _path(pid).unlink()
        (oom_kills,) = _OOM_KILLS.unpack_from(data)
        batches = {
            bytes(page[:_NAME_BYTES]).rstrip(b"\0"): _batch_on(page) for page in _instance_pages(memoryview(data))
        }
    except (OSError, struct.error, msgspec.DecodeError):
        return None
    has_exited = not _sign_of_life(pid).exists()
    _sign_of_life(pid).unlink(missing_ok=True)
    stack = data[_STACK_OFFSET:][:_MAX_STACK_BYTES].decode(errors="replace").strip()
    name = next(
        (number.name for text, number in _SIGNALS.items() if stack.startswith(f"Fatal Python error: {text}")), ""
    )
    frames = "\n".join(re.findall(r"(?m)^  File .*", stack))
    facts = name, bool(stack) and not name, not stack and _oom_kills() > oom_kills, frames, has_exited
    found = {instance: batches.get(instance.encode()[-_NAME_BYTES:], (0, [])) for instance in instances}
    return {instance: Death(max(size, 0), ids, *facts, size == _LOADING) for instance, (size, ids) in found.items()}


def _instance_pages(pages: memoryview) -> Iterator[memoryview]:
    return (pages[start : start + _PAGE_BYTES] for start in range(_PAGE_BYTES, _STACK_OFFSET, _PAGE_BYTES))


def _batch_on(page: memoryview) -> tuple[int, list[str]]:
    size, length = _BATCH.unpack_from(page, _NAME_BYTES)
    return size, msgspec.msgpack.decode(page[_NAME_BYTES + _BATCH.size :][:length], type=list[str]) if length else []


def _remove_unread_records() -> None:
    for path in private_folder().glob("*-instance.*"):
        with contextlib.suppress(OSError):
            if time.time() > path.stat().st_mtime + _KEPT_S and not psutil.pid_exists(int(path.name.partition("-")[0])):
                path.unlink()


def _name_of(request: Request) -> int | str:
    return request.id or (request.key_origin is KeyOrigin.CLIENT and request.request_id) or request.sequence_id


def _path(pid: int) -> Path:
    return private_folder() / f"{pid}-instance.crash"


def _sign_of_life(pid: int) -> Path:
    """An exit removes this file, whether by Python or by native code. Nothing else would tell one from a kill."""
    return private_folder() / f"{pid}-instance.alive"


def _oom_kills() -> int:
    try:
        found = re.search(r"oom_kill (\d+)", Path("/proc/vmstat").read_text())
    except OSError:  # Sandboxes such as gVisor lack the file.
        return 0
    return int(found[1]) if found else 0
