import pytest

from tests.support.examples import example
from tests.support.models import ROOT
from tests.support.serving import Served


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Serves the models of `make serve`, and MiniLM as the README fetches it."""
    example("fetch_minilm.py", repository := tmp_path_factory.mktemp("models"))
    with Served(ROOT / "configs/models", f"--model-repository={repository}") as served:
        yield served
