"""The released routes, RPCs, metrics and status keys, on a running server."""

import json
import re

import grpc
import requests

from tests.support.clients import journals_in
from tests.support.serving import shoal
from tests.support.surface import RELEASED
from tests.support.waiting import eventually


def is_routed(server, method, path):
    """The Origin header has the server refuse management calls, such as a stop, after it has found their route."""
    response = requests.request(method, f"http://{server.http}{path}", headers={"Origin": "http://test"}, timeout=60)
    return response.status_code != 405 and not re.search("there is nothing at|use GET M,", response.text)


def is_implemented(channel, path):
    """No method can parse this message, so none of them acts on it."""
    call = channel.stream_stream(path)(iter([b"\xff"]), timeout=60)
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code() != grpc.StatusCode.UNIMPLEMENTED
    return True


def test_every_released_route_is_served(server):
    routes = [(method, path) for method, paths in RELEASED["routes"].items() for path in paths]
    assert [route for route in routes if not is_routed(server, *route)] == []
    assert not any(is_routed(server, "GET", path) for path in ("/v2/nothing", "/v1/models/m/nothing", "/shoal/stop"))


def test_every_released_rpc_is_served(server):
    paths = [f"/{service}/{method}" for service, methods in RELEASED["rpcs"].items() for method in methods]
    with grpc.insecure_channel(server.grpc) as channel:
        assert [path for path in paths if not is_implemented(channel, path)] == []
        assert not is_implemented(channel, "/shoal.Operations/Nothing")


def test_every_released_metric_is_reported(server):
    pages = [requests.get(f"http://{router['metrics']}/metrics", timeout=60) for router in server.status()["routers"]]
    assert set(RELEASED["metrics"]) <= {name for page in pages for name in re.findall(r"# TYPE (\w+)", page.text)}


def test_the_status_has_every_released_key(server):
    eventually(lambda: journals_in(server.status()))
    status = json.loads(shoal("status", "--json", f"--url={server.http}").stdout)
    for section, keys in RELEASED["status"].items():
        entries = status[section] if isinstance(status[section], list) else [status[section]]
        assert (entries or section == "silent_routers") and all(key in entry for entry in entries for key in keys), (
            section
        )
