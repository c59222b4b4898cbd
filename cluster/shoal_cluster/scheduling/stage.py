"""The batches that routers have sent to an instance ahead of their turn."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from shoal_cluster.core.request import Request, Response
from shoal_cluster.core.rows import RowCursor
from shoal_cluster.scheduling.messages import Run
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.shares import Shares

Sender = TypeVar("Sender")


@dataclass(slots=True)
class Division:
    """A request that runs a few rows at a time."""

    cursor: RowCursor
    pieces: list[tuple[int, Response]] = field(default_factory=list)
    """The rows and the response of each piece that has run."""


@dataclass(slots=True, eq=False)
class Staged(Generic[Sender]):
    """A batch that is waiting or running at an instance."""

    sender: Sender
    run: Run
    received: float
    arrived: float
    """When its first request reached the router, as far as the instance can tell."""
    dropped: set[int] = field(default_factory=set)
    finished: frozenset[int] = frozenset()
    """The requests that earlier slices have ended."""
    division: dict[int, Division] | None = None
    has_begun: bool = False
    is_joined: bool = False
    """Whether its router has been told that its requests do not run by themselves."""

    def wanted(self) -> list[int]:
        gone = self.dropped | self.finished
        return [index for index in range(len(self.run.requests)) if index not in gone]


class Stage(Generic[Sender]):
    """Orders the batches that wait at an instance. It is bounded, because each router sends only a few ahead."""

    def __init__(self, policy: BatchPolicy, shares: Shares | None = None) -> None:
        self._policy = policy
        self._shares = shares or Shares()
        self._full_rows = policy.full_rows
        self._waiting: list[Staged[Sender]] = []
        self.running: list[Staged[Sender]] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, sender: Sender, run: Run, now: float) -> None:
        if not self._waiting:
            self._waiting.append(Staged(sender, run, now, now - run.waited_s))
            return
        # The arrival time is an estimate. It is kept from preceding that of the same router's earlier batches, which
        # would reorder them.
        earlier = [
            staged.arrived for staged in self._waiting if staged.sender is sender and staged.run.level == run.level
        ]
        self._waiting.append(Staged(sender, run, now, max([now - run.waited_s, *earlier])))

    def unannounced(self) -> list[Staged[Sender]]:
        """Returns the waiting batches that their routers believe to be running."""
        return [staged for staged in self._waiting if not (staged.run.staged or staged.has_begun)]

    def drop(self, sender: Sender, batch: int, index: int) -> Staged[Sender] | None:
        """Drops one request. If that empties a waiting batch, the batch is removed and returned."""
        for staged in (*self._waiting, *self.running):
            if staged.sender is sender and staged.run.batch == batch:
                staged.dropped.add(index)
                if not staged.wanted() and staged in self._waiting:
                    self._waiting.remove(staged)
                    return staged
        return None

    def forget(self, sender: Sender) -> None:
        self._waiting = [staged for staged in self._waiting if staged.sender is not sender]
        for staged in self.running:
            if staged.sender is sender:
                staged.dropped.update(range(len(staged.run.requests)))

    def most_urgent(self) -> Staged[Sender]:
        if len(self._waiting) > 1:
            self._waiting.sort(key=self._rank)
        return self._waiting[0]

    def put_back(self, staged: Staged[Sender]) -> None:
        """Has the rest of a running batch wait again. Its `run` must give the level and the rows of that rest."""
        self._waiting.insert(0, staged)

    def rank_of(self, staged: Staged[Sender], request: Request) -> tuple[float, float]:
        """Returns a sort key that is smaller for a request that is entitled to run sooner."""
        level = self._policy.level_of(request.priority)
        return self._policy.urgency(level, staged.arrived)[0], self._shares.due(level, request.tenant)

    def _rank(self, staged: Staged[Sender]) -> tuple[float, float, float]:
        level, requests = staged.run.level, map(staged.run.requests.__getitem__, staged.wanted())
        tenants = {request.tenant for request in requests if isinstance(request, Request)}
        due = min((self._shares.due(level, tenant) for tenant in tenants), default=0)
        return self._policy.urgency(level, staged.arrived)[0], due, staged.arrived

    def take(self) -> list[Staged[Sender]]:
        """Starts the most urgent batch, together with any others that have its layout and fit beside it."""
        if len(self._waiting) == 1:
            self.running, self._waiting = self._waiting, []
            return self.running
        self.most_urgent()
        first, *others = self._waiting
        self.running, self._waiting, rows = [first], [], first.run.rows
        for staged in others:
            alike = first.run.layout is not None and staged.run.layout == first.run.layout
            if alike and rows + staged.run.rows <= self._full_rows:
                self.running.append(staged)
                rows += staged.run.rows
            else:
                self._waiting.append(staged)
        return self.running
