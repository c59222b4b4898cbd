"""A router on one host and its instances on another, with faults in the network between them."""

import os
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import hosts
from tests.support.certificates import write_certificates
from tests.support.clients import Traffic, infer
from tests.support.cluster import Cluster
from tests.support.models import XY, write_model
from tests.support.serving import shoal
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(not hosts.available(), reason="needs root and iproute2")

PORTS = "9100-9103"
LINKS = "( sport >= :9100 and sport <= :9103 )"


@pytest.fixture(scope="module")
def network():
    with hosts.Hosts(2) as network, network.entered(0):
        yield network


@pytest.fixture(scope="module", params=["tcp", pytest.param("tls", marks=pytest.mark.long)])
def server(request, network, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    for name in ("probe", "late"):
        write_model(repository, name, XY + 'instance_group { host_policy: "far" } dynamic_batching {}')
    with Cluster() as cluster:
        cluster.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
        if request.param == "tls":
            folder = write_certificates(cluster.folder, [*network.addresses, "127.0.0.1", "localhost"])
            cluster.environment |= {"RAY_USE_TLS": "1", "RAY_TLS_CA_CERT": f"{folder}/ca.pem"}
            cluster.environment |= dict.fromkeys(["RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY"], f"{folder}/server.pem")
        cluster.start_head(host=network.addresses[0])
        cluster.ray_start(f"--address={cluster.address}", "--labels=place=far", prefix=network.prefix(1))
        flags = ["--host-policy=far,labels.place=far", "--model-control-mode=explicit", "--load-model=probe"]
        with cluster.serve(repository, *flags, f"--link-ports={PORTS}") as server:
            server.uses_tls, (server.instance,) = request.param == "tls", server.instances("probe")
            yield server


@pytest.fixture(autouse=True)
def the_instance_survives_and_is_reached_on_its_port(server):
    eventually(lambda: server.y("probe") and not fallbacks(server))
    yield
    assert server.instances("probe") == [server.instance]


def fallbacks(server):
    return server.status()["routers"][0]["ray_fallbacks"]


def bytes_received(network):
    return sum(map(int, re.findall(r"bytes_received:(\d+)", network.run(1, f"ss -tin state established {LINKS}"))))


def echo(server, megabytes):
    x = np.random.default_rng().random((1, megabytes * 250_000), np.float32)
    with server.grpc_client() as client:
        return np.array_equal(infer(client, "probe", {"x": x}).as_numpy("y"), x)


def traffic_to(server, model="probe"):
    return Traffic(lambda number: server.y(model, number, sleep=0.005), clients=3)


def all_right(traffic):
    return not traffic.errors and all(number == answer for number, answer in traffic.answers)


def test_tensors_cross_on_a_port_of_the_range_and_strangers_there_disturb_nobody(server, network):
    (listening,) = re.findall(r"(\S+):(91\d\d) ", network.run(1, f"ss -ltn {LINKS}"))
    assert listening[0] == network.addresses[1]
    before = bytes_received(network)
    with traffic_to(server) as traffic:
        silent = [socket.create_connection(listening, 30) for _ in range(200)]
        with socket.create_connection(listening, 30) as noisy:
            noisy.sendall(os.urandom(100))
            assert echo(server, 1)
        greetings = {stranger.makefile("rb").read()[:5] for stranger in silent}
    assert greetings == {b"" if server.uses_tls else b"SHOAL"}
    assert all_right(traffic) and bytes_received(network) > before + 10**6 and not fallbacks(server)


def test_a_blocked_port_fails_no_request_is_reported_and_is_used_once_it_opens(server, network):
    with network.dropping(1, PORTS):
        server.load("late")
        assert server.y("late", 3) == 3
        (name,) = (instance["id"] for instance in server.instances("late"))
        assert eventually(lambda: fallbacks(server).get(name)).startswith(f"{network.addresses[1]}:91")
        eventually(lambda: f"{name} is reached by Ray calls" in server.log)
        assert "Ray calls" in shoal("status", f"--url={server.http}").stdout
    with traffic_to(server, "late") as traffic:
        eventually(lambda: not fallbacks(server))
        traffic.flows()
    assert all_right(traffic) and server.statistics("late")["inference_count"] == len(traffic.answers) + 1
    server.unload("late")


def test_a_cut_that_drops_packets_silently_fails_no_request(server, network):
    with traffic_to(server) as traffic:
        traffic.flows()
        with network.dropping(1, PORTS):
            assert "stopped answering" in eventually(lambda: fallbacks(server).get(server.instance["id"]))
            traffic.flows()
    assert all_right(traffic)


def test_a_reset_in_the_middle_of_a_frame_fails_no_request(server, network):
    with ThreadPoolExecutor() as threads:
        with network.slowed(1, "8mbit"):
            before, echoed = bytes_received(network), threads.submit(echo, server, 20)
            eventually(lambda: bytes_received(network) > before + 10**5)
            assert "ESTAB" in network.run(1, f"ss -tnK {LINKS}") and not echoed.done()
        assert echoed.result()


def test_a_frame_that_takes_seconds_does_not_make_the_instance_look_dead(server, network):
    with ThreadPoolExecutor() as threads, network.slowed(1, "10mbit"):
        before, echoed, looks = bytes_received(network), threads.submit(echo, server, 5), set()
        eventually(lambda: looks.add((server.get("/v2/models/probe/ready").ok, *fallbacks(server))) or echoed.done())
    assert echoed.result() and looks == {(True,)}
    assert 5 * 10**6 < bytes_received(network) - before < 6 * 10**6


def test_twenty_milliseconds_of_delay_change_nothing_else(server, network):
    with network.delayed(1, 0.02), traffic_to(server) as traffic:
        began = time.monotonic()
        assert server.y("probe", 2) == 2 and time.monotonic() - began > 0.04  # This shows that the delay is there.
        assert echo(server, 2)
        traffic.flows()
    assert all_right(traffic) and not fallbacks(server)
