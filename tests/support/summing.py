"""For each backend, a model that keeps a running sum inside itself, which the START control resets."""

import sys
import warnings

import numpy as np

from tests.support.models import write_model
from tests.support.stateful import sequences
from tests.unit.backends.packages import install

TENSORS = """
input { name: "x" data_type: TYPE_FP32 dims: [1, 1] }
output { name: "y" data_type: TYPE_FP32 dims: [1, 1] }
"""
START = 'control_input { name: "start" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } }'
CONFIG = TENSORS + sequences(START, "direct {}")
PYTHON = """
    import shoal

    class Sum(shoal.Model):
        total = 0

        def infer(self, inputs):
            self.total = self.total * (1 - inputs["start"]) + inputs["x"]
            return {"y": self.total}
"""
PLUGIN = """
import shoal

REGISTRATION = shoal.BackendRegistration(name="summing", implementation="summing_plugin:Sum", files={"model.sum": ""})

class Sum(shoal.BackendModel):
    def __init__(self, path, context):
        self.total = 0

    def infer(self, inputs):
        self.total = self.total * (1 - inputs["start"]) + inputs["x"]
        return {"y": self.total}
"""


def install_plugin(folder):
    install(folder, "summing-plugin", {"summing": "summing_plugin:REGISTRATION"}, {"summing_plugin.py": PLUGIN})


def _torch_module():
    import torch

    class Sum(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1, 1))

        def forward(self, x, start):
            self.total.mul_(1 - start).add_(x)
            return self.total.clone()

    return Sum()


def write_torchscript(version):
    import torch

    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(_torch_module()), version / "model.pt")


def write_exported(version):
    import torch

    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(_torch_module(), (torch.ones(1, 1), torch.ones(1)))
        torch.export.save(program, version / "model.pt2")


def write_savedmodel(version):
    import tensorflow as tf

    module = tf.Module()
    module.total = tf.Variable([[0.0]])

    @tf.function(input_signature=[tf.TensorSpec([1, 1]), tf.TensorSpec([1])])
    def add(x, start):
        return {"y": module.total.assign(module.total * (1 - start) + x)}

    tf.saved_model.save(module, version / "model.savedmodel", signatures=add)


def import_openvino():
    sys.modules.setdefault("openvino_telemetry", None)  # Importing it reports usage to its makers.
    import openvino.opset13

    return openvino


def write_openvino(version):
    openvino = import_openvino()
    ops = openvino.opset13
    x = ops.parameter([1, 1], np.float32, name="x")
    start = ops.parameter([1], np.float32, name="start")
    info = openvino.op.util.VariableInfo()
    info.data_shape = openvino.PartialShape([1, 1])
    info.data_type = openvino.Type.f32
    info.variable_id = "total"
    variable = openvino.op.util.Variable(info)
    before = ops.read_value(ops.constant(np.zeros((1, 1), np.float32)), variable)
    total = ops.add(ops.multiply(before, ops.subtract(np.float32([1]), start)), x)
    total.output(0).set_names({"y"})
    model = openvino.Model([ops.result(total)], [ops.assign(total, variable)], [x, start])
    openvino.save_model(model, version / "model.xml", compress_to_fp16=False)


WRITERS = {
    "torchscript": write_torchscript,
    "exported": write_exported,
    "savedmodel": write_savedmodel,
    "openvino": write_openvino,
    "python": lambda version: write_model(version.parents[1], version.parent.name, None, PYTHON),
    "third_party": lambda version: (version / "model.sum").touch(),
}


def write_summing(repository, name, kind, config=CONFIG):
    version = repository / name / "1"
    version.mkdir(parents=True)
    (version.parent / "config.pbtxt").write_text(config)
    WRITERS[kind](version)
    return version.parent
