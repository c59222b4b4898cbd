"""gRPC's calls on HTTP/2's streams: their headers, messages, deadlines and statuses."""

import asyncio
import functools
import math
import re
import struct
import urllib.parse
import zlib
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np

from shoal.transports.access import Permission
from shoal.transports.grpc_arrivals import Arrivals
from shoal.transports.grpc_methods import APPLIED, RETRY_AFTER, Methods, StreamHandler, abort_with, failure_of, shorten
from shoal.transports.http2 import MAX_FIELDS_BYTES, WINDOW_BYTES, Fields, Http2Connection, Http2Stream, encode_fields
from shoal.transports.offload import HEAVY_BYTES
from shoal.transports.reply_budget import ReplyBudget, Share
from shoal_cluster.core.errors import Applied, Code, InvalidRequest, ShoalError, TooLarge
from shoal_cluster.core.header_filter import HeaderFilter
from shoal_cluster.core.request import Failure
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tensors import Buffer
from shoal_cluster.routing.tenancy import TenantGate

_MAX_UNSENT_BYTES = 4 * 2**20
_GUESSED_REPLY_BYTES = 256 * 1024
_PIECE_BYTES = 128  # This is roughly what a piece of an outbox takes beyond its data.
_CALL_BYTES = 2048
_COPIED_BYTES = 8192
_STEP_BYTES = 16 * 2**20  # A window of this size carries 800 MB/s over a link with 20 ms of delay.
_AHEAD_BYTES = 4 * 2**20
_QUIET_S = 2
_LATE_S = 0.01  # A queue's own refusal comes first, as it can say that the request has not run.
_PREFIX = struct.Struct(">BI")
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_WINDOW_BITS = {b"identity": 0, b"gzip": 31, b"deflate": 15}
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")
_RESERVED = re.compile(r":.*|grpc-.*|.*-bin|te|content-type")
_CONTENT_TYPE = (b"content-type", b"application/grpc")
_HEADERS = encode_fields([(b":status", b"200"), _CONTENT_TYPE])
_OK = encode_fields([(b"grpc-status", b"0")])[1:]  # Only the first block needs to give the table's size.
_PAST_DEADLINE = Failure(Code.DEADLINE_EXCEEDED, "Deadline Exceeded", Applied.UNKNOWN)
_STOPPING = Failure(Code.UNAVAILABLE, "Server is stopping; open another stream")
_inflater = ThreadPoolExecutor(1, "inflate")


class Head(NamedTuple):
    """What a request's headers say. The calls that send the same headers share one."""

    headers: dict[str, bytes]
    size_bytes: int
    forwarded: dict[str, str] | None
    handler: Any
    is_stream: bool
    permission: Permission
    timeout_s: float
    window_bits: int
    """They tell zlib how its messages are compressed, or are 0."""
    refusal: tuple[int, Failure] | None
    """The HTTP status and the error, if it cannot be served."""


def read_head(methods: Methods, header_filter: HeaderFilter | None, fields: Fields) -> Head:
    headers = {name.decode(): value for name, value in fields}
    size_bytes = sum(len(name) + len(value) + 32 for name, value in fields)
    path, encoding = headers[":path"].decode(errors="replace"), headers.get("grpc-encoding", b"identity")
    handler = methods.unary.get(path) or methods.streaming.get(path)
    timeout, refusal, forwarded = _TIMEOUT.fullmatch(headers.get("grpc-timeout", b"")), None, None
    if size_bytes > MAX_FIELDS_BYTES:
        refusal = 200, Failure(Code.RESOURCE_EXHAUSTED, f"the metadata is larger than {MAX_FIELDS_BYTES} bytes")
        headers = {}
    elif headers[":method"] != b"POST":
        refusal = 405, Failure(Code.INTERNAL, "this port takes only gRPC, which uses POST")
    elif not re.match(rb"application/grpc($|[+;])", headers.get("content-type", b"")):
        refusal = 415, Failure(Code.INTERNAL, "this port takes only gRPC, whose content-type is application/grpc")
    elif not handler:
        refusal = 200, Failure(Code.UNIMPLEMENTED, f"there is no method {path[:200]!r}")
    elif encoding not in _WINDOW_BITS:
        refusal = 200, Failure(Code.UNIMPLEMENTED, f"grpc-encoding {encoding[:40]!r} is unknown; use gzip or deflate")
    elif "grpc-timeout" in headers and not timeout:
        refusal = 200, Failure(Code.INTERNAL, "grpc-timeout is not a number with a unit")
    elif header_filter:
        texts = ((name.decode(), value.decode(errors="replace")) for name, value in fields)
        forwarded = header_filter.select(text for text in texts if not _RESERVED.fullmatch(text[0]))
    timeout_s = int(timeout[1]) * _SECONDS[timeout[2]] if timeout else math.inf
    is_stream, permission = path in methods.streaming, methods.permissions.get(path, Permission.USE)
    window_bits = _WINDOW_BITS.get(encoding, 0)
    return Head(headers, size_bytes, forwarded, handler, is_stream, permission, timeout_s, window_bits, refusal)


class CallHost(Protocol):
    """What a call needs of its connection."""

    http2: Http2Connection[Head]
    settings: Settings
    arrivals: Arrivals
    budget: ReplyBudget

    def admit(self, call: "ServedCall") -> None:
        """Raises the ShoalError with which a call must be refused."""

    def release(self, call: "ServedCall") -> None: ...

    def flush_soon(self) -> None: ...

    def read_soon(self, call: "ServedCall") -> None:
        """Has `received` called without data, in a later turn."""


class ServedCall(Http2Stream):
    """One call. It is a `Call` to a unary handler, and a `StreamCall` to a streaming one."""

    applied = Applied.NO
    on_cancel: Callable[[], object] | None = None
    on_writable: Callable[[], object] | None = None
    is_between_requests = False
    _quiet_since: float | None = None
    deadline = math.inf
    arrived_bytes = 0
    gate: TenantGate | None = None
    awaited_since: float | None = None
    """Since when a message has been due from the client."""
    _is_ended = _has_delivered = _is_paused = _has_headers = _is_compressed = False
    _wants_input = True
    _timer: asyncio.TimerHandle | None = None
    _deflated: list[bytes] | None = None
    """It holds the message that waits for the thread, and is emptied if the call ends first."""
    _stream: StreamHandler | None = None
    _share: Share | None = None
    _message: bytearray | memoryview | None = None
    _message_bytes = _held_bytes = _unsent_bytes = _charged_bytes = 0
    _inbox: bytearray | None = None
    """What has arrived and cannot be read yet."""

    def __init__(self, host: CallHost, head: Head) -> None:
        Http2Stream.__init__(self)
        self._host = host
        self.head = head
        self.forwarded = head.forwarded
        self.sender: Hashable = id(host)

    @property
    def share(self) -> Share:
        if self._share is None:
            self._share = Share(self._host.budget, self._drop, _GUESSED_REPLY_BYTES)
            self._when_writable: list[Callable[[], object]] = []
        return self._share

    def metadata(self, key: str) -> str | None:
        value = self.head.headers.get(key)
        return value.decode(errors="surrogateescape") if value else None

    def send(self, payload: bytes) -> None:
        if not self._is_ended:
            self._put(payload)
            self._host.flush_soon()

    def finish(self, payload: bytes | None = None) -> None:
        if not self._is_ended:
            if payload is not None:
                self._put(payload)
            self._end(_OK if self._has_headers else _HEADERS + _OK)

    def abort(self, failure: Failure, status: int = 200) -> None:
        if not self._is_ended:
            failure = msgspec.structs.replace(failure, message=shorten(failure.message).strip())
            self._end(_status_block(failure, 0 if self._has_headers else status))

    def refuse(self, failure: Failure) -> None:
        """Ends it from outside its handler, which is told as of a cancellation."""
        if self._has_delivered and failure.code is Code.UNAVAILABLE:
            failure = failure.marked(Applied.UNKNOWN)
        elif self._has_delivered:
            failure = Failure(failure.code, failure.message, Applied.UNKNOWN)
        self._fail(failure)

    def end_if_quiet(self, now: float) -> None:
        """Is called again and again in a drain, which a stream that its client merely keeps open must not hold up."""
        if not self.is_between_requests or self.awaited_since or self._inbox or self._deflated:
            self._quiet_since = None
        elif self._quiet_since is None:
            self._quiet_since = now
        elif now > self._quiet_since + _QUIET_S:
            self._fail(_STOPPING)

    def when_writable(self, action: Callable[[], object]) -> None:
        if self._charged_bytes > _MAX_UNSENT_BYTES:
            self._when_writable.append(action)
        else:
            action()

    def set_reading(self, wanted: bool) -> None:
        self._is_paused = not wanted
        if wanted:
            self.read_soon()

    def read_soon(self) -> None:
        self._host.read_soon(self)

    def opened(self) -> None:
        head = self.head
        if head.refusal:
            self.abort(head.refusal[1], head.refusal[0])
            return
        self.awaited_since = self.opened_at
        if head.timeout_s != math.inf:
            self.deadline = self.opened_at + head.timeout_s
            self._timer = asyncio.get_running_loop().call_later(head.timeout_s + _LATE_S, self.refuse, _PAST_DEADLINE)
        try:
            self._host.admit(self)
            if head.is_stream:
                self.awaited_since, self._has_headers = None, True
                self._host.http2.send_headers(self, _HEADERS)
                self._stream = head.handler(self)
        except Exception as error:
            abort_with(self, error)

    def received(self, data: Buffer) -> None:
        if not self._wants_input:
            return
        message, arrived_bytes = self._message, self.arrived_bytes + len(data)
        is_allowed = arrived_bytes < self._message_bytes <= arrived_bytes + self.receive_window
        if type(message) is memoryview and is_allowed and data and not (self._inbox or self.has_all):
            message[self.arrived_bytes : arrived_bytes] = data  # Nothing else changes in the middle of a message.
            self.arrived_bytes = arrived_bytes
            return
        if inbox := self._inbox:
            inbox += data
            with memoryview(inbox) as view:
                used = self._read(view)
            del inbox[:used]
        elif (used := self._read(data)) < len(data) and self._wants_input:
            self._inbox = bytearray(data[used:])
        if self._wants_input:
            self._after_reading()

    def sent(self, size_bytes: int) -> None:
        was_full = self._charged_bytes > _MAX_UNSENT_BYTES
        self._charge_outbox(-size_bytes)
        self.share.set_stalled(bool(self.outbox))
        if was_full and self._charged_bytes <= _MAX_UNSENT_BYTES:
            self.read_soon()
        while self._when_writable and self._charged_bytes <= _MAX_UNSENT_BYTES:
            self._when_writable.pop()()
        if self.on_writable:
            self.on_writable()

    def closed(self) -> None:
        on_cancel = self.on_cancel
        if not self._is_ended:
            self._let_go()
        if self._share:
            self._share.close()
            self._when_writable.clear()
        if self._timer:
            self._timer.cancel()
        if self.head.is_stream:
            self._host.release(self)
        if on_cancel:
            on_cancel()

    @property
    def _may_read(self) -> bool:
        is_held = self._is_paused or self._deflated or self._charged_bytes > _MAX_UNSENT_BYTES
        return self._wants_input and not is_held

    def _read(self, data: Buffer) -> int:
        """Hands on the messages in some data, and returns how much of it has been used."""
        at, end, http2 = 0, len(data), self._host.http2
        while at < end and self._may_read:
            if (message := self._message) is not None:
                at += self._gather(message, data[at : at + self._message_bytes - self.arrived_bytes])
                if self.arrived_bytes == self._message_bytes:
                    self._forget_message()
                    self._take(message)
                continue
            if end - at < 5:
                break
            if at and http2.work_left <= 0:
                self.read_soon()
                break
            flag, size = _PREFIX.unpack_from(data, at)
            at, self._is_compressed = at + 5, bool(flag)
            if size > self._host.settings.grpc_max_input_size:
                self.refuse(Failure.of(_too_large(size, self._host.settings)))
            elif flag and (flag > 1 or not self.head.window_bits):
                self.refuse(Failure(Code.INTERNAL, "a message is compressed, but its call names no grpc-encoding"))
            elif at + size <= end:
                at += size
                self._take(bytes(data[at - size : at]))
            else:  # A larger one grows as it arrives, so that a size alone takes no memory.
                self._message, self._message_bytes = (
                    np.empty(size, np.uint8).data if size <= WINDOW_BYTES else bytearray(),
                    size,
                )
        return at

    def _gather(self, message: bytearray | memoryview, piece: Buffer) -> int:
        """No variable of `_read` may hold the piece. A traceback would keep it, and the inbox could not shrink."""
        if isinstance(message, bytearray):
            message += piece
        else:
            message[self.arrived_bytes : self.arrived_bytes + len(piece)] = piece
        self.arrived_bytes += len(piece)
        return len(piece)

    def _after_reading(self) -> None:
        inbox, message, may_read = self._inbox, self._message, self._may_read
        missing_bytes = self._message_bytes - self.arrived_bytes
        if may_read and self.has_all and (message is not None or len(inbox or b"") < 5):
            self._half_close()
            return
        if not may_read or (self._stream and message is None and not inbox):
            self.awaited_since = None
        else:
            self.awaited_since = self.awaited_since or monotonic()
        if may_read and not self.has_all:
            self._ask_for_more(missing_bytes)
        elif self._message_bytes > WINDOW_BYTES:
            self._host.arrivals.leave(self)
        self.note_held()

    def note_held(self) -> None:
        held_bytes = len(self._inbox or b"") + sum(map(len, self._deflated or ()))
        if self._message is not None:
            allowed_bytes = min(self._message_bytes, self.arrived_bytes + self.receive_window)
            held_bytes += max(len(self._message), allowed_bytes)
        if not (self._stream or self._is_ended) and (self._wants_input or self.head.size_bytes > _CALL_BYTES):
            held_bytes += _CALL_BYTES + self.head.size_bytes
        if held_bytes != self._held_bytes:
            self._held_bytes = held_bytes
            self._host.arrivals.note(self, held_bytes)

    def _ask_for_more(self, missing_bytes: int) -> None:
        window, arrivals = self.receive_window, self._host.arrivals
        if self._message_bytes > WINDOW_BYTES and window < missing_bytes:
            more_bytes = min(missing_bytes, _STEP_BYTES) - window
            if window < _STEP_BYTES // 2 and arrivals.may_grow(self, more_bytes):
                self._host.http2.ask_for(self, more_bytes)
            elif not window:  # It is the server that its client waits for.
                self.awaited_since = None
        elif self._stream or window < missing_bytes:
            ahead_bytes = _AHEAD_BYTES if self._stream and arrivals.is_roomy else WINDOW_BYTES
            if window - missing_bytes - len(self._inbox or b"") < ahead_bytes // 4:
                more_bytes = missing_bytes + ahead_bytes - window - len(self._inbox or b"")
                if more_bytes > 0:
                    self._host.http2.ask_for(self, more_bytes)

    def _half_close(self) -> None:
        if self._message is not None or self._inbox:
            self.refuse(Failure(Code.INTERNAL, "the call ended in the middle of a message"))
        elif self._stream:
            self._stop_reading()
            try:
                self._stream.half_close()
            except Exception as error:
                self._fail(failure_of(error).in_place_of(self.applied))
        else:
            self.abort(Failure(Code.INVALID_ARGUMENT, "the call carried no message"))

    def _take(self, payload: Any) -> None:
        self._host.http2.work_left -= 1
        if self._is_compressed and (payload := self._inflate_if_small(payload)) is None:
            return
        self._has_delivered = True
        try:
            if self._stream:
                self.awaited_since = self._quiet_since = None
                self._stream.receive(payload)
            else:
                self._stop_reading()
                self.head.handler(self, payload)
        except Exception as error:
            self._fail(failure_of(error).in_place_of(self.applied))

    def _fail(self, failure: Failure) -> None:
        on_cancel = self.on_cancel
        self.abort(failure)
        if on_cancel:
            on_cancel()

    def _inflate_if_small(self, payload: bytes) -> bytes | None:
        """A large message goes to a thread, as zlib releases the GIL. One at a time bounds their memory."""
        settings, self._deflated = self._host.settings, [payload]
        inflate = functools.partial(_inflate, self._deflated, self.head.window_bits, settings)
        self._host.http2.work_left -= 16
        try:
            if len(payload) <= HEAVY_BYTES and (small := inflate(HEAVY_BYTES)) is not None:
                self._deflated = None
                return small
        except ShoalError as error:
            self.refuse(Failure.of(error))
            return None
        inflation = asyncio.get_running_loop().run_in_executor(_inflater, inflate, settings.grpc_max_input_size)
        inflation.add_done_callback(self._inflated)
        return None

    def _inflated(self, inflation: asyncio.Future[Any]) -> None:
        error, self._deflated, self._is_compressed = inflation.exception(), None, False
        if not self._wants_input:
            return
        if isinstance(error, Exception):
            self.refuse(Failure.of(error))
        else:
            self._take(inflation.result())
            self.read_soon()

    def _put(self, payload: bytes) -> None:
        http2, prefix = self._host.http2, _PREFIX.pack(0, len(payload))
        if not self._has_headers:
            self._has_headers = True
            http2.send_headers(self, _HEADERS)
        for piece in (prefix + payload,) if len(payload) < _COPIED_BYTES else (prefix, payload):
            was_empty = not self.outbox
            if http2.send_data(self, piece):
                if was_empty:
                    self.share.set_stalled(True)
                self._charge_outbox(len(piece))
            if not self.is_open:  # The budget has dropped it.
                return

    def _charge_outbox(self, change_bytes: int) -> None:
        self._unsent_bytes += change_bytes
        if self.head.is_stream:  # A library asks for more only when its reader has used up much of the window.
            self.share.buffered_bytes = self._host.http2.peer_window
        besides_bytes = _PIECE_BYTES * len(self.outbox) + _CALL_BYTES + self.head.size_bytes if self.outbox else 0
        before, self._charged_bytes = self._charged_bytes, self._unsent_bytes + besides_bytes
        if self._charged_bytes > before:
            self.share.hold(self._charged_bytes - before)
        else:
            self.share.release(before - self._charged_bytes)

    def _drop(self, reason: str) -> None:
        """Gives up the replies that its client has not read."""
        on_cancel, self.outbox = self.on_cancel, None
        self._end(_status_block(Failure(Code.RESOURCE_EXHAUSTED, reason, Applied.UNKNOWN), 0))
        if on_cancel:
            on_cancel()

    def _end(self, block: bytes) -> None:
        self._let_go()
        if self.is_open:
            self._host.http2.end(self, block)
            self._host.flush_soon()

    def _let_go(self) -> None:
        self._is_ended = True
        self.on_cancel = self.on_writable = self._stream = None
        if self._wants_input or self._held_bytes:
            self._stop_reading()

    def _stop_reading(self) -> None:
        self._wants_input, self._inbox, self.awaited_since = False, None, None
        if self._deflated:
            self._deflated[0] = b""
        if self._message is not None:
            self._forget_message()
        if self._held_bytes or self.head.size_bytes > _CALL_BYTES:
            self.note_held()

    def _forget_message(self) -> None:
        if self._message_bytes > WINDOW_BYTES:
            self._host.arrivals.leave(self)
        self._message, self._message_bytes, self.arrived_bytes = None, 0, 0


@functools.lru_cache(256)
def _status_block(failure: Failure, status: int) -> bytes:
    """Encodes an error's trailers, which begin with the headers unless `status` is 0."""
    fields = [
        (b"grpc-status", b"%d" % failure.code),
        (b"grpc-message", urllib.parse.quote(failure.message, _UNESCAPED).encode()),
    ]
    fields.append((APPLIED.encode(), str(failure.applied).encode()))
    if failure.retry_after_s:
        fields.append((RETRY_AFTER.encode(), b"%d" % math.ceil(failure.retry_after_s * 1e3)))
    if not status:
        return encode_fields(fields)[1:]
    return encode_fields(
        [(b":status", b"%d" % status), _CONTENT_TYPE, (b"grpc-accept-encoding", b"gzip,deflate"), *fields]
    )


def _too_large(size: object, settings: Settings) -> TooLarge:
    return TooLarge(
        f"Received message larger than max ({size} vs. {settings.grpc_max_input_size}); "
        "send less or raise --grpc-max-input-size"
    )


def _inflate(held: list[bytes], window_bits: int, settings: Settings, limit_bytes: int) -> bytes | None:
    """Returns None if the message is larger than a `limit_bytes` that is below the server's own limit."""
    inflater = zlib.decompressobj(window_bits)
    try:
        data = inflater.decompress(held[0], min(limit_bytes, settings.grpc_max_input_size) + 1)
    except zlib.error as error:
        raise InvalidRequest(f"the message cannot be decompressed: {error}") from None
    if len(data) > settings.grpc_max_input_size:
        raise _too_large("more when decompressed", settings)
    if len(data) <= limit_bytes and not inflater.eof:
        raise InvalidRequest("the compressed message is cut short")
    return data if len(data) <= limit_bytes else None
