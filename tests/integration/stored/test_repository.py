"""Today's code opens the model repository and the model cache of commit 74504a0."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from shoal_cluster.repository.cache import ModelCache
from tests.integration.stored.record_cache import as_on_the_head
from tests.support.clients import infer
from tests.support.serving import Served
from tests.support.specs import revisions_of

STORED = Path(__file__).with_name("74504a0")


def test_its_models_and_configs_are_served_beside_its_cache(tmp_path):
    stored = shutil.copytree(STORED, tmp_path / "stored")
    with Served(stored / "models", f"--cache-dir={stored}/cache") as server, server.grpc_client() as client:
        assert server.y("doubler", 21) == 42
        pair = {"a": np.int32([[5, 7]]), "b": np.int32([[1, 2]])}
        assert infer(client, "add_sub", pair).as_numpy("difference").tolist() == [[4, 5]]
        delta = {"delta": np.int64([[3]])}
        replies = [infer(client, "counter", delta, sequence_id=1, sequence_start=start) for start in (True, False)]
        assert [reply.as_numpy("total").item() for reply in replies] == [3, 6]


@pytest.mark.parametrize("model", ["add_sub", "counter", "doubler"])
def test_a_node_finds_its_copies_and_fetches_nothing(tmp_path, model):
    cache = ModelCache(shutil.copytree(STORED / "cache", tmp_path / "cache"), 2**20)
    (revision,) = revisions_of(STORED / "models" / model)
    copy = cache.open(as_on_the_head(revision), lambda file: pytest.fail(f"{file} was fetched"), lambda *_: None)
    assert (copy.folder / "1/model.py").read_text() == (STORED / "models" / model / "1/model.py").read_text()
    copy.release()
