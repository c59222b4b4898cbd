"""A second server on the cluster follows a bucket of a real S3 server."""

import subprocess
import textwrap

import pytest
import s3fs

from tests.support.clients import Traffic
from tests.support.cluster import BIN
from tests.support.models import XY, scaler
from tests.support.pipelines import ensemble
from tests.support.serving import shoal
from tests.support.waiting import eventually


@pytest.fixture
def bucket(cluster):
    url = cluster.environment["AWS_ENDPOINT_URL"]
    s3 = subprocess.Popen([BIN / "moto_server", "-H127.0.0.1", f"-p{url.rpartition(':')[2]}"], stderr=subprocess.PIPE)
    try:
        next(line for line in s3.stderr if b"Running on" in line)
        s3.stderr.close()
        filesystem = s3fs.S3FileSystem(key="test", secret="test", endpoint_url=url)
        filesystem.mkdir("store")
        yield filesystem
    finally:
        s3.kill()
        s3.wait()


@pytest.mark.long
def test_models_come_and_go_with_the_bucket(cluster, bucket):
    def put(path, text):
        bucket.pipe(f"store/models/{path}", textwrap.dedent(text).encode())

    put("m/config.pbtxt", XY + "instance_group { count: 2 }")
    put("m/1/model.py", scaler(1))
    flags = ["--name=polling", "--model-control-mode=poll", "--repository-poll-secs=0.5"]
    with cluster.serve("s3://store/models", *flags) as server:
        with Traffic(lambda _: server.y("m"), clients=2) as traffic:
            put("m/2/model.py", "raise SyntaxError('half copied')")
            eventually(lambda: "half copied" in server.status()["models"][0]["reason"])
            put("m/2/weights", "0" * 65 * 2**20)
            put("m/2/model.py", scaler(2))
            eventually(lambda: server.y("m") == 2)
        assert not traffic.errors
        assert "of 65.0 MiB" in server.log
        assert "not allowed" in shoal("load", "m", "--url", server.http).stderr

        put("outer/config.pbtxt", ensemble("other x>y"))
        eventually(lambda: "ensemble 'outer' cannot load" in server.log)
        put("other/config.pbtxt", XY)
        put("other/1/model.py", scaler(7))
        eventually(lambda: server.ask("outer").ok)
        bucket.rm("store/models/m", recursive=True)
        eventually(lambda: server.ask("m").status_code == 404)
        bucket.rm("store/models", recursive=True)
        eventually(lambda: server.ask("other").status_code == 404)

        assert shoal("stop", "--url", server.http).returncode == 0
        assert server.process.wait(60) == 0
    listing = "print(json.dumps([a for a in ray.util.list_named_actors(True) if a['namespace'] == 'shoal-polling']))"
    eventually(lambda: cluster.drive(listing) == [])
