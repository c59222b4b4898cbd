import argparse

import pytest

from shoal.cli.flags import add_settings, settings_from
from shoal_cluster.core.errors import ConfigError


def parse(line):
    add_settings(parser := argparse.ArgumentParser())
    return settings_from(parser.parse_args(["--model-repository=models", *line.split()]))


@pytest.mark.parametrize(
    ("line", "setting", "value"),
    [
        ("--strict-model-config=false", "disable_auto_complete_config", False),
        ("--strict-model-config true", "disable_auto_complete_config", True),
        ("--backend-config=onnxruntime,default-max-batch-size=16", "default_max_batch_size", 16),
        ("--cache-config local,size=4096", "response_cache_byte_size", 4096),
        ("--grpc-max-connection-age=1500", "grpc_max_connection_age_secs", 1.5),
        ("--log-info=0", "log_info", False),
        ("--model-control-mode=EXPLICIT --grpc-use-ssl=false", "model_control_mode", "explicit"),
    ],
)
def test_a_flag_is_honoured_without_a_warning(line, setting, value, capsys):
    assert getattr(parse(line), setting) == value and not capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    ["--pinned-memory-pool-byte-size 1", "--backend-config=python,a=b", "--rest_api_timeout_in_ms=1"],
)
def test_a_flag_that_only_tunes_draws_a_warning(line, capsys):
    assert parse(line) == parse("")
    assert line[:16] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "remedy"),
    [("--grpc-use-ssl", "--tls-cert"), ("--ssl_config_file=a", "--tls-cert"), ("--http-restricted-api=a", "--token")],
)
def test_a_flag_that_guards_the_server_is_refused_with_the_equivalent(flag, remedy):
    with pytest.raises(ConfigError, match=f"{flag.partition('=')[0]} is not supported.*{remedy}"):
        parse(flag)
