import numpy as np
import pytest

from shoal_cluster.backends.completion import TensorMetadata, keeps_rows_in_trial
from tests.support.models import onnx_model, write_model
from tests.support.specs import request_of, runner_of

DETECTS = "{ found = NonZero(x) y = Transpose(found) }"
DROPS_OUTLIERS = """<float most = {100}, float[2] first = {1, 0}> {
    size = MatMul(x, first) size2 = Abs(size) kept = Less(size2, most) y = Compress<axis=0>(x, kept) }"""


@pytest.mark.parametrize(
    ("graph", "batches"),
    [
        ("g (float[N,2] x) => (int64[M,2] y) " + DETECTS, False),
        ("g (float[?,2] x) => (int64[?,2] y) " + DETECTS, False),
        ("g (float[N,2] x) => (float[M,2] y) " + DROPS_OUTLIERS, False),
        ("g (float[N,2] x) => (float[M,2] y) { y = Neg(x) }", True),
        ("g (float[?,?] x) => (float[?,?] y) { y = Neg(x) }", True),
    ],
)
def test_a_graph_without_a_config_is_batched_only_if_its_outputs_have_its_inputs_rows(tmp_path, graph, batches):
    runner = runner_of(write_model(tmp_path, "m", None, onnx_model(graph)))
    (response,) = runner.run([request_of({"x": np.zeros((1, 2), np.float32)})]).results
    rows = int(DETECTS not in graph)
    assert (bool(runner.spec.max_batch_size), response.outputs["y"].shape) == (batches, (rows, 2))


@pytest.mark.parametrize(
    "graph",
    [
        "(float[N,N] y) { t = Transpose(x) y = MatMul(x, t) }",
        "(float[N,2] y) { y = Softmax<axis=0>(x) }",
        "(float[N,2] y) <float large = {1000}> { share = Softmax<axis=0>(x) y = Add(share, large) }",
        "(float[N,2] y) <float least = {10}> { most = ReduceMax(x) scale = Max(most, least) y = Div(x, scale) }",
        "(float[M,2] y) <int64 axis = {0}> { y = CumSum(x, axis) }",
        "(float[N] y) <int64[1] last = {1}> { most = ReduceMax(x, last) y = Squeeze(most) }",
        """(float[M,2] y) <float least = {-5}, int64[1] last = {1}> {
            most = ReduceMax<keepdims=0>(x, last) kept = Greater(most, least) y = Compress<axis=0>(x, kept) }""",
    ],
)
def test_a_graph_whose_rows_depend_on_their_company_is_not_batched(tmp_path, graph):
    assert not runner_of(
        write_model(tmp_path, "m", None, onnx_model(f"g (float[N,2] x) => {graph}"))
    ).spec.max_batch_size


@pytest.mark.parametrize("kind", ["uint8", "int64"])
@pytest.mark.parametrize("extreme", ["ReduceMax", "ReduceMin"])
def test_a_graph_that_scales_integers_by_those_of_the_whole_batch_is_not_batched(tmp_path, kind, extreme):
    body = f"{{ real = Cast<to=1>(x) extreme = {extreme}(real) y = Sub(real, extreme) }}"
    model = onnx_model(f"g ({kind}[N,16] x) => (float[N,16] y) {body}")
    assert not runner_of(write_model(tmp_path, "m", None, model)).spec.max_batch_size


@pytest.mark.parametrize("pads", [False, True])
def test_a_model_of_texts_is_not_batched_if_it_pads_them_to_the_longest(pads):
    def mean_word_length(arrays):
        words = [text.split() for text in arrays["x"].flat]
        return [np.float32([sum(map(len, own)) / max(map(len, words if pads else [own])) for own in words])]

    assert keeps_rows_in_trial({"x": TensorMetadata("BYTES", (-1, 1))}, mean_word_length) != pads


@pytest.mark.parametrize("axis", [0, 1])
def test_an_exported_program_is_batched_only_if_its_rows_are_independent(tmp_path, axis):
    import torch

    (tmp_path / "1").mkdir()
    rows = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(torch.nn.Softmax(axis), (torch.ones(3, 2),), dynamic_shapes=rows)
    torch.export.save(program, tmp_path / "1/model.pt2")
    assert bool(runner_of(tmp_path).spec.max_batch_size) == axis


def test_an_exported_program_that_filters_rows_is_not_batched(tmp_path):
    import torch

    class Positive(torch.nn.Module):
        def forward(self, x):
            return x[x[:, 0] > 0]

    (tmp_path / "1").mkdir()
    program = torch.export.export(Positive(), (torch.ones(3, 2),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.export.save(program, tmp_path / "1/model.pt2")
    (response,) = runner_of(tmp_path).run([request_of({"x": np.float32([[1, 2], [-1, 3]])})]).results
    assert response.outputs["output__0"].to_array().tolist() == [[1, 2]]
