import argparse

import pytest

from shoal.cli.flags import add_settings, settings_from
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.tokens import Tokens


@pytest.mark.parametrize("flag", ["--token-file", "--admin-token-file"])
def test_an_empty_token_flag_does_not_leave_the_server_open(flag):
    add_settings(parser := argparse.ArgumentParser())
    with pytest.raises(ConfigError, match=f"^{flag} is empty"):
        settings_from(parser.parse_args(["--model-repository=models", flag, ""]))


def test_an_empty_variable_on_a_node_does_not_leave_the_server_open():
    with pytest.raises(ConfigError, match="SHOAL_ADMIN_TOKEN holds no token"):
        Tokens().or_from({"SHOAL_ADMIN_TOKEN": " \n"})
