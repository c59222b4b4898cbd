"""Writes model folders."""

import textwrap
from pathlib import Path

import numpy as np
import onnx.numpy_helper
import onnx.parser

ROOT = Path(__file__).parents[2]
PROBE = (Path(__file__).parent / "probe_model.py").read_text()
XY = """
max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: -1 }
output { name: "y" data_type: TYPE_FP32 dims: -1 }
"""


def write_model(repository, name, config, source=PROBE, version=1, files=()):
    folder = Path(repository, name)
    (folder / str(version)).mkdir(parents=True, exist_ok=True)
    if isinstance(source, bytes):
        (folder / f"{version}/model.onnx").write_bytes(source)
    else:
        (folder / f"{version}/model.py").write_text(textwrap.dedent(source))
    if config is not None:
        (folder / "config.pbtxt").write_text(config)
    for path, data in dict(files).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    return folder


def scaler(factor):
    return f"""
        import shoal

        class Scaler(shoal.Model):
            def infer(self, inputs):
                return {{"y": {factor} * inputs["x"]}}
    """


def onnx_model(graph):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> {graph}').SerializeToString()


def option(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


def onnx_scaler(factor, weight_bytes=0):
    """Multiplies by a factor, which it reads from a table of weights of about this size."""
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19]> g (float[n, m] x) => (float[n, m] y) {'
        "zero = Sub(x, x) place = Cast <to = 7> (zero) factor = Gather(table, place) y = Mul(x, factor) }"
    )
    table = np.full(weight_bytes // 4 + 1, factor, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    return model.SerializeToString()
