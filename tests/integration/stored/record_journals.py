"""Has a release's own server write a journal with each engine, and kills it.

    python -m tests.integration.stored.record_journals CHECKOUT FOLDER

CHECKOUT has the release's code. FOLDER has the model repository `models`, and gets the journals and the calls.
"""

import base64
import contextlib
import dataclasses
import json
import os
import shutil
import signal
import sqlite3
import sys
import tempfile
from pathlib import Path

import psutil
import redis

import shoal
from tests.integration.stored.calls import FLAGS, Call
from tests.support.serving import Served, alive
from tests.support.valkey import Valkey
from tests.support.waiting import eventually


def steps(model, sequence_id, *digits):
    """A START with a key, a step without one, and further steps with keys of both types."""
    keys = [1, 0, "third", 4, 5]
    return [Call(model, x, sequence_id, start=n == 0, key=keys[n]) for n, x in enumerate(digits)]


def to_sequence(sequence_id, x, key, **parameters):
    """A request without a correlation ID, which `caller` passes on to a sequence."""
    return Call("caller", x, key=key, parameters={"sequence": sequence_id, **parameters})


ANSWERED = [
    *steps("implicit", 1, 1, 2, 3),
    *steps("implicit", "text", 1, 2, 3),
    *steps("snapshots", 1, 1, 2, 3),
    *steps("scripted", 1, 1, 2, 3),
    *steps("buffered", 1, 1, 2, 3),
    *steps("forgetful", 1, 1, 2, 3),
    *steps("replayed", 1, 1, 2, 3),
    *steps("replayed", "text", 1, 2, 3),
    *steps("replayed", 2, 1, 2, 7, 3),
    *steps("replayed", 3, 1, 2, 8, 3),
    *steps("sampler", 1, 0, 0, 0),
    Call("jitter", 1, key=1),
    Call("jitter", 1, key="with parameters", parameters={"text": "a", "number": 1, "flag": True}),
    Call("jitter", -1, key="error"),
    *steps("ensemble", 11, 1, 1, 1),
    *steps("caller", 12, 1, 1, 2),
    *steps("relay", 13, 1, 1, 3),
    to_sequence(14, 1, "first", flags=1),
    to_sequence(14, 4, "second"),
    *steps("implicit", 15, 1, 5),
    *steps("implicit", 16, 1, 6),
]
# Each group is sent together. Its inner steps are applied, and then it stalls at the number that names it.
UNANSWERED = {
    1119: [Call("ensemble", 9, 11, key="unanswered")],
    1129: [Call("caller", 9, 12, key="unanswered")],
    1139: [Call("relay", 9, 13, key="unanswered")],
    149: [to_sequence(14, 9, "unanswered")],
    169: [to_sequence(15, 9, "shared 1", plain=True), to_sequence(16, 9, "shared 2", plain=True)],
}


def session_calls(server):
    calls = []
    with shoal.connect(server.grpc) as connection:
        for model in ("snapshots", "replayed"):
            session = connection.create_session(model)
            handles = (session.handle, session.make_callable(["x"], ["y"]).handle)
            calls += [Call(model, x, key=key, handles=handles) for x, key in ((1, 1), (2, 0), (3, 3))]
    return calls


def crash(server):
    root = psutil.Process(server.process.pid)
    processes = [root, *root.children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # None of them may see the others die.
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    eventually(lambda: not alive(processes))


def record(checkout, models, journal):
    """Returns each call with its answer, which is None if the server was killed first."""
    code = os.pathsep.join(str(checkout / folder) for folder in ("cluster", "deployments", "protos"))
    with tempfile.TemporaryDirectory() as stalled:
        environment = os.environ | {"PYTHONPATH": code, "STALLED": stalled, "PYTHONDONTWRITEBYTECODE": "1"}
        with Served(models, f"--journal={journal}", *FLAGS, env=environment) as server:
            history = [(call, call.send(server)) for call in (*ANSWERED, *session_calls(server))]
            clients = []
            for number, calls in UNANSWERED.items():
                for call in calls:
                    clients.append(server.grpc_client())
                    call.open_stream(clients[-1])
                    history.append((call, None))
                eventually(Path(stalled, str(number)).exists)
            crash(server)
    return [{"call": dataclasses.asdict(call), "answer": answer} for call, answer in history]


def write_lines(path, items):
    path.write_text("".join(json.dumps(item) + "\n" for item in items))


def main(checkout, folder):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "journal")
        write_lines(folder / "sqlite.calls.jsonl", record(checkout, folder / "models", path))
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        shutil.copy(path, folder / "journal.sqlite")

        with Valkey(scratch, "--appendonly", "yes", "--appendfsync", "always") as valkey:
            write_lines(folder / "redis.calls.jsonl", record(checkout, folder / "models", valkey.url))
            with redis.Redis.from_url(valkey.url) as client:
                dumps = [(key, client.dump(key)) for key in sorted(client.keys())]
        write_lines(folder / "journal.redis.jsonl", [[base64.b64encode(b).decode() for b in pair] for pair in dumps])


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
