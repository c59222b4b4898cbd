import numpy as np
import pytest
import torch

from benchmarks.networks import ResNet
from tests.integration.backends.files import save
from tests.support.clients import infer
from tests.support.models import XY
from tests.support.serving import Served
from tests.support.stateful import IO, sequences
from tests.support.waiting import eventually

RESNET = """platform: "pytorch_libtorch" max_batch_size: 4 dynamic_batching {}
optimization { cuda { graphs: true } }
input { name: "image__0" data_type: TYPE_UINT8 dims: [224, 224, 3] }
output { name: "logits__0" data_type: TYPE_FP32 dims: 1000 }"""
STATE = 'state { input_name: "total" output_name: "new" data_type: TYPE_FP32 dims: 1 }'
HAS_GPU = torch.cuda.is_available()


class RunningSum(torch.nn.Module):
    def forward(self, x, total):
        return x + total, x + total


class Lookup(torch.nn.Module):
    def forward(self, x):
        return x.flatten()[x.long()]


@pytest.fixture(scope="module")
def resnet():
    return ResNet(18)


@pytest.fixture(scope="module")
def server(tmp_path_factory, resnet):
    """Its instances are on a GPU if there is one."""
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
    with Served(repository) as served:
        yield served


@pytest.mark.parametrize("model", ["scripted", "exported"])
def test_a_real_resnet_gives_pytorchs_own_logits(server, resnet, model):
    images = np.random.default_rng(0).integers(0, 256, (3, 224, 224, 3), np.uint8)
    with torch.inference_mode(), server.http_client() as client:
        for batch in (images, images[:1]):
            logits = infer(client, model, {"image__0": batch}).as_numpy("logits__0")
            np.testing.assert_allclose(logits, resnet(torch.from_numpy(batch)), atol=0.05 if HAS_GPU else 1e-3)


def test_implicit_state(server):
    assert [server.y("sum", x, sequence_id=1, sequence_start=x == 1) for x in (1, 2, 3)] == [1, 3, 6]


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
def test_a_fatal_cuda_error_recycles_the_instance(server):
    (before,) = server.instances("lookup")
    assert server.ask("lookup", 1e6).status_code == 500
    eventually(lambda: before["pid"] not in [instance["pid"] for instance in server.instances("lookup", None)])
    assert server.y("lookup", 0) == 0
