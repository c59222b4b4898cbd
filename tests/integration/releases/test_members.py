"""Releases of the models that an ensemble's steps name."""

import os
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.models import XY, option, scaler, write_model
from tests.support.pipelines import ensemble
from tests.support.serving import shoal as command
from tests.support.waiting import eventually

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


def test_a_load_notices_an_edit_that_keeps_the_files_size_and_time(server):
    for factor in (2, 3):
        os.utime(write_model(server.repository, "timeless", XY, scaler(factor)) / "1/model.py", (1, 1))
        server.load("timeless")
        assert server.y("timeless") == factor
    server.unload("timeless")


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


GATED = """
    import os, time, shoal

    class Embedder(shoal.Model):
        def infer(self, inputs):
            while b"wait" in inputs["x"] and not os.path.exists("{folder}/go"):
                open("{folder}/waiting", "w").close()
                time.sleep(0.01)
            return {{"y": ((inputs["x"] != b"") * {factor}).astype("f4")}}
"""


@pytest.mark.parametrize("model", ["gated", "gated_around"])
def test_a_key_never_joins_the_stored_vectors_of_two_revisions(server, model, tmp_path):
    def load(factor):
        write_model(server.repository, "gated", TEXT, GATED.format(folder=tmp_path, factor=factor))
        server.load("gated_around")

    def values(first, key):
        answer = client.embeddings.create(
            model=model, input=[first] + ["a"] * 99, extra_headers={"Idempotency-Key": key}
        )
        return {entry.embedding[0] for entry in answer.data}

    write_model(server.repository, "gated_around", ensemble("gated x>y", tensors=TEXT))
    load(1)
    with openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="none") as client, ThreadPoolExecutor() as pool:
        assert values("a", "whole") == {1}
        spanning = pool.submit(values, "wait", "spanning")
        eventually((tmp_path / "waiting").exists)
        load(2)
        (tmp_path / "go").touch()
        assert spanning.result() == values("wait", "spanning") == {2}
        for other in (["a"] * 2, ["a"] * 99 + ["b"], ["a"] * 102):
            with pytest.raises(openai.BadRequestError, match="already used for a different request"):
                client.embeddings.create(model=model, input=other, extra_headers={"Idempotency-Key": "whole"})
        assert (values("a", "whole"), values("a", "new")) == ({1}, {2})
    for name in ("gated_around", "gated"):
        server.unload(name)
