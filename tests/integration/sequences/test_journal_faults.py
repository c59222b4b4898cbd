"""Journals that freeze, fill up, lose writes, or hold what a removed model left."""

import contextlib
import os
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.clients import error_of, facts, infer
from tests.support.models import XY, write_model
from tests.support.processes import journal_pid, send_signal
from tests.support.serving import SHOAL, Served
from tests.support.stateful import DIGITS, IO, sequences, step, total
from tests.support.valkey import Valkey
from tests.support.waiting import eventually
from tests.unit.journal.disk import fill, on_small_disk

PADDED = IO + 'input { name: "pad" data_type: TYPE_UINT8 dims: -1 optional: true }' + sequences("")
PADDED_DIGITS = DIGITS.replace("request.inputs()[0]", 'pb.get_input_tensor_by_name(request, "x")')


def padded_step(client, sequence_id, size, **options):
    """Adds the digit 0 to a sequence, and this many bytes to its log."""
    arrays = {"x": np.float32([[0]]), "pad": np.zeros((1, size), np.uint8)}
    return infer(client, "digits", arrays, sequence_id=sequence_id, **options)


def kill_owner(result):
    os.kill(facts(result)["pid"], signal.SIGKILL)


def index_state(server, model):
    return next(row.state for row in server.grpc_client().get_model_repository_index().models if row.name == model)


def test_a_frozen_journal_is_replaced_while_a_step_waits_and_a_killed_one_makes_nothing_unready(tmp_path):
    write_model(tmp_path, "digits", IO + sequences(""), DIGITS)
    with Served(tmp_path) as server, ThreadPoolExecutor() as pool:
        client = server.grpc_client()
        assert total(client, "digits", 1, 1, start=True) == 1
        send_signal(frozen := journal_pid(server), signal.SIGSTOP)
        began = time.monotonic()
        assert total(client, "digits", 1, 2) == 12 and time.monotonic() - began < 25
        second = journal_pid(server)
        assert second != frozen and "as it was frozen" in server.log

        os.kill(second, signal.SIGKILL)
        waiting, states = pool.submit(total, client, "digits", 1, 3), set()
        eventually(lambda: states.add(index_state(server, "digits")) or waiting.done())
        assert (waiting.result(), states) == (123, {"READY"})


def test_a_full_disk_costs_the_largest_log_alone_and_sequences_still_end(tmp_path):
    write_model(tmp_path / "models", "digits", PADDED, PADDED_DIGITS)
    command = on_small_disk(disk := tmp_path / "disk", 32, SHOAL)
    with Served(tmp_path / "models", f"--journal={disk}/journal", command=command) as server:
        client = server.grpc_client()
        assert [total(client, "digits", number, 1, start=True) for number in (1, 2, 3)] == [1, 1, 1]
        for _ in range(30):
            padded_step(client, 1, 3 * 2**19)
        fill(f"/proc/{server.process.pid}/root{disk}/other")
        assert total(client, "digits", 3, 2, end=True) == 12
        kill_owner(step(client, "digits", 2, 2))
        assert total(client, "digits", 2, 3) == 123
        assert "sequence lost" in error_of(step, client, "digits", 1, 2)[1]
        assert total(client, "digits", 4, 4, start=True) == 4 and not server.status()["journal"]["error"]


def test_redis_bounds_the_logs_and_its_restart_with_everysec_ends_the_sequences(tmp_path):
    write_model(tmp_path / "models", "digits", PADDED, PADDED_DIGITS)
    write_model(tmp_path / "models", "probe", XY)
    with (
        Valkey(tmp_path, "--appendonly", "yes", "--appendfsync", "everysec") as valkey,
        Served(tmp_path / "models", f"--journal={valkey.url}", "--journal-bytes=1000000") as server,
    ):
        client = server.grpc_client()
        assert [total(client, "digits", number, 1, start=True) for number in (1, 2)] == [1, 1]
        padded_step(client, 1, 950_000)
        eventually(lambda: "the journal is nearly full" in server.log)
        assert "nearly full" in error_of(step, client, "digits", 3, 1, start=True)[1]
        padded_step(client, 2, 60_000)
        eventually(lambda: "the journal has room again" in server.log)
        assert total(client, "digits", 3, 1, start=True) == 1
        kill_owner(step(client, "digits", 2, 2))
        assert total(client, "digits", 2, 3) == 1023
        assert "sequence lost" in error_of(step, client, "digits", 1, 2)[1]

        valkey.kill()
        eventually(lambda: index_state(server, "digits") == "UNAVAILABLE")
        assert "cannot be reached" in server.status()["journal"]["error"] and index_state(server, "probe") == "READY"
        eventually(lambda: not client.is_model_ready("digits"))
        assert client.is_model_ready("probe")
        valkey.start()
        eventually(lambda: index_state(server, "digits") == "READY")
        assert "sequence lost" in error_of(step, client, "digits", 2, 4)[1]


@pytest.mark.long
def test_only_a_model_that_is_in_no_repository_loses_its_records(tmp_path):
    def stored():
        with contextlib.closing(sqlite3.connect(tmp_path / "journal")) as database:
            return {name.removeprefix("shoal/") for (name,) in database.execute("SELECT name FROM models")}

    repository, names = tmp_path / "models", {"removed", "broken", "idle"}
    for name in names:
        write_model(repository, name, IO + sequences(""), DIGITS)
    flags = (f"--journal={tmp_path}/journal", "--model-control-mode=explicit", "--journal-forget-secs=2")
    with Served(repository, *flags, "--load-model=*") as server:
        assert [total(server.grpc_client(), name, 1, 1, start=True) for name in names] == [1, 1, 1]
    (repository / "removed").rename(tmp_path / "removed")
    write_model(repository, "broken", None, "raise ImportError")
    with Served(repository, *flags, "--load-model=broken", "--exit-on-error=false") as server:
        eventually(lambda: "removed" not in stored())
        write_model(repository, "broken", None, DIGITS)
        for name in ("broken", "idle"):
            server.load(name)
            assert total(server.grpc_client(), name, 1, 2) == 12
