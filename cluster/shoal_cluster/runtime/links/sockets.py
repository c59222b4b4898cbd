"""Length-prefixed messages over a Unix socket."""

import asyncio
import contextlib
import socket
import threading
from collections import deque

import numpy as np

from shoal_cluster.runtime.links.channel import Receiver, encode

_PREFIX_BYTES = 8
_READ_BYTES = 64 * 1024
_SOCKET_BUFFER_BYTES = 8 * 2**20  # As much of it as the system allows, so large batches take few writes.


class SocketChannel:
    """Not an asyncio transport, because a model's thread writes its replies without waking the loop."""

    def __init__(self, connection: socket.socket, receiver: Receiver) -> None:
        connection.setblocking(False)
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        self._socket = connection
        self._receiver = receiver
        self._loop = asyncio.get_running_loop()
        self._write_lock = threading.Lock()
        self._unsent: deque[memoryview] = deque()
        self._closed = False
        self._leftover = b""
        self._large: memoryview | None = None
        self._filled = 0
        self._loop.add_reader(connection, self._read)

    def send(self, message: object) -> None:
        frame = encode(message, _PREFIX_BYTES)
        frame[:_PREFIX_BYTES] = (len(frame) - _PREFIX_BYTES).to_bytes(_PREFIX_BYTES, "little")
        with self._write_lock:
            if self._closed:
                return
            self._unsent.append(memoryview(frame))
            if len(self._unsent) == 1 and not self._write():
                self._loop.call_soon_threadsafe(self._await_room)

    def close(self) -> None:
        with self._write_lock:
            if not self._closed:
                self._closed = True
                self._unsent.clear()
                self._loop.remove_reader(self._socket)
                self._loop.remove_writer(self._socket)
                self._socket.close()

    def _write(self) -> bool:
        """Returns whether everything has gone."""
        try:
            while self._unsent:
                sent = self._socket.send(self._unsent[0])
                if sent < len(self._unsent[0]):
                    self._unsent[0] = self._unsent[0][sent:]
                    return False
                self._unsent.popleft()
        except BlockingIOError:
            return False
        except OSError:
            self._unsent.clear()  # The reader sees the end and reports it.
        return True

    def _await_room(self) -> None:
        if not self._closed:
            self._loop.add_writer(self._socket, self._resume_writing)

    def _resume_writing(self) -> None:
        with self._write_lock:
            if self._write():
                self._loop.remove_writer(self._socket)

    def _read(self) -> None:
        try:
            frames = self._read_small() if self._large is None else self._read_large(self._large)
        except BlockingIOError:
            return
        except OSError:
            self._lose()
            return
        for frame in frames:
            if not self._closed and not self._receiver.take(self, frame):
                self._lose()

    def _lose(self) -> None:
        if not self._closed:
            self.close()
            self._receiver.closed(self)

    def _read_small(self) -> list[memoryview]:
        if not (chunk := self._socket.recv(_READ_BYTES)):
            raise ConnectionResetError
        data, frames = memoryview(self._leftover + chunk), []
        while len(data) >= _PREFIX_BYTES:
            size, data = int.from_bytes(data[:_PREFIX_BYTES], "little"), data[_PREFIX_BYTES:]
            if len(data) < size:
                # The rest is read straight into a buffer of the right size, which its tensors then share.
                self._large, self._filled = np.empty(size, np.uint8).data, len(data)
                self._large[: len(data)] = data
                data = data[:0]
                break
            frames.append(data[:size])
            data = data[size:]
        self._leftover = bytes(data)
        return frames

    def _read_large(self, frame: memoryview) -> list[memoryview]:
        if not (count := self._socket.recv_into(frame[self._filled :])):
            raise ConnectionResetError
        self._filled += count
        if self._filled < len(frame):
            return []
        self._large = None
        return [frame]
