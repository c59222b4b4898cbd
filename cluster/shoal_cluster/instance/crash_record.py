"""A file in which an instance notes its running batch, so that the cause of its death can be told afterwards."""

import contextlib
import ctypes
import faulthandler
import mmap
import os
import re
import signal
import struct
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil

from shoal_cluster.core.request import KeyOrigin, Request
from shoal_cluster.instance.spec import Death
from shoal_cluster.instance.thread import TIME_LIMIT_SIGNAL
from shoal_cluster.runtime.actors import private_folder

_HEADER = struct.Struct("<qIH")  # The node's count of OOM kills, the batch's size, and the length of its IDs.
_PAGE_BYTES = 4096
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
    """The file's first page describes the batch. A dying process appends its stack."""

    def __init__(self) -> None:
        _remove_unread_records()
        self._path = _path(os.getpid())
        self._file = self._path.open("w+b", buffering=0)
        self._file.write(bytes(_PAGE_BYTES))
        self._page = mmap.mmap(self._file.fileno(), _PAGE_BYTES)
        self.refresh()
        self.end()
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
        self._oom_kills = _oom_kills()
        os.utime(self._file.fileno())
        _sign_of_life(os.getpid()).touch()

    def begin(self, requests: Sequence[Request]) -> None:
        data = b""
        for request in requests:
            if request.id or request.request_id or request.sequence_id:
                ids = [str(name)[:_MAX_ID_CHARACTERS] for each in requests[:_MAX_IDS] if (name := _name_of(each))]
                data = msgspec.msgpack.encode(ids)
                self._page[_HEADER.size : _HEADER.size + len(data)] = data
                break
        _HEADER.pack_into(self._page, 0, self._oom_kills, len(requests), len(data))

    def end(self) -> None:
        _HEADER.pack_into(self._page, 0, self._oom_kills, 0, 0)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
        _sign_of_life(os.getpid()).unlink(missing_ok=True)


def take_record(pid: int) -> Death | None:
    """Reads and deletes the record of a process that has died on this node."""
    try:
        data = _path(pid).read_bytes()
        _path(pid).unlink()
        oom_kills, requests, length = _HEADER.unpack_from(data)
        ids = msgspec.msgpack.decode(data[_HEADER.size :][:length], type=list[str]) if length else []
    except (OSError, struct.error, msgspec.DecodeError):
        return None
    has_exited = not _sign_of_life(pid).exists()
    _sign_of_life(pid).unlink(missing_ok=True)
    stack = data[_PAGE_BYTES:][:_MAX_STACK_BYTES].decode(errors="replace").strip()
    name = next(
        (number.name for text, number in _SIGNALS.items() if stack.startswith(f"Fatal Python error: {text}")), ""
    )
    frames = "\n".join(re.findall(r"(?m)^  File .*", stack))
    return Death(
        requests, ids, name, bool(stack) and not name, not stack and _oom_kills() > oom_kills, frames, has_exited
    )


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
