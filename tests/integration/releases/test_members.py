"""Releases of the models that an ensemble's steps name."""

import pytest

from tests.support.models import XY, option, scaler, write_model
from tests.support.pipelines import ensemble
from tests.support.serving import shoal as command

TEXT = """max_batch_size: 2
    input { name: "x" data_type: TYPE_STRING dims: 1 } output { name: "y" data_type: TYPE_FP32 dims: 1 }"""
EMBEDS = """
    import shoal

    class Embedder(shoal.Model):
        def infer(self, inputs):
            return {{"y": ((inputs["x"] != b"") * {}).astype("f4") + (1 / 0 if b"{}" in inputs["x"] else 0)}}
"""


def test_loading_an_ensemble_serves_the_code_that_its_members_have_now(server):
    def load():
        return command("load", "outermost", f"--url={server.http}")

    write_model(server.repository, "outermost", ensemble("middle x>y"))
    write_model(server.repository, "middle", ensemble("innermost x>y"))
    for factor in (2, 30):
        write_model(server.repository, "innermost", XY, scaler(factor))
        assert load().returncode == 0 and server.y("outermost") == factor
    write_model(server.repository, "innermost", XY, "raise ValueError('it is broken')")
    assert "it is broken" in load().stderr and server.y("outermost") == 30
    for model in ("outermost", "middle", "innermost"):
        server.unload(model)


@pytest.mark.parametrize("model", ["embedder", "around"])
def test_the_vectors_of_one_answer_come_from_one_revision(server, model):
    def values(last="a"):
        answer = server.post("/v1/embeddings", {"model": model, "input": ["a"] * 40 + [last]}).json()
        return {entry["embedding"][0] for entry in answer["data"]}

    write_model(server.repository, "around", ensemble("embedder x>y", tensors=TEXT))
    for factor, bad in ((1, "never"), (2, "bad")):
        write_model(server.repository, "embedder", TEXT + option("shoal.rollout_secs", 600), EMBEDS.format(factor, bad))
        server.load("around")
    while (seen := values()) != {2}:
        assert seen == {1}
    assert all(values("bad") == {1} for _ in range(80))
    for name in ("around", "embedder"):
        server.unload(name)
