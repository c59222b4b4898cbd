"""Moves gRPC clients to another router without failing a call.

A grpcio server that shuts down cancels the calls that a client sent before it saw the GOAWAY frame. The GOAWAY for a
connection that has reached its maximum age cancels no call. So a router stops listening, waits for its connections
to reach that age, and only then shuts down.
"""

import asyncio
import os
import socket
from time import monotonic

import psutil

_JITTER = 1.1  # grpcio varies each connection's maximum age by up to a tenth.
_GOAWAY_S = 1


def longest_handover_s(max_age_s: float) -> float:
    return max_age_s and max_age_s * _JITTER + _GOAWAY_S


async def hand_over(port: int, max_age_s: float) -> None:
    """Stops listening on the port, and waits until its clients have disconnected or have had time to."""
    deadline = monotonic() + longest_handover_s(max_age_s)
    # grpcio cannot be asked to stop listening, so its descriptor is given a socket that nobody can reach.
    with socket.socket() as unreachable:
        for descriptor in _descriptors(port, psutil.CONN_LISTEN):
            os.dup2(unreachable.fileno(), descriptor, inheritable=False)
    while monotonic() < deadline:
        connected = await asyncio.to_thread(_descriptors, port, psutil.CONN_ESTABLISHED)
        if not connected:
            return
        await asyncio.sleep(0.1)


def _descriptors(port: int, status: str) -> list[int]:
    return [c.fd for c in psutil.Process().net_connections("tcp") if c.status == status and c.laddr[1:] == (port,)]
