"""Lets the routers of one server share a port, and refuses a port that another program uses."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.repository import locks


def host_and_port(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def listen(address: str, port: int, *, shared: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=4096, reuse_port=shared)


def require_free(protocol: str, address: str, port: int) -> None:
    try:
        listen(address, port, shared=False).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise ConfigError(
            f"cannot listen on {host_and_port(address, port)}: {reason}; "
            f"free it, or change --{protocol}-port or --{protocol}-address"
        ) from None


class PortClaims:
    """The file locks that show which ports the routers of this server listen on.

    With SO_REUSEPORT the kernel would silently split the traffic with another program. So every router holds a lock
    for each of its ports, and a port whose lock no router holds must be free.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._held: dict[Path, int] = {}

    @contextlib.contextmanager
    def claiming(self, protocol: str, address: str, port: int) -> Iterator[None]:
        """Claims a port. The caller starts listening inside the block, while no other router can claim one."""
        path = self._folder / f"{protocol}-{port}"
        path.touch()
        with locks.exclusive(self._folder):
            if not _is_locked(path):
                require_free(protocol, address, port)
            yield
            self._held[path] = locks.share(path)

    def are_shared(self) -> bool:
        """Says whether another router has claimed every port that this one has."""
        with locks.exclusive(self._folder):
            paths = list(self._held)
            self.release()
            shared = all(map(_is_locked, paths))
            self._held = {path: locks.share(path) for path in paths}
        return shared

    def release(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])


def _is_locked(path: Path) -> bool:
    with contextlib.suppress(BlockingIOError), locks.exclusive(path, wait=False):
        return False
    return True
