import os
import signal
import time
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import shoal
from tests.support.clients import Traffic
from tests.support.models import XY, option, scaler, write_model
from tests.support.serving import shoal as command
from tests.support.specs import revisions_of
from tests.support.stateful import DIGITS, sequences
from tests.support.waiting import eventually

ALL = "version_policy { all {} }"
SLEEPY = option("shoal.min_instances", 0) + option("shoal.scale_down_delay_secs", 1)
READS_A_FILE = """
    import shoal

    class Reader(shoal.Model):
        def load(self, context):
            self.factor = (context.directory / "weights").read_bytes()[-1]

        def infer(self, inputs):
            return {"y": self.factor * inputs["x"]}
"""


def row(server, model, version):
    return next(r for r in server.status()["models"] if (r["name"], r["version"]) == (model, str(version)))


def test_requests_are_split_by_weight_and_a_repeat_stays_on_its_version(server):
    for version in (1, 2):
        write_model(
            server.repository, "split", XY + ALL + option("shoal.traffic", "{1: 1, 2: 1}"), scaler(version), version
        )
    server.load("split")
    assert min(Counter(server.y("split") for _ in range(200))[y] for y in (1, 2)) > 60
    by_tf = [server.post("/v1/models/split:predict", {"instances": [[1]]}).json()["predictions"] for _ in range(40)]
    assert {y for ((y,),) in by_tf} == {1, 2}
    first = [server.y("split", request_id=f"k{n}") for n in range(30)]
    assert "100%" in command("traffic", "split", "1=5", f"--url={server.http}").stdout
    assert {server.y("split") for _ in range(30)} == {1} and server.y("split/versions/2") == 2
    assert [server.y("split", request_id=f"k{n}") for n in range(30)] == first and set(first) == {1, 2}
    assert server.post("/shoal/models/split/traffic", {"1": -1}).status_code == 400
    server.unload("split")


def test_sequences_and_sessions_stay_on_their_version(server):
    for version in (1, 2):
        write_model(server.repository, "talk", XY + ALL + sequences(""), DIGITS, version)
    server.load("talk")
    with shoal.connect(server.grpc) as api:
        api.set_traffic("talk", {1: 1})
        assert server.ask("talk", 1, sequence_id=1, sequence_start=True).json()["model_version"] == "1"
        call = api.create_session("talk").make_callable(["x"], ["y"])
        call(np.float32([[3]]))
        api.set_traffic("talk", {2: 1})
        assert server.y("talk", 2, sequence_id=1, sequence_end=True) == 12 and np.ravel(call(np.float32([[4]]))) == 34
        assert server.ask("talk", 1, sequence_id=2, sequence_start=True).json()["model_version"] == "2"


@pytest.mark.parametrize("keyed", [False, True])
def test_no_client_sees_a_release_that_always_raises(server, keyed):
    """The keyed case overwrites the version in place."""
    name, config = f"guarded{keyed}", XY + option("shoal.rollout_secs", 600)
    write_model(server.repository, name, config, scaler(1))
    server.load(name)
    write_model(server.repository, name, config, scaler("1 / 0"), 2 - keyed)
    with Traffic(lambda n: server.y(name, **{"request_id": n + 1} if keyed else {})) as traffic:
        server.load(name)
        reason = eventually(lambda: row(server, name, 1)["rolled_back"])
        traffic.flows()
    assert {y for _, y in traffic.answers} == {1} and "it failed" in reason
    assert eventually(lambda: f"rolled back model {name!r}" in server.log)
    server.unload(name)


def test_a_request_that_only_the_failing_candidate_accepts_gets_its_error(server):
    config = XY + option("shoal.rollout_secs", 0.1)
    write_model(server.repository, "wider", config.replace("size: 8", "size: 1"), scaler(1))
    server.load("wider")
    write_model(server.repository, "wider", config, scaler("1 / 0"), 2)
    server.load("wider")
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 1], "data": [1, 2]}]}
    assert eventually(lambda: server.post("/v2/models/wider/infer", body).status_code == 500)
    server.unload("wider")


def test_a_slow_release_is_withdrawn_across_a_restart_of_the_controller(server):
    config = XY + option("shoal.rollout_secs", 600) + option("shoal.rollout_max_latency_ms", 50)
    write_model(server.repository, "slow", config, scaler(1))
    server.load("slow")
    write_model(server.repository, "slow", config, scaler("(__import__('time').sleep(0.1) or 2)"), 2)
    server.load("slow")
    os.kill(server.status()["controller"]["pid"], signal.SIGKILL)
    with Traffic(lambda _: server.y("slow")) as traffic:
        assert "took longer" in eventually(lambda: row(server, "slow", 1)["rolled_back"], 120)
    assert not traffic.errors
    server.unload("slow")


def test_a_rollback_returns_to_a_large_file_that_was_overwritten(server):
    def release(factor):
        write_model(server.repository, "big", XY, READS_A_FILE, files={"1/weights": bytes(2**26) + bytes([factor])})
        server.load("big")

    release(3)
    assert "no earlier revision" in command("rollback", "big", f"--url={server.http}").stderr
    eventually(lambda: list(Path(server._folder.name).glob("cache/*/whole/big/1/weights")))
    release(4)
    eventually(lambda: len(server.instances("big", None)) == 1)
    with shoal.connect(server.grpc) as api:
        api.rollback("big")
    assert server.y("big") == 3
    server.unload("big")


def test_an_idle_model_gives_up_its_process_stays_ready_and_starts_once(server):
    write_model(server.repository, "sleepy", XY + SLEEPY, scaler(2))
    server.load("sleepy")
    metadata = server.get("/v2/models/sleepy").json()
    for _ in range(2):
        eventually(lambda: not server.instances("sleepy", None))
        assert server.is_ready() and server.get("/v2/models/sleepy/ready").ok and row(server, "sleepy", 1)["asleep"]
        assert server.get("/v2/models/sleepy").json() == metadata
        starts = server.log.count("placing instance sleepy")
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda x: server.y("sleepy", x), range(8))) == list(range(0, 16, 2))
        assert eventually(lambda starts=starts: server.log.count("placing instance sleepy") - starts) == 1
    server.unload("sleepy")


def test_a_stateful_model_sleeps_only_without_sequences(server):
    write_model(server.repository, "dozy", XY + SLEEPY + sequences(""), DIGITS)
    server.load("dozy")
    eventually(lambda: not server.instances("dozy", None))
    assert server.y("dozy", 1, sequence_id=1, sequence_start=True) == 1
    until = time.monotonic() + 4
    eventually(lambda: time.monotonic() > until or not server.instances("dozy"))
    assert server.instances("dozy") and server.y("dozy", 2, sequence_id=1, sequence_end=True) == 12
    eventually(lambda: not server.instances("dozy", None))


def wheel(folder, version):
    with zipfile.ZipFile(folder / f"factor-{version}-py3-none-any.whl", "w") as archive:
        about = f"factor-{version}.dist-info"
        archive.writestr("factor.py", f"VALUE = {version}")
        metadata = f"Metadata-Version: 2.1\nName: factor\nVersion: {version}\n"
        archive.writestr(f"{about}/METADATA", metadata)
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{about}/RECORD", "")


def test_two_models_get_conflicting_versions_of_a_package(server, tmp_path):
    def write(name, version, encoding="utf-8"):
        text = f"--no-index\r\n--find-links {tmp_path}\r\nfactor=={version}  # pinned\r\n"
        files = {"1/requirements.txt": text.encode(encoding)}
        return write_model(server.repository, name, XY, scaler("__import__('factor').VALUE"), files=files)

    for version, encoding in ((3, "utf-8-sig"), (4, "utf-16")):
        wheel(tmp_path, version)
        write(f"needs{version}", version, encoding)
        server.load(f"needs{version}")
    assert [server.y("needs3"), server.y("needs4")] == [3, 4]
    assert eventually(lambda: "uv:" in server.log)
    (ignored,) = revisions_of(write("needs5", 5))[0].warnings
    assert "--install-requirements" in ignored
    assert "No solution found" in server.post("/v2/repository/models/needs5/load").text
    server.unload("needs5")
