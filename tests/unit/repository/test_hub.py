import pytest

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository import hub


@pytest.mark.parametrize("source", ["org/name", "org/name@refs/pr/1", "name", "/home/a@b/name"])
def test_a_model_is_served_under_its_last_name(source):
    assert hub.name_of(source) == "name"


def test_two_models_of_one_name_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="both be served as 'name'"):
        hub.write_configs(Settings(model=["a/name", "b/name"]), tmp_path)
