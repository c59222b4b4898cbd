"""Writes model folders."""

import textwrap
from pathlib import Path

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
