"""Bearer tokens, and the files and environment variables that hold them."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from shoal_cluster.core.errors import ConfigError

VARIABLES = USER_VARIABLE, ADMIN_VARIABLE = "SHOAL_TOKEN", "SHOAL_ADMIN_TOKEN"


class Tokens(msgspec.Struct, frozen=True):
    """The digests of the tokens that let a client use the server, and of those that let it manage the server too."""

    users: frozenset[bytes] = frozenset()
    admins: frozenset[bytes] = frozenset()

    @classmethod
    def read(cls, user_file: str, admin_file: str) -> "Tokens":
        return cls(_digests(read_tokens(user_file, USER_VARIABLE)), _digests(read_tokens(admin_file, ADMIN_VARIABLE)))

    def or_from(self, environment: Mapping[str, str]) -> "Tokens":
        """Fills in each kind of token that is missing from the variables of another environment."""
        return Tokens(
            self.users or _digests(read_tokens("", USER_VARIABLE, environment)),
            self.admins or _digests(read_tokens("", ADMIN_VARIABLE, environment)),
        )


def digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogateescape")).digest()


def read_text(path: str) -> str:
    try:
        return Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read {path} as UTF-8: {getattr(error, 'strerror', 'save it as that')}") from None


def read_tokens(path: str, variable: str, environment: Mapping[str, str] = os.environ) -> list[str]:
    """Returns one token for each line of the file, or of the variable if no file is named."""
    text = read_text(path) if path else environment.get(variable)
    lines = [line.strip() for line in (text or "").splitlines()]
    tokens = [line for line in lines if line and not line.startswith("#")]
    if text is not None and not tokens:  # An empty secret must not leave the server open.
        raise ConfigError(f"{path or variable} holds no token; put one on each line")
    if not all(token.isascii() and token.isprintable() and " " not in token for token in tokens):
        raise ConfigError(f"{path or variable} has a token with spaces or characters outside ASCII; use others")
    return tokens


def _digests(tokens: list[str]) -> frozenset[bytes]:
    return frozenset(map(digest, tokens))
