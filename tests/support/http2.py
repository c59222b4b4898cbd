"""Raw HTTP/2 frames, and a state machine whose streams echo what they get."""

import struct

import hpack

from shoal.transports import http2
from shoal.transports.http2 import Http2Connection, Http2Stream, encode_fields

REQUEST = [(":method", "POST"), (":scheme", "http"), (":path", "/test/Once"), (":authority", "shoal")]
REQUEST += [("content-type", "application/grpc"), ("te", "trailers")]
END_STREAM, ACK, END_HEADERS, PADDED = 1, 1, 4, 8


def frame(kind, flags=0, stream=0, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def block_of(fields):
    """Returns a block that leaves the table alone."""
    return hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*field) for field in fields])


def headers(stream, fields=REQUEST, flags=END_HEADERS):
    return frame(http2.HEADERS, flags, stream, block_of(fields))


def message(payload, compressed=False):
    return struct.pack(">BI", compressed, len(payload)) + payload


def frames_in(data):
    """Yields the type, the flags, the stream and the payload of each whole frame."""
    while len(data) >= 9 and len(data) >= (end := 9 + int.from_bytes(data[:3])):
        yield data[3], data[4], int.from_bytes(data[5:9]), data[9:end]
        data = data[end:]


def update(stream, increment):
    return frame(http2.WINDOW_UPDATE, 0, stream, increment.to_bytes(4))


OPENING = http2.PREFACE + frame(http2.SETTINGS)
FLOODS = {
    "resets": lambda n, block: frame(http2.HEADERS, END_HEADERS, n, block) + frame(http2.RST_STREAM, 0, n, bytes(4)),
    "provoked resets": lambda n, block: frame(http2.HEADERS, END_HEADERS, n, block) + update(n, 0),
    "malformed requests": lambda n, block: frame(http2.HEADERS, END_HEADERS, n, b"\x83"),
    "pings": lambda n, block: frame(http2.PING, payload=bytes(8)),
    "settings": lambda n, block: frame(http2.SETTINGS),
    "empty data": lambda n, block: frame(http2.DATA, 0, 1),
    "empty continuations": lambda n, block: headers(3, flags=0) if n == 3 else frame(http2.CONTINUATION, 0, 3),
    "priorities": lambda n, block: frame(http2.PRIORITY, 0, n, bytes(5)),
    "window updates": lambda n, block: update(0, 1),
    "unknown frames": lambda n, block: frame(0x77),
}
"""What each kind of flood sends for a stream's number and a block of headers. Stream 1 is open."""


class Echo(Http2Stream):
    def __init__(self, machine, fields):
        super().__init__()
        self.machine, self.fields, self.closings = machine, fields, 0

    def opened(self):
        self.machine.send_headers(self, encode_fields([(b":status", b"200")]))

    def received(self, data):
        if data:
            self.machine.send_data(self, bytes(data))
        if self.has_all:
            self.machine.end(self, encode_fields([(b"grpc-status", b"0")]))
        elif self.receive_window < http2.WINDOW_BYTES // 2:
            self.machine.ask_for(self, http2.WINDOW_BYTES - self.receive_window)

    def closed(self):
        self.closings += 1


class Echoing(Http2Connection):
    def __init__(self, max_streams=100):
        super().__init__(list, self._open, max_streams)
        self.opened = []

    def _open(self, fields):
        self.opened.append(stream := Echo(self, fields))
        return stream

    def feed(self, data, now=1.0):
        """Returns all that it has to send after this."""
        self.work_left = http2.WORK_PER_TURN
        self.receive(data, now)
        while self.work_left <= 0:
            self.work_left = http2.WORK_PER_TURN
            self.receive(b"", now)
        while self.pump():
            pass
        output, self.output = b"".join(self.output), []
        return output
