"""What both ends of a socket exchange before any frame."""

import asyncio
import socket
import struct

from shoal_cluster.core.formats import FORMAT_VERSION, require_version

_GREETING = struct.Struct("<5sH")
_MAGIC = b"SHOAL"
_TIMEOUT_S = 5


async def greet(connection: socket.socket, peer: str) -> None:
    """Exchanges format versions. Raises OSError if the peer does not answer, and FormatMismatch if it differs."""
    loop, answer = asyncio.get_running_loop(), b""
    async with asyncio.timeout(_TIMEOUT_S):
        await loop.sock_sendall(connection, _GREETING.pack(_MAGIC, FORMAT_VERSION))
        while len(answer) < _GREETING.size:
            if not (chunk := await loop.sock_recv(connection, _GREETING.size - len(answer))):
                raise ConnectionResetError
            answer += chunk
    magic, version = _GREETING.unpack(answer)
    require_version(version if magic == _MAGIC else 0, peer)
