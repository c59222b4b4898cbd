"""Lets the routers of one server share a port, while anyone else on it is an error."""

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
    """With SO_REUSEPORT the kernel would split the traffic with a stranger and tell nobody.

    So every router holds a lock for each of its ports. If no other does, the port must be free.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._held: list[int] = []

    @contextlib.contextmanager
    def claiming(self, protocol: str, address: str, port: int) -> Iterator[None]:
        """Listen inside this block."""
        path = self._folder / f"{protocol}-{port}"
        path.touch()
        with locks.exclusive(self._folder):
            with contextlib.suppress(BlockingIOError), locks.exclusive(path, wait=False):
                require_free(protocol, address, port)
            yield
            self._held.append(locks.share(path))

    def release(self) -> None:
        while self._held:
            os.close(self._held.pop())
