"""Runs the benchmarks of docs/performance.md, installing their peers, and prints Markdown tables."""

import argparse
import importlib
import shutil
import sys

from benchmarks import manual
from benchmarks.rounds import Plan

SECTIONS = {
    "machine": ("manual", "machine"),
    "triton": ("compare", "headline"),
    "tiny": ("compare", "against_triton", "tiny"),
    "routers": ("compare", "with_two_routers"),
    "image": ("compare", "against_triton", "image"),
    "minilm": ("compare", "against_triton", "minilm"),
    "sentences": ("compare", "sentences"),
    "seq": ("sequences", "against_triton"),
    "bare": ("compare", "against_bare_runtime"),
    "mosec": ("compare", "against_mosec"),
    "ray-serve": ("compare", "against_ray_serve"),
    "links": ("compare", "links"),
    "nodes": ("nodes", "run"),
    "seq-nodes": ("sequences", "on_a_second_node"),
    "state": ("journal", "by_state_size"),
    "recovery": ("journal", "kill_to_answer"),
    "failover": ("failover", "run"),
    "ceiling": ("journal", "ceiling"),
    "witness": ("journal", "witness"),
    "memory": ("journal", "memory"),
    "budget": ("budget", "run"),
    "overload": ("overload", "run"),
    "greedy": ("containment", "memory"),
    "floods": ("floods", "run"),
    "stalls": ("containment", "stalls"),
    "poison": ("containment", "poison"),
    "embeddings": ("specialists", "embeddings"),
    "chats": ("specialists", "chats"),
    "generation": ("text", "generation"),
    "streams": ("text", "streams"),
    "urgent": ("priority", "against_peers"),
    "urgent-hub": ("priority", "hub_model"),
    "prompt": ("priority", "long_prompt"),
    "dataset": ("priority", "dataset"),
    "tenants": ("priority", "tenants"),
    "wakes": ("sleeping", "wakes"),
    "zipf": ("sleeping", "zipf"),
    "model-memory": ("sleeping", "budget"),
    "cluster": ("cluster", "run"),
    "controller": ("controller", "run"),
    "replicas": ("replicas", "run"),
    "footprint": ("footprint", "run"),
    "scaling": ("scaling", "run"),
    "scheduler": ("scheduler", "run"),
    "curve": ("curve", "run"),
    "gpu": ("gpu", "run"),
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"{', '.join(SECTIONS)}; all but the last by default")
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--seconds", type=int, default=2)
parser.add_argument("--write", action="store_true", help="measure what the manual shows, and write it there")


def run(arguments: list[str]) -> None:
    options = parser.parse_args(arguments)
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"there is no section {unknown.pop()!r}")
    if options.write:
        manual.rewrite(run)
        return
    for section in options.sections or list(SECTIONS)[:-1]:
        module, function, *rest = SECTIONS[section]
        if len(options.sections) != 1:
            print(f"\n## {section}\n", flush=True)
        getattr(importlib.import_module(f"benchmarks.{module}"), function)(Plan(options.rounds, options.seconds), *rest)


if not shutil.which("h2load"):
    sys.exit("h2load is missing; on Debian, install nghttp2-client")
run(sys.argv[1:])
