import pytest

from tests.support import hostile
from tests.support.serving import Served

MIB = 2**20
LIMITS = [f"--max-reply-bytes={64 * MIB}", f"--max-queue-bytes={64 * MIB}", "--receive-timeout-secs=8"]


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    hostile.write_fragile(repository)
    hostile.write_roomy_models(repository)
    loading = ["--model-control-mode=explicit", "--load-model=*", "--load-timeout-secs=20"]
    with Served(repository, *loading, *LIMITS) as served:
        yield served
