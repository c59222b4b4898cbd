"""The batches that routers have sent to an instance ahead of their turn."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from shoal_cluster.scheduling.messages import Run
from shoal_cluster.scheduling.policy import BatchPolicy

Sender = TypeVar("Sender")


@dataclass(slots=True, eq=False)
class Staged(Generic[Sender]):
    """A batch that is waiting or running at an instance."""

    sender: Sender
    run: Run
    received: float
    arrived: float
    """When its first request reached the router, as far as the instance can tell."""
    dropped: set[int] = field(default_factory=set)

    def wanted(self) -> list[int]:
        return [index for index in range(len(self.run.requests)) if index not in self.dropped]


class Stage(Generic[Sender]):
    """Orders the batches that wait at an instance. It is bounded, because each router sends only a few ahead."""

    def __init__(self, policy: BatchPolicy) -> None:
        self._policy = policy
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
        return [staged for staged in self._waiting if not staged.run.staged]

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
            self._waiting.sort(key=lambda s: self._policy.urgency(s.run.level, s.arrived))
        return self._waiting[0]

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
