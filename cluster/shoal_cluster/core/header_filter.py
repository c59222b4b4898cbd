"""Chooses the headers that a model gets to see as parameters."""

import re
from collections.abc import Iterable

from shoal_cluster.core.errors import ConfigError

CREDENTIALS = ("authorization", "proxy-authorization", "cookie", "x-api-key", "api-key")
_CASE_SENSITIVE = "(?-i)"  # This is RE2's spelling, which Python accepts only around a group.


class HeaderFilter:
    """A pattern that may match any part of a header's name. It matches a credential only if it spells that out."""

    def __init__(self, pattern: str) -> None:
        flags = 0 if pattern.startswith(_CASE_SENSITIVE) else re.IGNORECASE
        try:
            self._search = re.compile(pattern.removeprefix(_CASE_SENSITIVE), flags).search
        except re.error as error:
            raise ConfigError(f"the header forward pattern {pattern!r} is not a regular expression: {error}") from None
        self._withheld = set(CREDENTIALS).difference(re.findall(r"[a-z-]+", pattern.lower()))

    @classmethod
    def of(cls, pattern: str) -> "HeaderFilter | None":
        return cls(pattern) if pattern else None

    def select(self, headers: Iterable[tuple[str, object]]) -> dict[str, str]:
        return {
            name: value
            for name, value in headers
            if isinstance(value, str) and self._search(name) and name.lower() not in self._withheld
        }
