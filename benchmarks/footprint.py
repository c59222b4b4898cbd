"""What a server with one small model costs before it has done anything."""

import time

from benchmarks import servers
from benchmarks.turns import Plan
from benchmarks.workloads import repository_of

_SETTLE_S, _IDLE_S = 5, 10


def run(plan: Plan) -> None:
    print("| Start | To ready, s | PSS of all processes, MiB | Idle, cores |\n|--:|--:|--:|--:|")
    for number in range(1, min(plan.rounds, 3) + 1):
        began = time.monotonic()
        with repository_of("tiny") as repository, servers.shoal(repository) as server:
            ready_s = time.monotonic() - began
            time.sleep(_SETTLE_S)
            before = server.cpu_seconds()
            time.sleep(_IDLE_S)
            idle = (server.cpu_seconds() - before) / _IDLE_S
            print(f"| {number} | {ready_s:.1f} | {server.pss_mib():,.0f} | {idle:.2f} |", flush=True)
