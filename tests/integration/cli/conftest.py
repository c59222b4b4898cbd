import pytest

from tests.support.examples import example
from tests.support.models import ROOT
from tests.support.serving import Served


@pytest.fixture(scope="package")
def minilm_repository(tmp_path_factory):
    example("fetch_minilm.py", repository := tmp_path_factory.mktemp("models"))
    return repository


@pytest.fixture(scope="package")
def server(minilm_repository):
    """Serves the models of `make serve`, and MiniLM as the README fetches it."""
    with Served(ROOT / "configs/models", f"--model-repository={minilm_repository}") as served:
        yield served
