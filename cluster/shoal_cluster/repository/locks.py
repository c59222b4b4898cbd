"""Locks between the processes of one machine, which a crash releases."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


def share(path: Path) -> int:
    """Takes a shared lock on `path`, and returns the descriptor. Closing the descriptor releases the lock."""
    descriptor = os.open(path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


@contextlib.contextmanager
def exclusive(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Holds an exclusive lock on `path`. Without `wait`, it raises BlockingIOError if `path` is locked."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
