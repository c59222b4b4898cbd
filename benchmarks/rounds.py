"""Measures servers in alternating rounds, so that changes in the machine's load affect them equally."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from benchmarks.load import Measurement

HEADER = (
    "| Case | Ratio (min-max) | Server | req/s (min-max) | p50 ms | p99 ms | CPU µs |\n|---|--:|---|--:|--:|--:|--:|"
)


@dataclass(frozen=True)
class Plan:
    """The number of rounds in a comparison, and the length of each."""

    rounds: int
    seconds: float

    def interleave(self, contenders: Mapping[str, Callable[[float], Measurement]]) -> dict[str, list[Measurement]]:
        for run in contenders.values():
            run(1)
        rounds = [[run(self.seconds) for run in contenders.values()] for _ in range(self.rounds)]
        return dict(zip(contenders, map(list, zip(*rounds, strict=True)), strict=True))

    def compare(self, case: str, contenders: Mapping[str, Callable[[float], Measurement]]) -> None:
        """Prints a row for each contender, with the median ratio of its throughput to the last contender's."""
        runs = self.interleave(contenders)
        *_, peer = runs.values()
        for name, own in runs.items():
            rates = [run.per_second for run in own]
            ratio = "" if own is peer else spread_of_ratios(own, peer)
            print(
                f"| {case} | {ratio} | {name} | "
                f"{statistics.median(rates):,.0f} ({min(rates):,.0f}-{max(rates):,.0f}) | "
                f"{median(own, 'p50_ms'):.2f} | {median(own, 'p99_ms'):.2f} | {median(own, 'cpu_us'):,.0f} |",
                flush=True,
            )
            case = ""


def spread_of_ratios(runs: list[Measurement], peer: list[Measurement]) -> str:
    """Returns the median, the lowest and the highest of the rounds' ratios of throughput."""
    ratios = [own.per_second / other.per_second for own, other in zip(runs, peer, strict=True)]
    return f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f}-{max(ratios):.2f})"


def median(runs: list[Measurement], field: str) -> float:
    return statistics.median(getattr(run, field) for run in runs)
