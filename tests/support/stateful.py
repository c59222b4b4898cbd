"""Stateful models. Each keeps a running sum, in which a lost or doubled step shows."""

import numpy as np

from tests.support.clients import infer

IO = """
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
"""
CONTROLS = """
    control_input { name: "start" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }
    control_input { name: "end" control { kind: CONTROL_SEQUENCE_END bool_false_true: [false, true] } }
    control_input { name: "ready" control { kind: CONTROL_SEQUENCE_READY fp32_false_true: [-1, 1] } }
    control_input { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
"""
STATE = 'state { input_name: "sum" output_name: "new_sum" data_type: TYPE_FP32 dims: 1 %s }'
ONNX_SUM = (
    "g (float[N,1] x, float[N,1] sum) => (float[N,1] y, float[N,1] new_sum) { y = Add(x, sum) new_sum = Identity(y) }"
)

IMPLICIT = """
    import json, os, time
    from pathlib import Path
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            self.rows = [{t.name(): t.as_numpy().item() for t in request.inputs()} for request in requests]
            return [self.answer(request, row) for request, row in zip(requests, self.rows)]

        def answer(self, request, row):
            if gate := json.loads(request.parameters()).get("gate"):
                Path(f"{gate}.entered").write_text(str(os.getpid()))
                while not Path(gate).exists():
                    time.sleep(0.002)
            if row["x"] < 0:
                return pb.InferenceResponse(error=pb.TritonError("negative"))
            total = pb.get_input_tensor_by_name(request, "sum").as_numpy() + row["x"]
            facts = {"pid": os.getpid(), "rows": json.dumps(self.rows)}
            return pb.InferenceResponse([pb.Tensor("y", total), pb.Tensor("new_sum", total)], parameters=facts)
"""
PRIVATE = """
    import numpy as np
    import shoal

    class Private(shoal.Model):
        def load(self, context):
            self.sums = {}

        def infer(self, inputs):
            ids = inputs["id"][:, 0].tolist()
            for sequence_id, x in zip(ids, inputs["x"][:, 0]):
                self.sums[sequence_id] = self.sums.get(sequence_id, 0) + x
            return {"y": np.float32([[self.sums[sequence_id]] for sequence_id in ids])}

        def sequence_ended(self, sequence_id, reason):
            print("ended", sequence_id, reason, flush=True)
            del self.sums[sequence_id]
"""
SNAPSHOTS = (
    PRIVATE
    + """
        def snapshot(self, sequence_id):
            return np.float32(self.sums[sequence_id]).tobytes()

        def restore(self, sequence_id, snapshot):
            self.sums[sequence_id] = np.frombuffer(snapshot, np.float32)[0]
"""
)


def sequences(body, strategy="oldest {}", idle_s=120):
    return f"sequence_batching {{ max_sequence_idle_microseconds: {int(idle_s * 1e6)} {strategy} {body} }}\n"


def step(client, model, sequence_id, x, start=False, end=False, key=None, **options):
    if key is not None:
        options["parameters"] = options.get("parameters", {}) | {"request_id": key}
    arrays = {"x": np.float32([[x]])}
    return infer(client, model, arrays, sequence_id=sequence_id, sequence_start=start, sequence_end=end, **options)


def total(*arguments, **options):
    return step(*arguments, **options).as_numpy("y").item()
