import logging

import pytest

from shoal.monitoring.metrics import render
from shoal_cluster.controller.plan.metrics import endpoint_metrics, with_own_counts, without_controller
from shoal_cluster.controller.plan.state import ClusterState
from shoal_cluster.core import logs
from shoal_cluster.core.errors import ConfigError, InvalidRequest
from shoal_cluster.core.settings import Settings
from shoal_cluster.scheduling.routing_table import Report, RoutingTable
from shoal_cluster.scheduling.statistics import Counts

ENDPOINTS = [("a", "x:1"), ("b", "y:1"), ("b", "y:2")]
REPORTS = [Report(about={"node": node, "metrics": address}) for node, address in ENDPOINTS]


def counted(successes):
    return {"m": {1: Counts(successes=successes)}}


def successes(metrics):
    return {node: on_node.statistics["m"][1].successes for node, on_node in metrics.nodes.items()}


@pytest.fixture
def state():
    return ClusterState(
        counted={"r1": ("a", counted(1)), "r2": ("b", counted(2)), "r3": ("b", counted(4)), "s": ("c", counted(8))},
        departed={"b": counted(16), "": counted(32)},
    )


def test_every_node_is_reported_by_exactly_one_endpoint(state):
    reported = [successes(endpoint_metrics(state, REPORTS, *endpoint)) for endpoint in ENDPOINTS]
    assert reported == [{"": 1, "c": 8}, {"": 22}, {}]


def test_without_the_controller_counters_neither_fall_nor_count_twice(state):
    last = [endpoint_metrics(state, REPORTS, *endpoint, f"r{n}") for n, endpoint in enumerate(ENDPOINTS, 1)]
    before = [with_own_counts(metrics, counted(own)) for metrics, own in zip(last, (1, 2, 4), strict=True)]
    assert list(map(successes, before)) == [{"": 1, "c": 8}, {"": 22}, {}]
    reports = [Report(statistics=counted(own + 100)) for own in (1, 2, 4)]
    during = [without_controller(*pair, RoutingTable()) for pair in zip(last, reports, strict=True)]
    assert list(map(successes, during)) == [{"": 101, "c": 8}, {"": 122}, {}]
    assert all("\nshoal_controller_up 1\n" in render(metrics) for metrics in before)
    assert all("\nshoal_controller_up 0\n" in render(metrics) for metrics in during)


def test_a_router_that_the_controller_never_answered_reports_its_own_counts():
    page = render(without_controller(None, Report(statistics=counted(3)), RoutingTable()))
    assert 'nv_inference_request_success{model="m",version="1"} 3\n' in page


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
