"""The replication protocol, as one copy of one model's ledger runs it."""

import enum
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator

from shoal_cluster.sequences.replication.ledger import EVERYTHING, Change, Ledger, Table, Tombstone
from shoal_cluster.sequences.replication.partners import Partners
from shoal_cluster.sequences.replication.views import Ack, Append, Left, Registry, Send, View

HEARTBEAT_S = 0.5
PING_TIMEOUT_S = 2.0
_CHUNK_BYTES = 4 * 2**20
_CHUNKS_IN_FLIGHT = 2
_RETRY_S = 0.1


class Role(enum.Enum):
    """The states of a replica."""

    BACKUP = enum.auto()
    SEALED = enum.auto()
    """The replica answers nobody, and will try to become the primary of the next epoch."""
    INSTALLING = enum.auto()
    PROPOSING = enum.auto()
    PRIMARY = enum.auto()
    GONE = enum.auto()


_SENDING = (Role.INSTALLING, Role.PROPOSING, Role.PRIMARY)
Commit = Callable[[float], None]


class Replica:
    """One copy of a model's ledger, which acts as a backup, a candidate for primary, or the primary."""

    def __init__(
        self, model: str, view: View | None, partners: Partners, registry: Registry, attempts: Iterator[int], now: float
    ) -> None:
        """Creates the backup of `view`. Without a view, the replica starts a new ledger if the model has none."""
        self.model = model
        self.ledger = Ledger()
        self.role = Role.BACKUP if view else Role.SEALED
        self.view = view
        """The view in which this copy was last a member."""
        self.proposal: View | None = None
        """The view in which this copy sends changes to a backup. It becomes `view` if the registry accepts it."""
        self.leading = False
        """Whether this copy has won a view and not yet been deposed or handed over. A new backup keeps it set."""
        self.table_serial = 0
        """The serial of the routing table that a home needs. An older one may lack a revision of the ledger's."""
        self._partners = partners
        self._registry = registry
        self._attempts = attempts
        self._whole = view is None
        self._asking = False
        self._heard = self._next_look = now
        self._sent_at = now
        self._number = self._acknowledged = self._snapshot_end = 0
        self._snapshot: deque[list[Change]] = deque()
        self._unsent: list[Commit] = []
        self._unacknowledged: deque[tuple[int, list[Commit]]] = deque()

    def after_commit(self, action: Commit) -> None:
        """Calls `action` once all that has been written is safe, and this copy is known to be the primary."""
        self._unsent.append(action)

    def advance(self, now: float) -> float:
        if self.role is Role.GONE:
            return math.inf
        if self._wants_change(now) and not self._asking and now >= self._next_look:
            self._asking = True
            self._registry.look_up(self.model, self._looked_up)
        if self.role in _SENDING:
            if self._snapshot:
                return now + HEARTBEAT_S
            if self.ledger.unsent or self._unsent or now >= self._sent_at + HEARTBEAT_S:
                changes, self.ledger.unsent = self.ledger.unsent, []
                self._append(changes, now)
            return self._sent_at + HEARTBEAT_S
        if self._asking:
            return math.inf
        return max(self._next_look, self._heard + PING_TIMEOUT_S if self.role is Role.BACKUP else now)

    def receive_append(self, append: Append, reply: Send, now: float) -> None:
        if self.role is not Role.BACKUP or append.number != self._number + 1:
            reply(Left(append.view))
            return
        self.ledger.apply(append.changes)
        self._number, self._whole, self._heard = append.number, append.whole, now
        self.table_serial = append.table_serial
        reply(Ack(append.view, append.number))

    def receive_ack(self, ack: Ack, now: float) -> None:
        if self.role not in _SENDING or ack.view != self.proposal:
            return
        self._acknowledged, self._heard = ack.number, now
        self._send_snapshot(now)
        if self.role is Role.INSTALLING and ack.number >= self._snapshot_end:
            self.role = Role.PROPOSING
            self._registry.propose(ack.view, self._proposed)
        self._release(now)

    def partner_left(self) -> None:
        self._heard = -math.inf

    def _wants_change(self, now: float) -> bool:
        if self.role is Role.PROPOSING:
            return False
        if self.role is Role.SEALED or self._partner_is_silent(now):
            return True
        if self.role is not Role.PRIMARY or self.proposal is None:
            return False
        backup = self.proposal.backup
        return self._partners.has_better_than(backup) or self._can_hand_over(backup)

    def _partner_is_silent(self, now: float) -> bool:
        return now >= self._heard + PING_TIMEOUT_S

    def _can_hand_over(self, backup: str) -> bool:
        if not self._partners.leaving or backup in self._partners.routing_table.leaving_stores:
            return False
        return all(record.replicated for record in self.ledger.sequences.values())  # Any others would be lost.

    def _looked_up(self, latest: View | None, now: float) -> None:
        """Acts on the latest view. Sealing waits for it, so that losing the head node stops no working pair."""
        self._asking, self._next_look = False, now + _RETRY_S
        if not self._wants_change(now):
            return
        if (epoch := self._next_epoch(latest)) is None:
            self._leave(Role.GONE)
            return
        old = self.proposal or self.view
        if self.role is Role.PRIMARY and old and not self._partner_is_silent(now) and self._can_hand_over(old.backup):
            self._leave(Role.SEALED)
            self._next_look = now + PING_TIMEOUT_S  # The backup has this long to take over.
            return
        if old and self.role is not Role.SEALED and self._partner_is_silent(now):
            self._partners.suspect(old.backup if self.proposal else old.primary)
        self.role, self.proposal = Role.SEALED, None
        if partner := self._partners.best(self.model):
            serial = self._partners.routing_table.serial
            self._install(View(self.model, epoch, self._partners.name, partner, serial, next(self._attempts)), now)

    def _next_epoch(self, latest: View | None) -> int | None:
        """Returns the epoch that this copy may propose, or None if it may lack something that was answered."""
        latest_epoch = latest.epoch if latest else 0
        if self.view is None:
            if latest and not latest.is_lost(self._partners.routing_table):
                return None
            if latest:
                self.ledger.write((Table.TOMBSTONES, EVERYTHING, Tombstone("lost")), replicate=False)
        # A copy for an epoch that has no view yet is up to date, as it came from a sealed member of the latest view.
        elif not self._whole or (latest != self.view and latest_epoch + 1 != self.view.epoch):
            return None
        return latest_epoch + 1

    def _install(self, proposal: View, now: float) -> None:
        self.role, self.proposal = Role.INSTALLING, proposal
        self._unsent[:0] = itertools.chain.from_iterable(actions for _, actions in self._unacknowledged)
        self._unacknowledged.clear()
        self.ledger.unsent = []
        self._snapshot = deque(self.ledger.snapshot(_CHUNK_BYTES))
        self._number, self._acknowledged, self._snapshot_end, self._heard = 0, 0, len(self._snapshot), now
        self._send_snapshot(now)

    def _send_snapshot(self, now: float) -> None:
        """Sends a few chunks at a time, so that acknowledgements show progress however long the snapshot takes."""
        while self._snapshot and self._number < self._acknowledged + _CHUNKS_IN_FLIGHT:
            self._append(self._snapshot.popleft(), now)

    def _append(self, changes: list[Change], now: float) -> None:
        assert self.proposal
        self._number, self._sent_at = self._number + 1, now
        if self._unsent and self._number > self._snapshot_end:
            self._unacknowledged.append((self._number, self._unsent))
            self._unsent = []
        if send := self._partners.connected.get(self.proposal.backup):
            whole, serial = (
                self._number >= self._snapshot_end,
                max(self.table_serial, self._partners.routing_table.serial),
            )
            send(Append(self.proposal, self._number, changes, whole, serial))

    def _proposed(self, latest: View | None, now: float) -> None:
        if latest == self.proposal:
            self.role, self.view, self.leading = Role.PRIMARY, latest, True
            self._release(now)
        else:
            # It may have lost to the very view in which it is the backup, and then it must try again.
            self._leave(Role.GONE if self._next_epoch(latest) is None else Role.SEALED)

    def _release(self, now: float) -> None:
        while self.role is Role.PRIMARY and self._unacknowledged and self._unacknowledged[0][0] <= self._acknowledged:
            for action in self._unacknowledged.popleft()[1]:
                action(now)

    def _leave(self, role: Role) -> None:
        if self.proposal and (send := self._partners.connected.get(self.proposal.backup)):
            send(Left(self.proposal))
        self.role, self.proposal, self.leading, self._unsent = role, None, False, []
        self._unacknowledged.clear()
