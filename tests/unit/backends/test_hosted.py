"""What keeps an engine from starting, and how it would be started."""

import pytest

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.hosted.child import visible_gpus
from shoal_cluster.backends.llama_cpp.backend import LlamaCppBackend
from shoal_cluster.core.errors import ConfigError
from shoal_protos.model_config_pb2 import ModelConfig
from tests.support.specs import revisions_of, runner_of


def model_with(folder, **files):
    (folder / "1").mkdir()
    for name, data in files.items():
        (folder / "1" / f"{name}.gguf").write_bytes(data)
    return folder


@pytest.fixture
def failing_engine(tmp_path_factory, monkeypatch):
    program = tmp_path_factory.mktemp("bin") / "llama-server"
    program.write_text('#!/bin/sh\necho "cannot use $@"\nexit 1\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:/usr/bin:/bin")


def test_a_missing_program_is_named_with_the_way_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=r"llama-server.*conda-forge"):
        runner_of(model_with(tmp_path, any_name=b"GGUF"))
    assert revisions_of(tmp_path)[0].parsed_config().backend == "llama_cpp"


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"a": b"GGUF", "b": b"GGUF"}, "several models, a.gguf, b.gguf; name one as default_model_filename"),
        ({"a": b"version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        ({"a": b"<html>"}, "not a GGUF file"),
        ({"a-00001-of-00002": b"GGUF", "a-00002-of-00002": b"GGUF"}, r"ended while it started.* \S+a-00001-of"),
        ({"a": b"GGUF", "mmproj-a": b"GGUF"}, r"--model \S+/a.gguf --mmproj \S+/mmproj-a.gguf"),
    ],
)
def test_a_load_that_fails_says_why(tmp_path, failing_engine, files, problem):
    with pytest.raises(ConfigError, match=problem):
        runner_of(model_with(tmp_path, **files))


@pytest.mark.parametrize(("is_shared", "cached"), [("false", [True, True, False, False]), ("true", [True] * 4)])
def test_no_tenant_hits_anothers_prompts_in_llama_cpps_cache(tmp_path, failing_engine, is_shared, cached):
    parameters = {"model": str(model_with(tmp_path, a=b"GGUF") / "1/a.gguf"), "share_prompts": is_shared}
    backend = LlamaCppBackend(ModelConfig(), ModelContext(parameters=parameters))
    bodies = [{"cache_prompt": True} for _ in cached]
    for body, tenant in zip(bodies, ["acme", "acme", "", "acme"], strict=True):
        backend.translate(body, tenant)
    assert [body["cache_prompt"] for body in bodies] == cached


@pytest.mark.parametrize(("kind", "own", "seen"), [("CPU", "2,5", ""), ("GPU", "2,5", "5"), ("GPU", "", "1")])
def test_an_engine_sees_only_its_instances_gpu(monkeypatch, kind, own, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", own)
    assert visible_gpus(ModelContext(kind=kind, device_id=1)) == {"CUDA_VISIBLE_DEVICES": seen}
