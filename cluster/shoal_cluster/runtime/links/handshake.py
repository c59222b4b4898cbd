"""What both ends of a socket do before any frame: TLS if Ray uses it, the format version, and proof of the secret.

Each end sends a greeting with a random challenge. The caller then sends an HMAC of both challenges under the actor's
secret, and the actor answers with its own only if that one is right. The secret itself never crosses the socket.
"""

import asyncio
import functools
import hmac
import os
import secrets
import socket
import ssl
import struct
from collections.abc import Callable
from typing import TypeVar

from shoal_cluster.core.formats import FORMAT_VERSION, require_version

T = TypeVar("T")

TIMEOUT_S = 5.0

_GREETING = struct.Struct("<5sH32s")
_MAGIC = b"SHOAL"
_PROOF_BYTES = 32
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}  # An idle link that is cut ends in 15 s.


async def as_caller(connection: socket.socket, secret: bytes, host: str, peer: str) -> socket.socket:
    """Returns the socket to use, or closes it. Raises FormatMismatch, or OSError for a peer that is not trusted."""
    return await _shake_hands(connection, secret, host, peer)


async def as_actor(connection: socket.socket, secret: bytes) -> socket.socket:
    """Does the same as `as_caller` for a connection that an actor has accepted."""
    return await _shake_hands(connection, secret, None, "a caller")


async def _shake_hands(connection: socket.socket, secret: bytes, host: str | None, peer: str) -> socket.socket:
    is_actor = host is None
    try:
        connection.setblocking(False)
        async with asyncio.timeout(TIMEOUT_S):
            if connection.family != socket.AF_UNIX:
                _tune(connection)
                if context := tls_context(server=is_actor):
                    connection = context.wrap_socket(connection, is_actor, False, server_hostname=host)
                    await _when_ready(connection, connection.do_handshake)
            # A new socket has room for the few bytes of the handshake, so sending them never blocks.
            connection.sendall(_GREETING.pack(_MAGIC, FORMAT_VERSION, ours := secrets.token_bytes(32)))
            magic, version, theirs = _GREETING.unpack(await _read(connection, _GREETING.size))
            if magic != _MAGIC:
                raise ConnectionError("the peer is not Shoal")
            require_version(version, peer)
            challenges = theirs + ours if is_actor else ours + theirs
            of_caller, of_actor = (hmac.digest(secret, role + challenges, "sha256") for role in (b"caller", b"actor"))
            if not is_actor:
                connection.sendall(of_caller)
            if not hmac.compare_digest(await _read(connection, _PROOF_BYTES), of_caller if is_actor else of_actor):
                raise ConnectionError("the peer does not hold the secret")
            if is_actor:
                connection.sendall(of_actor)
    except BaseException:
        connection.close()
        raise
    return connection


@functools.cache
def tls_context(*, server: bool) -> ssl.SSLContext | None:
    """Returns a context for mutual TLS with Ray's certificates, or None if Ray does not use TLS."""
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(os.environ.get("RAY_TLS_SERVER_CERT", ""), os.environ.get("RAY_TLS_SERVER_KEY"))
    if authority := os.environ.get("RAY_TLS_CA_CERT"):
        context.load_verify_locations(authority)
    else:
        context.load_default_certs()
    return context


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


async def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (chunk := await _when_ready(connection, functools.partial(connection.recv, size - len(data)))):
            raise ConnectionResetError("the peer closed the connection during the handshake")
        data += chunk
    return data


async def _when_ready(connection: socket.socket, operation: Callable[[], T]) -> T:
    """Repeats an operation until it does not block. The event loop's own socket calls refuse a TLS socket."""
    loop, fd = asyncio.get_running_loop(), connection.fileno()
    while True:
        ready = asyncio.Event()
        try:
            return operation()
        except (BlockingIOError, ssl.SSLWantReadError):
            loop.add_reader(fd, ready.set)
        except ssl.SSLWantWriteError:
            loop.add_writer(fd, ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(fd)
            loop.remove_writer(fd)
