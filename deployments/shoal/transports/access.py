"""Who may call what."""

import enum

from shoal_cluster.core.errors import Forbidden, Unauthenticated
from shoal_cluster.core.tokens import Tokens, digest


class Right(enum.IntEnum):
    NONE = 0
    """Health checks, and the status page's own files."""
    USE = 1
    MANAGE = 2


class Access:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self.free = Right.NONE if tokens.users else Right.USE if tokens.admins else Right.MANAGE
        """What a caller may do without a token."""

    def require(self, right: Right, authorization: str | None) -> None:
        if right <= self.free:
            return
        scheme, _, token = (authorization or "").strip().partition(" ")
        # Comparing digests takes a time that says nothing of the tokens.
        presented = digest(token.strip()) if scheme.lower() == "bearer" else b""
        if presented in self._tokens.admins:
            return
        if presented not in self._tokens.users:
            raise Unauthenticated("this call needs a valid token; send the header `Authorization: Bearer TOKEN`")
        if right is Right.MANAGE:
            raise Forbidden("this call needs a token from --admin-token-file or SHOAL_ADMIN_TOKEN")
