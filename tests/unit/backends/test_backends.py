import ml_dtypes
import numpy as np
import pytest

from shoal_cluster.backends.execution import BufferedExecution
from shoal_cluster.backends.warmup import warm_up
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.request import Failure
from tests.support.models import XY, onnx_model, option, scaler, write_model
from tests.support.pipelines import DECOUPLED
from tests.support.specs import request_of, runner_of

X = np.array([[1, 2]], np.float32)


def outputs(runner, *requests):
    results = runner.run([request_of(r) if isinstance(r, dict) else r for r in requests]).results
    return [
        result.message if isinstance(result, Failure) else {n: t.to_array().tolist() for n, t in result.outputs.items()}
        for result in results
    ]


def model_returning(expression):
    return f"""
        import numpy as np, shoal

        class M(shoal.Model):
            def infer(self, inputs):
                x = inputs.get("x")
                return {expression}
    """


def triton_model(body):
    return "import json, numpy as np, triton_python_backend_utils as pb\nclass TritonPythonModel:\n" + body


def test_a_model_gets_the_batch_joined_and_each_request_its_own_rows(tmp_path):
    runner = runner_of(write_model(tmp_path, "m", XY, model_returning('{"y": x + len(x)}')))
    assert outputs(runner, {"x": X}, {"x": np.zeros((2, 2), np.float32)}) == [{"y": [[4, 5]]}, {"y": [[3, 3], [3, 3]]}]


def test_reshape_shows_the_model_and_the_client_their_own_shapes(tmp_path):
    config = """max_batch_size: 4
        input { name: "x" data_type: TYPE_FP32 dims: [-1, 4] reshape { shape: [-1, 2, 2] } }
        output { name: "y" data_type: TYPE_INT64 dims: 1 reshape { shape: [] } }"""
    runner = runner_of(write_model(tmp_path, "m", config, model_returning('{"y": np.full(len(x), x.ndim)}')))
    assert outputs(runner, {"x": np.zeros((1, 3, 4), np.float32)}) == [{"y": [[4]]}]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ('{"y": x.astype(float)}', "as FP64[1,2], but its config says FP32[-1,-1]"),
        ('{"y": x[:, 0]}', "as FP32[1]"),
        ('{"y": x[:1]}', "for a batch of 2 rows"),
        ('{"Y": x}', "but not ['y']"),
        ("x", "return a dict"),
        ('{"y": x + 1j}', "cannot be sent"),
        ("1 / 0", "ZeroDivisionError"),
        ("__import__('sys').exit(3)", "SystemExit"),
    ],
)
def test_a_wrong_output_fails_the_batch_with_the_reason(tmp_path, expression, expected):
    runner = runner_of(write_model(tmp_path, "m", XY, model_returning(expression)))
    assert [expected in message for message in outputs(runner, {"x": X}, {"x": X})] == [True, True]


def test_output_checks_can_be_turned_off(tmp_path):
    config = XY + option("shoal.check_outputs", "false")
    assert outputs(runner_of(write_model(tmp_path, "m", config, model_returning('{"y": x[:, 0]}'))), {"x": X}) == [
        {"y": [1]}
    ]


def test_a_triton_model_completes_its_config_imports_its_neighbours_and_may_be_async(tmp_path):
    source = "from .helper import SUFFIX\nimport shared_helper\n" + triton_model("""
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_STRING", "dims": [1]})
        config.add_output({"name": "y", "data_type": "TYPE_STRING", "dims": [2]})
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        return config

    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.dims = pb.get_output_config_by_name(config, "y")["dims"]
        self.dtype = pb.triton_string_to_numpy(config["output"][0]["data_type"])

    async def execute(self, requests):
        texts = [pb.get_input_tensor_by_name(r, "x").as_numpy()[0, 0] for r in requests]
        rows = [np.array([[text + SUFFIX, self.dims]], self.dtype) for text in texts]
        return [pb.InferenceResponse([pb.Tensor("y", row), pb.Tensor("extra", row)]) for row in rows]
    """)
    files = {"1/helper.py": b"SUFFIX = b'!'", "shared_helper.py": b""}
    runner = runner_of(write_model(tmp_path, "m", None, source, files=files))
    assert list(runner.spec.config.dynamic_batching.preferred_batch_size) == [4]
    assert outputs(runner, {"x": [[b"\xffhi"]]}) == [{"y": [[b"\xffhi!", b"[2]"]]}]


def test_a_triton_model_may_change_its_input_use_dlpack_and_answer_through_its_sender(tmp_path):
    source = triton_model("""
    def execute(self, requests):
        x = requests[0].inputs()[0]
        x.as_numpy()[:] += 1
        requests[0].get_response_sender().send(pb.InferenceResponse([pb.Tensor.from_dlpack("y", x.to_dlpack())]), 1)
        return [None]
    """)
    runner = runner_of(write_model(tmp_path, "m", XY, source))
    assert outputs(runner, {"x": X}) == [{"y": [[2, 3]]}]
    assert "1 responses for 2 requests" in outputs(runner, {"x": X}, {"x": X})[0]


def test_an_onnx_file_needs_no_config(tmp_path):
    graph = "g (float[N,K] x, int64[N] n) => (float[N,K] y, int64[N] m) { y = Neg(x) m = Neg(n) }"
    runner = runner_of(write_model(tmp_path, "m", None, onnx_model(graph)))
    config = runner.spec.config
    assert (config.platform, config.max_batch_size, config.instance_group[0].count) == ("onnxruntime_onnx", 4, 2)
    assert config.HasField("dynamic_batching")
    requests = request_of({"x": X, "n": [[5]]}), request_of({"x": X, "n": [[6]]}, outputs=("m",))
    assert outputs(runner, *requests) == [{"y": [[-1, -2]], "m": [[-5]]}, {"m": [[-6]]}]


@pytest.mark.parametrize(
    ("tensor", "value"),
    [
        ("string[2]", np.array(["é".encode(), b""], object)),
        ("float16[2]", np.array([1.5, 2], np.float16)),
        ("bfloat16[2]", np.array([1.5, 2], ml_dtypes.bfloat16)),
        ("float", np.array([3], np.float32)),
    ],
)
def test_onnx_types_and_scalars(tmp_path, tensor, value):
    runner = runner_of(
        write_model(tmp_path, "m", None, onnx_model(f"g ({tensor} x) => ({tensor} y) {{ y = Identity(x) }}"))
    )
    assert runner.spec.max_batch_size == 0
    assert outputs(runner, {"x": value}) == [{"y": value.tolist()}]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (XY, r"shape \[-1,2\] in the ONNX file but \[-1,-1\]"),
        (XY.replace("-1", "2").replace("FP32", "INT8"), "is FP32 in the ONNX file"),
        (XY.replace('"x"', '"z"'), "input 'z' is not in the ONNX file"),
    ],
)
def test_a_config_that_contradicts_the_onnx_file_fails_the_load(tmp_path, config, expected):
    with pytest.raises(ConfigError, match=expected):
        runner_of(write_model(tmp_path, "m", config, onnx_model("g (float[N,2] x) => (float[N,2] y) { y = Neg(x) }")))


def test_warm_up_runs_its_samples_and_its_failure_fails_the_load(tmp_path):
    sample = """model_warmup {
        name: "w" batch_size: 3 count: 2 inputs { key: "x" value { data_type: TYPE_FP32 dims: 2 %s } } }"""
    source = model_returning('(self.__dict__.setdefault("seen", []).append(x.tolist()), {"y": x + len(self.seen)})[1]')
    folder = write_model(tmp_path, "m", XY + sample % 'input_data_file: "x"', source, files={"warmup/x": X.tobytes()})
    runner = runner_of(folder)
    warm_up(runner, folder)
    assert outputs(runner, {"x": X}) == [{"y": [[4, 5]]}]
    folder = write_model(tmp_path, "bad", XY + sample % "random_data: true", scaler("1 / 0"))
    with pytest.raises(ConfigError, match=r"warm-up 'w' failed.*ZeroDivisionError"):
        warm_up(runner_of(folder), folder)


def test_a_model_that_answers_through_its_senders_need_not_return_a_list(tmp_path):
    source = """
import triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            y = pb.Tensor("y", -pb.get_input_tensor_by_name(request, "x").as_numpy())
            request.get_response_sender().send(pb.InferenceResponse([y]), flags=1)
"""
    runner = runner_of(write_model(tmp_path, "m", XY, source))
    [result] = runner.run([request_of({"x": np.ones((1, 1), np.float32)})]).results
    assert result.outputs["y"].to_array().tolist() == [[-1]]


EXECUTE = "    def execute(self, requests): ...\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (scaler(2), False),
        (onnx_model("g (float[N,M] x) => (float[N,M] y) { y = Neg(x) }"), False),
        (triton_model(EXECUTE), False),
        (triton_model(EXECUTE + "    def is_ready(self): return False"), True),
        (triton_model(EXECUTE + "    def initialize(self, args): self.is_ready = lambda: False"), True),
    ],
    ids=["model", "onnx-on-cpu", "triton", "triton-with-hook", "triton-with-late-hook"],
)
def test_a_backend_says_whether_it_has_a_readiness_check(tmp_path, source, expected):
    backend = runner_of(write_model(tmp_path, "m", XY, source)).backend
    assert (backend.has_readiness_check, backend.is_healthy()) == (expected, not expected)


DECORATED = """
    import functools
    import shoal

    def logged(method):
        return functools.wraps(method)(lambda *arguments: method(*arguments))

    class Twice(shoal.Model):
        @logged
        def infer(self, inputs):
            yield from [{"y": inputs["x"]}] * 2
"""


def test_a_decorated_generator_streams_if_its_config_is_decoupled_and_else_names_that_remedy(tmp_path):
    request = request_of({"x": np.float32([[1]])})
    (failure,) = runner_of(write_model(tmp_path, "plain", XY, DECORATED)).run([request]).results
    assert "make the config decoupled" in failure.message
    runner = runner_of(write_model(tmp_path, "streams", XY + DECOUPLED, DECORATED))
    runner.run([request], execution := BufferedExecution(1))
    while iterations := runner.backend.iterations:
        iterations.run(iterations.next_batch())
    assert [bool(response.outputs) for response in execution.wait()[0]] == [True, True, False]


HIDDEN = """
    import shoal

    class Hidden(shoal.Model):
        def infer(self, inputs):
            return self.twice(inputs)

        {} def twice(self, inputs):
            for _ in range(2):
                yield {{"y": inputs["x"]}}
"""


@pytest.mark.parametrize("source", [HIDDEN.format("async"), HIDDEN.replace("{} ", "").format()])
def test_a_decoupled_model_streams_the_generator_that_infer_returns(tmp_path, source):
    runner = runner_of(write_model(tmp_path, "m", XY + DECOUPLED, source))
    (responses,), _ = runner.run_whole([request_of({"x": np.float32([[1]])})])
    assert [bool(response.outputs) for response in responses] == [True, True, False]
