"""Shoal against Triton on the same repository, taking turns. Prints a Markdown table."""

import argparse
import contextlib
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import servers
from benchmarks.load import Measurement, measure
from benchmarks.workloads import WORKLOADS, build_repository

CASES = [
    ("tiny", "HTTP JSON", 64),
    ("tiny", "gRPC", 64),
    ("tiny", "HTTP JSON", 1),
    ("tiny", "gRPC", 1),
    ("image", "HTTP binary", 8),
    ("image", "gRPC", 8),
    ("minilm", "HTTP binary", 32),
    ("minilm", "gRPC", 32),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3)
    parser.add_argument("--shoal", action="append", default=[], metavar="FLAG", help="as in --shoal=--local-link=ray")
    options = parser.parse_args()
    if not shutil.which("h2load"):
        sys.exit("h2load is missing; on Debian, install nghttp2-client")

    with contextlib.ExitStack() as stack:
        repository = build_repository(Path(stack.enter_context(tempfile.TemporaryDirectory())), set(options.workloads))
        shoal = stack.enter_context(servers.shoal(repository, *options.shoal))
        triton = stack.enter_context(servers.triton(repository))
        print("| Workload | Protocol | Clients | Ratio | Server | req/s (min-max) | p50 ms | p99 ms | CPU µs |")
        print("|---|---|--:|--:|---|--:|--:|--:|--:|")
        for name, protocol, clients in CASES:
            if name not in options.workloads:
                continue
            workload, runs = WORKLOADS[name](), {shoal: [], triton: []}
            for server in runs:
                measure(server, workload, protocol, clients, 1)
            for _ in range(options.rounds):
                for server, results in runs.items():
                    results.append(measure(server, workload, protocol, clients, options.seconds))
            ratio = _median(runs[shoal], "per_second") / _median(runs[triton], "per_second")
            print(f"| `{name}` | {protocol} | {clients} | **{ratio:.2f}** | Shoal | {_cells(runs[shoal])} |")
            print(f"| | | | | Triton | {_cells(runs[triton])} |", flush=True)


def _median(runs: list[Measurement], field: str) -> float:
    return statistics.median(getattr(run, field) for run in runs)


def _cells(runs: list[Measurement]) -> str:
    rates = [run.per_second for run in runs]
    return (
        f"{statistics.median(rates):,.0f} ({min(rates):,.0f}-{max(rates):,.0f}) | {_median(runs, 'p50_ms'):.2f} | "
        f"{_median(runs, 'p99_ms'):.2f} | {_median(runs, 'cpu_us'):,.0f}"
    )


if __name__ == "__main__":
    main()
