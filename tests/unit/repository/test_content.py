"""The digest by which a journal names a revision. Release f199bab computed the values here, so none may change."""

import pytest

from shoal_cluster.config import defaults
from shoal_cluster.repository.revision import content_of
from tests.support.models import option
from tests.support.specs import revisions_of

TENSORS = """
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
"""
STATEFUL = (
    TENSORS
    + """
sequence_batching {
    oldest { max_candidate_sequences: 4 }
    control_input { name: "start" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }
    state { input_name: "sum" output_name: "new_sum" data_type: TYPE_FP32 dims: 1 }
}
"""
)
UNDIGESTED = (
    "instance_group { count: 3 kind: KIND_CPU } version_policy { all {} }"
    + option("shoal.recovery", "replay")
    + option("shoal.traffic", "{1: 1}")
)
PARAMETERS = "".join(option(key, key.upper()) for key in ("b", "a", "ab", "c"))
SAVED_MODEL = "1/model.savedmodel/saved_model.pb 1/model.savedmodel/variables/variables.index"
SERVING = "00000123/saved_model.pb 00000123/variables/variables.index"
BATCHING = "max_batch_size { value: 32 } batch_timeout_micros { value: 500 } max_enqueued_batches { value: 3 }"

# Each case has the files, the config, and the text of a batching parameters file if batching is on.
CASES = {
    "python": ("1/model.py", None, None),
    "python, stateful": ("1/model.py 1/helper.py notes.txt", STATEFUL, None),
    "python, named": ("1/model.py 1/helper.py notes.txt", 'name: "m" backend: "python"' + STATEFUL, None),
    "python, with groups": ("1/model.py 1/helper.py notes.txt", STATEFUL + UNDIGESTED, None),
    "python, with parameters": ("1/model.py", STATEFUL + PARAMETERS, None),
    "python, among versions": ("1/model.py 2/model.py configs/other.pbtxt", TENSORS + "dynamic_batching {}", None),
    "onnx": ("1/model.onnx", None, None),
    "onnx, stateful": ("1/model.onnx", STATEFUL, None),
    "onnx, by platform": ("1/model.onnx", 'platform: "onnxruntime_onnx"' + STATEFUL, None),
    "onnx, renamed": ("1/a.onnx", 'backend: "onnxruntime" default_model_filename: "a.onnx"', None),
    "torchscript": ("1/model.pt", None, None),
    "torchscript, stateful": ("1/model.pt", 'backend: "pytorch"' + STATEFUL, None),
    "exported": ("1/model.pt2", None, None),
    "exported, stateful": ("1/model.pt2", 'backend: "pytorch"' + STATEFUL, None),
    "exported, renamed": ("1/a.pt2", 'backend: "pytorch" default_model_filename: "a.pt2"', None),
    "openvino": ("1/model.xml 1/model.bin", None, None),
    "openvino, stateful": ("1/model.xml 1/model.bin", STATEFUL, None),
    "forest": ("1/xgboost.json", 'backend: "fil"' + TENSORS + option("model_type", "xgboost_json"), None),
    "hub, in a folder": ("1/config.json 1/model.safetensors", 'backend: "transformers"', None),
    "hub, by name": ("", 'backend: "transformers"' + option("model", "owner/name"), None),
    "savedmodel": (SAVED_MODEL, None, None),
    "savedmodel, stateful": (SAVED_MODEL, STATEFUL, None),
    "serving": (SERVING, None, None),
    "serving, batched by default": (SERVING, None, ""),
    "serving, batched by a file": (SERVING, None, BATCHING),
    "serving, with a config": (SERVING, "max_batch_size: 4", BATCHING),
}
RELEASED = {
    "python": "bad37dc8995b312d",
    "python, stateful": "9b82b3095cbb74d0",
    "python, named": "9b82b3095cbb74d0",
    "python, with groups": "9b82b3095cbb74d0",
    "python, with parameters": "85a7934255023bcd",
    "python, among versions": "af7c12d85fa6659c",
    "onnx": "97f16b34adf1ceed",
    "onnx, stateful": "6a6253a6a073d58e",
    "onnx, by platform": "6a6253a6a073d58e",
    "onnx, renamed": "8c16ce562c27ca34",
    "torchscript": "237139b4a2e6f8d1",
    "torchscript, stateful": "e3a3978c0c192f2b",
    "exported": "2f1c13bccf2db043",
    "exported, stateful": "212c5d869c444c3d",
    "exported, renamed": "42a6496c1050bba8",
    "openvino": "152cf2470fdc392b",
    "openvino, stateful": "1c991562df1445db",
    "forest": "c0fa272b3b6c354e",
    "hub, in a folder": "e4e44adea8d1407e",
    "hub, by name": "a4832bccdb0c0699",
    "savedmodel": "81a251969f111552",
    "savedmodel, stateful": "20eb9345c42d993a",
    "serving": "9798dbfbac59281b",
    "serving, batched by default": "5a911b1539a1624b",
    "serving, batched by a file": "3cacb817ebb5dcdc",
    "serving, with a config": "83112d973edc2f9b",
}


def digest_of(repository, files, config, batching):
    folder = repository / "m"
    (folder / "1").mkdir(parents=True)
    for path in files.split():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(f"The bytes of {path}")
    if config is not None:
        (folder / "config.pbtxt").write_text(config)
    settings = {"enable_batching": batching is not None}
    if batching:
        (repository / "batching").write_text(batching)
        settings["batching_parameters_file"] = str(repository / "batching")
    return content_of(revisions_of(folder, **settings)[-1], folder)


@pytest.mark.parametrize("case", CASES)
def test_a_revision_has_the_digest_that_the_release_gave_it(tmp_path, case):
    assert digest_of(tmp_path, *CASES[case]) == RELEASED[case]


@pytest.mark.parametrize("case", CASES)
def test_a_new_default_changes_no_digest(tmp_path, monkeypatch, case):
    fill_identity = defaults.fill_identity

    def fill_more(config, *arguments):
        fill_identity(config, *arguments)
        defaults.fill_scheduler(config)
        config.parameters["planted"].string_value = "true"
        config.optimization.input_pinned_memory.enable = True
        if not config.HasField("sequence_batching"):
            config.dynamic_batching.preserve_ordering = True
        if config.backend == "python":
            config.platform = "planted"

    monkeypatch.setattr(defaults, "fill_identity", fill_more)
    assert digest_of(tmp_path, *CASES[case]) == RELEASED[case]
    assert "planted" in revisions_of(tmp_path / "m")[-1].parsed_config().parameters
