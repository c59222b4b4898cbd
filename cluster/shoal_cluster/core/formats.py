"""The version of the formats that Shoal's processes store and exchange: frames, routing tables and the checkpoint."""

from typing import TypeVar

import msgspec

from shoal_cluster.core.errors import ConfigError

T = TypeVar("T")

FORMAT_VERSION = 2
"""Raise it with any change that the previous release would misread."""


class FormatMismatch(ConfigError):
    """Another process, or stored data, comes from a release of Shoal that this one cannot work with."""


def require_version(version: object, source: str) -> None:
    """Raises FormatMismatch unless `version` is ours. `source` names where it came from, as in "the checkpoint"."""
    if version != FORMAT_VERSION:
        raise FormatMismatch(
            f"{source} has format version {version}, but this release of Shoal has version {FORMAT_VERSION}; "
            "install the same release on every node, delete the running server and deploy it again"
        )


def pack(value: object) -> bytes:
    """Encodes a value behind its format version."""
    return msgspec.msgpack.encode((FORMAT_VERSION, value))


def unpack(data: bytes, kind: type[T], source: str) -> T:
    """Decodes what `pack` encoded. Raises FormatMismatch if another release encoded it."""
    version, body = msgspec.msgpack.decode(data, type=tuple[int, msgspec.Raw])
    require_version(version, source)
    return msgspec.msgpack.decode(body, type=kind)
