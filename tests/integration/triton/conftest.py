import pytest

from tests.support.models import write_model
from tests.support.serving import Served

LAUNCH_LINE = """
    --model-control-mode=explicit --strict-model-config=false --backend-config=python,shm-default-byte-size=1024
    --pinned-memory-pool-byte-size 268435456 --log-info=1 --cache-config=local,size=1048576
    --rate-limit=execution_count --http-header-forward-pattern=.* --grpc-header-forward-pattern=^x-|authorization
"""


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with Served(tmp_path_factory.mktemp("models"), *LAUNCH_LINE.split()) as served:
        yield served


@pytest.fixture
def load(server):
    """Writes and loads a model, which lasts for one test."""
    names = []

    def load(name, *arguments, **options):
        write_model(server.repository, name, *arguments, **options)
        names.append(name)
        server.load(name)

    yield load
    for name in names:
        server.unload(name)
