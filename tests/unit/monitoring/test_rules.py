import logging

import pytest

from shoal_cluster.controller.checkpoint import Checkpoint, Deployment
from shoal_cluster.controller.metrics import share_of
from shoal_cluster.core import logs
from shoal_cluster.core.errors import ConfigError, InvalidRequest
from shoal_cluster.core.settings import Settings
from shoal_cluster.scheduling.routing_table import Report
from shoal_cluster.scheduling.statistics import Counts


def test_every_node_is_reported_by_exactly_one_endpoint():
    def counted(successes):
        return {"m": {1: Counts(successes=successes)}}

    state = Checkpoint(Deployment(Settings(), 0, "", on_head=True))
    state.counted = {"r1": ("a", counted(1)), "r2": ("b", counted(2)), "r3": ("b", counted(4)), "s": ("c", counted(8))}
    state.departed = {"b": counted(16), "": counted(32)}
    endpoints = [("a", "x:1"), ("b", "y:1"), ("b", "y:2")]
    reports = [Report(about={"node": node, "metrics": address}) for node, address in endpoints]
    shares = [share_of(state, reports, *endpoint).tallies for endpoint in endpoints]
    successes = [{node: tally.statistics["m"][1].successes for node, tally in share.items()} for share in shares]
    assert successes == [{"": 1, "c": 8}, {"": 22}, {}]


def test_half_a_surrogate_pair_is_a_bad_setting():
    with pytest.raises(InvalidRequest):
        Settings().live_settings().with_logs({"log_format": "\ud800"})


def test_text_from_outside_cannot_forge_a_log_line():
    record = logging.makeLogRecord({"levelname": "INFO", "msg": "größe\nERROR forged\r\x1b[2J"})
    assert logs._handler.format(record) == "INFO größe\n  ERROR forged\\r\\x1b[2J"


@pytest.mark.parametrize("flag", ["mode=triton", "level=TIMESTAMPS", "rate=often", "opentelemetry,url=localhost"])
def test_a_trace_config_that_would_do_nothing_is_refused(flag):
    with pytest.raises(ConfigError, match="--trace-config"):
        Settings.from_mapping({"trace_config": flag})
