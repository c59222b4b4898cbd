import pytest

from shoal.cli.main import main
from shoal_cluster.config.document import Document
from tests.support.models import ROOT, XY, onnx_model, write_model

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
        (None, {"files": {"config.pbtext": b""}}, "config.pbtext is not read"),
        (None, {"files": {"1/config.pbtxt": b""}}, "1/config.pbtxt is not read"),
        (None, {}, "needs a config.pbtxt"),
        (XY, {"source": "class Mine:\n    def infer(self, inputs): ..."}, "no subclass of shoal.Model"),
        (XY, {"source": "class Mine(shoal.Model):\n    def predict(self, inputs): ..."}, "with an infer method"),
    ],
)
def test_check_warns_of_a_newcomers_mistakes(tmp_path, capsys, config, options, warning):
    write_model(
        tmp_path, "m", config, **{"source": "class Mine(shoal.Model):\n    def infer(self, inputs): ..."} | options
    )
    assert main(["check", str(tmp_path)]) == 0
    assert warning in capsys.readouterr().out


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
