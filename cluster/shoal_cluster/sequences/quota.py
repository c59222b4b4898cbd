"""Keeps a tenant within its limit on open sequences and sessions, over all models.

The journal counts those that are open. A router adds the ones that it has let in and that the journal does not have
yet, so only STARTs that are under way at other routers can pass the limit.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

from shoal_cluster.core.request import Failure
from shoal_cluster.core.tenants import Tenant
from shoal_cluster.sequences.journal import Census, Found, Holder, Lookup, Population
from shoal_cluster.sequences.journal_client import JournalClient

_RETRY_S = 1


@dataclass(slots=True, eq=False)
class Opening:
    """A sequence or a session that is about to open."""

    tenant: Tenant
    journal: JournalClient
    scope: bytes
    decided: Callable[[Failure | None, float], object]
    """Takes the refusal, if any, and the time. An opening that has been let in must be released."""


@dataclass(slots=True)
class _Count:
    """One round of questions to the journal, which decides on all the openings that were waiting."""

    openings: list[Opening]
    unopened: set[Opening]
    unanswered: int
    open: int = 0
    failure: Failure | None = None


@dataclass(slots=True)
class _Account:
    """One tenant's openings."""

    waiting: list[Opening] = field(default_factory=list)
    admitted: set[Opening] = field(default_factory=set)
    is_counting: bool = False


class Quota:
    """The openings of one gateway."""

    def __init__(self, journals: Callable[[], Collection[JournalClient]]) -> None:
        """`journals` returns the client of each model that may have sequences or sessions."""
        self._journals = journals
        self._accounts: dict[str, _Account] = {}

    def ask(self, opening: Opening) -> None:
        account = self._accounts.setdefault(opening.tenant.name, _Account())
        account.waiting.append(opening)
        if not account.is_counting:
            self._count(account)

    def release(self, opening: Opening) -> None:
        """Says that it is open by now, or never will be."""
        self._accounts[opening.tenant.name].admitted.discard(opening)

    def _count(self, account: _Account) -> None:
        journals, admitted = self._journals(), list(account.admitted)
        count = _Count(account.waiting, set(admitted), len(admitted) + len(journals))
        account.waiting, account.is_counting = [], True
        for opening in admitted:  # These come first, so that one which opens meanwhile is not missed by both.
            opening.journal.call(Lookup(opening.scope, touch=False), partial(self._answered, account, count, opening))
        for journal in journals:
            journal.call(Census(), partial(self._answered, account, count, None))

    def _answered(self, account: _Account, count: _Count, opening: Opening | None, result: object, now: float) -> None:
        if isinstance(result, Failure):
            count.failure = result
        elif isinstance(result, Population):
            name = count.openings[0].tenant.name
            count.open += sum(rows for holder, rows in result.rows.items() if Holder.parse(holder).tenant == name)
        elif opening and isinstance(result, Found) and any(not row.reason for row in result.rows):
            count.unopened.remove(opening)
        count.unanswered -= 1
        if not count.unanswered:
            self._decide(account, count, now)

    def _decide(self, account: _Account, count: _Count, now: float) -> None:
        for position, opening in enumerate(count.openings, count.open + len(count.unopened)):
            tenant, refusal = opening.tenant, count.failure
            if not refusal and position >= tenant.max_sequences:
                refusal = Failure.over_limit(tenant, f"{tenant.max_sequences} open sequences and sessions", _RETRY_S)
            if not refusal:
                account.admitted.add(opening)
            opening.decided(refusal, now)
        account.is_counting = False
        if account.waiting:
            self._count(account)
