"""Tells whether a Redis replica that has been promoted has every write that was acknowledged.

A *view* lists a primary's replicas, and is stored in the journal, so it reaches them in order with the writes. A write
is acknowledged only when all the replicas of the current view have it. A replica with the latest view therefore lacks
nothing.

A replica cannot know that its view is the latest, so an *arbiter* outside Redis gives out the views' numbers, each to
one primary. A promoted replica asks for the number after its view's. If it gets that, no later view can exist, and its
predecessor can never have one, so that server cannot acknowledge a write without it.
"""

import enum
from collections.abc import Mapping
from typing import Protocol

import msgspec

GRACE_S = 5
"""How long writes wait for a replica that is missing, because it may have been promoted."""

Info = Mapping[str, str]
"""The fields of Redis's INFO."""


class Proof(enum.StrEnum):
    """What is known of the writes from before a primary took over."""

    COMPLETE = "complete"
    BEHIND = "behind"
    UNKNOWN = "unknown"
    """Only the server's own log can show that it has them."""


class Grant(msgspec.Struct, frozen=True):
    """The arbiter's record of a view's number."""

    number: int
    term: str
    history: str
    """That primary's replication ID."""
    proof: Proof = Proof.UNKNOWN


class Arbiter(Protocol):
    """Keeps the latest grant of each journal, which it knows by its birth. Its methods raise Unreachable."""

    def latest(self, birth: str) -> Grant | None: ...

    def propose(self, birth: str, grant: Grant) -> Grant:
        """Records a grant unless its number is taken, and returns the latest."""

    def overrules(self, birth: str, term: str) -> bool:
        """Says whether another primary is known to have the latest grant. It does not wait for long, or raise."""


class View(msgspec.Struct, frozen=True):
    """A primary and its replicas. The journal stores it, and has none until it has had a replica."""

    number: int = 0
    term: str = ""
    """It names one server for as long as that is the primary without a restart."""
    first_number: int = 0
    """The number of that term's first view."""
    replicas: dict[str, bool] = {}
    """Whether each address has finished its first copy. It is empty if no write waits for any."""
    history: str = ""
    """The primary's replication ID, which a promoted replica shows as its former one."""
    copies: int = 0
    """How often a replica has attached. One that has restarted in between may have lost writes."""
    since_s: int = 0

    @property
    def acknowledgements(self) -> int:
        return sum(self.replicas.values())

    def has_lost_a_replica(self, info: Info) -> bool:
        present = replicas_of(info)
        return any(is_online and not present.get(address) for address, is_online in self.replicas.items())

    def is_current(self, info: Info) -> bool:
        return self.replicas == replicas_of(info) and (not self.replicas or self.copies == _copies(info))

    def followed_by(self, number: int, info: Info, *, takes_over: bool = False) -> "View":
        first_number = number if takes_over or not self.number else self.first_number
        facts = replicas_of(info), info["master_replid"], _copies(info), _time_s(info)
        return View(number, term_of(info), first_number, *facts)

    def grant_after(self, latest: Grant | None, info: Info, address: str) -> Grant:
        """Returns what a server that holds this view, and is the primary of another term, asks of the arbiter."""
        if latest and latest.number > self.number:
            return grant_for(latest.number + 1, info, Proof.BEHIND)
        is_on_record = latest is not None and (latest.number, latest.term) == (self.number, self.term)
        is_complete = is_on_record and self._has_waited_for(info, address)
        return grant_for(self.number + 1, info, Proof.COMPLETE if is_complete else Proof.UNKNOWN)

    def _has_waited_for(self, info: Info, address: str) -> bool:
        """An address that is not listed may be a name or a proxy, and so stand for any of the replicas."""
        is_member = self.replicas.get(address, bool(self.replicas) and all(self.replicas.values()))
        has_restarted = _time_s(info) - int(info["uptime_in_seconds"]) > self.since_s + 1
        return is_member and info["master_replid2"] == self.history and not has_restarted


def grant_for(number: int, info: Info, proof: Proof = Proof.UNKNOWN) -> Grant:
    return Grant(number, term_of(info), info["master_replid"], proof)


def term_of(info: Info) -> str:
    return f"{info.get('run_id')}/{info.get('master_replid2')}"


def replicas_of(info: Info) -> dict[str, bool]:
    """Returns none while one has stopped answering, because Redis counts acknowledgements without saying whose."""
    lines = filter(None, (info.get(f"slave{index}") for index in range(int(info.get("connected_slaves", 0)))))
    replicas = [dict(field.partition("=")[::2] for field in line.split(",")) for line in lines]
    if any(replica["state"] == "online" and int(replica["lag"]) > GRACE_S // 2 for replica in replicas):
        return {}
    return {f"{replica['ip']}:{replica['port']}": replica["state"] == "online" for replica in replicas}


def _copies(info: Info) -> int:
    return int(info.get("sync_full", 0)) + int(info.get("sync_partial_ok", 0))


def _time_s(info: Info) -> int:
    return int(info["server_time_usec"]) // 10**6
