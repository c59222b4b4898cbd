"""Carries `Settings` between processes, and into the checkpoint, in a form that outlasts added and removed settings."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from shoal_cluster.core.formats import pack, unpack
from shoal_cluster.core.settings import Settings


def settings_to_fields(settings: Settings) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(settings)
    return fields


def settings_from_fields(fields: Mapping[str, Any]) -> Settings:
    """Gives a missing setting its default, and drops one that this release does not have."""
    return msgspec.convert({key: fields[key] for key in fields.keys() & Settings.__struct_fields__}, Settings)


class PackedSettings:
    """An argument or result of a Ray call that travels as versioned msgpack, and arrives as `Settings`."""

    def __init__(self, settings: Settings) -> None:
        self._data = pack(settings_to_fields(settings))

    def __reduce__(self) -> tuple[Callable[[bytes], Settings], tuple[bytes]]:
        return unpack_settings, (self._data,)


def unpack_settings(data: bytes) -> Settings:
    """Processes of other releases call this by name, so it must keep its name and its module."""
    return settings_from_fields(unpack(data, dict[str, Any], "the server"))
