"""Measures what a server with one small model, and with ten, costs before it has done anything."""

import shutil
import time

from benchmarks import servers
from benchmarks.rounds import Plan
from benchmarks.workloads import repository_of

_SETTLE_S, _IDLE_S = 5, 10


def run(plan: Plan) -> None:
    print("| Models | To ready, s | PSS of all processes, MiB | Idle, cores |\n|--:|--:|--:|--:|")
    for models in (1, 10) * min(plan.rounds, 3):
        with repository_of("tiny") as repository:
            for number in range(1, models):
                shutil.copytree(repository / "tiny", repository / f"tiny{number}")
            began = time.monotonic()
            with servers.shoal(repository) as server:
                ready_s = time.monotonic() - began
                time.sleep(_SETTLE_S)
                before = server.cpu_seconds()
                time.sleep(_IDLE_S)
                idle = (server.cpu_seconds() - before) / _IDLE_S
                print(f"| {models} | {ready_s:.1f} | {server.pss_mib():,.0f} | {idle:.3f} |", flush=True)
