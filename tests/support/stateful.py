"""Stateful models. Each keeps a running sum or a row of digits, in which a lost or doubled step shows."""

import queue

import numpy as np
import tritonclient.grpc

from tests.support.clients import infer, inputs_for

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
DIGITS = """
    import json, os
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def initialize(self, args):
            self.numbers = {}

        def execute(self, requests):
            return list(map(self.answer, requests))

        def answer(self, request):
            before = 0 if request.flags() & 1 else self.numbers.get(request.correlation_id(), 0)
            y = self.numbers[request.correlation_id()] = 10 * before + request.inputs()[0].as_numpy()
            return pb.InferenceResponse([pb.Tensor("y", y)], parameters={"pid": os.getpid()})
"""
FORWARDER = """
    import contextlib, ctypes, json, os
    from pathlib import Path
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        '''Passes each request on to a sequence, and then meets the fate that a file names, once.'''

        def execute(self, requests):
            responses = [self.forward(request) for request in requests if request.inputs()[0].as_numpy().any()]
            asked = json.loads(requests[-1].parameters())
            path, fate = Path(asked.get("fate", "/nowhere")), ""
            with contextlib.suppress(FileNotFoundError):  # Two instances may look at the same time.
                fate = path.rename(f"{path}.{len(responses)}").read_text()
            if fate:
                if fate == "raises":
                    raise RuntimeError("as told")
                ctypes.PyDLL(None).sleep(4) if fate == "holds the GIL" else os._exit(1)
            return [pb.InferenceResponse([])] * (len(requests) - len(responses)) + responses

        def forward(self, request):
            asked = json.loads(request.parameters())
            return pb.InferenceRequest(
                model_name=asked["target"], inputs=request.inputs()[:1], requested_output_names=["y"],
                correlation_id=asked["sequence"], flags=int(request.inputs()[0].as_numpy().item() == 1),
            ).exec()
"""


def sequences(body, strategy="oldest {}", idle_s=120):
    return f"sequence_batching {{ max_sequence_idle_microseconds: {int(idle_s * 1e6)} {strategy} {body} }}\n"


def step(client, model, sequence_id, x, start=False, end=False, key=None, **options):
    if key is not None:
        options["parameters"] = options.get("parameters", {}) | {"request_id": key}
    arrays = {"x": np.float32([[x]])}
    return infer(client, model, arrays, sequence_id=sequence_id, sequence_start=start, sequence_end=end, **options)


def total(*arguments, **options):
    return step(*arguments, **options).as_numpy("y").item()


class StepStream:
    """A gRPC stream on which steps are sent without waiting. `read` gives each one's `y`, or its error's text."""

    def __init__(self, client, model):
        self._client, self._model, self._replies = client, model, queue.Queue()
        client.start_stream(lambda result, error: self._replies.put(error or result))

    def send(self, sequence_id, x, start=False, end=False, **options):
        inputs = inputs_for(tritonclient.grpc, {"x": np.float32(x).reshape(1, -1)})
        flags = {"sequence_id": sequence_id, "sequence_start": start, "sequence_end": end}
        self._client.async_stream_infer(self._model, inputs, **flags, **options)

    def read(self, count):
        replies = [self._replies.get(timeout=60) for _ in range(count)]
        values = [reply.message() if isinstance(reply, Exception) else reply.as_numpy("y") for reply in replies]
        return [value.flat[0] if isinstance(value, np.ndarray) else value for value in values]
