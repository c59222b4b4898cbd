"""OpenVINO through the server, against the library that trained the model."""

import ml_dtypes
import numpy as np
import pytest
import torch
from sklearn import datasets

from shoal.cli.main import main
from shoal_cluster.backends.openvino.backend import openvino
from tests.support.clients import infer
from tests.support.models import onnx_model, option
from tests.support.specs import request_of, runner_of

X, CLASSES = datasets.load_iris(return_X_y=True)
X = X.astype(np.float32)
TENSORS = 'input { name: "x" data_type: TYPE_FP32 dims: 4 } output { name: "y" data_type: TYPE_FP32 dims: 3 }\n'
WHOLE_BATCHES = "g (float[4,4] x) => (float[4,4] y) <int64[2] s = {4,4}> { flat = Reshape(x, s) y = Neg(flat) }"


def save(model, folder, config=""):
    openvino.save_model(model, folder / "1/model.xml", compress_to_fp16=False)
    (folder / "config.pbtxt").write_text('backend: "openvino" ' + config)
    return folder


def converted(graph):
    return openvino.Core().read_model(onnx_model(graph))


def run(folder, x):
    (response,) = runner_of(folder).run([request_of({"x": x})]).results
    return response.outputs["y"].to_array()


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
    optimizer = torch.optim.Adam(network.parameters(), 0.05)
    with torch.enable_grad():
        for _ in range(100):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(torch.tensor(X)), torch.tensor(CLASSES)).backward()
            optimizer.step()
    return network.requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "rows", "config"),
    [
        ("unlisted", -1, ""),
        (
            "freed",
            1,
            "max_batch_size: 8 " + TENSORS + option("PERFORMANCE_HINT", "latency") + option("NUM_STREAMS", "auto"),
        ),
        (
            "padded",
            8,
            "max_batch_size: 8 " + TENSORS + option("ENABLE_BATCH_PADDING", "yes") + option("NUM_STREAMS", "NUMA"),
        ),
    ],
    ids=["unlisted", "freed", "padded"],
)
def test_a_trained_network_gives_pytorchs_answer(server, trained, name, rows, config):
    model = openvino.convert_model(trained, example_input=torch.tensor(X[:1]), input=[rows, 4])
    model.input().get_tensor().set_names({"x"})
    model.output().get_tensor().set_names({"y"})
    assert main(["check", str(save(model, server.repository / name, config))]) == 0
    server.load(name)
    got = infer(server.grpc_client(), name, {"x": X[::50]}).as_numpy("y")
    server.unload(name)
    np.testing.assert_allclose(got, trained(torch.tensor(X[::50])), atol=1e-4)
    assert got.argmax(1).tolist() == [0, 1, 2]


@pytest.mark.parametrize("parameter", ["ENABLE_BATCH_PADDING", "SKIP_OV_DYNAMIC_BATCHSIZE"])
def test_a_model_that_needs_whole_batches_is_padded_or_names_the_remedy(tmp_path, capsys, parameter):
    config = "max_batch_size: 4 " + TENSORS.replace("3 }", "4 }")
    assert main(["check", str(save(converted(WHOLE_BATCHES), tmp_path, config))]) == 1
    assert "ENABLE_BATCH_PADDING" in capsys.readouterr().out
    save(converted(WHOLE_BATCHES), tmp_path, config + option(parameter, "YES"))
    assert run(tmp_path, X[:3]).tolist() == (-X[:3]).tolist()


@pytest.mark.parametrize(
    ("given", "wanted"),
    [(np.float32, ml_dtypes.bfloat16), (ml_dtypes.bfloat16, np.float32), (np.float16, np.int8), (np.uint8, bool)],
)
def test_a_tensor_keeps_its_type(tmp_path, given, wanted):
    source, target = (openvino.Type.bf16 if t is ml_dtypes.bfloat16 else openvino.Type(t) for t in (given, wanted))
    x = openvino.opset13.parameter([-1, 2], source, name="x")
    (y := openvino.opset13.convert(x, target)).output(0).get_tensor().set_names({"y"})
    got = run(save(openvino.Model([y], [x]), tmp_path), np.array([[1, 3]], given))
    assert got.dtype == wanted and got.tolist() == np.array([[1, 3]], wanted).tolist()


def test_an_output_whose_first_size_is_not_the_rows_is_not_split(tmp_path):
    graph = "g (float[N,2] x) => (int64[M,2] y) { found = NonZero(x) y = Transpose(found) }"
    assert run(save(converted(graph), tmp_path), np.float32([[0, 0], [1, 1], [0, 0]])).tolist() == [[1, 0], [1, 1]]
