"""A simulation of one router with many instances: the real batcher, a fake clock, and measured costs.

The batcher's own CPU time is measured as it runs. What a request and a batch cost a router beyond that comes
from a real server, before the simulation starts.
"""

import gc
import heapq
import itertools
import time
from collections.abc import Callable
from functools import partial

import psutil
import requests

from benchmarks.load import measure
from benchmarks.nodes import shoal_on, two_nodes
from benchmarks.rounds import Plan
from benchmarks.workloads import repository_of, tiny
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Request, Response
from shoal_cluster.runtime.process import YOUNG_OBJECTS
from shoal_cluster.scheduling.budget import MemoryBudget
from shoal_cluster.scheduling.dynamic_batcher import DynamicBatcher
from shoal_cluster.scheduling.messages import Done, Message, Ping, Pong, Run, Started, Timing
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.validation import BatchingInfo

ROWS, BATCH_S = 32, 0.1
_REQUESTS = 150_000


class Simulation:
    """A router that does one thing at a time, with enough closed-loop clients to fill every instance twice."""

    def __init__(self, instances: int, request_s: float, batch_s: float) -> None:
        self.now = self.busy_s = self.dispatching_s = 0.0
        self.answered = self.batches = 0
        self._request_s, self._batch_s = request_s, batch_s
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._free_at = dict.fromkeys(map(str, range(instances)), 0.0)
        self._batcher = DynamicBatcher(
            "m", BatchPolicy(ROWS, frozenset([ROWS])), Counts(), MemoryBudget(2**40).for_model("m"), 30
        )
        for name in self._free_at:
            self._batcher.connected(name, partial(self._deliver, name), False, 0)
        for _ in range(2 * ROWS * instances):
            self._at(0, self._submit)

    def run(self, requests: int) -> None:
        """As in an event loop, all that is ready is handled, and then the batcher advances once."""
        self.busy_s = self.dispatching_s = self.answered = self.batches = 0
        while self.answered < requests:
            turn_began = self.now = max(self.now, self._events[0][0])
            for _ in range(256):
                if self._events and self._events[0][0] <= turn_began:
                    self._timed(heapq.heappop(self._events)[2])
            self._timed(lambda: self._batcher.advance(self.now))

    def _timed(self, action: Callable[[], object]) -> None:
        began = time.perf_counter()
        action()
        self.dispatching_s += (spent_s := time.perf_counter() - began)
        self._spend(spent_s)

    def _spend(self, seconds: float) -> None:
        self.now, self.busy_s = self.now + seconds, self.busy_s + seconds

    def _at(self, when: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (when, next(self._order), action))

    def _submit(self) -> None:
        self._spend(self._request_s)
        self._batcher.submit(Request({}), BatchingInfo(1, (), 0), CallbackReply(self._reply), self.now)

    def _reply(self, result: object) -> None:
        self.answered += 1
        self._at(self.now, self._submit)

    def _deliver(self, name: str, message: Message) -> None:
        def answer(when: float, reply: Message) -> None:
            self._at(when, lambda: self._batcher.receive(name, reply, self.now))

        if isinstance(message, Ping):
            answer(self.now, Pong())
        elif isinstance(message, Run):
            self._spend(self._batch_s)
            self.batches += 1
            starts = max(self._free_at[name], self.now)
            self._free_at[name] = starts + BATCH_S
            if message.staged:
                answer(starts, Started(message.batch))
            answer(starts + BATCH_S, Done(message.batch, [Response({})] * message.rows, Timing(message.rows)))


def router_costs(seconds: float) -> tuple[float, float]:
    """Measures a router's CPU time for a request and for a batch to another node, with small and large batches."""
    with repository_of("tiny") as repository, two_nodes() as cluster, shoal_on(cluster, repository, "far") as server:
        router = psutil.Process(requests.get(f"http://{server.http}/shoal/status").json()["routers"][0]["pid"])

        def totals() -> tuple[float, int, int]:
            (counts,) = requests.get(f"http://{server.http}/v2/models/tiny/stats").json()["model_stats"]
            return sum(router.cpu_times()[:2]), counts["inference_count"], counts["execution_count"]

        def per_batch(clients: int) -> tuple[float, float]:
            before, _ = totals(), measure(server, tiny(), "HTTP JSON", clients, seconds)
            cpu_s, rows, batches = (new - old for new, old in zip(totals(), before, strict=True))
            return cpu_s / batches, rows / batches

        (small_s, few), (large_s, many) = per_batch(1), per_batch(256)
    request_s = (large_s - small_s) / (many - few)
    return request_s, small_s - few * request_s


def run(plan: Plan) -> None:
    gc.set_threshold(YOUNG_OBJECTS)
    request_s, batch_s = router_costs(plan.seconds)
    print(f"Measured at a router: {request_s * 1e6:.0f} µs a request, and {batch_s * 1e6:.0f} µs a batch.\n")
    print("| Instances | Their capacity, req/s | Simulated req/s | Mean batch | Router busy | Batcher µs per request |")
    print("|--:|--:|--:|--:|--:|--:|")
    for instances in (10, 100, 1000):
        simulation = Simulation(instances, request_s, batch_s)
        simulation.run(4 * ROWS * instances)
        began = simulation.now
        simulation.run(_REQUESTS)
        elapsed_s, answered = simulation.now - began, simulation.answered
        print(
            f"| {instances:,} | {instances * ROWS / BATCH_S:,.0f} | {answered / elapsed_s:,.0f} | "
            f"{answered / simulation.batches:.1f} | {simulation.busy_s / elapsed_s:.0%} | "
            f"{simulation.dispatching_s / answered * 1e6:.0f} |",
            flush=True,
        )
