"""Requests of different lengths share one batch of an ONNX model, which sees them joined end to end.

The script needs the `onnx` package to build the model.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx.parser

import shoal

GRAPH = """
<ir_version: 9, opset_import: ["": 19]>
squares (float[N] values, int32[B] lengths) => (float[N] squared, int32[B] counted) {
    squared = Mul(values, values)
    counted = Identity(lengths)
}
"""
CONFIG = """
max_batch_size: 8
input { name: "values" data_type: TYPE_FP32 dims: -1 allow_ragged_batch: true }
output { name: "squared" data_type: TYPE_FP32 dims: -1 }
output { name: "counted" data_type: TYPE_INT32 dims: 1 reshape { shape: [] } }
batch_input { kind: BATCH_ITEM_SHAPE_FLATTEN target_name: "lengths" data_type: TYPE_INT32 source_input: "values" }
batch_output { kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "squared" source_input: "values" }
instance_group { count: 1 }
dynamic_batching { preferred_batch_size: 3 max_queue_delay_microseconds: 5000000 }
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as repository:
        Path(repository, "squares/1").mkdir(parents=True)
        Path(repository, "squares/config.pbtxt").write_text(CONFIG)
        onnx.save(onnx.parser.parse_model(GRAPH), Path(repository, "squares/1/model.onnx"))
        with shoal.serve(repository, allow_http=False, allow_grpc=False, allow_metrics=False) as server:
            rows = ([1, 2, 3], [4], [5, 6])
            for future in [server.infer_async("squares", {"values": np.float32([row])}, trace=True) for row in rows]:
                response = future.result()
                print(response["squared"].tolist(), response["counted"].item(), "batch of", response.trace.batch_size)


if __name__ == "__main__":
    main()
