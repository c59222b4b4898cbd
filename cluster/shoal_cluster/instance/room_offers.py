"""Shares an instance's room for streams among its routers."""

import math
import threading
from dataclasses import dataclass
from time import monotonic

from shoal_cluster.instance.engine import Engine
from shoal_cluster.instance.thread import ModelThread
from shoal_cluster.runtime.links.channel import Channel
from shoal_cluster.scheduling import offers
from shoal_cluster.scheduling.messages import Backlog, Done, Room, Timing
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.stage import Staged

_LEAST_URGENT = 2**64
_PROBATION_S = 60


@dataclass(slots=True, eq=False)
class _Offeree(offers.Bidder):
    """One connection from a router."""

    told: Room | None = None


class RoomOffers:
    """Tells routers how many streams they may send, and returns any beyond that. Any thread may call it."""

    def __init__(self, engine: Engine, thread: ModelThread) -> None:
        self._engine = engine
        self._thread = thread
        self._policy = BatchPolicy.of(engine.spec)
        self._plenty = offers.plenty(self._policy)
        self._lock = threading.Lock()
        self._routers: dict[Channel, _Offeree] = {}
        self._probation: tuple[Channel | None, float] = None, 0
        """Whose suspect is running, and until when that is believed."""
        self._is_timing = False
        engine.on_room = self.update

    def note(self, channel: Channel, backlog: Backlog) -> None:
        with self._lock:
            self._routers.setdefault(channel, _Offeree()).note(backlog, self._policy, monotonic())
        self.update()

    def forget(self, channel: Channel) -> None:
        with self._lock:
            self._routers.pop(channel, None)
        self.end_probation(channel)
        self.update()

    def end_probation(self, channel: Channel) -> None:
        with self._lock:
            if self._probation[0] is channel:
                self._probation = None, 0

    def _begin_probation(self, channel: Channel) -> bool:
        """Two routers' suspects would each be blamed for the other's crash."""
        with self._lock:
            holder, until = self._probation
            if holder is not channel and monotonic() < until:
                return False
            self._probation = channel, monotonic() + _PROBATION_S
            return True

    def admit(self, batches: list[Staged[Channel]]) -> list[Staged[Channel]]:
        """Returns the batches that fit, and gives the rest back, as when two routers have taken the same room."""
        admitted, rows = [], 0
        for staged in batches:
            run = staged.run
            with self._lock:
                if staged.sender.is_open:
                    self._routers.setdefault(staged.sender, _Offeree())
            fits = rows + run.rows <= self._engine.room(run.level, run.rows if len(run.requests) == 1 else 0)
            if staged.has_begun or (fits and (not run.on_probation or self._begin_probation(staged.sender))):
                admitted.append(staged)
                rows += run.rows
            else:
                self.update()
                staged.sender.send(Done(run.batch, [None] * len(run.requests), Timing(), returned=True))
        return admitted

    def update(self) -> None:
        with self._lock:
            line = offers.in_line(self._routers.values(), now := monotonic())
            for channel, router in self._routers.items():
                waits = router in line
                free = self._engine.room(router.backlog.level if waits else _LEAST_URGENT, router.backlog.rows)
                # The first in line takes its part at once, because streams join only between steps.
                rows = offers.offer(router, line, free, math.ceil(free / max(len(line), 1)))
                rows = min(rows, max(self._plenty, router.backlog.rows))
                is_shared = bool(self._engine.outlets.rows_of_others_than(channel))
                if (room := Room(rows, self._engine.backend.opens_streams_at_once, is_shared)) != router.told:
                    router.told = room
                    channel.send(room)
            if line and len(self._routers) > 1 and not self._is_timing:
                self._is_timing = True
                self._thread.submit_later(min(router.backlog_ends for router in line) - now, self._backlog_may_end)

    def _backlog_may_end(self) -> None:
        self._is_timing = False
        self.update()
