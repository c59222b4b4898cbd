"""What a model's file proves about the state that the model keeps inside itself."""

import textwrap
import warnings

import numpy as np
import pytest
import tensorflow as tf
import torch

from shoal_cluster.backends.base import OwnState
from shoal_cluster.backends.stepping import recovery_policy
from shoal_cluster.core.errors import ConfigError
from tests.support.models import onnx_model, option, write_model
from tests.support.specs import request_of, runner_of
from tests.support.stateful import STATE, sequences
from tests.support.summing import CONFIG, START, TENSORS, import_openvino, write_summing

NONE, POSSIBLE, CERTAIN = OwnState
PLAIN = TENSORS + sequences("", "direct {}")


@pytest.fixture
def version(tmp_path):
    (tmp_path / "m/1").mkdir(parents=True)
    (tmp_path / "m/config.pbtxt").write_text(PLAIN)
    with warnings.catch_warnings(action="ignore"):
        yield tmp_path / "m/1"


def own_state_in(version):
    runner = runner_of(version.parent)
    assert recovery_policy(runner).mode == ("exact" if runner.backend.own_state is NONE else "replay")
    return runner.backend.own_state


class Parts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 1))
        self.count = 0
        self.history = [torch.zeros(1, 1)]
        self.linear = torch.nn.Linear(1, 1)
        self.norm = torch.nn.BatchNorm1d(1)
        self.embedding = torch.nn.Embedding(2, 1)
        self.lstm = torch.nn.LSTM(1, 1)


SCRIPTS = {
    "return x + self.total": NONE,
    "return x.add_(self.total)": NONE,
    "return self.total.clone().add_(x)": NONE,
    "return torch.cat([self.norm(self.linear(x)).relu_(), self.total])": NONE,
    "return self.embedding(x.long()).add_(1)": NONE,
    "return self.lstm(x)[0].mul_(2)": NONE,
    "return x + torch.rand(1)": NONE,
    "parts = [x]\nfor _ in range(x.size(0)):\n    parts.append(self.linear(x))\nreturn torch.cat(parts)": NONE,
    "return self.total.add_(x)": CERTAIN,
    "self.total = self.total + x\nreturn self.total": CERTAIN,
    "self.total[0] = x[0]\nreturn x": CERTAIN,
    "torch.add(x, x, out=self.total)\nreturn x": CERTAIN,
    "self.count += 1\nreturn x * self.count": CERTAIN,
    "self.history.append(x)\nreturn torch.cat(self.history)": CERTAIN,
    "return self.history[int(x)].add_(x)": CERTAIN,
    "return self.linear.bias.data.add_(x[0])": CERTAIN,
    "return self.total.type_as(x).add_(x)": CERTAIN,
    "return torch.dropout(self.total, 0.5, False).add_(x)": CERTAIN,
    "return (self.total if bool(x > 0) else x).add_(1)": CERTAIN,
    "y = x\nfor _ in range(int(x)):\n    y.add_(1)\n    y = self.total\nreturn y": CERTAIN,
    "parts = [x]\nparts.append(self.total)\nreturn parts[int(x)].add_(1)": POSSIBLE,
    "return torch.batch_norm(x, None, None, self.total[0], self.total[0], True, 0.1, 0.1, False)": POSSIBLE,
}


def save_script(version, arguments, body):
    module = torch.jit.script(type("Model", (Parts,), {})())  # Modules of one class would share their methods.
    module.define(f"def forward(self, {arguments}):\n{textwrap.indent(body, '    ')}\n")
    torch.jit.save(module, version / "model.pt")


@pytest.mark.parametrize("body", SCRIPTS)
def test_torchscript(version, body):
    save_script(version, "x", body)
    assert own_state_in(version) is SCRIPTS[body]


def test_a_trace_that_changes_one_of_its_constants(version):
    total = torch.zeros(1, 1)
    torch.jit.trace(lambda x: total.add_(x), torch.ones(1, 1), check_trace=False).save(str(version / "model.pt"))
    assert own_state_in(version) is CERTAIN


def test_a_traced_transformer_keeps_nothing(version):
    layer = torch.nn.TransformerEncoderLayer(1, 1, 4).eval()
    torch.jit.save(torch.jit.trace(layer, torch.ones(1, 1), check_trace=False), version / "model.pt")
    assert own_state_in(version) is NONE


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda self, x: self.norm(self.linear(x)).relu_() + self.total, NONE),
        (lambda self, x: self.total[0].add_(x[0]) + x, CERTAIN),
    ],
)
def test_exported(version, forward, expected):
    module = type("Model", (Parts,), {"forward": forward})().eval()
    torch.export.save(torch.export.export(module, (torch.ones(1, 1),)), version / "model.pt2")
    assert own_state_in(version) is expected


def save_tf(version, serve):
    """The SavedModel also has a signature that writes, which sequences do not use."""
    module = tf.Module()
    module.total = tf.Variable([[0.0]])
    module.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0)
    module.generator = tf.random.Generator.from_seed(1)
    module.add = tf.function(lambda x: module.total.assign_add(x), autograph=False)
    functions = {"serving_default": lambda x: {"y": serve(module, x)}, "train": lambda x: {"y": module.add(x)}}
    signatures = {
        name: tf.function(function, input_signature=[tf.TensorSpec([1, 1])], autograph=False)
        for name, function in functions.items()
    }
    tf.saved_model.save(module, version / "model.savedmodel", signatures)


@pytest.mark.parametrize(
    ("serve", "expected"),
    [
        (lambda m, x: x * m.total + m.table.lookup(tf.cast(x, tf.int64)) + tf.random.uniform([1]), NONE),
        (lambda m, x: tf.tensor_scatter_nd_add(x, [[0]], m.total) + tf.scatter_nd([[0]], x, [1, 1]), NONE),
        (lambda m, x: [m.add(x), x][1], CERTAIN),
        (lambda m, x: tf.cond(x[0, 0] > 0, lambda: m.add(x), lambda: x), CERTAIN),
        (lambda m, x: tf.switch_case(tf.cast(x[0, 0], tf.int32), [lambda: x, lambda: m.add(x)]), CERTAIN),
        (lambda m, x: [m.table.insert(tf.cast(x, tf.int64), x), x][1], CERTAIN),
        (lambda m, x: x + m.generator.normal([1]), POSSIBLE),
    ],
    ids=["reads", "scatters", "calls", "branches", "switches", "inserts", "draws"],
)
def test_savedmodel(version, serve, expected):
    save_tf(version, serve)
    assert own_state_in(version) is expected


@pytest.mark.parametrize(("writes", "expected"), [(False, NONE), (True, CERTAIN)])
def test_savedmodel_of_tensorflow_1(version, writes, expected):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [1, 1])
        total = v1.Variable([[0.0]], use_resource=False)
        with tf.control_dependencies([v1.assign_add(total, x)][:writes]):
            y = x + total
        session.run(total.initializer)
        v1.saved_model.simple_save(session, str(version / "model.savedmodel"), {"x": x}, {"y": y})
    assert own_state_in(version) is expected


def test_a_savedmodels_failed_step_is_seen_to_raise_and_is_not_run_again(version):
    save_tf(version, lambda m, x: tf.debugging.check_numerics(m.add(tf.ones_like(x)) / x, "zero"))
    runner = runner_of(version.parent)
    assert runner.run([request_of({"x": np.float32([[0]])})]).raised
    (response,) = runner.run([request_of({"x": np.float32([[1]])})]).results
    assert response.outputs["y"].to_array().item() == 2


def test_openvino_without_variables(version):
    openvino = import_openvino()
    x = openvino.opset13.parameter([1, 1], np.float32, name="x")
    y = openvino.opset13.relu(x)
    y.output(0).set_names({"y"})
    openvino.save_model(openvino.Model([y], [x]), version / "model.xml")
    assert own_state_in(version) is NONE


def test_onnx(version):
    write_model(version.parents[1], "m", None, onnx_model("g (float[1,1] x) => (float[1,1] y) { y = Relu(x) }"))
    assert own_state_in(version) is NONE


@pytest.mark.parametrize("kind", ["torchscript", "exported", "savedmodel", "openvino", "python"])
def test_a_model_with_a_sum_inside_it_replays_and_cannot_be_exact(tmp_path, kind):
    folder = write_summing(tmp_path, "m", kind)
    policy = recovery_policy(runner_of(folder))
    assert (policy.mode, policy.visible) == ("replay", False)
    (folder / "config.pbtxt").write_text(CONFIG + option("shoal.recovery", "exact"))
    with pytest.raises(ConfigError, match="keeps its state to itself"):
        recovery_policy(runner_of(folder))


@pytest.mark.parametrize(("operation", "mode"), [("add", "exact"), ("add_", "replay")])
def test_declared_state_does_not_hide_a_buffer_that_is_written(version, operation, mode):
    save_script(version, "x, start, sum", f"return self.total.{operation}(x), sum + x")
    (version.parent / "config.pbtxt").write_text(TENSORS + sequences(START + STATE % "", "direct {}"))
    assert recovery_policy(runner_of(version.parent)).mode == mode
