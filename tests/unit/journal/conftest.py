import contextlib

import pytest
import redis

from shoal_cluster.runtime.journal.sqlite import SqliteEngine
from shoal_cluster.runtime.journal.valkey import ValkeyEngine
from tests.support.valkey import Valkey
from tests.unit.journal.disk import mounted
from tests.unit.journal.driver import Driver


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("valkey"), "--appendonly", "yes", "--appendfsync", "no") as server:
        yield server


@pytest.fixture
def client(shared_server):
    """A plain client of the shared server, which is emptied first."""
    with redis.Redis.from_url(shared_server.url, protocol=2) as client:
        client.flushall()
        yield client


@pytest.fixture
def drive():
    """Returns a function that opens a driver on a path or a URL."""
    with contextlib.ExitStack() as stack:

        def open_driver(place, **options):
            if "://" in str(place):
                driver = Driver(lambda wall: ValkeyEngine(place, wall=wall, **options))
            else:
                driver = Driver(lambda wall: SqliteEngine(str(place), wall=wall, **{"durable": False} | options))
            stack.callback(driver.engine.close)
            return driver

        yield open_driver


@pytest.fixture
def sqlite(drive, tmp_path):
    return drive(tmp_path / "journal")


@pytest.fixture
def valkey(drive, shared_server, client):
    return drive(shared_server.url)


@pytest.fixture(params=["sqlite", "valkey"])
def place(request, tmp_path):
    """The path or the URL of an empty journal."""
    if request.param == "sqlite":
        return tmp_path / "journal"
    request.getfixturevalue("client")
    return request.getfixturevalue("shared_server").url


@pytest.fixture
def small_disk(tmp_path):
    with mounted(tmp_path / "disk", 32) as folder:
        yield folder


@pytest.fixture(params=["sqlite", "valkey"])
def journal(request):
    return request.getfixturevalue(request.param)
