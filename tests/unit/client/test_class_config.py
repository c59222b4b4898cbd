"""Tests the config that `Server.load` writes for a class."""

import contextlib
from types import SimpleNamespace

import pytest

import shoal
from shoal_cluster.config.document import Document


def loaded_config(**options):
    """Returns the parsed config that `load` sends to the server."""
    sent = []

    async def load_class(model, config, model_class):
        sent.append(config)

    server = shoal.Server(SimpleNamespace(load_class=load_class), None, contextlib.ExitStack())
    server.load(shoal.Model, name="m", inputs={"x": ("FP32", [1])}, outputs={"y": ("FP32", [1])}, **options)
    return Document("m", "config.pbtxt", *sent).parse()


@pytest.mark.parametrize(
    ("text", "scheduler"),
    [
        ("", "dynamic_batching"),
        ("# sequence_batching is not wanted", "dynamic_batching"),
        ('parameters { key: "use_batching" value { string_value: "dynamic_batching {}" } }', "dynamic_batching"),
        ('input { name: "no_batching" data_type: TYPE_FP32 dims: 1 }', "dynamic_batching"),
        ("sequence_batching {}", "sequence_batching"),
    ],
)
def test_the_scheduler_is_decided_from_the_parsed_config(text, scheduler):
    assert loaded_config(config=text).WhichOneof("scheduling_choice") == scheduler


def test_the_users_own_dynamic_batching_is_kept():
    config = loaded_config(config="dynamic_batching { max_queue_delay_microseconds: 7 }")
    assert config.dynamic_batching.max_queue_delay_microseconds == 7


def test_a_model_without_a_batch_dimension_gets_no_batcher():
    assert loaded_config(max_batch_size=0).WhichOneof("scheduling_choice") is None


def test_a_config_that_does_not_parse_is_refused_with_its_line():
    with pytest.raises(shoal.ConfigError, match=r"model 'm': config\.pbtxt:2: .*dynamic_bacthing"):
        loaded_config(config="# The next line is misspelled.\ndynamic_bacthing {}")
