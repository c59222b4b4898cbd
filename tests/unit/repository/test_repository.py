import shutil

import pytest

from shoal.cli.main import main
from shoal_cluster.config.document import Document
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository.cache import ModelCache, read_chunk
from shoal_cluster.repository.listing import find_models
from shoal_cluster.repository.revision import read_model
from tests.support.models import ROOT, XY, onnx_model, option, write_model
from tests.support.specs import revisions_of

CORPUS = ROOT.parent / "shared/corpus/configs"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("dynamic_bathing {}", 'no field named "dynamic_bathing"'),
        ('name: "other"', "make them equal"),
        ('input { name: "z" data_type: TYPE_FP32 dims: 0 }', "use sizes above 0"),
        ('input { name: "z" dims: 1 }', "has no data_type"),
        ('output { name: "y" data_type: TYPE_FP32 dims: 1 }', "listed twice"),
        ('input { name: "z" data_type: TYPE_FP32 dims: [2, -1] reshape { shape: [-1, 2] } }', "cannot be reshaped"),
        ("dynamic_batching { preferred_batch_size: 9 }", "outside 1 to max_batch_size"),
        ("dynamic_batching { priority_levels: 2 }", "default_priority_level is 0"),
        ("dynamic_batching { priority_levels: 2 default_priority_level: 1 preserve_ordering: true }", "contradicts"),
        ("instance_group { count: 2000000000 }", "use 1 to 10000"),
        ("instance_group { kind: KIND_CPU gpus: 0 }", "gpus needs KIND_GPU"),
        ('backend: "tensorrt"', "'tensorrt' is not supported"),
        ('backend: "python" platform: "onnxruntime_onnx"', "does not belong"),
        ('model_operations { op_library_filename: "x.so" }', "op_library_filename is not supported"),
        (option("shoal.priority_ageing", 1), "shoal.priority_aging_ms"),
        (option("shoal.priority_aging_ms", "soon"), "cannot be 'soon'"),
        (option("EXECUTION_ENV_PATH", "env.tar.gz"), "shoal.runtime_env"),
        ('output { name: "z" data_type: TYPE_FP32 dims: 1 label_filename: "../secret" }', "not in the model's folder"),
        ("version_policy { specific { versions: 7 } }", "selects none"),
        ('sequence_batching { control_input { name: "s" control {} } }', "needs two values"),
    ],
)
def test_a_broken_config_is_reported_with_model_file_line_and_remedy(tmp_path, line, complaint):
    (tmp_path / "secret").touch()
    folder = write_model(tmp_path, "m", f"# a comment with a {{ brace{XY}{line}\n")
    with pytest.raises(ConfigError) as caught:
        revisions_of(folder)
    assert str(caught.value).startswith(f"model 'm': {folder}/config.pbtxt:5: ")
    assert complaint in str(caught.value)


def test_the_line_is_that_of_the_field_inside_a_list(tmp_path):
    config = 'input [\n{ name: "a" data_type: TYPE_FP32 dims: 1 },\n{ name: "b" data_type: TYPE_FP32\n dims: -2 }]' + XY
    with pytest.raises(ConfigError, match=r"config\.pbtxt:4: input 'b'"):
        revisions_of(write_model(tmp_path, "m", config))


def test_a_setting_that_only_tunes_draws_a_warning(tmp_path):
    (revision,) = revisions_of(write_model(tmp_path, "m", XY + "response_cache { enable: true }"))
    assert [warning.partition("pbtxt:")[2] for warning in revision.warnings] == [
        "5: response_cache.enable has no effect in Shoal"
    ]


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ("", [10]),
        ("latest { num_versions: 2 }", [2, 10]),
        ("all {}", [1, 2, 10]),
        ("specific { versions: [1, 5] }", [1]),
    ],
)
def test_version_policy(tmp_path, policy, served):
    for version in (1, 2, 10, "011", "old"):
        folder = write_model(tmp_path, "m", f"{XY}version_policy {{ {policy} }}", version=version)
    assert [revision.version for revision in revisions_of(folder)] == served


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_as_windows_and_macos_save_them_read_like_clean_ones(tmp_path, newline):
    config = XY.replace("dims: -1 }\n", "dims: -1 }\n# größe\n").replace('"y"', '"y" label_filename: "labels.txt"')
    clean = write_model(tmp_path / "clean", "m", config, files={"labels.txt": "cat\nbär\n".encode()})
    saved = {"config.pbtxt": config, "labels.txt": "cat\nbär\n", ".DS_Store": "", "1/__pycache__/m.pyc": "", "._x": ""}
    files = {name: text.replace("\n", newline).encode("utf-8-sig") for name, text in saved.items()}
    messy = write_model(tmp_path / "messy", "m", None, files=files)
    for litter in ("__pycache__", ".git", "lost+found"):
        (messy.parent / litter).mkdir()
    (expected,), (actual,) = revisions_of(clean), revisions_of(messy)
    assert (actual.config, actual.labels) == (expected.config, {"y": ["cat", "bär", ""]})
    assert [file.path for file in actual.files] == ["1/model.py", "labels.txt"]
    assert list(find_models([str(messy.parent)])) == ["m"]


@pytest.mark.parametrize(
    ("files", "complaint"),
    [({"config.pbtxt": XY.encode("utf-16")}, "save it as UTF-8"), ({"config.pbtxt.txt": b""}, "rename it")],
)
def test_a_config_that_cannot_be_read_says_why(tmp_path, files, complaint):
    with pytest.raises(ConfigError, match=complaint):
        revisions_of(write_model(tmp_path, "m", None, files=files))


def test_a_name_in_two_repositories_is_served_from_neither(tmp_path):
    places = [str(write_model(tmp_path / repository, "m", XY).parent) for repository in "ab"]
    with pytest.raises(ConfigError, match="is in both"):
        read_model("m", find_models(places)["m"], Settings(), 0)


def test_a_named_config_is_preferred(tmp_path):
    folder = write_model(tmp_path, "m", XY, files={"configs/big.pbtxt": XY.replace("8", "99").encode()})
    sizes = [revisions_of(folder, model_config_name=name)[0].parsed_config().max_batch_size for name in ("big", "no")]
    assert sizes == [99, 8]


def test_counts_and_other_versions_do_not_change_a_revision_but_its_files_do(tmp_path):
    folder = write_model(tmp_path, "m", XY)
    first = revisions_of(folder)[0].id
    write_model(tmp_path, "m", XY + "instance_group { count: 3 } version_policy { all {} }", version=2)
    assert revisions_of(folder)[0].id == first
    (folder / "1/model.py").write_text("")
    assert revisions_of(folder)[0].id != first


def test_a_node_gets_the_files_as_they_were_loaded_and_unused_copies_are_pruned(tmp_path):
    folder = write_model(tmp_path, "m", XY, source="original")
    (revision,) = revisions_of(folder)
    pinned = ModelCache(str(tmp_path / "head"), 1).pin(revision)
    cache = ModelCache(str(tmp_path / "worker"), 1)

    def ship(file):
        yield read_chunk(revision, pinned.folder, file, 0)

    assert cache.open(revision, ship, print).folder == folder
    shutil.rmtree(folder)
    copy = cache.open(revision, ship, print)
    assert (copy.folder / "1/model.py").read_text() == "original"
    cache.pin(revisions_of(write_model(tmp_path, "second", XY))[0])
    assert copy.folder.exists()
    copy.release()
    cache.pin(revisions_of(write_model(tmp_path, "third", XY))[0])
    assert not copy.folder.exists()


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
