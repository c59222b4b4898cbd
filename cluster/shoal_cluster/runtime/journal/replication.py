"""Keeps one connection's idea of a Redis primary's replicas in step with the journal's view and with the arbiter."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from shoal_cluster.runtime.journal.engine import AwaitsReplica, Unreachable
from shoal_cluster.runtime.journal.primary import Primary
from shoal_cluster.runtime.journal.views import GRACE_S, Arbiter, Grant, Info, Proof, View, grant_for, term_of

_RECLAIM_S = 60  # An address that still leads to a deposed primary after this long is taken to be right.


class Change(NamedTuple):
    """The view that the journal should have, and what is known of the writes before it."""

    view: View
    proof: Proof = Proof.UNKNOWN


def decode_view(data: bytes | None) -> View:
    return msgspec.json.decode(data, type=View) if data else View()


def encode_view(view: View) -> bytes:
    return msgspec.json.encode(view) if view.number else b""


class Replication:
    """Decides on the next view. Its methods raise Unreachable while no write may be acknowledged."""

    def __init__(self, primary: Primary, arbiter: Arbiter, location: str, clock: Callable[[], float]) -> None:
        self._primary = primary
        self._arbiter = arbiter
        self._location = location
        self._clock = clock
        self._birth = ""
        self.view = View()
        """The latest one that the arbiter has confirmed."""
        self._missing: tuple[int, float] | None = None
        """The number of a view that has lost a replica, and since when."""
        self._overruled: tuple[Grant, float] | None = None
        """Another primary's grant that stands against this one, and since when."""

    def review(self, birth: str, view: View, info: Info) -> Change:
        known = self.view if birth == self._birth else View()
        self._birth = birth
        if view.number and view.term != term_of(info):
            change = self._take_over(view, info)
        elif view.number and view != known and (rival := self._rival_of(view)):
            change = self._reclaim(view, rival, info)
        else:
            change = Change(self._follow_replicas(view, known, info))
        # Ray's store may have lost its latest grant together with the journal, if the same Redis holds both.
        if known.number and known.term != change.view.term and change.view.first_number <= known.number:
            return change._replace(proof=Proof.BEHIND)
        return change

    def require_primacy(self) -> None:
        """A primary that goes on without the replica which has replaced it would never notice that by itself."""
        if self._arbiter.overrules(self._birth, self.view.term):
            self.view = View()
            raise self._deposed()

    def _take_over(self, view: View, info: Info) -> Change:
        latest = self._arbiter.latest(self._birth)
        if not (latest and latest.term == term_of(info)):
            latest = self._propose(view.grant_after(latest, info, self._primary.address))
        return Change(view.followed_by(latest.number, info, takes_over=True), latest.proof)

    def _rival_of(self, view: View) -> Grant | None:
        latest = self._arbiter.latest(self._birth)
        return latest if latest and latest.term != view.term and latest.number >= view.first_number else None

    def _reclaim(self, view: View, rival: Grant, info: Info) -> Change:
        """Another server has been a primary too. If this is the true one, it may lack the other's writes."""
        if not self._overruled or self._overruled[0] != rival:
            self._overruled = rival, self._clock()
        is_vouched_for = self._primary.has_sentinels and not self._primary.is_disputed()
        is_successor = rival.history == info["master_replid2"]
        if not (is_vouched_for or is_successor or self._clock() >= self._overruled[1] + _RECLAIM_S):
            raise self._deposed()
        grant = self._propose(grant_for(max(rival.number, view.number) + 1, info, Proof.BEHIND))
        return Change(view.followed_by(grant.number, info, takes_over=True), Proof.BEHIND)

    def _follow_replicas(self, view: View, known: View, info: Info) -> View:
        if view.number and view != known:
            self._propose(grant_for(view.number, info))
        if view.is_current(info):
            self._missing = None
            return view
        if view.has_lost_a_replica(info):
            self._outwait_a_failover(view)
        return view.followed_by(self._propose(grant_for(view.number + 1, info)).number, info)

    def _outwait_a_failover(self, view: View) -> None:
        if not self._missing or self._missing[0] != view.number:
            self._missing = view.number, self._clock()
        if self._clock() < self._missing[1] + GRACE_S:
            raise AwaitsReplica(f"{self._location} has lost a replica")
        if self._primary.is_disputed():
            raise Unreachable(f"{self._location} has lost a replica, and most of its Sentinels do not vouch for it")

    def _propose(self, grant: Grant) -> Grant:
        if (latest := self._arbiter.propose(self._birth, grant)).term != grant.term:
            self.view = View()
            raise self._deposed()
        return latest

    def _deposed(self) -> Unreachable:
        return Unreachable(f"{self._location} leads to a former primary, as one of its replicas has taken over")
