import pytest

from tests.support import stateful
from tests.support.models import XY, option, scaler, write_model
from tests.support.serving import Served

LEVELS = "dynamic_batching { priority_levels: 3 default_priority_level: 2 }"
WIDE = XY.replace("8", "64") + LEVELS
ROWS = """
    import time
    import numpy as np, shoal

    class Rows(shoal.Model):
        '''Takes 10 ms for a row, and gives it back with the size of its batch. It raises for a negative row.'''

        def infer(self, inputs):
            x = inputs["x"][:, :1]
            time.sleep(0.01 * len(x))
            assert (x >= 0).all(), "a row is negative"
            return {"y": np.hstack([x, np.full_like(x, len(x))])}
"""
BY_REQUEST = """
    import time
    import numpy as np, triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            arrays = [request.inputs()[0].as_numpy() for request in requests]
            rows = sum(map(len, arrays))
            time.sleep(0.01 * rows)
            return [pb.InferenceResponse([pb.Tensor("y", np.hstack([%s, np.full_like(x, rows)]))]) for x in arrays]
"""
RAGGED_OUTPUT = ROWS.replace("np.hstack([x, np.full_like(x, len(x))])", "np.tile(x, int(x.max()))")
WORDS = """
    import numpy as np, shoal

    class Words(shoal.Model):
        def infer(self, inputs):
            counts = np.int32([[len(text.split())] for (text,) in inputs["text"]])
            return {"echo": inputs["text"], "prompt_tokens": counts}
"""
WORDS_CONFIG = """
max_batch_size: 4
input { name: "text" data_type: TYPE_STRING dims: 1 }
output { name: "echo" data_type: TYPE_STRING dims: 1 }
output { name: "prompt_tokens" data_type: TYPE_INT32 dims: 1 }
dynamic_batching {}
"""
ADDER = """
    import numpy as np, triton_python_backend_utils as pb

    class TritonPythonModel:
        '''Adds each request's rows to a sequence, and gives the total for each row.'''

        def execute(self, requests):
            return [self.add(request.inputs()[0].as_numpy()) for request in requests]

        def add(self, x):
            inputs = [pb.Tensor("x", x.sum(keepdims=True))]
            call = pb.InferenceRequest(model_name="sum", inputs=inputs, requested_output_names=["y"], correlation_id=77)
            y = call.exec().output_tensors()[0].as_numpy()
            return pb.InferenceResponse([pb.Tensor("y", np.full_like(x, y.item()))])
"""
TENANTS = """
alice: {token_file: alice, weight: 3}
bob: {token_file: bob}
slow: {token_file: slow, max_requests_per_sec: 0.01, models: [rows]}
few: {token_file: few, max_sequences: 2}
humble: {token_file: humble, priority: lowest}
"""


def ensemble_of(model):
    maps = 'input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }'
    return f'platform: "ensemble" ensemble_scheduling {{ step {{ model_name: "{model}" model_version: -1 {maps} }} }}'


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    models, secrets = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("secrets")
    write_model(models, "rows", WIDE, ROWS)
    write_model(models, "triton_rows", WIDE, BY_REQUEST % "x")
    write_model(models, "shares", WIDE, BY_REQUEST % "x / x.sum()")
    write_model(models, "longest", WIDE, RAGGED_OUTPUT)
    write_model(models, "words", WORDS_CONFIG + "response_cache { enable: true }", WORDS)
    write_model(models, "adder", XY + "dynamic_batching {}", ADDER)
    write_model(models, "sum", stateful.IO + stateful.sequences(stateful.CONTROLS), stateful.PRIVATE)
    write_model(models, "piped_rows", XY.replace("8", "64") + ensemble_of("rows"))
    both = XY + "version_policy { all {} }" + option("shoal.traffic", "{1: 1, 2: 1}")
    for version in (1, 2):
        write_model(models, "either", both, scaler(version), version)
    write_model(models, "piped_either", XY + ensemble_of("either"))
    write_model(models, "piped_sum", stateful.IO + ensemble_of("sum"))
    for name in ("alice", "bob", "slow", "few", "humble", "admin"):
        (secrets / name).write_text(name)
    (secrets / "tenants.yaml").write_text(TENANTS)
    flags = [f"--tenant-file={secrets}/tenants.yaml", f"--admin-token-file={secrets}/admin"]
    with Served(models, *flags, "--routers=2", "--response-cache-byte-size=100000") as served:
        served._headers = {"Authorization": "Bearer admin"}
        yield served
