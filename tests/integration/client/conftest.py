import os
from unittest import mock

import pytest

import shoal
from tests.support.models import XY, scaler, write_model
from tests.support.pipelines import DECOUPLED, REPEAT
from tests.support.stateful import IMPLICIT, IO, STATE, sequences


@pytest.fixture(scope="package")
def started(tmp_path_factory):
    """Yields a server that this process has started, in a private Ray."""
    repository = tmp_path_factory.mktemp("models")
    write_model(repository, "double", XY + "dynamic_batching {}", scaler(2))
    write_model(repository, "probe", XY + "dynamic_batching {}")
    write_model(repository, "repeat", XY + DECOUPLED, REPEAT)
    write_model(repository, "sum", IO + sequences(STATE % ""), IMPLICIT)
    write_model(
        repository, "twins", XY + 'instance_group [{ host_policy: "a" }, { host_policy: "b" }] dynamic_batching {}'
    )
    settings = {"http_port": 0, "grpc_port": 0, "metrics_port": 0, "cache_dir": str(tmp_path_factory.mktemp("cache"))}
    with mock.patch.dict(os.environ), shoal.serve(repository, **settings) as server:
        yield server


@pytest.fixture(params=["driver", "grpc"])
def server(started, request):
    with shoal.connect(started.status()["routers"][0]["grpc"] if request.param == "grpc" else None) as server:
        yield server
