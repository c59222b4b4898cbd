"""Joins a node to a loopback-only Ray, which `ray start --address` refuses to do."""

import json
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

options = {"node_manager_port": 0, "min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": None}
node = Node(RayParams(include_log_monitor=False, **options, **json.loads(sys.argv[1])), head=False, spawn_reaper=False)
print(node.node_id, flush=True)
sys.stdin.read()
node.kill_all_processes(check_alive=False)
