"""How messages are laid out on a socket.

A frame is a header, the size of each attachment, the message in msgpack, and then the attachments. An attachment is
the data of one large tensor. It is written straight from the tensor, and read straight into a buffer of its own.
"""

import itertools
import operator
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np

from shoal_cluster.core.request import Request, Response
from shoal_cluster.core.tensors import LARGE_BYTES, Buffer, Tensor
from shoal_cluster.runtime.links.channel import encode
from shoal_cluster.scheduling.messages import Done, Part, Run

MAX_FRAME_BYTES = 16 * 2**30

_HEADER = struct.Struct("<QH")  # The size of the message, and the number of attachments.
_SIZE_BYTES = 8
_MAX_ATTACHMENTS = 2**16 - 1
_data_of = operator.attrgetter("data")

Frame: TypeAlias = Sequence[memoryview]
"""A message's bytes, followed by its attachments."""


class FrameTooLarge(ConnectionError):
    """A peer announced a frame that is larger than MAX_FRAME_BYTES, or than this process can hold."""


def frame_of(body: bytes) -> bytes:
    return _HEADER.pack(len(body), 0) + body


def encode_frame(message: Any) -> list[Buffer]:
    """Returns the buffers to write. All but the first belong to the message's tensors."""
    attachments: list[Buffer] = []
    tensors = itertools.chain.from_iterable(map(dict.values, _tensors_in(message)))
    if max(map(len, map(_data_of, tensors)), default=0) >= LARGE_BYTES:
        message = _without_large_data(message, attachments)
    offset = _HEADER.size + _SIZE_BYTES * len(attachments)
    head = encode(message, offset)
    _HEADER.pack_into(head, 0, len(head) - offset, len(attachments))
    if attachments:
        struct.pack_into(f"<{len(attachments)}Q", head, _HEADER.size, *map(len, attachments))
    return [memoryview(head), *attachments]


def attach(message: Any, frame: Frame) -> None:
    """Gives the tensors of a decoded message the data that arrived as attachments."""
    for tensors in _tensors_in(message):
        for name, tensor in tensors.items():
            if tensor.attachment:
                tensors[name] = Tensor(tensor.datatype, tensor.shape, frame[tensor.attachment])


class FrameReader:
    """Cuts a stream of bytes into frames. It does no I/O.

    Give it what arrives with `feed`. While `room` is not empty, reading into `room[0]` and calling `filled` does the
    same without a copy.
    """

    def __init__(self) -> None:
        self.room: deque[memoryview] = deque()
        """The parts of the current frame that have not arrived yet."""
        self._frame: list[memoryview] = []
        self._partial_header = b""

    @property
    def in_frame(self) -> bool:
        return bool(self.room or self._partial_header)

    def feed(self, chunk: bytes) -> list[Frame]:
        """Returns the frames that the chunk completes. Raises FrameTooLarge."""
        data, self._partial_header = memoryview(self._partial_header + chunk), b""
        frames: list[Frame] = []
        while data:
            if self.room:
                count = min(len(data), len(self.room[0]))
                self.room[0][:count], data = data[:count], data[count:]
                frames += self.filled(count)
                continue
            size, attachments = _HEADER.unpack_from(data) if len(data) >= _HEADER.size else (0, 0)
            start = _HEADER.size + _SIZE_BYTES * attachments
            if len(data) < start:
                self._partial_header = bytes(data)
                break
            if not attachments and len(data) >= start + size:
                frames.append((data[start : start + size],))
                data = data[start + size :]
            else:
                self._allocate([size, *struct.unpack_from(f"<{attachments}Q", data, _HEADER.size)])
                data = data[start:]
                frames += () if self.room else (self._frame,)
        return frames

    def filled(self, count: int) -> list[Frame]:
        """Records that the first `count` bytes of `room[0]` have arrived, and returns the frame if it is complete."""
        if rest := self.room.popleft()[count:]:
            self.room.appendleft(rest)
        if self.room:
            return []
        frame, self._frame = self._frame, []
        return [frame]

    def _allocate(self, sizes: list[int]) -> None:
        if sum(sizes) > MAX_FRAME_BYTES:
            raise FrameTooLarge(f"a peer announced a frame of {sum(sizes)} bytes; the limit is {MAX_FRAME_BYTES}")
        try:
            self._frame = [np.empty(size, np.uint8).data for size in sizes]
        except MemoryError:
            raise FrameTooLarge(f"there is no memory for a frame of {sum(sizes)} bytes") from None
        self.room.extend(filter(len, self._frame))


def _tensors_in(message: object) -> list[dict[str, Tensor]]:
    if type(message) is Run:
        return [request.inputs for request in message.requests if type(request) is Request]
    if type(message) is Done:
        return [result.outputs for result in message.results if type(result) is Response]
    return [message.result.outputs] if type(message) is Part and type(message.result) is Response else []


def _without_large_data(message: Run | Done | Part, attachments: list[Buffer]) -> object:
    """Returns a copy of a message in which large tensors only name an attachment. The original may be sent again."""
    replace: Callable[..., Any] = msgspec.structs.replace

    def detach(tensor: Tensor) -> Tensor:
        if len(tensor.data) < LARGE_BYTES or len(attachments) == _MAX_ATTACHMENTS:
            return tensor
        attachments.append(tensor.data)
        return Tensor(tensor.datatype, tensor.shape, b"", attachment=len(attachments))

    def copy(payload: object) -> object:
        if type(payload) is Request:
            return replace(payload, inputs={name: detach(tensor) for name, tensor in payload.inputs.items()})
        if type(payload) is Response:
            return replace(payload, outputs={name: detach(tensor) for name, tensor in payload.outputs.items()})
        return payload

    if isinstance(message, Run):
        return replace(message, requests=list(map(copy, message.requests)))
    if isinstance(message, Done):
        return replace(message, results=list(map(copy, message.results)))
    return replace(message, result=copy(message.result))
