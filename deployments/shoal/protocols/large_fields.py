"""Keeps large tensors out of protobuf, which would copy each of them twice.

A large field is cut from the serialized message, and a short placeholder is put in its place. Protobuf then parses the
rest, so it still decides what is valid. Whatever this module does not fully understand it leaves as it is.
"""

import secrets
from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

from google.protobuf.message import Message

from shoal_cluster.core.tensors import LARGE_BYTES, Buffer

M = TypeVar("M", bound=Message)

Paths: TypeAlias = Mapping[int, "Paths | None"]
"""Field numbers. None marks a field that may be large, and a mapping marks a message that contains such fields."""
Views: TypeAlias = dict[bytes, Buffer]
"""The data for which each placeholder stands."""

_PREFIX = secrets.token_bytes(16)  # No client can guess it, so no real data is taken for a placeholder.
_MAX_FIELDS = 256  # Protobuf reads a message of more fields than this faster than a loop in Python does.
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def parse(kind: type[M], payload: bytes, paths: Paths, min_bytes: int = LARGE_BYTES) -> tuple[M, Views]:
    """Parses a message, leaving its large fields in `payload`. Read such a field as `views.get(value, value)`."""
    rest, views = cut(payload, paths, min_bytes)
    return kind.FromString(rest), views


def cut(payload: bytes, paths: Paths, min_bytes: int = LARGE_BYTES) -> tuple[bytes, Views]:
    """Returns a message with placeholders for its large fields. Its size says how much work parsing it is."""
    views: Views = {}
    if len(payload) >= min_bytes:
        pieces = _rewrite(memoryview(payload), paths, lambda data: placeholder(data, views, 0), min_bytes, _MAX_FIELDS)
        payload = b"".join(pieces)
    return payload, views


def placeholder(data: Buffer, views: Views, min_bytes: int = LARGE_BYTES) -> bytes:
    """Returns what to put in a message's field for `serialize` to write `data` there."""
    if len(data) < min_bytes:
        return bytes(data)
    views[short := _PREFIX + len(views).to_bytes(8)] = data
    return short


def serialize(message: Message, views: Views, paths: Paths) -> bytes:
    """Serializes a message with the data of its placeholders, which is copied once."""
    payload = message.SerializeToString()
    if not views:
        return payload
    return b"".join(_rewrite(memoryview(payload), paths, lambda data: views.get(bytes(data), data), 0, len(payload)))


def tag_of(field: int, size_bytes: int) -> bytes:
    """Returns what stands before the data of a field of bytes."""
    return _varint(field << 3 | _LENGTH_DELIMITED) + _varint(size_bytes)


def _rewrite(
    message: memoryview, paths: Paths, replace: Callable[[memoryview], Buffer], min_bytes: int, max_fields: int
) -> list[Buffer]:
    """Returns the pieces of a serialized message in which the fields at `paths` have been passed through `replace`."""
    pieces: list[Buffer] = []
    kept = position = 0
    try:
        for _ in range(max_fields):
            tag, after_tag = _read_varint(message, position)
            if tag & 7 != _LENGTH_DELIMITED:
                skip = tag & 7 == _VARINT
                position = _read_varint(message, after_tag)[1] if skip else after_tag + _FIXED_BYTES[tag & 7]
                continue
            size, start = _read_varint(message, after_tag)
            position = start + size
            if size < min_bytes or tag >> 3 not in paths:
                continue
            if position > len(message) or message[after_tag:start] != _varint(size):
                break
            data, inner = message[start:position], paths[tag >> 3]
            new = [replace(data)] if inner is None else _rewrite(data, inner, replace, min_bytes, max_fields)
            pieces += [message[kept:after_tag], _varint(sum(map(len, new))), *new]
            kept = position
    except LookupError:  # The message has ended, is cut short, or has a group.
        pass
    return [*pieces, message[kept:]]


def _read_varint(data: memoryview, position: int) -> tuple[int, int]:
    """Returns the number and the position after it. Raises LookupError if there is none."""
    value = 0
    for shift in range(0, 70, 7):
        byte, position = data[position], position + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise LookupError


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
