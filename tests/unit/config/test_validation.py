import pytest

from shoal_cluster.core.errors import ConfigError
from tests.support.models import XY, option, write_model
from tests.support.specs import revisions_of


@pytest.mark.parametrize(
    ("line", "expected"),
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
        ('output { name: "z" data_type: TYPE_FP32 dims: 1 label_filename: "../secret" }', "not in the model's folder"),
        ("version_policy { specific { versions: 7 } }", "selects none"),
        ('sequence_batching { control_input { name: "s" control {} } }', "needs two values"),
    ],
)
def test_a_broken_config_is_reported_with_model_file_line_and_remedy(tmp_path, line, expected):
    (tmp_path / "secret").touch()
    folder = write_model(tmp_path, "m", f"# a comment with a {{ brace{XY}{line}\n")
    with pytest.raises(ConfigError) as caught:
        revisions_of(folder)
    assert str(caught.value).startswith(f"model 'm': {folder}/config.pbtxt:5: ")
    assert expected in str(caught.value)


def test_the_line_is_that_of_the_field_inside_a_list(tmp_path):
    config = 'input [\n{ name: "a" data_type: TYPE_FP32 dims: 1 },\n{ name: "b" data_type: TYPE_FP32\n dims: -2 }]' + XY
    with pytest.raises(ConfigError, match=r"config\.pbtxt:4: input 'b'"):
        revisions_of(write_model(tmp_path, "m", config))


def test_a_setting_that_only_tunes_draws_a_warning(tmp_path):
    (revision,) = revisions_of(write_model(tmp_path, "m", XY + "optimization { priority: PRIORITY_MAX }"))
    assert [warning.partition("pbtxt:")[2] for warning in revision.warnings] == [
        "5: optimization.priority has no effect in Shoal"
    ]
