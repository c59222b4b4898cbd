import torch

from shoal_cluster.backends.transformers import packed


def encoder():
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4, bias=False))
    model.device, x = torch.device("cpu"), torch.rand(5, 3, 8).transpose(0, 1)
    return model.requires_grad_(False), lambda: model(x).numpy()


def test_packed_weights_give_the_same_numbers(caplog):
    model, probe = encoder()
    expected = probe()
    packed.pack_weights(model, probe)
    assert "forward" in vars(model[0]) and abs(probe() - expected).max() < 1e-5 and not caplog.text


def test_kernels_that_give_other_numbers_are_not_used(monkeypatch, caplog):
    model, probe = encoder()
    expected, linear = probe(), packed._linear
    monkeypatch.setattr(packed, "_linear", lambda *arguments: 1.01 * linear(*arguments))
    packed.pack_weights(model, probe)
    assert (probe() == expected).all() and "slower kernels" in caplog.text
