"""Bearer tokens. They are read where the server is deployed, and only their digests leave that process."""

import hashlib
import os
from pathlib import Path

import msgspec

from shoal_cluster.errors import ConfigError

USER_VARIABLE, ADMIN_VARIABLE = "SHOAL_TOKEN", "SHOAL_ADMIN_TOKEN"


class Tokens(msgspec.Struct, frozen=True):
    users: frozenset[bytes] = frozenset()
    admins: frozenset[bytes] = frozenset()

    @classmethod
    def read(cls, user_file: str, admin_file: str) -> "Tokens":
        users, admins = read_tokens(user_file, USER_VARIABLE), read_tokens(admin_file, ADMIN_VARIABLE)
        return cls(frozenset(map(digest, users)), frozenset(map(digest, admins)))


def digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogateescape")).digest()


def read_tokens(path: str, variable: str) -> list[str]:
    """One from each line of the file, or else of the environment variable."""
    try:
        text = Path(path).expanduser().read_text("utf-8-sig") if path else os.environ.get(variable)
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read {path} as UTF-8: {getattr(error, 'strerror', 'save it as that')}") from None
    lines = [line.strip() for line in (text or "").splitlines()]
    tokens = [line for line in lines if line and not line.startswith("#")]
    if text is not None and not tokens:  # An empty secret must not leave the server open.
        raise ConfigError(f"{path or variable} holds no token; put one on each line")
    if not all(token.isascii() and token.isprintable() and " " not in token for token in tokens):
        raise ConfigError(f"{path or variable} has a token with spaces or characters outside ASCII; use others")
    return tokens
