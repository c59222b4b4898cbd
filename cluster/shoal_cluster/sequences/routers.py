"""An instance's view of the routers that send it steps: their answers, and their turns at a free slot."""

import math
from dataclasses import dataclass, field

from shoal_cluster.scheduling import offers
from shoal_cluster.scheduling.messages import Timing
from shoal_cluster.sequences.journal_client import Send
from shoal_cluster.sequences.messages import Answer, Answers, Hello, Slots


@dataclass(slots=True, eq=False)
class RouterLink(offers.Bidder):
    """One connection from a router."""

    hello: Hello
    send: Send
    is_open: bool = True
    placements: int = 0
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

    def __init__(self) -> None:
        self._latest: dict[str, RouterLink] = {}
        self.claimed: list[bytes] = []
        self.waiting = 0
        """How many sequences wait for a slot at all the routers."""

    def connect(self, hello: Hello, send: Send) -> RouterLink:
        router, known = RouterLink(hello, send), self._latest.get(hello.router)
        if known and known.hello.connection > hello.connection:
            router.is_open = False
            return router
        if known:
            known.is_open = False
        self._latest[hello.router] = router
        return router

    def disconnect(self, router: RouterLink) -> None:
        router.is_open = False
        if self._latest.get(router.hello.router) is router:
            del self._latest[router.hello.router]

    def all(self) -> list[RouterLink]:
        return list(self._latest.values())

    def first_in_line(self, now: float) -> RouterLink | None:
        return next(iter(offers.in_line(self._latest.values(), now)), None)

    def flush(self, used: int, free: int, stalled: bool, now: float) -> float:
        """Sends each router its answers, and the slots if they have changed. Returns when to call it again."""
        line = offers.in_line(self._latest.values(), now)
        self.waiting = sum(router.backlog.size for router in line)
        for router in self._latest.values():
            elsewhere = offers.waiting_elsewhere(router, line)
            last_level = max(other.backlog.last_level for other in line if other is not router) if elsewhere else 0
            slots = Slots(offers.offer(router, line, free), used, elsewhere, router.placements, stalled, last_level)
            claimed = self.claimed if router.backlog.size else []
            if router.groups or claimed or slots != router.told:
                router.send(Answers(router.groups, slots, claimed, now))
                for timing, _ in router.groups:
                    if timing:
                        timing.rows = 0  # Only one router counts the execution.
                router.groups, router.told = [], slots
        self.claimed = []
        return min([router.backlog_ends for router in line], default=math.inf)
