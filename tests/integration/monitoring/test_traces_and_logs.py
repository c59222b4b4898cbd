import json
import secrets

import pytest

from tests.support.clients import ONE, error_of, infer
from tests.support.waiting import eventually

CALLER_SPAN = "00f067aa0ba902b7"


def tree(spans, parent):
    children = sorted((span for span in spans if span.parent_span_id == parent), key=lambda s: s.start_time_unix_nano)
    assert all(0 < span.start_time_unix_nano <= span.end_time_unix_nano for span in children)
    return [(span.name, *tree(spans, span.span_id)) for span in children]


def traced(collector, call, count):
    trace_id = secrets.token_bytes(16)
    call({"traceparent": f"00-{trace_id.hex()}-{CALLER_SPAN}-01"})
    eventually(lambda: sum(span.trace_id == trace_id for span in collector.spans) == count)
    return [span for span in collector.spans if span.trace_id == trace_id]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_callers_trace_goes_on_through_every_step(server, collector, protocol):
    with getattr(server, f"{protocol}_client")() as client:
        spans = traced(collector, lambda headers: infer(client, "twice", {"x": ONE}, headers=headers), 9)
    step = ("infer probe", ("queue",), ("batch", ("instance",)))
    assert tree(spans, bytes.fromhex(CALLER_SPAN)) == [("infer twice", step, step)]


def test_a_failure_marks_its_span_in_tensorflows_protocol_too(server, collector):
    (span,) = traced(collector, lambda h: server.post("/v1/models/loud:predict", {"inputs": [["a"]]}, headers=h), 1)
    assert span.status.code == span.status.STATUS_CODE_ERROR and "first line" in span.status.message


def test_trace_settings_hold_at_every_router(server, collector):
    first, second = server.routers()
    with first.http_client() as http, second.grpc_client() as grpc:
        changed = http.update_trace_settings("probe", {"trace_rate": "2", "trace_count": "2"})
        assert (changed["trace_level"], changed["trace_rate"]) == (["TIMESTAMPS"], "2")
        assert grpc.get_trace_settings("probe").settings["trace_rate"].value == ["2"]
        assert grpc.get_trace_settings().settings["trace_rate"].value == ["0"]
        collector.spans.clear()
        for number in range(1, 9):
            infer(grpc, "probe", {"x": ONE}, request_id=str(number), headers={"traceparent": "nonsense"})
        traced(collector, lambda headers: infer(grpc, "twice", {"x": ONE}, headers=headers), 9)
        ids = [a.value.string_value for s in collector.spans for a in s.attributes if a.key == "shoal.id"]
        assert ids == ["2", "4", ""]
        assert grpc.update_trace_settings("probe", {"trace_rate": None}).settings["trace_rate"].value == ["0"]
        assert error_of(http.update_trace_settings, settings={"trace_file": "/tmp/x"})[0] == "501"
        assert error_of(grpc.update_trace_settings, settings={"trace_rate": "often"})[0] == "INVALID_ARGUMENT"
        assert error_of(grpc.get_trace_settings, "nope")[0] == "NOT_FOUND"


def records(server):
    return [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]


def test_a_models_traceback_is_one_json_line_and_verbosity_changes_while_it_runs(server):
    def provoke():
        assert server.post("/v1/models/loud:predict", {"inputs": [["a"]]}).status_code == 500

    provoke()
    record = eventually(lambda: [r for r in records(server) if "traceback" in r])[0]
    assert (record["level"], record["source"]) == ("ERROR", "loud_0_0") and "model.py" in record["traceback"]
    assert "verbose remark" not in server.log and "\x1b[2J" not in server.log
    with server.grpc_client() as grpc, server.http_client() as http:
        assert grpc.update_log_settings({"log_verbose_level": 1}).settings["log_verbose_level"].uint32_param == 1
        assert http.get_log_settings()["log_verbose_level"] == 1
        eventually(lambda: provoke() or "verbose remark" in server.log)
        assert error_of(http.update_log_settings, {"log_format": "fancy"})[0] == "400"
