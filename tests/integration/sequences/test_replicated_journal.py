"""A server whose journal is a replicated Redis, or is in several places."""

import os
import signal

from benchmarks.replicas import KINDS, campaign
from tests.support.clients import facts
from tests.support.models import write_model
from tests.support.sentinels import Replicated, command
from tests.support.serving import Served, shoal
from tests.support.stateful import DIGITS, IO, sequences, step, total
from tests.support.valkey import Valkey

ANY_PORTS = ("--http-port=0", "--grpc-port=0", "--metrics-port=0")


def test_sequences_go_on_through_every_kind_of_failover(tmp_path):
    steps, waits = campaign(tmp_path, 3)
    assert steps > 1000 and list(waits) == list(KINDS[:3])


def test_models_are_divided_among_places_and_one_goes_on_without_its_replica(tmp_path):
    for name in "ad":
        write_model(tmp_path / "models", name, IO + sequences(""), DIGITS)
    with Replicated(tmp_path, replicas=1) as group, Valkey(tmp_path) as other:
        places = [f"--journal=redis://:secret@127.0.0.1:{group.servers[0].port}", f"--journal={other.url}"]
        with Served(tmp_path / "models", *places) as server:
            client = server.grpc_client()
            owners = [facts(step(client, name, 1, 1, start=True))["pid"] for name in "ad"]
            assert all(
                command(place, "KEYS", "*:open", password=key)
                for place, key in ((group.servers[0], "secret"), (other, None))
            )
            group.servers[1].kill()
            for owner in owners:
                os.kill(owner, signal.SIGKILL)
            assert [total(client, name, 1, 2) for name in "ad"] == [12, 12]
            assert "will fail" not in server.log
        changed = shoal("serve", f"--model-repository={tmp_path}/models", places[0], *ANY_PORTS)
        assert changed.returncode == 1 and "was divided among 2 places" in changed.stderr
