"""The server's side of one HTTP/2 connection (RFC 9113), as a state machine without I/O.

`receive` takes bytes, cut anywhere, and calls the streams' methods. Whatever must be sent gathers in `output`. The data
of a DATA frame is passed on as it arrives, so only the streams' own windows bound what a client can send.

A client cannot make a connection cost much: `receive` stops when the turn's work is done, and frames that carry no
request use up a credit, without which the connection ends.
"""

import enum
import itertools
import re
import struct
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

import hpack

from shoal_cluster.core.tensors import Buffer

H = TypeVar("H")
Fields: TypeAlias = list[tuple[bytes, bytes]]

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
WINDOW_BYTES = 2**20
"""What a client may send on a stream before it is asked for more. It is also the largest DATA frame."""
MAX_BLOCK_BYTES = 32 * 1024
"""The limit for an encoded block of headers, and for any frame but DATA."""
MAX_FIELDS_BYTES = 16 * 1024
"""The limit for a request's headers, as HPACK counts them. Four times as much ends the connection."""
WORK_PER_TURN = 128
"""It counts frames, their size and the streams' own work. After so much, a model can work while more is read."""
_BYTES_PER_WORK = 16 * 1024
MAX_CREDIT = 10_000

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
_END_STREAM, _ACK, _END_HEADERS, _PADDED, _HAS_PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
_ENABLE_PUSH, _MAX_STREAMS, _INITIAL_WINDOW, _MAX_FRAME, _MAX_FIELDS = range(2, 7)
_FIXED_SIZES = {PRIORITY: 5, RST_STREAM: 4, PING: 8, WINDOW_UPDATE: 4}
_LARGEST = 2**31 - 1
_FIRST_WINDOW_BYTES, _FIRST_FRAME_BYTES = 2**16 - 1, 2**14
_PUMP_BYTES = 2**20
_CREDIT_PER_S = 1000
_RAPID_S = 0.001
_CACHED_BLOCKS, _CACHED_BLOCK_BYTES = 8, 512
_FAREWELL = b"farewell"
_HEAD = struct.Struct(">IBI")  # The first word is the frame's size and then its type.


class ErrorCode(enum.IntEnum):
    """The reasons for ending a stream or a connection that a server gives."""

    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


class Violation(Exception):
    """The client has broken the protocol or a limit. The arguments are an `ErrorCode` and the reason."""


class Malformed(Exception):
    """A request's headers are not valid, which ends only its stream."""


class Http2Stream:
    """One request and its response. A subclass takes the events."""

    __slots__ = (
        "due_bytes",
        "has_all",
        "id",
        "is_open",
        "opened_at",
        "outbox",
        "receive_window",
        "send_window",
        "trailers",
    )

    def __init__(self) -> None:
        self.id = self.send_window = 0
        self.opened_at = 0.0
        self.is_open = True
        self.has_all = False
        """Whether the client has ended its request."""
        self.due_bytes: int | None = None
        """What is left of its content-length, if it has one."""
        self.receive_window = WINDOW_BYTES
        self.outbox: deque[Buffer] | None = None
        """The data that waits for a window, or for the socket."""
        self.trailers: bytes | None = None
        """What will end the stream, once the outbox is empty."""

    def opened(self) -> None:
        """From now on it may send."""

    def received(self, data: Buffer) -> None:
        """Takes the next data, which is valid only during this call. It is also called when `has_all` is set."""

    def sent(self, size_bytes: int) -> None:
        """Hears that so much has left the outbox."""

    def closed(self) -> None:
        """Hears that it has been answered or reset, or has lost its connection."""


def encode_fields(fields: Fields) -> bytes:
    """Encodes headers without a dynamic table, so that a block is valid on any connection at any time."""
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    return encoder.encode([hpack.NeverIndexedHeaderTuple(*field) for field in fields], huffman=False)


class Http2Connection(Generic[H]):
    """`interpret` turns a request's headers into what `new_stream` takes. Equal headers may share its result."""

    def __init__(
        self, interpret: Callable[[Fields], H], new_stream: Callable[[H], Http2Stream], max_streams: int
    ) -> None:
        self._interpret = interpret
        self._new_stream = new_stream
        self._max_streams = max_streams
        self.streams: dict[int, Http2Stream] = {}
        self.output: list[Buffer] = []
        self.is_writable = True
        """While it is False, data stays in the streams' outboxes."""
        self.work_left = WORK_PER_TURN
        self.has_failed = False
        self.unfinished_since: float | None = 0.0
        """When the preface, frame or block of headers began that is incomplete. DATA does not count."""
        self._now = self._credited_at = 0.0
        self._credit = float(MAX_CREDIT)
        self._unread = b""
        self._has_preface = self._has_settings = False
        self._last_id = 0
        self._last_served: int | None = None
        """The last stream that is served, once the client has been told."""
        self._is_leaving = False
        self._decoder = hpack.Decoder(4 * MAX_FIELDS_BYTES)
        self._cache: dict[bytes, tuple[H, int | None]] = {}
        self._block: tuple[int, int, bytearray] | None = None
        """The stream, the flags and the bytes of the headers that wait for a CONTINUATION."""
        self._data_stream: Http2Stream | None = None
        self._data_bytes = self._padding_bytes = self._data_flags = self._received_bytes = 0
        self._send_window = _FIRST_WINDOW_BYTES
        self.peer_window = _FIRST_WINDOW_BYTES
        """What may be sent on a new stream before the client asks for more."""
        self._frame_bytes = _FIRST_FRAME_BYTES
        self._ready: dict[Http2Stream, None] = {}
        """The streams that have data and a window of their own, in the order of their turns."""
        ours = _MAX_STREAMS, max_streams, _INITIAL_WINDOW, WINDOW_BYTES, _MAX_FRAME, WINDOW_BYTES
        self._frame(SETTINGS, 0, 0, struct.pack(">" + "HI" * 4, *ours, _MAX_FIELDS, MAX_FIELDS_BYTES))
        self._frame(WINDOW_UPDATE, 0, 0, (_LARGEST - _FIRST_WINDOW_BYTES).to_bytes(4))

    @property
    def is_finished(self) -> bool:
        return self.has_failed or (self._last_served is not None and not self.streams)

    def receive(self, data: Buffer, now: float) -> None:
        """Handles frames until `work_left` runs out. In that case, refill it and call again with no data."""
        if self.has_failed:
            return
        self._now = now
        view = memoryview(self._unread + data if self._unread else data)
        try:
            used = self._read_frames(view) if self._has_preface else self._read_preface(view)
        except Violation as violation:
            self.fail(*violation.args)
            return
        self._unread = bytes(view[used:]) if used < len(view) else b""
        if self._has_settings and not (self._unread or self._block):
            self.unfinished_since = None
        elif not self.unfinished_since or (used and self._has_settings and not self._block):
            self.unfinished_since = now

    def send_headers(self, stream: Http2Stream, block: bytes) -> None:
        self.output.append(_HEAD.pack(len(block) << 8 | HEADERS, _END_HEADERS, stream.id) + block)

    def send_data(self, stream: Http2Stream, data: Buffer) -> bool:
        """Returns whether the data has had to go to the outbox."""
        size = len(data)
        fits = size <= stream.send_window and size <= self._send_window and size <= _FIRST_FRAME_BYTES
        if fits and self.is_writable and not stream.outbox:
            stream.send_window -= size
            self._send_window -= size
            self._credit += 2
            self.output += (_HEAD.pack(size << 8, 0, stream.id), data)
            return False
        if stream.outbox is None:
            stream.outbox = deque()
        stream.outbox.append(data)
        self._offer_turn(stream)
        return True

    def end(self, stream: Http2Stream, trailers: bytes) -> None:
        """Ends a stream behind the data in its outbox."""
        if stream.outbox:
            stream.trailers = trailers
            return
        self.output.append(_HEAD.pack(len(trailers) << 8 | HEADERS, _END_HEADERS | _END_STREAM, stream.id) + trailers)
        if not stream.has_all:
            self._frame(RST_STREAM, 0, stream.id, ErrorCode.NO_ERROR.to_bytes(4))
        self._close(stream)

    def ask_for(self, stream: Http2Stream, size_bytes: int) -> None:
        """Lets the client send so much more on a stream."""
        stream.receive_window += size_bytes
        self._frame(WINDOW_UPDATE, 0, stream.id, size_bytes.to_bytes(4))

    def pump(self) -> bool:
        """Moves a bounded amount from the outboxes to `output`, and says whether there was any."""
        room_bytes = _PUMP_BYTES
        while self._ready and self.is_writable and self._send_window > 0 and room_bytes > 0:
            del self._ready[stream := next(iter(self._ready))]
            if not stream.outbox or stream.send_window <= 0:
                continue
            pieces, size = _take(stream.outbox, min(stream.send_window, self._send_window, self._frame_bytes))
            stream.send_window -= size
            self._send_window -= size
            self._credit += 2
            room_bytes -= size + 1024
            self.output += (_HEAD.pack(size << 8, 0, stream.id), *pieces)
            if stream.outbox:
                self._offer_turn(stream)
            elif stream.trailers is not None:
                self.end(stream, stream.trailers)
            if stream.is_open:
                stream.sent(size)
        return room_bytes < _PUMP_BYTES

    def go_away(self) -> None:
        """Asks the client to open no more streams. Those that it opens before it has heard this are still served."""
        if not self._is_leaving:
            self._is_leaving = True
            self._frame(GOAWAY, 0, 0, struct.pack(">II", _LARGEST, ErrorCode.NO_ERROR))
            self._frame(PING, 0, 0, _FAREWELL)

    def refuse_new_streams(self, code: ErrorCode = ErrorCode.NO_ERROR, reason: str = "") -> None:
        if self._last_served is None or code:
            self._is_leaving = True
            self._last_served = self._last_id if self._last_served is None else self._last_served
            self._frame(GOAWAY, 0, 0, struct.pack(">II", self._last_served, code) + reason.encode())

    def fail(self, code: ErrorCode, reason: str) -> None:
        """Ends the connection and all its streams."""
        if not self.has_failed:
            self.has_failed = True
            self.refuse_new_streams(code, reason)
            self._unread, self._block = b"", None
            for stream in list(self.streams.values()):
                if stream.is_open:  # The end of one may have ended another.
                    self._close(stream)

    def _read_preface(self, view: memoryview) -> int:
        if not PREFACE.startswith(view[: len(PREFACE)]):
            raise Violation(ErrorCode.PROTOCOL_ERROR, "this port takes only gRPC, over HTTP/2")
        self._has_preface = len(view) >= len(PREFACE)
        return len(PREFACE) + self._read_frames(view[len(PREFACE) :]) if self._has_preface else 0

    def _read_frames(self, view: memoryview) -> int:
        """Returns how many bytes it has used."""
        at, end = 0, len(view)
        if self._data_bytes or self._padding_bytes:
            at = self._read_data(view, 0)
        while end - at >= 9 and self.work_left > 0 and not self.has_failed:
            word, flags, number = _HEAD.unpack_from(view, at)
            size, kind, number = word >> 8, word & 0xFF, number & _LARGEST
            if (self._block or not self._has_settings) and kind != (CONTINUATION if self._block else SETTINGS):
                raise Violation(ErrorCode.PROTOCOL_ERROR, f"a frame of type {kind} cannot come here")
            if kind == DATA:
                if flags & _PADDED and size and end - at == 9:
                    break
                at = self._read_data(view, self._begin_data(view, at + 9, size, flags, number))
            elif size > MAX_BLOCK_BYTES or size != _FIXED_SIZES.get(kind, size):
                what = "a call's metadata" if kind == HEADERS else f"a frame of type {kind}"
                raise Violation(ErrorCode.FRAME_SIZE_ERROR, f"{what} cannot have {size} bytes")
            elif end - at - 9 < size:
                break
            else:
                at += 9 + size
                _HANDLERS.get(kind, _ignore)(self, flags, number, bytes(view[at - size : at]))
            self.work_left -= 1
        return at

    def _begin_data(self, view: memoryview, at: int, size: int, flags: int, number: int) -> int:
        stream, self._padding_bytes, self._data_bytes = self.streams.get(number) or self._known(number), 0, size
        if size > WINDOW_BYTES:
            raise Violation(ErrorCode.FRAME_SIZE_ERROR, f"a DATA frame cannot have {size} bytes")
        if flags & _PADDED:
            if not size or view[at] >= size:
                raise Violation(ErrorCode.PROTOCOL_ERROR, "a frame's padding is longer than the frame")
            self._padding_bytes, self._data_bytes, at = view[at], size - view[at] - 1, at + 1
        if stream and (stream.has_all or size > stream.receive_window):
            self._reset(stream, ErrorCode.STREAM_CLOSED if stream.has_all else ErrorCode.FLOW_CONTROL_ERROR)
        elif stream and stream.due_bytes is not None and not _fits(stream, self._data_bytes, flags):
            self._reset(stream, ErrorCode.PROTOCOL_ERROR)
        elif stream and self._data_bytes:
            self._credit += 2  # A client may ping once for each, to measure the link.
        elif self._data_bytes < 256 and not (stream and flags & _END_STREAM):
            self._spend(1)
        if stream:
            stream.receive_window -= size - self._data_bytes
        self._data_stream, self._data_flags = stream, flags
        self._received_bytes += size
        if self._received_bytes > _LARGEST // 2:
            self._frame(WINDOW_UPDATE, 0, 0, self._received_bytes.to_bytes(4))
            self._received_bytes = 0
        return at

    def _read_data(self, view: memoryview, at: int) -> int:
        data = view[at : at + self._data_bytes]
        self._data_bytes -= len(data)
        self.work_left -= len(data) // _BYTES_PER_WORK
        at += len(data)
        if (stream := self._data_stream) and stream.is_open:
            stream.receive_window -= len(data)
            if not self._data_bytes:
                self._data_stream, stream.has_all = None, bool(self._data_flags & _END_STREAM)
            stream.received(data)
        if self._padding_bytes:
            skipped = min(self._padding_bytes, len(view) - at)
            self._padding_bytes -= skipped
            at += skipped
        return at

    def _on_headers(self, flags: int, number: int, payload: bytes) -> None:
        if not number & 1:
            raise Violation(ErrorCode.PROTOCOL_ERROR, "a client's streams have odd numbers")
        if flags & (_PADDED | _HAS_PRIORITY):
            start, padding = 5 if flags & _HAS_PRIORITY else 0, 0
            if flags & _PADDED:
                start, padding = start + 1, payload[0] if payload else 0
            if start + padding > len(payload):
                raise Violation(ErrorCode.PROTOCOL_ERROR, "a frame's padding is longer than the frame")
            payload = payload[start : len(payload) - padding]
        if flags & _END_HEADERS:
            self._on_block(flags, number, payload)
        else:
            self._block = number, flags, bytearray(payload)

    def _on_continuation(self, flags: int, number: int, payload: bytes) -> None:
        if not self._block or self._block[0] != number:
            raise Violation(ErrorCode.PROTOCOL_ERROR, "a CONTINUATION follows no headers of its stream")
        self._spend(1)
        _, first_flags, block = self._block
        block += payload
        if len(block) > MAX_BLOCK_BYTES:
            raise Violation(ErrorCode.ENHANCE_YOUR_CALM, f"the headers take more than {MAX_BLOCK_BYTES} bytes")
        if flags & _END_HEADERS:
            self._block = None
            self._on_block(first_flags, number, bytes(block))

    def _on_block(self, flags: int, number: int, block: bytes) -> None:
        if number <= self._last_id:
            self._on_trailers(flags, number, block)
            return
        self._last_id = number
        try:
            head, due_bytes = self._cache.get(block) or self._interpret_block(block)
            if due_bytes and flags & _END_STREAM:
                raise Malformed
        except Malformed:
            self._refuse(number, ErrorCode.PROTOCOL_ERROR)
            return
        if self._last_served is not None or len(self.streams) >= self._max_streams:
            self._refuse(number, ErrorCode.REFUSED_STREAM)
            return
        stream = self.streams[number] = self._new_stream(head)
        stream.id, stream.send_window, stream.opened_at = number, self.peer_window, self._now
        stream.has_all, stream.due_bytes = bool(flags & _END_STREAM), due_bytes
        self._credit += 4
        stream.opened()
        if stream.has_all and stream.is_open:
            stream.received(b"")

    def _on_trailers(self, flags: int, number: int, block: bytes) -> None:
        is_request = any(name.startswith(b":") for name, _ in self._decode(block)[0])
        if not (stream := self.streams.get(number)):
            if is_request:
                raise Violation(ErrorCode.PROTOCOL_ERROR, "a new stream needs a higher number than the last")
            self._spend(1)
        elif stream.has_all or stream.due_bytes or is_request or not flags & _END_STREAM:
            self._reset(stream, ErrorCode.STREAM_CLOSED if stream.has_all else ErrorCode.PROTOCOL_ERROR)
        else:
            stream.has_all = True
            stream.received(b"")

    def _interpret_block(self, block: bytes) -> tuple[H, int | None]:
        fields, has_changed_table = self._decode(block)
        _require_valid(fields)
        head = self._interpret(fields), _content_length(fields)
        if len(block) <= _CACHED_BLOCK_BYTES and not has_changed_table:
            if len(self._cache) == _CACHED_BLOCKS:
                del self._cache[next(iter(self._cache))]
            self._cache[block] = head
        return head

    def _decode(self, block: bytes) -> tuple[Fields, bool]:
        """Also says whether the block has changed the table, after which the cached blocks may mean other headers."""
        table = self._decoder.header_table
        limit, count, newest = table.maxsize, len(table.dynamic_entries), next(iter(table.dynamic_entries), None)
        try:
            fields: Fields = [(bytes(name), bytes(value)) for name, value in self._decoder.decode(block, raw=True)]
        except hpack.OversizedHeaderListError:
            raise Violation(ErrorCode.ENHANCE_YOUR_CALM, "the headers are far too large") from None
        except hpack.HPACKError:
            raise Violation(ErrorCode.COMPRESSION_ERROR, "the headers cannot be decoded") from None
        self.work_left -= len(block) // 64 + len(fields) // 4
        is_same = (limit, count) == (table.maxsize, len(table.dynamic_entries))
        if has_changed := not (is_same and newest is next(iter(table.dynamic_entries), None)):
            self._cache.clear()
        return fields, has_changed

    def _on_reset(self, flags: int, number: int, payload: bytes) -> None:
        if stream := self._known(number):
            self._close(stream)
        # A client may well cancel all its calls at once, but not each as soon as it has made it.
        self._spend(1 if not stream else 8 if self._now < stream.opened_at + _RAPID_S else 0)

    def _on_settings(self, flags: int, number: int, payload: bytes) -> None:
        _require_no_stream(number)
        if len(payload) % 6 or (flags & _ACK and payload):
            raise Violation(ErrorCode.FRAME_SIZE_ERROR, f"settings cannot have {len(payload)} bytes")
        self._spend(10 + len(payload) // 6)
        window = self.peer_window
        for name, value in struct.iter_unpack(">HI", payload):
            if name == _INITIAL_WINDOW:
                window = _within_limit(value)
            elif name == _MAX_FRAME and _FIRST_FRAME_BYTES <= value < 2**24:
                self._frame_bytes = min(value, _PUMP_BYTES)
            elif name == _MAX_FRAME or (name == _ENABLE_PUSH and value > 1):
                raise Violation(ErrorCode.PROTOCOL_ERROR, f"setting {name} cannot be {value}")
        if change := window - self.peer_window:
            self.peer_window = window
            self.work_left -= len(self.streams) // 16
            for stream in self.streams.values():
                stream.send_window = _within_limit(stream.send_window + change)
                self._offer_turn(stream)
        if not flags & _ACK:
            self._has_settings = True
            self._frame(SETTINGS, _ACK, 0, b"")

    def _on_ping(self, flags: int, number: int, payload: bytes) -> None:
        _require_no_stream(number)
        self._spend(1)
        if not flags & _ACK:
            self._frame(PING, _ACK, 0, payload)
        elif payload == _FAREWELL and self._is_leaving:  # Every stream from before the GOAWAY has come by now.
            self.refuse_new_streams()

    def _on_goaway(self, flags: int, number: int, payload: bytes) -> None:
        _require_no_stream(number)
        if len(payload) < 8:
            raise Violation(ErrorCode.FRAME_SIZE_ERROR, "a GOAWAY is too short")
        self._spend(1)

    def _on_window_update(self, flags: int, number: int, payload: bytes) -> None:
        self._spend(1)
        increment = int.from_bytes(payload) & _LARGEST
        if not number:
            if not increment:
                raise Violation(ErrorCode.PROTOCOL_ERROR, "a window cannot grow by 0")
            self._send_window = _within_limit(self._send_window + increment)
        elif stream := self._known(number):
            stream.send_window += increment
            if increment and stream.send_window <= _LARGEST:
                self._offer_turn(stream)
            else:
                self._reset(stream, ErrorCode.FLOW_CONTROL_ERROR if increment else ErrorCode.PROTOCOL_ERROR)

    def _on_priority(self, flags: int, number: int, payload: bytes) -> None:
        if not number:
            raise Violation(ErrorCode.PROTOCOL_ERROR, "a priority needs a stream")
        self._spend(1)

    def _on_push_promise(self, flags: int, number: int, payload: bytes) -> None:
        raise Violation(ErrorCode.PROTOCOL_ERROR, "a client cannot push")

    def _known(self, number: int) -> Http2Stream | None:
        """Returns None for a stream that has closed, as its frames may still be on their way."""
        if not number & 1 or number > self._last_id:
            raise Violation(ErrorCode.PROTOCOL_ERROR, f"stream {number} has not been opened")
        return self.streams.get(number)

    def _spend(self, credit: int) -> None:
        earned = (self._now - self._credited_at) * _CREDIT_PER_S
        self._credit, self._credited_at = min(self._credit + earned, MAX_CREDIT) - credit, self._now
        if self._credit < 0:
            raise Violation(ErrorCode.ENHANCE_YOUR_CALM, "too many frames have carried no request")

    def _offer_turn(self, stream: Http2Stream) -> None:
        if stream.outbox and stream.send_window > 0:
            self._ready[stream] = None

    def _refuse(self, number: int, code: ErrorCode) -> None:
        self._frame(RST_STREAM, 0, number, code.to_bytes(4))
        self._spend(4 if code is ErrorCode.PROTOCOL_ERROR else 1)

    def _reset(self, stream: Http2Stream, code: ErrorCode) -> None:
        self._frame(RST_STREAM, 0, stream.id, code.to_bytes(4))
        self._close(stream)
        self._spend(8)

    def _close(self, stream: Http2Stream) -> None:
        del self.streams[stream.id]
        stream.is_open = False
        if stream.outbox is not None:
            stream.outbox = None
            self._ready.pop(stream, None)
        stream.closed()

    def _frame(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        self.output.append(_HEAD.pack(len(payload) << 8 | kind, flags, number) + payload)


def _ignore(connection: Http2Connection[Any], flags: int, number: int, payload: bytes) -> None:
    connection._spend(1)


_HANDLERS: dict[int, Callable[[Http2Connection[Any], int, int, bytes], None]] = {
    HEADERS: Http2Connection._on_headers,
    PRIORITY: Http2Connection._on_priority,
    RST_STREAM: Http2Connection._on_reset,
    SETTINGS: Http2Connection._on_settings,
    PUSH_PROMISE: Http2Connection._on_push_promise,
    PING: Http2Connection._on_ping,
    GOAWAY: Http2Connection._on_goaway,
    WINDOW_UPDATE: Http2Connection._on_window_update,
    CONTINUATION: Http2Connection._on_continuation,
}
_NAME = re.compile(rb"[!#-'*+\-.0-9^-z|~]+")
_FORBIDDEN = re.compile(rb"[\0\r\n]")
_NOT_IN_HTTP2 = (b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade")


def _require_valid(fields: Fields) -> None:
    pseudo = [name for name, _ in itertools.takewhile(lambda field: field[0].startswith(b":"), fields)]
    if sorted(pseudo) not in ([b":method", b":path", b":scheme"], [b":authority", b":method", b":path", b":scheme"]):
        raise Malformed
    for name, value in fields[len(pseudo) :]:
        if not _NAME.fullmatch(name) or name in _NOT_IN_HTTP2 or (name == b"te" and value != b"trailers"):
            raise Malformed
    if (b":path", b"") in fields or _FORBIDDEN.search(b"".join(value for _, value in fields)):
        raise Malformed


def _content_length(fields: Fields) -> int | None:
    if not (values := {value for name, value in fields if name == b"content-length"}):
        return None
    if len(values) > 1 or not re.fullmatch(rb"[0-9]{1,18}", value := values.pop()):
        raise Malformed
    return int(value)


def _fits(stream: Http2Stream, size_bytes: int, flags: int) -> bool:
    """Counts a DATA frame toward its stream's content-length, and says whether they still agree."""
    stream.due_bytes = (stream.due_bytes or 0) - size_bytes
    return stream.due_bytes == 0 or (stream.due_bytes > 0 and not flags & _END_STREAM)


def _require_no_stream(number: int) -> None:
    if number:
        raise Violation(ErrorCode.PROTOCOL_ERROR, "this frame belongs to the connection, and not to a stream")


def _within_limit(window: int) -> int:
    if window > _LARGEST:
        raise Violation(ErrorCode.FLOW_CONTROL_ERROR, "a window is too large")
    return window


def _take(outbox: deque[Buffer], limit_bytes: int) -> tuple[list[Buffer], int]:
    """Takes the data of one frame, and returns it with its size."""
    pieces: list[Buffer] = []
    size = 0
    while outbox and size < limit_bytes and len(pieces) < WORK_PER_TURN:
        piece = outbox.popleft()
        if len(piece) > limit_bytes - size:
            outbox.appendleft(memoryview(piece)[limit_bytes - size :])
            piece = memoryview(piece)[: limit_bytes - size]
        pieces.append(piece)
        size += len(piece)
    return pieces, size
