import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import torch

from shoal_cluster.backends.buckets import MAX_GRAPHS, Buckets
from shoal_cluster.backends.device import Device
from shoal_cluster.backends.joining import join
from shoal_cluster.backends.onnx.gpu import BoundSession
from shoal_cluster.backends.runner import Runner
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.host_policy import HostPolicy
from tests.integration.backends.files import save, tensors
from tests.support.models import XY, onnx_model, write_model
from tests.support.specs import request_of, runner_of, spec_of
from tests.unit.backends.test_backends import outputs

A, B = np.float32([[5, 7]]), np.float32([[1, 2]])
GRAPHS = "optimization { cuda { graphs: true } }"


class SumAndDifference(torch.nn.Module):
    """A model with two inputs and two outputs."""

    def forward(self, a, b):
        return a + b, a - b


class ByKeys(torch.nn.Module):
    """A model that takes and returns a dict."""

    def forward(self, given: dict[str, torch.Tensor]):
        return {"difference": given["a"] - given["b"], "sum": given["a"] + given["b"]}


class Scaled(torch.nn.Module):
    """A model with an argument that is not a tensor."""

    def forward(self, x, factor: int = 2):
        return {"y": x * factor}


class Nested(torch.nn.Module):
    """A model that returns nested tuples."""

    def forward(self, x):
        return x * 1, (x + 1, x + 2)


class Shout(torch.nn.Module):
    """A model that takes and returns strings."""

    def forward(self, words: list[str]):
        return [word.upper() for word in words]


class SegmentSums(torch.nn.Module):
    """A model that sums each request's part of a ragged input."""

    def forward(self, x, ends):
        totals = torch.cat([x.new_zeros(1), x.cumsum(0)])[ends.long()]
        return totals.diff().unsqueeze(1)


@pytest.mark.parametrize(
    ("module", "inputs", "names"),
    [
        (SumAndDifference, {"b": B, "a": A}, ["sum", "difference"]),
        (SumAndDifference, {"in__1": B, "in__0": A}, ["difference__1", "sum__0"]),
        (SumAndDifference, {"first": A, "second": B}, ["sum", "difference"]),
        (ByKeys, {"b": B, "a": A}, ["sum", "difference"]),
    ],
)
def test_torchscript_tensors_bind_by_tritons_rules(tmp_path, kind, module, inputs, names):
    config = "max_batch_size: 4 " + GRAPHS + tensors("input", *inputs) + tensors("output", *names)
    runner = runner_of(save(tmp_path, "m", config, module()), kind)
    expected = {name: [[6, 9]] if name.startswith("sum") else [[4, 5]] for name in names}
    assert outputs(runner, inputs, inputs, inputs) == [expected] * 3


@pytest.mark.parametrize(
    ("config", "expected"),
    [("", "list them in config.pbtxt"), (XY, r"do not fit forward\(a, b\)")],
)
def test_a_config_that_does_not_fit_says_why(tmp_path, config, expected):
    with pytest.raises(ConfigError, match=expected):
        runner_of(save(tmp_path, "m", config, SumAndDifference()))


def test_plain_weights_are_not_a_model(tmp_path):
    torch.save({}, save(tmp_path, "m", XY, Scaled()) / "1/model.pt")
    with pytest.raises(ConfigError, match=r"torch\.jit\.save"):
        runner_of(tmp_path / "m")


def test_an_exported_program_needs_no_config(tmp_path, kind):
    pair = runner_of(save(tmp_path, "pair", "", SumAndDifference(), torch.ones(2, 2), torch.zeros(2, 2)), kind)
    assert pair.spec.max_batch_size == 4
    assert outputs(pair, {"a": A, "b": B}) == [{"output__0": [[6, 9]], "output__1": [[4, 5]]}]
    keyed = runner_of(save(tmp_path, "keyed", "", Scaled(), torch.ones(2, 2, dtype=torch.bfloat16), 3), kind)
    assert outputs(keyed, {"x": B.astype(ml_dtypes.bfloat16)}) == [{"y": [[3, 6]]}]


def test_an_exported_programs_nested_outputs_are_numbered_in_order(tmp_path, kind):
    runner = runner_of(save(tmp_path, "m", "", Nested(), torch.ones(2, 2)), kind)
    assert outputs(runner, {"x": B}) == [{"output__0": [[1, 2]], "output__1": [[2, 3]], "output__2": [[3, 4]]}]


def test_strings_are_lists(tmp_path, kind):
    config = tensors("input", "words", datatype="STRING") + tensors("output", "loud", datatype="STRING")
    assert outputs(runner_of(save(tmp_path, "m", config, Shout()), kind), {"words": ["a", "bc"]}) == [
        {"loud": [b"A", b"BC"]}
    ]


def test_ragged_inputs_arrive_flat_with_their_lengths(tmp_path, kind):
    config = f"""max_batch_size: 4 {tensors("input", "x", more="allow_ragged_batch: true")} {tensors("output", "y")}
        batch_input {{ kind: BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO
            target_name: "ends" data_type: TYPE_INT32 source_input: "x" }}"""
    runner = runner_of(save(tmp_path, "m", config, SegmentSums()), kind)
    assert outputs(runner, {"x": A}, {"x": np.float32([[1, 2, 3]])}) == [{"y": [[12]]}, {"y": [[6]]}]


def test_a_batch_can_be_joined_in_a_buffer_that_the_caller_allocates():
    buffer = np.zeros(16, np.uint8)
    joined = join(spec_of(XY), [request_of({"x": A}), request_of({"x": B})], lambda size: buffer[:size])["x"]
    assert joined.tolist() == [[5, 7], [1, 2]] and np.shares_memory(joined, buffer)


def test_the_next_batch_is_staged_on_another_thread_and_staged_again_if_it_changes(tmp_path, kind):
    loaded = runner_of(save(tmp_path, "m", XY, Scaled()), kind)
    backend, stage, threads = loaded.backend, loaded.backend.stage, []
    backend.stages_ahead = True
    backend.stage = lambda requests: threads.append(threading.current_thread().name) or stage(requests)
    runner, batch = Runner(backend, loaded.spec), [request_of({"x": A}), request_of({"x": B})]
    runner.prefetcher.expect(batch)
    runner.prefetcher.expect(batch)
    assert outputs(runner, *batch) == [{"y": [[10, 14]]}, {"y": [[2, 4]]}]
    assert outputs(runner, batch[1]) == [{"y": [[2, 4]]}]
    assert threads == ["prefetch_0", "MainThread"]


def buckets_for(config, capture=None):
    captured = []

    def double(inputs):
        return {"y": 2 * inputs["x"]}

    def record(inputs):
        assert inputs["x"].all()
        captured.append(tuple(inputs["x"].shape))
        return lambda: double(inputs)

    buckets = Buckets(spec_of(config), double, capture or record)

    def run(*shapes):
        for shape in shapes:
            x = 1 + torch.rand(shape)
            assert torch.equal(buckets({"x": x})["y"], 2 * x)
        return captured

    return run


def test_a_batch_replays_the_smallest_graph_that_holds_it():
    assert buckets_for(XY.replace("8", "6"))((3, 2), (4, 2), (1, 2), (5, 2), (3, 9)) == [(4, 2), (1, 2), (6, 2), (4, 9)]
    assert buckets_for(XY + "optimization { cuda { graph_spec { batch_size: 3 } } }")((1, 2), (4, 2)) == [(3, 2)]
    assert buckets_for(XY.replace("8", "0"))((3,), (3,), (4,)) == [(3,), (4,)]


def test_graphs_are_bounded_and_a_failed_capture_costs_no_request(caplog):
    assert len(buckets_for(XY)(*[(1, width) for width in range(1, 100)])) == MAX_GRAPHS
    buckets_for(XY, capture=lambda inputs: 1 / 0)((1, 2), (2, 2))
    assert caplog.text.count("cannot be captured") == 1


NEGATE = onnx_model("g (float[N,M] x) => (float[N,M] y) { y = Neg(x) }")


@pytest.mark.parametrize("graphs", ["", GRAPHS])
def test_onnx_runs_on_pytorchs_memory(graphs):
    """The binding is the same on the CPU, where ONNX Runtime ignores the graph's ID."""
    host = Device(None)
    gpu = SimpleNamespace(
        torch_device=host.torch_device, download=host.download, wait=lambda: None, capturing=threading.Lock()
    )
    bound = BoundSession(onnxruntime.InferenceSession(NEGATE), spec_of(XY + graphs), gpu, graphs=bool(graphs))
    for rows in (3, 4, 1):
        x = torch.rand(rows, 2)
        np.testing.assert_array_equal(bound.run({"x": x}, ["y"])["y"], -x)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_tensor_from_dlpack_waits_for_the_stream_that_writes_it():
    from shoal_cluster.backends.triton_python.messages import Tensor

    with torch.cuda.stream(torch.cuda.Stream()):
        values = torch.zeros(4, device="cuda")
        torch.cuda._sleep(10**9)
        tensor = Tensor.from_dlpack("y", torch.to_dlpack(values.add_(1)))
    assert tensor.on_host().tolist() == [1] * 4


@pytest.mark.skipif("CUDAExecutionProvider" not in onnxruntime.get_available_providers(), reason="there is no GPU")
@pytest.mark.parametrize("graphs", ["", GRAPHS])
def test_onnx_on_a_gpu(tmp_path, graphs):
    runner = runner_of(write_model(tmp_path, "m", XY + graphs, NEGATE), "GPU")
    assert runner.prefetcher
    for x in (A, B):
        assert outputs(runner, *[{"x": x}] * 3) == [{"y": (-x).tolist()}] * 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize(("framework", "remedy"), [("onnx", "onnxruntime-gpu"), ("torch", "its CUDA build")])
def test_a_model_that_cannot_use_its_gpu_fails_if_it_asked_for_one(tmp_path, caplog, framework, remedy):
    def load(name, config):
        if framework == "onnx":
            folder = write_model(tmp_path, name, XY + config, NEGATE)
        else:
            folder = save(tmp_path, name, XY + config, torch.nn.Identity())
        return runner_of(folder, "GPU", host_policies={"reserving": HostPolicy(gpus=1)})

    for name, group in (("kind", "kind: KIND_GPU"), ("listed", "gpus: 0"), ("policy", 'host_policy: "reserving"')):
        with pytest.raises(ConfigError, match=f"{remedy}.*, or use KIND_CPU"):
            load(name, f"instance_group {{ {group} }}")
    assert outputs(load("indifferent", ""), {"x": A * 0}) == [{"y": (A * 0).tolist()}]
    assert "runs on the CPU although its node has a GPU" in caplog.text


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("refuses", [True, False], ids=["ONNX Runtime refuses", "PyTorch has no CUDA"])
def test_an_onnx_model_that_cannot_have_cuda_graphs_runs_without(tmp_path, monkeypatch, caplog, refuses):
    """The CUDA provider is imitated, with sessions that compute on the CPU."""
    cuda, asked = "CUDAExecutionProvider", []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, options, providers):
            asked.append(providers[0][1]["enable_cuda_graph"])
            if asked[-1] and refuses:
                raise RuntimeError("the model has control flow nodes")
            super().__init__(path, options, providers[1:])

        def get_providers(self):
            return [cuda]

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    runner = runner_of(write_model(tmp_path, "m", XY + GRAPHS, NEGATE), "GPU")
    assert asked == [1, 0] and outputs(runner, {"x": A}) == [{"y": (-A).tolist()}]
    assert "runs without CUDA graphs: " + ("the model has control flow" if refuses else "they need") in caplog.text
