"""An instance's view of the routers that send it steps: their answers, and their turns at a free slot."""

import math
from dataclasses import dataclass, field

from shoal_cluster.scheduling.messages import Timing
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.sequences.journal_client import Send
from shoal_cluster.sequences.messages import Answer, Answers, Backlog, Hello, Slots

BACKLOG_EVERY_S = 0.5
"""How often a router repeats its backlog."""
_BACKLOG_LIFETIME_S = 4 * BACKLOG_EVERY_S  # A router that is paused must not keep its turn.


@dataclass(slots=True, eq=False)
class Router:
    """One connection from a router."""

    hello: Hello
    send: Send
    is_open: bool = True
    placements: int = 0
    waiting: int = 0
    urgency: tuple[float, bool, float] = (math.inf, False, 0)
    backlog_ends: float = 0
    told: Slots | None = None
    told_running: list[int] = field(default_factory=list)
    pinged: float = math.inf
    groups: list[tuple[Timing | None, list[Answer]]] = field(default_factory=list)

    def answer(self, answer: Answer, timing: Timing | None = None) -> None:
        if self.groups and self.groups[-1][0] is timing:
            self.groups[-1][1].append(answer)
        elif self.is_open:
            self.groups.append((timing, [answer]))


class Routers:
    """Tells each router how many slots it may take, so that the cluster's backlogs act as one."""

    def __init__(self, policy: BatchPolicy) -> None:
        self._policy = policy
        self._latest: dict[str, Router] = {}
        self.claimed: list[bytes] = []
        self.waiting = 0
        """How many sequences wait for a slot at all the routers."""

    def connect(self, hello: Hello, send: Send) -> Router:
        router, known = Router(hello, send), self._latest.get(hello.router)
        if known and known.hello.connection > hello.connection:
            router.is_open = False
            return router
        if known:
            known.is_open = False
        self._latest[hello.router] = router
        return router

    def disconnect(self, router: Router) -> None:
        router.is_open = False
        if self._latest.get(router.hello.router) is router:
            del self._latest[router.hello.router]

    def all(self) -> list[Router]:
        return list(self._latest.values())

    def note_backlog(self, router: Router, backlog: Backlog, now: float) -> None:
        router.waiting, router.backlog_ends = backlog.size, now + _BACKLOG_LIFETIME_S
        if backlog.size:
            router.urgency = self._policy.urgency(backlog.level, now - backlog.waited_s)

    def flush(self, used: int, free: int, stalled: bool, now: float) -> float:
        """Sends each router its answers, and the slots if they have changed. Returns when to call it again."""
        waiting = [router for router in self._latest.values() if router.waiting and now < router.backlog_ends]
        first = min(waiting, key=lambda router: router.urgency) if waiting else None
        self.waiting = sum(router.waiting for router in waiting)
        for router in self._latest.values():
            elsewhere = self.waiting - (router.waiting if router in waiting else 0)
            # While others wait, the first takes one slot at a time, because its next sequence may be less urgent.
            offered = max(free - elsewhere, min(free, int(router is first)))
            slots = Slots(offered, used, elsewhere, router.placements, stalled)
            claimed = self.claimed if router.waiting else []
            if router.groups or claimed or slots != router.told:
                router.send(Answers(router.groups, slots, claimed, now))
                for timing, _ in router.groups:
                    if timing:
                        timing.rows = 0  # Only one router counts the execution.
                router.groups, router.told = [], slots
        self.claimed = []
        return min([router.backlog_ends for router in waiting], default=math.inf)
