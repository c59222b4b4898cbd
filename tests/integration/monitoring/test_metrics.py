import json
import os
import shutil
import signal
import subprocess

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import peers
from benchmarks.servers import free_port
from tests.integration.monitoring.conftest import ODD_NAME
from tests.support.clients import Traffic, held, submit
from tests.support.models import ROOT
from tests.support.waiting import eventually

needs_debian = pytest.mark.skipif(not shutil.which("apt-get"), reason="Prometheus comes from Debian")


def endpoints(server):
    return [router["metrics"] for router in server.status()["routers"]]


def scrape(server):
    return [requests.get(f"http://{address}/metrics", timeout=30).text for address in endpoints(server)]


def total(server, name, **labels):
    """Over all endpoints. The parser adds _total to a counter's name."""
    samples = (s for page in scrape(server) for family in text_string_to_metric_families(page) for s in family.samples)
    return sum(s.value for s in samples if s.name in (name, f"{name}_total") and labels.items() <= s.labels.items())


def test_the_sum_over_all_routers_counts_each_request_once(server):
    for router in server.routers():
        for _ in range(3):
            router.y(ODD_NAME)
        assert router.post(f"/v2/models/{ODD_NAME}/infer", {"inputs": []}).status_code == 400
    for name in ("nv_inference_request_success", "nv_inference_exec_count", "shoal_request_duration_seconds_count"):
        assert total(server, name, model=ODD_NAME, version="1") == 6, name
    assert total(server, "shoal_batch_size_bucket", model=ODD_NAME, le="1") == 6
    assert total(server, "nv_inference_request_failure", model=ODD_NAME, reason="OTHER") == 2
    assert total(server, "shoal_ready_instances", model=ODD_NAME) == 1


def test_queues_are_shown_by_priority(server, tmp_path):
    with server.grpc_client() as client:
        with held(client, "probe", tmp_path):
            waiting = [submit(client, "probe", priority=priority) for priority in (1, 2, 2)]
            eventually(lambda: total(server, "nv_inference_pending_request_count", model="probe") == 3)
            assert [total(server, "shoal_queue_depth", model="probe", priority=level) for level in "12"] == [1, 2]
        for request in waiting:
            request.result(60)


def test_sequences_replays_failovers_and_restarts_are_counted(server):
    assert [server.y("sum", sequence_id=1, sequence_start=True, request_id=1) for _ in range(2)] == [1, 1]
    assert total(server, "shoal_open_sequences", model="sum") == total(server, "shoal_replayed_retries_total") == 1
    os.kill(server.status()["journal"]["pid"], signal.SIGKILL)
    assert server.y("sum", sequence_id=1) == 2
    os.kill(server.instances("sum")[0]["pid"], signal.SIGKILL)
    assert server.y("sum", sequence_id=1) == 3
    for name in ("shoal_failovers_total", "shoal_instance_restarts_total", "shoal_moved_sequences_total"):
        assert total(server, name, model="sum") == 1, name
    assert total(server, "nv_inference_request_success", model="sum") == 3
    assert total(server, "shoal_journal_up") == 1 < total(server, "shoal_journal_bytes")


@needs_debian
def test_promtool_objects_only_to_tritons_names(server):
    for page in scrape(server):
        check = subprocess.run(
            [peers.prometheus() / "promtool", "check", "metrics"], input=page, capture_output=True, text=True
        )
        assert check.returncode in (0, 3)
        assert [line for line in check.stderr.splitlines() if not line.startswith("nv_")] == []


@needs_debian
def test_every_query_of_the_dashboard_finds_data_in_a_real_prometheus(server, tmp_path):
    job = {"job_name": "shoal", "scrape_interval": "500ms", "static_configs": [{"targets": endpoints(server)}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def value(query):
        query = query.replace("$model", "probe").replace("$__rate_interval", "1m")
        try:
            answer = requests.get(f"http://{address}/api/v1/query", {"query": query}, timeout=30)
        except requests.ConnectionError:
            return None
        assert answer.status_code in (200, 503), answer.text
        return answer.ok and [series for series in answer.json()["data"]["result"] if series["value"][1] != "NaN"]

    panels = json.loads((ROOT / "configs/grafana.json").read_text())["panels"]
    with subprocess.Popen([peers.prometheus() / "prometheus", *flags], cwd=tmp_path) as prometheus:
        try:
            with Traffic(lambda _: server.y("probe"), clients=1):
                for query in (target["expr"] for panel in panels for target in panel["targets"]):
                    eventually(lambda query=query: value(query), what=query)
            answered = str(server.statistics("probe")["inference_stats"]["success"]["count"])
            eventually(lambda: value('sum(nv_inference_request_success{model="probe"})')[0]["value"][1] == answered)
        finally:
            prometheus.terminate()
