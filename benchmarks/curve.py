"""Draws latency against throughput for `tiny`, as the number of clients grows."""

from functools import partial

from matplotlib import pyplot

from benchmarks import peers, servers
from benchmarks.load import measure
from benchmarks.rounds import Plan, median
from benchmarks.workloads import repository_of, tiny

_CLIENTS = (1, 4, 16, 64, 256)
_PICTURE = peers.PEERS / "latency.png"


def run(plan: Plan) -> None:
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.6), sharex=True, sharey=True, layout="constrained")
    with repository_of("tiny") as repository, servers.shoal(repository) as shoal, servers.triton(repository) as triton:
        for panel, protocol in zip(panels, ("HTTP JSON", "gRPC"), strict=True):
            points = [
                plan.interleave({s.name: partial(measure, s, tiny(), protocol, clients) for s in (shoal, triton)})
                for clients in _CLIENTS
            ]
            for name in points[0]:
                rates, tails = ([median(point[name], field) for point in points] for field in ("per_second", "p99_ms"))
                panel.plot(rates, tails, marker="o", label=name)
                for clients, *place in zip(_CLIENTS, rates, tails, strict=True):
                    panel.annotate(clients, place, xytext=(5, -8), textcoords="offset points", fontsize=8)
            panel.set(title=protocol, xlabel="Requests/s", yscale="log")
            panel.grid(alpha=0.3)
    panels[0].set(ylabel="p99 latency, ms", xlim=(0, None))
    panels[0].legend()
    figure.savefig(_PICTURE, dpi=90)
    print(f"Wrote {_PICTURE.relative_to(peers.ROOT)}")
