"""Compares an instance on a second Ray node with one on the router's own node, and both with Triton."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks import servers
from benchmarks.compare import CASES, loads_of
from benchmarks.rounds import Plan, spread_of_ratios
from benchmarks.workloads import repository_of
from tests.support.cluster import Cluster


@contextlib.contextmanager
def two_nodes() -> Iterator[Cluster]:
    with Cluster() as cluster:
        cluster.start_head("--labels=place=near")
        cluster.add_worker(labels={"place": "far"})
        yield cluster


@contextlib.contextmanager
def shoal_on(cluster: Cluster, repository: Path, place: str, *flags: str) -> Iterator[servers.Server]:
    """Starts a server whose router is on the head, which is `near`, and whose instances are at `place`."""
    flags = (f"--address={cluster.address}", f"--name={place}", f"--host-policy=cpu,labels.place={place}", *flags)
    with servers.shoal(repository, *flags, name=place, environment=cluster.environment) as server:
        yield replace(server, nodes=tuple(psutil.Process(node.process.pid) for node in cluster.nodes))


def run(plan: Plan) -> None:
    print("| Case | Second node ÷ same node | Second node ÷ Triton | Same node ÷ Triton |\n|---|--:|--:|--:|")
    for model in CASES:
        with (
            repository_of(model) as repository,
            two_nodes() as cluster,
            shoal_on(cluster, repository, "far") as far,
            shoal_on(cluster, repository, "near") as near,
            servers.triton(repository) as triton,
        ):
            for case, load in loads_of(model).items():
                runs = plan.interleave({server.name: partial(load, server) for server in (far, near, triton)})
                pairs = (("far", "near"), ("far", "Triton"), ("near", "Triton"))
                print(f"| {case} | {' | '.join(spread_of_ratios(runs[a], runs[b]) for a, b in pairs)} |", flush=True)
