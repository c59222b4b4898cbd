import pytest

from tests.support.serving import Served


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    flags = ["--model-control-mode=explicit", "--install-requirements"]
    with Served(tmp_path_factory.mktemp("models"), *flags) as served:
        yield served
