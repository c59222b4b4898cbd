import pytest
import torch


@pytest.fixture(params=["CPU", "GPU"])
def kind(request):
    if request.param == "GPU" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param
