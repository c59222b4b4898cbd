import pickle

import pytest

from shoal_cluster.controller.checkpoint import DeploymentSpec, unpack_deployment
from shoal_cluster.core import formats
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.formats import FormatMismatch, pack
from shoal_cluster.core.packed_settings import PackedSettings
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tokens import Tokens
from shoal_cluster.runtime.subscription import pack_answer, unpack_answer

SETTINGS = Settings.from_mapping({"name": "s", "host_policies": {"p": {"cpus": 2, "labels": {"a": "b"}}}})
DEPLOYMENT = DeploymentSpec(SETTINGS, 1.5, "node", False, Tokens(frozenset([b"\xff\x00"])))


@pytest.mark.parametrize(("sent", "received"), [(DEPLOYMENT, DEPLOYMENT), (PackedSettings(SETTINGS), SETTINGS)])
def test_settings_cross_between_processes_of_one_format_only(sent, received, monkeypatch):
    data = pickle.dumps(sent)
    assert pickle.loads(data) == received and b"HostPolicy" not in data
    monkeypatch.setattr(formats, "FORMAT_VERSION", 99)
    with pytest.raises(FormatMismatch, match="this release of Shoal has version 99"):
        pickle.loads(data)


def test_a_stored_deployment_outlasts_added_and_removed_settings():
    stored = pack({"settings": {"name": "s", "since_removed": 1}, "built_at": 1.0, "node_id": "", "on_head": True})
    assert unpack_deployment(stored).settings == Settings(name="s")


def test_an_answer_carries_its_value_or_its_kind_of_error(monkeypatch):
    answer = pack_answer({1: b"x"})
    assert unpack_answer(answer) == {1: b"x"}
    assert unpack_answer(pack_answer(None)) is None
    with pytest.raises(ConfigError, match=r"bad \\ud800"):
        unpack_answer(pack_answer(ConfigError("bad \ud800")))
    monkeypatch.setattr(formats, "FORMAT_VERSION", 99)
    with pytest.raises(FormatMismatch, match="the server's controller has format version"):
        unpack_answer(answer)
