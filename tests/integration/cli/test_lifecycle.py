"""`shoal serve` with its embedded Ray, from start to every kind of end."""

import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

from tests.support.clients import Gate, submit
from tests.support.models import XY, write_model
from tests.support.serving import Served, alive, shoal
from tests.support.waiting import eventually


def remains(server):
    """A function that lists what is left of the server."""
    processes = psutil.Process(server.process.pid).children(recursive=True)
    folder = Path(server.report("probe", "__import__('ray').get_runtime_context().get_temp_dir()"))
    assert list(folder.glob("**/*.sock"))
    return lambda: [*alive(processes), *filter(Path.exists, [folder])]


@pytest.fixture
def repository(tmp_path):
    return write_model(tmp_path / "models", "probe", XY).parent


@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.long), signal.SIGTERM])
def test_a_signal_lets_accepted_requests_finish_and_leaves_nothing(repository, tmp_path, number):
    source = (repository / "probe/1/model.py").read_text()
    write_model(
        repository, "probe", XY, f"{source}\n    def finalize(self): Path({str(tmp_path)!r}, 'finalized').touch()"
    )
    with Served(repository) as server, server.grpc_client() as client:
        left, gate = remains(server), Gate(tmp_path)
        futures = [submit(client, "probe", parameters=gate.parameters) for _ in range(3)]
        eventually(lambda: server.queued("probe") == 2)
        os.killpg(server.process.pid, number)  # As a terminal does.
        eventually(lambda: socket.socket().connect_ex(("127.0.0.1", int(server.http.split(":")[1]))))
        gate.open()
        assert sorted(future.result(30)["turn"] for future in futures) == [1, 2, 3]
        assert server.process.wait(60) == 0
        assert left() == []
        assert (tmp_path / "finalized").exists()
        assert "Traceback" not in server.log


def test_it_stays_on_loopback_shows_models_the_real_home_and_kill_9_leaves_nothing(repository, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    with Served(repository, env=os.environ | {"HOME": str(home)}) as server:
        assert server.report("probe", "str(Path.home())") == str(home)
        assert list(home.iterdir()) == []
        family = psutil.Process(server.process.pid).children(recursive=True)
        hosts = {
            address.ip for p in alive(family) for c in p.net_connections() for address in (c.laddr, c.raddr) if address
        }
        assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1"}
        programs = {Path(part).name: p for p in alive(family) for part in p.cmdline()[:3]}
        assert not {"dashboard.py", "monitor.py"} & programs.keys()
        head = programs["gcs_server"]
        assert Path(head.environ()["HOME"], "ray_bootstrap_config.yaml").exists()
        assert head.environ()["RAY_USAGE_STATS_REPORT_URL"] == "disabled"

        left = remains(server)
        server.process.kill()
        eventually(lambda: not left())


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_taken_port_is_named(repository, protocol):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as stranger:
        port = stranger.getsockname()[1]
        run = shoal(
            "serve",
            "--model-repository",
            repository,
            "--http-port=0",
            "--grpc-port=0",
            "--metrics-port=0",
            f"--{protocol}-port={port}",
        )
    assert run.returncode == 1
    assert f"127.0.0.1:{port}: Address already in use" in run.stderr and f"--{protocol}-port" in run.stderr


def test_a_model_that_cannot_load_stops_the_start_with_its_cause(repository, tmp_path):
    write_model(repository, "broken", XY, "import not_installed")
    run = shoal(
        "serve",
        "--model-repository",
        repository,
        "--http-port=0",
        "--grpc-port=0",
        "--metrics-port=0",
        "--cache-dir",
        tmp_path / "c",
    )
    assert run.returncode == 1
    assert "shoal: model 'broken' failed to load: ModuleNotFoundError: No module named 'not_installed'" in run.stderr


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([], "--model-repository"),
        (["--model-repository=/no/such/folder"], "cannot read the model repository /no/such/folder"),
        (["--model-repository=.", "--http-port=eighty"], "http_port"),
        (["--model-repository=.", "--host-policy=a,colour=red"], "colour"),
    ],
)
def test_bad_flags_are_explained(flags, complaint):
    run = shoal("serve", *flags)
    assert run.returncode == 1 and complaint in run.stderr and "Traceback" not in run.stderr
