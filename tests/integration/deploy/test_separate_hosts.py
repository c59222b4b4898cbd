"""Three hosts with a network between them. The workers cannot see the repository."""

import pytest

from tests.support import hosts
from tests.support.clients import Traffic
from tests.support.cluster import Cluster
from tests.support.models import XY, write_model
from tests.support.waiting import eventually


@pytest.mark.skipif(not hosts.available(), reason="needs root and iproute2")
@pytest.mark.timeout(400)
@pytest.mark.long
def test_every_request_is_answered_once_while_one_host_is_cut_off_and_another_killed(tmp_path):
    repository = write_model(
        tmp_path / "models", "probe", XY + "instance_group { count: 3 } dynamic_batching {}"
    ).parent
    with hosts.Hosts(3) as network, network.entered(0), Cluster() as cluster:
        cluster.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
        cluster.start_head(host=network.addresses[0])
        nodes = [
            cluster.ray_start(f"--address={cluster.address}", prefix=network.prefix(n, repository)) for n in (1, 2)
        ]
        with cluster.serve(
            repository, "--routers=3", "--router-placement=apart", "--http-port=8000", "--grpc-address=0.0.0.0"
        ) as server:
            eventually(lambda: "anyone who can reach 0.0.0.0" in server.log)
            status = server.status()
            hosts_of = {node["id"]: network.addresses.index(node["address"]) for node in status["nodes"]}
            assert sorted(hosts_of[router["node"]] for router in status["routers"]) == [0, 1, 2]

            def placement():
                return sorted(hosts_of[instance["node"]] for instance in server.instances("probe"))

            assert placement() == [0, 1, 2]
            with Traffic(lambda number: server.y("probe", number, sleep=0.01), clients=6) as traffic:
                network.cut_off(1)
                eventually(lambda: len(now := placement()) == 3 and 1 not in now, 120)
                nodes[1].kill()
                network.reconnect(1)
                eventually(lambda: len(now := placement()) == 3 and 2 not in now, 120)
                traffic.flows()
            assert not traffic.errors
            assert all(number == answer for number, answer in traffic.answers)
            assert server.statistics("probe")["inference_count"] == len(traffic.answers)
            server.process.kill()  # A graceful stop would wait for Ray to give up on the lost hosts.
