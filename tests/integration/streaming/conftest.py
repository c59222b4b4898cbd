import openai
import pytest

import shoal
from tests.support import streaming
from tests.support.models import XY, write_model
from tests.support.pipelines import DECOUPLED, REPEAT
from tests.support.serving import Served
from tests.support.stateful import sequences

LENGTHS = """
    import numpy as np, shoal

    class Lengths(shoal.Model):
        def infer(self, inputs):
            return {"vector": np.float32([[len(text), len(inputs["text"])] for (text,) in inputs["text"]])}
"""
LENGTHS_CONFIG = """
max_batch_size: 4
input { name: "text" data_type: TYPE_STRING dims: 1 }
output { name: "vector" data_type: TYPE_FP32 dims: 2 }
"""


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    models, text = tmp_path_factory.mktemp("models"), streaming.TEXT
    write_model(models, "words", text + streaming.SEED, streaming.WORDS)
    write_model(models, "async_words", text, streaming.ASYNC_WORDS)
    write_model(models, "chat", text.partition("dynamic")[0] + streaming.SEED + sequences(""), streaming.WORDS)
    write_model(models, "stepped", text, streaming.STEPPED)
    write_model(models, "iterative", XY + streaming.ITERATIVE_CONFIG, streaming.ITERATIVE)
    write_model(models, "repeat", XY + DECOUPLED, REPEAT)
    write_model(models, "lengths", LENGTHS_CONFIG, LENGTHS)
    (tokens := models / "tokens").write_text("secret")
    with Served(
        models,
        f"--token-file={tokens}",
        f"--admin-token-file={tokens}",
        "--model-control-mode=explicit",
        "--load-model=*",
    ) as served:
        served._headers = {"Authorization": "Bearer secret"}
        yield served


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="secret", max_retries=0, timeout=60) as opened:
        yield opened


@pytest.fixture
def api(server):
    with shoal.connect(server.grpc, token="secret", retry_for_s=1) as connected:
        yield connected
