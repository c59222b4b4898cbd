import os
import re

import pytest

from shoal.cli.main import main
from shoal_cluster.config.document import Document
from shoal_cluster.core.errors import ConfigError
from tests.support.models import ROOT, XY, onnx_model, write_model
from tests.support.pipelines import ensemble
from tests.support.specs import runner_of

CORPUS = ROOT.parent / "shared/corpus/configs"


def test_check_reports_every_model(tmp_path, capsys):
    write_model(tmp_path, "good", XY)
    write_model(tmp_path, "graph", None, onnx_model("g (float[N,2] x) => (float[N,2] y) { y = Neg(x) }"))
    write_model(tmp_path, "syntax", XY, source="\ndef broken(:")
    write_model(tmp_path, "truncated", None, b"\x08")
    assert main(["check", str(tmp_path)]) == 1
    good, graph, syntax, truncated = capsys.readouterr().out.splitlines()
    assert (good.split(), graph.split()) == (["ok", "good"], ["ok", "graph"])
    assert "syntax/1/model.py:2" in syntax
    assert "ONNX Runtime cannot open" in truncated
    assert main(["check", str(tmp_path / "good"), str(ROOT / "configs/models")]) == 0


@pytest.mark.parametrize(
    ("config", "options", "warning"),
    [
        (None, {"files": {"1/config.pbtxt": b""}, "source": "from mine import Mine"}, "1/config.pbtxt is not read"),
        (None, {"files": {"config.pbtext": b""}, "source": "from mine import Mine"}, "config.pbtext is not read"),
        (XY, {"source": "from mine import Mine"}, "no subclass of shoal.Model"),
    ],
)
def test_check_warns_of_a_newcomers_mistakes(tmp_path, capsys, config, options, warning):
    write_model(
        tmp_path, "m", config, **{"source": "class Mine(shoal.Model):\n    def infer(self, inputs): ..."} | options
    )
    assert main(["check", str(tmp_path)]) == 0
    assert warning in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "source", "words"),
    [
        (None, "class Mine(shoal.Model):\n    def infer(self, inputs): ...", "needs a config.pbtxt"),
        (XY, "class Mine:\n    def infer(self, inputs): ...", "no subclass of shoal.Model"),
        (XY, "from shoal import Model\nclass Mine(Model):\n    def predict(self): 'infer'", "has no infer method"),
        (XY, "class TritonPythonModel:\n    def run(self, requests): ...", "has no execute method"),
    ],
    ids=["config", "base", "infer", "execute"],
)
def test_check_refuses_a_class_that_cannot_load(tmp_path, capsys, config, source, words):
    write_model(tmp_path, "m", config, source)
    assert main(["check", str(tmp_path)]) == 1 and words in capsys.readouterr().out


def test_check_compares_an_ensemble_with_its_models(tmp_path, capsys):
    source = "class Mine(shoal.Model):\n    def infer(self, inputs): ..."
    write_model(tmp_path, "floats", XY, source)
    write_model(tmp_path, "integers", XY.replace("FP32", "INT32"), source)
    for name, second in (("good", "floats"), ("mixed", "integers"), ("partial", "absent")):
        (write_model(tmp_path, name, ensemble("floats x>a", f"{second} a>y")) / "1/model.py").unlink()
    assert main(["check", str(tmp_path)]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert all("'mixed'" in line and "make them agree" in line for line in lines if line.startswith("error"))
    assert "ok       good" in lines and any(line.startswith("warning") and "'absent'" in line for line in lines)


@pytest.mark.filterwarnings("ignore")
def test_check_tells_pytorchs_files_apart_without_loading_them(tmp_path, capsys):
    import torch

    layer, folder = torch.nn.Linear(1, 1), tmp_path / "1"
    (tmp_path / "config.pbtxt").write_text(XY)
    folder.mkdir()
    for name, save, status in (
        ("model.pt", lambda path: torch.jit.save(torch.jit.script(layer), path), 0),
        ("model.pt2", lambda path: torch.export.save(export(layer, 1), path), 0),
        ("model.pt", lambda path: torch.save(layer, path), 1),
        ("model.pt2", lambda path: path.write_text("a pointer of Git LFS"), 1),
    ):
        save(folder / name)
        assert main(["check", str(tmp_path)]) == status
        (folder / name).unlink()
    assert capsys.readouterr().out.count("; write it with torch.") == 2


def export(layer, width, batches=True):
    import torch

    return torch.export.export(
        layer, (torch.ones(2, width),), dynamic_shapes=({0: torch.export.Dim("n")},) * batches or None
    )


def test_a_pytorch_file_must_fit_the_inputs_of_its_config(tmp_path, capsys):
    import torch

    class Adder(torch.nn.Module):
        def forward(self, first, second):
            return first + second

    (tmp_path / "config.pbtxt").write_text(XY.replace("dims: -1", "dims: 1"))
    (folder := tmp_path / "1").mkdir()
    for name, save, model, words in (
        ("model.pt", torch.jit.save, torch.jit.script(Adder()), "do not fit forward(first, second)"),
        (
            "model.pt",
            torch.jit.save,
            torch.jit.trace(Adder(), (torch.ones(1),) * 2),
            "do not fit forward(first, second)",
        ),
        ("model.pt2", torch.export.save, export(torch.nn.Linear(3, 1), 3), "exported with shape [-1,3]"),
        ("model.pt2", torch.export.save, export(torch.nn.Linear(1, 1), 1, batches=False), "exported with shape [2,1]"),
    ):
        save(model, folder / name)
        assert main(["check", str(tmp_path)]) == 1 and words in capsys.readouterr().out
        with pytest.raises(ConfigError, match=re.escape(words)):
            runner_of(tmp_path)
        (folder / name).unlink()


@pytest.mark.parametrize("kept_bytes", [None, 0, 20])
def test_a_saved_model_needs_its_variables(tmp_path, capsys, kept_bytes):
    import tensorflow as tf

    module = tf.Module()
    module.scale = tf.Variable(tf.ones([100]))
    serve = tf.function(lambda x: {"y": x * module.scale}, input_signature=[tf.TensorSpec([None, 100], name="x")])
    tf.saved_model.save(module, str(tmp_path / "1/model.savedmodel"), signatures=serve)
    assert main(["check", str(tmp_path)]) == 0
    for path in (tmp_path / "1/model.savedmodel/variables").glob("*" if kept_bytes is None else "*.data*"):
        path.unlink() if kept_bytes is None else os.truncate(path, kept_bytes)
    assert main(["check", str(tmp_path)]) == 1 and "variables cannot be read" in capsys.readouterr().out


@pytest.mark.skipif(not CORPUS.exists(), reason="needs the corpus of real configs")
def test_real_configs_parse_and_are_refused_only_for_what_is_unsupported(capsys):
    paths = sorted(CORPUS.glob("*.pbtxt"))
    for path in paths:
        Document.from_file("m", str(path), path.read_bytes()).parse()
    main(["check", *map(str, paths)])
    errors = [line for line in capsys.readouterr().out.splitlines() if line.startswith("error")]
    wrong = [line for line in errors if "is not supported" not in line]
    assert wrong
    assert [line for line in wrong if "model_navigator_full_config" not in line] == []
