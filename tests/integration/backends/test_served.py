import os

import joblib
import numpy as np
import psutil
import pytest
import torch

from benchmarks.networks import ResNet
from tests.integration.backends.files import save
from tests.support.clients import infer
from tests.support.models import XY
from tests.support.serving import Served
from tests.support.stateful import IO, sequences
from tests.support.waiting import eventually
from tests.unit.backends.packages import FEATURES, install, install_example, save_classifier

RESNET = """platform: "pytorch_libtorch" max_batch_size: 4 dynamic_batching {}
optimization { cuda { graphs: true } }
input { name: "image__0" data_type: TYPE_UINT8 dims: [224, 224, 3] }
output { name: "logits__0" data_type: TYPE_FP32 dims: 1000 }"""
STATE = 'state { input_name: "total" output_name: "new" data_type: TYPE_FP32 dims: 1 }'
HAS_GPU = torch.cuda.is_available()


class RunningSum(torch.nn.Module):
    """A model that adds its input to its implicit state."""

    def forward(self, x, total):
        return x + total, x + total


class Lookup(torch.nn.Module):
    """A model that causes a fatal CUDA error for an index out of range."""

    def forward(self, x):
        return x.flatten()[x.long()]


@pytest.fixture(scope="module")
def resnet():
    return ResNet(18)


@pytest.fixture(scope="module")
def server(tmp_path_factory, resnet):
    """Starts a server with the example backend and a broken one installed. It uses a GPU if there is one."""
    repository = tmp_path_factory.mktemp("models")
    save(repository, "scripted", RESNET, resnet)
    save(
        repository,
        "exported",
        RESNET.replace('platform: "pytorch_libtorch"', ""),
        resnet,
        torch.zeros(2, 224, 224, 3, dtype=torch.uint8),
    )
    save(repository, "sum", IO + sequences(STATE), RunningSum())
    if HAS_GPU:
        save(repository, "lookup", XY, Lookup())
    save_classifier(repository, "iris")
    packages = tmp_path_factory.mktemp("packages")
    install_example(packages)
    install(packages, "broken", {"broken": "no_such_module:REGISTRATION"})
    path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    with Served(repository, env=os.environ | {"PYTHONPATH": path}) as served:
        yield served


@pytest.mark.parametrize("model", ["scripted", "exported"])
def test_a_real_resnet_gives_pytorchs_own_logits(server, resnet, model):
    images = np.random.default_rng(0).integers(0, 256, (3, 224, 224, 3), np.uint8)
    with torch.inference_mode(), server.http_client() as client:
        for batch in (images, images[:1]):
            logits = infer(client, model, {"image__0": batch}).as_numpy("logits__0")
            np.testing.assert_allclose(logits, resnet(torch.from_numpy(batch)), atol=0.05 if HAS_GPU else 1e-3)


def test_a_third_party_backend_serves_stock_clients(server):
    expected = joblib.load(server.repository / "iris/1/model.joblib").predict(FEATURES)
    with server.http_client() as http, server.grpc_client() as grpc:
        assert http.get_model_metadata("iris")["platform"] == "sklearn_joblib"
        for client in (http, grpc):
            labels = infer(client, "iris", {"features": FEATURES}).as_numpy("prediction")
            assert [label.decode() for label in labels[:, 0]] == expected.tolist()


def test_only_its_instance_imports_a_third_partys_framework(server):
    def has_sklearn(process):
        return any("/sklearn/" in region.path for region in psutil.Process(process["pid"]).memory_maps())

    status = server.status()
    assert has_sklearn(*server.instances("iris"))
    assert not any(map(has_sklearn, [status["controller"], *status["routers"]]))


def test_implicit_state(server):
    assert [server.y("sum", x, sequence_id=1, sequence_start=x == 1) for x in (1, 2, 3)] == [1, 3, 6]


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
def test_a_fatal_cuda_error_recycles_the_instance(server):
    (before,) = server.instances("lookup")
    assert server.ask("lookup", 1e6).status_code == 500
    eventually(lambda: before["pid"] not in [instance["pid"] for instance in server.instances("lookup", None)])
    assert server.y("lookup", 0) == 0
