"""Asks Ray about its nodes."""

import ray

from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.runtime import ray_internals


def live_nodes() -> list[Node]:
    available, draining = ray_internals.available_resources(), ray_internals.draining_nodes()
    return [
        Node(
            key, node["NodeManagerAddress"], node["Labels"], node["Resources"], available.get(key, {}), key in draining
        )
        for node in ray.nodes()
        for key in [node["NodeID"]]
        if node["Alive"]
    ]
