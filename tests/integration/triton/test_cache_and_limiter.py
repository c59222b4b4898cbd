import os
import signal

import requests

from tests.support.clients import Gate, submit
from tests.support.models import XY, scaler, write_model
from tests.support.waiting import eventually

CACHED = XY + "response_cache { enable: true }"
LIMITED = XY + 'instance_group { rate_limiter { resources { name: "bus" count: 1 } } }'


def test_a_repeated_request_comes_from_the_cache_until_the_model_changes(server, load):
    load("cached", CACHED, scaler(2))
    assert [server.y("cached", x) for x in (1, 1, 2, 1)] == [2, 2, 4, 2]
    counted = server.statistics("cached")
    assert counted["execution_count"] == 2
    assert [counted["inference_stats"][kind]["count"] for kind in ("cache_hit", "cache_miss")] == [2, 2]
    page = requests.get(f"http://{server.metrics}/metrics", timeout=30).text
    assert 'nv_cache_num_hits_per_model{model="cached",version="1"} 2' in page
    write_model(server.repository, "cached", CACHED, scaler(30))
    server.load("cached")
    assert server.y("cached") == 30


def test_models_that_share_a_resource_take_turns_and_a_dead_holder_gives_it_back(server, load, tmp_path):
    load("first", LIMITED)
    load("second", LIMITED)
    client, holder, waiter = server.grpc_client(), Gate(tmp_path), Gate(tmp_path)
    held = submit(client, "first", parameters=holder.parameters)
    pid = holder.entered()
    waiting = submit(client, "second", parameters=waiter.parameters)
    eventually(lambda: server.instances("first")[0]["running_s"] > 1)
    assert not os.path.exists(f"{waiter.path}.entered")
    os.kill(pid, signal.SIGKILL)
    waiter.entered()
    holder.open()
    waiter.open()
    assert waiting.result(60) and held.result(60)
