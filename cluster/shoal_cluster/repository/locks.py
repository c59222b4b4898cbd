"""Locks between the processes of one machine, which a crash releases."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


def share(path: Path) -> int:
    """Holds `path`, together with any others, until the descriptor is closed."""
    descriptor = os.open(path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


@contextlib.contextmanager
def exclusive(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Without `wait`, raises BlockingIOError if anyone holds `path`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
