"""Authorization by bearer token."""

import enum
from collections.abc import Iterable

from shoal_cluster.core.errors import Forbidden, Unauthenticated
from shoal_cluster.core.tokens import Tokens, digest
from shoal_cluster.routing.tenancy import TenantGate


class Permission(enum.IntEnum):
    """The level of permission that a call needs."""

    NONE = 0
    """Health checks and the status page's static files need no permission."""
    USE = 1
    MANAGE = 2


class Access:
    """Checks a caller's bearer token against the permission that a call needs."""

    def __init__(self, tokens: Tokens, gates: Iterable[TenantGate] = ()) -> None:
        self._tokens = tokens
        self._gates = {token: gate for gate in gates for token in gate.rules.tokens}
        is_closed = tokens.users or self._gates
        self.anonymous = Permission.NONE if is_closed else Permission.USE if tokens.admins else Permission.MANAGE
        """The highest permission that a caller has without a token."""

    def require(self, permission: Permission, authorization: str | None) -> TenantGate | None:
        """Returns the gate of the caller's tenant, if it has one."""
        if permission <= self.anonymous:
            return None
        scheme, _, token = (authorization or "").strip().partition(" ")
        # Digests are compared so that the time taken reveals nothing about the tokens.
        presented = digest(token.strip()) if scheme.lower() == "bearer" else b""
        gate = self._gates.get(presented)
        if presented in self._tokens.admins:
            return gate
        if not (gate or presented in self._tokens.users):
            raise Unauthenticated("this call needs a valid token; send the header `Authorization: Bearer TOKEN`")
        if permission is Permission.MANAGE:
            raise Forbidden("this call needs a token from --admin-token-file or SHOAL_ADMIN_TOKEN")
        return gate
