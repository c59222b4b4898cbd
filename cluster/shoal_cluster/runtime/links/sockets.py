"""A channel over a Unix socket, a TCP connection or a TLS connection."""

import asyncio
import contextlib
import itertools
import logging
import socket
import ssl
import threading
import weakref
from collections import deque
from time import monotonic

from shoal_cluster.core.tensors import Buffer
from shoal_cluster.runtime.links.channel import UNHANDLED, Poller, Receiver, channel_numbers
from shoal_cluster.runtime.links.frames import Frame, FrameReader, FrameTooLarge, attach, encode_frame, frame_of

STALL_S = 30.0
"""A caller that stops in the middle of a frame for this long is dropped."""

_STALL_CHECKS = 3
_HEARTBEAT_S = 0.25
_READ_BYTES = 16 * 1024  # It is no less than a TLS record, so no decrypted bytes are left unread.
_BYTES_PER_TURN = 8 * 2**20  # After this much of one frame, the other sockets get their turn.
_SEND_BUFFER_BYTES = 8 * 2**20  # The kernel grants what it allows, so that large batches take few writes.
_BUFFERS_PER_WRITE = 64
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

# A channel handles these two frames itself. No message is shorter than two bytes.
_HEARTBEAT = frame_of(b"")
_PROBE = frame_of(b"?")

_log = logging.getLogger(__name__)


class SocketChannel:
    """Sends and receives frames on a connected socket.

    It is not an asyncio transport, because a model's thread reads and writes it without waking the event loop.
    """

    def __init__(self, connection: socket.socket, receiver: Receiver, *, drop_stalled: bool = False) -> None:
        """A caller does not `drop_stalled` peers, because an actor stalls while its model holds the GIL."""
        if connection.family == socket.AF_UNIX:  # TCP sizes its own buffer, unless it is given a size.
            with contextlib.suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self.number = next(channel_numbers)
        self.reads = 0
        """How many times bytes have arrived."""
        self._socket = connection
        self._fd = connection.fileno()
        self._is_tls = isinstance(connection, ssl.SSLSocket)
        self._receiver = receiver
        self._drop_stalled = drop_stalled
        self._loop = asyncio.get_running_loop()
        self._poller: Poller = receiver.poller or self._loop
        self._lock = threading.Lock()  # Reads take it too, because a TLS connection is for one thread at a time.
        self._reader = FrameReader()
        self._unsent: deque[memoryview] = deque()
        self._held = bytearray()
        """The frames that wait to be written together with a later one."""
        self._closed = self._checking_for_stall = False
        self._next_heartbeat = 0.0
        # When a socket has an error, uvloop calls its reader once and then drops it. That call may still find data.
        weakref.finalize(read := self._read, self._reader_dropped).atexit = False
        self._poller.add_reader(self._fd, read)

    @property
    def is_open(self) -> bool:
        return not self._closed

    def send(self, message: object, *, more: bool = False) -> None:
        buffers = encode_frame(message)
        if more and len(buffers) == 1:
            with self._lock:
                self._held += buffers[0]
        else:
            self._send(buffers)

    def flush(self) -> None:
        self._send([])

    def probe(self) -> None:
        """Asks the other end of the socket for a heartbeat."""
        self._send([_PROBE])

    def close(self) -> None:
        """Call it on the event loop."""
        self._stop_reading()
        with self._lock:
            if self._socket.fileno() >= 0:
                self._loop.remove_writer(self._fd)
                self._socket.close()

    def _send(self, buffers: list[Buffer]) -> None:
        with self._lock:
            if self._held:
                buffers, self._held = [memoryview(self._held), *buffers], bytearray()
            if self._closed:
                return
            unsent, was_idle = self._unsent, not self._unsent
            unsent.extend(map(memoryview, buffers))
            if was_idle:
                if self._write():
                    return
                self._loop.call_soon_threadsafe(self._wait_for_room)
            # The owner of an attachment may change it once this returns, so what is left of it must be copied.
            for index in range(max(len(unsent) - len(buffers) + 1, 0), len(unsent)):
                if not isinstance(unsent[index].obj, bytes):
                    unsent[index] = memoryview(bytes(unsent[index]))

    def _write(self) -> bool:
        """Writes what the socket takes, and returns whether nothing is left."""
        unsent = self._unsent
        try:
            while unsent:
                if len(unsent) == 1 or self._is_tls:
                    sent = self._socket.send(unsent[0])
                else:
                    sent = self._socket.sendmsg(itertools.islice(unsent, _BUFFERS_PER_WRITE))
                while unsent and sent >= len(unsent[0]):
                    sent -= len(unsent.popleft())
                if sent:
                    unsent[0] = unsent[0][sent:]
        except _WOULD_BLOCK:
            return False
        except OSError:
            unsent.clear()  # The next read fails too, and reports it.
        return True

    def _wait_for_room(self) -> None:
        if not self._closed:
            self._loop.add_writer(self._fd, self._resume_writing)

    def _resume_writing(self) -> None:
        with self._lock:
            if self._write():
                self._loop.remove_writer(self._fd)

    def _read(self) -> None:
        try:
            with self._lock:
                frames = [] if self._closed else self._receive()
        except OSError as error:
            if isinstance(error, FrameTooLarge):
                _log.error("%s; its link is closed", error)
            self._lose()
            return
        self.reads += 1
        try:
            for frame in frames:
                if self._closed:
                    return
                self._handle(frame)
            if self._reader.in_frame:
                self._note_progress()
        except Exception:
            _log.exception(UNHANDLED)
            self._lose()

    def _receive(self) -> list[Frame]:
        reader, frames, budget = self._reader, [], _BYTES_PER_TURN
        try:
            if not reader.room:
                if not (chunk := self._socket.recv(_READ_BYTES)):
                    raise ConnectionResetError
                frames = reader.feed(chunk)
            while reader.room and budget > 0:
                if not (count := self._socket.recv_into(reader.room[0])):
                    raise ConnectionResetError
                frames += reader.filled(count)
                budget -= count
            # A read into a small buffer can leave part of a TLS record, of which no poll would tell.
            while isinstance(self._socket, ssl.SSLSocket) and self._socket.pending():
                frames += reader.feed(self._socket.recv(_READ_BYTES))
        except _WOULD_BLOCK:
            pass
        except OSError:
            if not frames:  # Otherwise they are handled first, and the next read fails again.
                raise
        return frames

    def _handle(self, frame: Frame) -> None:
        if len(frame[0]) > 1:
            message = self._receiver.decode(frame[0])
            if len(frame) > 1:
                attach(message, frame)
            self._receiver.received(self, message)
        elif not frame[0]:
            self._receiver.progressed()
        elif not self._unsent:
            self._send([_HEARTBEAT])

    def _note_progress(self) -> None:
        """Tells both sides that the other is alive, because a ping or its answer may be stuck behind this frame."""
        if (now := monotonic()) >= self._next_heartbeat:
            self._next_heartbeat = now + _HEARTBEAT_S
            self._receiver.progressed()
            if not self._unsent:
                self._send([_HEARTBEAT])
        if self._drop_stalled and not self._checking_for_stall:
            self._checking_for_stall = True
            self._loop.call_soon_threadsafe(self._check_for_stall, -1, 0)

    def _check_for_stall(self, reads: int, quiet_checks: int) -> None:
        """Counts checks rather than time, so that a pause of this process is not blamed on the peer."""
        quiet_checks = quiet_checks + 1 if reads == self.reads else 0
        if self._closed or (quiet_checks and not self._reader.in_frame):
            self._checking_for_stall = False
        elif quiet_checks < _STALL_CHECKS:
            self._loop.call_later(STALL_S / _STALL_CHECKS, self._check_for_stall, self.reads, quiet_checks)
        else:
            _log.warning("a peer stopped in the middle of a frame for %g s; its link is closed", STALL_S)
            self._lose()

    def _stop_reading(self) -> bool:
        """Returns whether the channel was open until now."""
        with self._lock:
            was_open, self._closed = not self._closed, True
            self._unsent.clear()
        if was_open:
            self._poller.remove_reader(self._fd)
        return was_open

    def _reader_dropped(self) -> None:
        if not (self._closed or self._loop.is_closed()):
            self._loop.call_soon_threadsafe(self._lose)

    def _lose(self) -> None:
        if self._stop_reading():
            self._loop.call_soon_threadsafe(self._report_loss)

    def _report_loss(self) -> None:
        if self._socket.fileno() >= 0:  # Otherwise this side has closed it meanwhile, and expects no call.
            self.close()
            self._receiver.closed(self)
