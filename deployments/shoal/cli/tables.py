"""Prints the server's status as tables."""

import bisect
import itertools
import json
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from shoal_cluster.core.logs import printable

_NODE_ID_CHARACTERS = 8
_SHOWN_EVENTS = 20
_PIPE_WIDTH = 10_000


def show_models(status: Any) -> None:
    show(
        (
            "MODEL",
            "VERSION",
            "STATE",
            "INSTANCES",
            "QUEUED",
            "SEQUENCES",
            "RECOVERIES",
            "TRAFFIC",
            "SERVED",
            "FAILED",
            "P50",
            "P99",
            "NOTE",
        ),
        (
            (
                row["name"],
                row["version"],
                row["state"] or "not loaded",
                sum(
                    (i["model"], i["version"], i["state"]) == (row["name"], row["version"], "ready")
                    for i in status["instances"]
                ),
                sum(row["queued"].values()),
                row["sequences"],
                row["recoveries"],
                "" if row["share"] is None else f"{row['share']:.0%}",
                row["successes"],
                row["failures"],
                *(_quantile(row["latencies"], status["latency_edges_s"], share) for share in (0.5, 0.99)),
                "; ".join(_notes(row)),
            )
            for row in status["models"]
        ),
    )


def show_status(status: Any) -> None:
    show_models(status)
    show(
        ("INSTANCE", "MODEL", "VERSION", "STATE", "HOST POLICY", "NODE", "PID", "RESTARTS", "ON BATCH", "NOTE"),
        (
            (
                *(i["name"], i["model"], i["version"], i["state"], i["host_policy"], _short(i["node"]), i["pid"] or ""),
                *(i["restarts"], f"{i['running_s']} s" if i["running_s"] else "", i["detail"]),
            )
            for i in status["instances"]
        ),
    )
    show(
        ("INSTANCE", "MODEL", "LAST FAULT", "CAUSE"),
        (
            (i["name"], i["model"], _time(fault["time"]), fault["cause"])
            for i in status["instances"]
            if (fault := i["last_fault"])
        ),
    )
    show(
        ("TENANT", "MODEL", "SERVED", "FAILED", "LIMITED", "BUSY", "PROMPT TOKENS", "COMPLETION TOKENS"),
        (
            (
                *(t["name"], t["model"], t["successes"], t["failures"], t["limited"]),
                *(f"{t['busy_ns'] / 1e9:.1f} s", t["prompt_tokens"], t["completion_tokens"]),
            )
            for t in status["tenants"]
        ),
    )
    journal = status["journal"]
    processes = list(status["routers"])
    if journal and journal["pid"]:
        processes.append(journal | {"role": "journal"})
    processes.append(status["controller"] | {"role": "controller"})
    show(
        ("PROCESS", "NODE", "PID", "HTTP", "GRPC", "METRICS"),
        (
            (p["role"], _short(p["node"]), p["pid"], *(p.get(name, "") for name in ("http", "grpc", "metrics")))
            for p in processes
        ),
    )
    if journal:
        note = f"it {journal['error']}" if journal["error"] else f"it survives {journal['survives']}"
        show(("JOURNAL", "MIB", "NOTE"), [(journal["location"], f"{journal['bytes'] / 2**20:.1f}", note)])
    show(
        ("NODE", "ADDRESS", "CPUS", "GPUS", "LABELS", "NOTE"),
        (
            (
                _short(node["id"]),
                node["address"],
                f"{node['resources'].get('CPU', 0):g}",
                f"{node['resources'].get('GPU', 0):g}",
                " ".join(f"{key}={value}" for key, value in node["labels"].items() if key != "ray.io/node-id"),
                "draining" if node["draining"] else "",
            )
            for node in status["nodes"]
        ),
    )
    show(
        ("ROUTER", "USES", "TO REACH", "BECAUSE OF"),
        (
            (router["pid"], "Ray calls", actor, reason)
            for router in status["routers"]
            for actor, reason in router["ray_fallbacks"].items()
        ),
    )
    show(("HOST POLICY", "SETTINGS"), ((name, json.dumps(p)) for name, p in status["host_policies"].items()))
    show(("TIME", "EVENT"), ((_time(e["time"]), e["text"]) for e in status["events"][-_SHOWN_EVENTS:]))


def _notes(row: Any) -> Iterable[str]:
    rollout = row["rollout"] and f"its rollout is at {row['rollout']:.0%}"
    return filter(None, [row["reason"], row["asleep"] and "asleep", rollout, row["rolled_back"]])


def _quantile(counts: list[int], edges_s: list[float], share: float) -> str:
    """Returns the upper edge of the bucket that holds a quantile."""
    if not any(counts):
        return ""
    bucket = bisect.bisect_left(list(itertools.accumulate(counts)), share * sum(counts))
    return f"<{edges_s[bucket] * 1e3:g}ms" if bucket < len(edges_s) else f">{edges_s[-1]:g}s"


def _time(epoch_s: float) -> str:
    return datetime.fromtimestamp(epoch_s).astimezone().isoformat(" ", "seconds")


def _short(node_id: str) -> str:
    return node_id[:_NODE_ID_CHARACTERS]


def show(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    if table.rows:
        Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print(table, "")
