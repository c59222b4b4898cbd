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


OPENING = http2.PREFACE + frame(http2.SETTINGS)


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
