"""When an encoder runs on OpenVINO, and when it stays on PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import transformers
from sentence_transformers import SentenceTransformer

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.transformers import converted, encoders
from shoal_cluster.backends.transformers.encoders import Embedder
from shoal_cluster.repository.cache import ModelCache
from tests.support.tiny_models import write_encoder

TEXTS = ["a b c " * 9, "d", "e f g h"]


def opened(folder, cache=None, **parameters):
    """Returns what it runs on, and its largest difference from the library."""
    context = ModelContext(parameters=parameters, cache=cache and ModelCache(str(cache), 2**30))
    runtime = (model := Embedder(folder, context)).speed_up(folder, context)
    vectors = model.infer({"text_input": np.array([[text.encode()] for text in TEXTS], object)})["embedding"]
    return runtime, np.abs(vectors - SentenceTransformer(str(folder)).encode(TEXTS)).max()


def test_a_model_is_converted_once_for_its_files(tmp_path, monkeypatch):
    import openvino  # It must come after the module that turns its telemetry off.

    conversions, convert = [], openvino.convert_model
    monkeypatch.setattr(
        openvino, "convert_model", lambda *given, **more: conversions.append(1) or convert(*given, **more)
    )
    folder = write_encoder(tmp_path / "model")
    for expected in (1, 1, 2):
        if expected == 2:
            write_encoder(folder, hidden_act="relu")
        runtime, difference = opened(folder, tmp_path / "cache")
        assert runtime.startswith("OpenVINO in fp32") and difference < 1e-4 and len(conversions) == expected


def test_a_network_that_tracing_gets_wrong_stays_on_pytorch_and_says_why(tmp_path, monkeypatch, caplog):
    layer = transformers.models.bert.modeling_bert.BertOutput
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda self, x, y: forward(self, x, y) * (2 if len(x) == 1 else 1))
    monkeypatch.setattr(sys.modules[__name__], "TEXTS", TEXTS[:1])
    runtime, difference = opened(write_encoder(tmp_path))
    assert runtime.startswith("PyTorch in fp32") and "differs from PyTorch's" in caplog.text and difference < 1e-4


def test_a_text_that_is_longer_than_any_of_the_probe_runs_on_pytorch(tmp_path, monkeypatch):
    lengths, run = [], converted.Converted._run
    monkeypatch.setattr(encoders, "probe_texts", lambda limit: [["a", "b c"], ["a b c"]])
    monkeypatch.setattr(
        converted.Converted,
        "_run",
        lambda self, call: lengths.append(call.tensors["input_ids"].shape[1]) or run(self, call),
    )
    runtime, difference = opened(write_encoder(tmp_path))
    assert runtime.startswith("OpenVINO") and max(lengths) == 5 and difference < 1e-4


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_lower_precision_is_reported_with_its_agreement(tmp_path, precision):
    runtime, difference = opened(write_encoder(tmp_path), precision=precision)
    if "no instructions for bf16" in runtime:
        assert runtime.startswith("OpenVINO in fp32") and difference < 1e-4
    else:
        assert runtime.startswith(f"OpenVINO in {precision}, with a cosine of 0.99") and 1e-4 < difference < 0.5


def test_neither_openvino_nor_nncf_can_report_usage():
    code = """
import sys, shoal_cluster.backends.transformers.converted, nncf, openvino
assert not [name for name, module in sys.modules.items() if name.startswith("openvino_telemetry") and module]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
