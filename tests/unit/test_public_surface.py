"""The released Python names, settings and flags. A release may add to them, but not change them."""

import functools
import inspect
import re
from unittest import mock

import msgspec
import pytest

import shoal
import shoal.app
from shoal.cli.main import main
from shoal.monitoring import metrics
from shoal.monitoring.metrics import Exposition
from shoal_cluster.config.options import ModelOptions
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime import gpus
from shoal_protos.model_config_pb2 import ModelConfig
from tests.support.surface import RELEASED

POSITIONAL = inspect.Parameter.POSITIONAL_OR_KEYWORD


def parameters_of(function):
    return {name: (p.kind, p.default) for name, p in inspect.signature(function).parameters.items()}


@pytest.mark.parametrize(("path", "arguments"), RELEASED["python"].items())
def test_a_python_name_takes_its_released_arguments(path, arguments):
    assert path.partition(".")[0] in shoal.__all__
    found = functools.reduce(getattr, path.split("."), shoal)
    if arguments is not None:
        released, now = parameters_of(eval(f"lambda {arguments}: None")), parameters_of(found)
        assert released.items() <= now.items()
        in_order = [name for name, (kind, _) in released.items() if kind is POSITIONAL]
        assert list(now)[: len(in_order)] == in_order
        inspect.signature(found).bind(*in_order)  # A new argument must be optional.


@pytest.mark.parametrize(("name", "fields"), RELEASED["fields"].items())
def test_a_class_has_its_released_fields_in_order(name, fields):
    now = [field for field in parameters_of(getattr(shoal, name)) if not field.startswith("_")]
    assert now[: len(fields)] == fields


@pytest.mark.parametrize(("name", "code"), RELEASED["errors"].items())
def test_an_error_has_its_released_code(name, code):
    error = getattr(shoal, name)("text")
    assert isinstance(error, shoal.ShoalError) and name in shoal.__all__
    assert (error.code, error.retryable) == (code, name in ("Unavailable", "OverLimit"))


def test_every_public_name_is_listed():
    listed = {path.partition(".")[0] for kind in ("python", "fields", "errors") for path in RELEASED[kind]}
    assert listed == set(shoal.__all__)


def test_settings_and_parameters_have_their_released_defaults():
    assert msgspec.to_builtins(Settings.from_mapping({})) == RELEASED["settings"]
    assert msgspec.to_builtins(ModelOptions.of(ModelConfig())) == RELEASED["parameters"]


def test_the_serve_application_takes_its_released_args():
    assert shoal.app.build(RELEASED["settings"] | {"host_policies": {"all": RELEASED["host_policy"]}})
    for name, choices in RELEASED["choices"].items():
        assert [getattr(Settings.from_mapping({name: choice}), name) for choice in choices] == choices


@pytest.mark.parametrize(("command", "flags"), RELEASED["commands"].items())
def test_a_command_takes_its_released_flags(command, flags, capsys):
    if command == "serve":
        flags = [*flags, *(f"--{name.replace('_', '-')}" for name in RELEASED["settings"] if name != "host_policies")]
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(flags) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_a_gpu_has_its_released_metrics(monkeypatch):
    monkeypatch.setattr(gpus, "pynvml", mock.MagicMock(NVMLError=LookupError))
    monkeypatch.setattr(gpus, "_gpus", lambda: {"uuid": "handle"})
    metrics.describe_machine(page := Exposition())
    assert set(RELEASED["gpu_metrics"]) <= set(re.findall(r"# TYPE (\w+)", page.text()))
