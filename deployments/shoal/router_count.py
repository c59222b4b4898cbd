"""The autoscaling policy that keeps a router on each matching node.

Serve copies this module into its own controller, which may not have Shoal, so it imports nothing of Shoal's.
"""

import math
import pkgutil
from typing import Any

import ray

_LIST_EVERY_S = 1


class OnePerNode:
    """Wants as many replicas as there are nodes whose labels match."""

    def __init__(self, labels: dict[str, tuple[list[str], bool]], list_draining: str) -> None:
        """`labels` has each label's listed values, and whether they are excluded. `list_draining` names a function."""
        self._labels = labels
        self._list_draining = list_draining
        self._listed_at = -math.inf
        self._staying = self._leaving = 0

    def __call__(self, context: Any) -> tuple[int, dict[str, Any]]:
        if abs(context.current_time - self._listed_at) >= _LIST_EVERY_S:
            nodes = {node["NodeID"] for node in ray.nodes() if node["Alive"] and self._matches(node["Labels"])}
            self._leaving = len(nodes.intersection(pkgutil.resolve_name(self._list_draining)()))
            self._staying, self._listed_at = len(nodes) - self._leaving, context.current_time
        # Serve may count the replica of a dead node as running for a while, and could stop a healthy one in its place.
        running: int = min(len(context.running_replicas), context.target_num_replicas)
        return max(self._staying, running - self._leaving), {}

    def _matches(self, labels: dict[str, str]) -> bool:
        return all((labels.get(key) in values) != excluded for key, (values, excluded) in self._labels.items())
