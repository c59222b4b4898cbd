import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal_cluster.backends.joining import join
from shoal_cluster.backends.stepping import ModelStepper
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.scheduling.validation import RequestValidator
from shoal_cluster.sequences.held import Held, Pending
from shoal_cluster.sequences.messages import Step
from shoal_cluster.sequences.stored import encode_request
from tests.support.models import XY, onnx_model, option, write_model
from tests.support.specs import request_of, revisions_of, runner_of, spec_of
from tests.unit.backends.test_backends import model_returning, outputs

RAGGED = XY.replace("8", "64").replace("dims: -1 }", "dims: -1 allow_ragged_batch: true }", 1)
SCATTER = 'batch_output { kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: ["y", "z"] source_input: "x" }'
TWO_TARGETS = RAGGED + 'output { name: "z" data_type: TYPE_FP32 dims: [-1, 2] }' + SCATTER
GRAPH = """g (float[N] x) => (float[N] y, float[N,2] z) <int64[1] last = {1}> {
    y = Neg(x) column = Unsqueeze(x, last) z = Concat<axis=1>(column, column) }"""
PADDED = XY.replace("8", "64") + 'output { name: "z" data_type: TYPE_FP32 dims: 1 }'
PADDED += option("shoal.pad_inputs", "{x: -1}") + option("shoal.trim_outputs", "[y]")
BATCHES = st.lists(st.tuples(st.integers(1, 3), st.integers(0, 9)), min_size=1, max_size=6)


@pytest.mark.parametrize(
    ("kind", "shapes", "expected"),
    [
        ("ELEMENT_COUNT", [(2, 3), (1, 4)], [6, 4]),
        ("ACCUMULATED_ELEMENT_COUNT", [(2, 3), (1, 4)], [6, 10]),
        ("ACCUMULATED_ELEMENT_COUNT_WITH_ZERO", [(2, 3), (1, 4)], [0, 6, 10]),
        ("MAX_ELEMENT_COUNT_AS_SHAPE", [(2, 3), (1, 4)], [0] * 6),
        ("ITEM_SHAPE", [(2, 5, 2), (1, 4, 3)], [[5, 2], [5, 2], [4, 3]]),
        ("ITEM_SHAPE_FLATTEN", [(2, 5, 2), (1, 4, 3)], [5, 2, 5, 2, 4, 3]),
    ],
)
def test_every_kind_of_batch_input(kind, shapes, expected):
    spec = spec_of(
        f'{RAGGED} batch_input {{ kind: BATCH_{kind} target_name: "b" data_type: TYPE_INT32 source_input: "x" }}'
    )
    arrays = join(spec, [request_of({"x": np.zeros(shape, np.float32)}) for shape in shapes])
    assert (arrays["x"].ndim, arrays["b"].dtype, arrays["b"].tolist()) == (1, np.int32, expected)


@pytest.mark.parametrize(
    ("config", "source"),
    [
        (TWO_TARGETS, onnx_model(GRAPH)),
        (TWO_TARGETS, model_returning('{"y": -x, "z": x.repeat(2)}')),
        (PADDED, model_returning('{"y": x * 2, "z": (x * (x != -1)).sum(axis=1, keepdims=True)}')),
    ],
    ids=["ragged-onnx", "ragged-model", "padded"],
)
def test_batched_results_equal_solo_results(tmp_path, config, source):
    runner = runner_of(write_model(tmp_path, "m", config, source))

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(BATCHES)
    def check(shapes):
        batch = [{"x": np.arange(r * n, dtype=np.float32).reshape(r, n) + i} for i, (r, n) in enumerate(shapes)]
        assert len({RequestValidator(runner.spec).validate(request_of(arrays)).layout for arrays in batch}) == 1
        together = outputs(runner, *batch)
        assert together == [outputs(runner, arrays)[0] for arrays in batch]
        assert [np.shape(result["y"]) for result in together] == shapes

    check()


def test_ragged_steps_of_sequences_share_a_batch(tmp_path):
    source = model_returning('{"y": x + len(x), "z": x.repeat(2)}')
    runner = runner_of(write_model(tmp_path, "m", TWO_TARGETS + "sequence_batching {}", source))
    requests = [encode_request(request_of({"x": np.zeros((1, length), np.float32)})) for length in (1, 3)]
    steps = [Pending(held=Held(None, n + 1, False, n, None, state={}), step=Step(r)) for n, r in enumerate(requests)]
    (rows,) = ModelStepper(runner, tmp_path, "").batches(steps, refuse=None)
    results = runner.run([row.request for row in rows]).results
    assert [result.outputs["y"].to_array().tolist() for result in results] == [[[4]], [[4, 4, 4]]]


def test_an_output_whose_size_does_not_add_up_fails_the_batch(tmp_path):
    runner = runner_of(write_model(tmp_path, "m", TWO_TARGETS, model_returning('{"y": x, "z": x}')))
    assert "output 'z' has 3 elements" in outputs(runner, {"x": np.zeros((1, 3), np.float32)})[0]


def test_only_lengths_of_one_bucket_share_a_batch():
    validator = RequestValidator(spec_of(PADDED + option("shoal.pad_buckets", "[4, 8]")))
    layouts = [validator.validate(request_of({"x": np.zeros((1, n), np.float32)})).layout for n in (1, 4, 5, 8, 9, 10)]
    assert [layouts.index(layout) for layout in layouts] == [0, 0, 2, 2, 4, 5]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (RAGGED + SCATTER, "target names out of"),
        (
            RAGGED + 'batch_input { target_name: "b" data_type: TYPE_INT64 source_input: "x" }',
            "TYPE_INT32 or TYPE_FP32",
        ),
        (XY + option("shoal.pad_inputs", "{z: 0}"), "cannot name 'z'"),
        (XY.replace("FP32", "UINT8") + option("shoal.pad_inputs", "{x: -1}"), "cannot hold -1"),
    ],
)
def test_wrong_settings_are_refused_at_load(tmp_path, config, expected):
    with pytest.raises(ConfigError, match=expected):
        revisions_of(write_model(tmp_path, "m", config))


def test_a_request_whose_padded_inputs_differ_in_length_batches_apart():
    mask = 'input { name: "mask" data_type: TYPE_FP32 dims: -1 }'
    validator = RequestValidator(spec_of(XY + mask + option("shoal.pad_inputs", "{x: 0, mask: 0}")))

    def layout(x, mask):
        inputs = {"x": np.zeros((1, x), np.float32), "mask": np.zeros((1, mask), np.float32)}
        return validator.validate(request_of(inputs)).layout

    assert layout(5, 5) == layout(7, 7) != layout(5, 7) == layout(6, 9)
