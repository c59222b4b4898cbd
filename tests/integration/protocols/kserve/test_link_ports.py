import psutil

from tests.integration.protocols.kserve.conftest import LINK_PORTS


def test_an_instance_opens_one_loopback_port_unless_ray_carries_the_batches(server):
    sockets = psutil.Process(server.instances("echo")[0]["pid"]).net_connections()
    hosts = [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN and s.laddr.port in LINK_PORTS]
    assert hosts == ([] if "--node-link=ray" in server.process.args else ["127.0.0.1"])
