"""Shows where a request's CPU time goes, and how often a thread has to be woken for it."""

import contextlib
import re
from collections import Counter
from pathlib import Path

import psutil
import requests

from benchmarks import servers
from benchmarks.compare import CASES
from benchmarks.load import measure
from benchmarks.rounds import Plan
from benchmarks.workloads import WORKLOADS, repository_of

_PARTS = ("Router", "Instance", "The rest")


def run(plan: Plan, models: tuple[str, ...] = ("tiny", "image")) -> None:
    print("Each cell is CPU µs and wake-ups for one request.\n")
    print(f"| Case | {' | '.join(_PARTS)} | Shoal | Triton |\n|---|{'--:|' * (len(_PARTS) + 2)}")
    with repository_of(*models) as repository, servers.shoal(repository) as shoal, servers.triton(repository) as triton:
        status = requests.get(f"http://{shoal.http}/shoal/status", timeout=60).json()
        roles = {status["routers"][0]["pid"]: _PARTS[0]} | {i["pid"]: "Instance" for i in status["instances"]}
        for model in models:
            for protocol, clients in CASES[model]:
                used, served = {shoal: Counter(), triton: Counter()}, Counter()
                for server in (shoal, triton) * plan.rounds:
                    before = _usage(server, roles)
                    served[server] += measure(server, WORKLOADS[model](), protocol, clients, plan.seconds).per_second
                    used[server] += _usage(server, roles) - before
                cells = [
                    f"{used[server][part, 'ns'] / count / 1e3:,.0f}, {used[server][part, 'wakes'] / count:.1f}"
                    for server, part in (*((shoal, part) for part in (*_PARTS, "all")), (triton, "all"))
                    for count in [served[server] * plan.seconds]
                ]
                print(f"| `{model}`, {protocol.split()[0]}, {clients} | {' | '.join(cells)} |", flush=True)


def _usage(server: servers.Server, roles: dict[int, str]) -> Counter[tuple[str, str]]:
    """Reads the kernel's counts for every thread, and adds them up by part."""
    used: Counter[tuple[str, str]] = Counter()
    for process in server.processes():
        for thread in Path(f"/proc/{process.pid}/task").glob("*"):
            with contextlib.suppress(OSError, psutil.Error):
                status, part = (thread / "status").read_text(), roles.get(process.pid, "The rest")
                for name in (part, "all"):
                    used[name, "ns"] += int((thread / "schedstat").read_text().split()[0])
                    used[name, "wakes"] += int(re.findall(r"^voluntary_ctxt_switches:\s+(\d+)", status, re.M)[0])
    return used
