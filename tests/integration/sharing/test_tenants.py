import contextlib
import os
import re
import signal

import numpy as np
import pytest
import requests

import shoal
from tests.integration.sharing.clients import column, connect
from tests.support import serving
from tests.support.clients import Router
from tests.support.surface import RELEASED
from tests.support.waiting import eventually


def as_tenant(server, token):
    return Router(server.http, server.grpc, token)


def counts_of(router, model):
    return {entry["name"]: entry for entry in router.status()["tenants"] if entry["model"] == model}


@pytest.mark.parametrize("model", ["sum", "piped_sum"])
def test_each_tenant_has_its_own_correlation_ids_and_keys(server, model):
    alice, bob, admin = (as_tenant(server, token) for token in ("alice", "bob", "admin"))
    assert alice.y(model, 1, sequence_id=5, sequence_start=True, request_id=f"{model}1") == 1
    for other in (bob, admin):
        assert "must specify the START" in other.ask(model, 10, sequence_id=5).text
    assert bob.y(model, 10, sequence_id=5, sequence_start=True, request_id=f"{model}1") == 10
    ends = [each.y(model, 2, sequence_id=5, sequence_end=True, request_id=f"{model}2") for each in (alice, bob, alice)]
    assert ends == [3, 12, 3]


def test_a_models_calls_reach_only_its_tenants_sequences(server):
    alice, bob = as_tenant(server, "alice"), as_tenant(server, "bob")
    for each, first in ((alice, 100), (bob, 200)):
        each.y("sum", first, sequence_id=77, sequence_start=True)
    assert [each.y("adder", 1, request_id="same") for each in (alice, bob, alice)] == [101, 201, 101]
    assert [each.y("sum", 0, sequence_id=77, sequence_end=True) for each in (alice, bob)] == [101, 201]


def test_a_tenants_sequences_survive_a_kill_apart(server):
    tenants = {1: as_tenant(server, "alice"), 10: as_tenant(server, "bob")}
    for x, each in tenants.items():
        each.y("sum", x, sequence_id=6, sequence_start=True)
    os.kill(server.instances("sum")[0]["pid"], signal.SIGKILL)
    assert [each.y("sum", x, sequence_id=6, sequence_end=True) for x, each in tenants.items()] == [2, 20]


def test_a_session_means_nothing_to_another_tenant(server):
    with connect(server, "alice") as alice, alice.create_session("sum") as session:
        add = session.make_callable(["x"], ["y"])
        assert add(np.float32([[2]]))[0].item() == 2
        for token, handle in (("bob", session.handle), ("admin", f"{session.handle} alice")):
            with connect(server, token) as other, pytest.raises(shoal.Aborted):
                shoal.Callable(other._connection, handle, add.handle)(np.float32([[5]]))
        assert add(np.float32([[2]]))[0].item() == 4


def test_tokens_are_counted_even_if_nobody_asks_and_no_tenant_gets_anothers_cached_response(server):
    before = server.statistics("words")["inference_stats"]["cache_hit"]["count"]
    for token in ("alice", "alice", "bob"):
        with connect(server, token) as api:
            assert list(api.infer("words", {"text": [["one two three"]]}, outputs=["echo"])) == ["echo"]
    assert server.statistics("words")["inference_stats"]["cache_hit"]["count"] == before + 1
    counts = eventually(lambda: len(found := counts_of(server, "words")) == 2 and found)
    assert [(counts[name]["successes"], counts[name]["prompt_tokens"]) for name in ("alice", "bob")] == [(2, 6), (1, 3)]
    assert list(counts["bob"]) == RELEASED["tenant_status"] and counts["bob"]["busy_ns"]
    assert list(counts_of(as_tenant(server, "bob"), "words")) == ["bob"]
    page = "".join(requests.get(f"http://{r['metrics']}/metrics", timeout=30).text for r in server.status()["routers"])
    assert re.search(r'shoal_tenant_tokens_total\{model="words".*tenant="alice",kind="prompt"\} 6', page)
    assert all(name in page for name in RELEASED["tenant_metrics"])


def test_a_tenant_is_kept_to_its_models_and_its_rate_and_told_when_to_retry(server):
    slow = as_tenant(server, "slow")
    assert [as_tenant(server, "").ask("rows").status_code, slow.ask("sum").status_code] == [401, 403]
    assert slow.post("/v2/repository/models/rows/unload").status_code == 403
    assert slow.ask("rows").ok
    refused = slow.ask("rows")
    assert refused.status_code == 429 and 90 < int(refused.headers["Retry-After"]) <= 100
    with shoal.connect(server.grpc, token="slow") as api, pytest.raises(shoal.OverLimit) as raised:
        api.infer("rows", column([1]))
    assert raised.value.code == 8 and raised.value.retryable and 80 < raised.value.retry_after_s <= 100


def test_open_sequences_and_sessions_are_limited_over_all_routers_and_models(server):
    with connect(server, "few") as first, connect(server, "few", router=1) as second:
        starts = {
            n: first.infer_async("sum", column([1]), correlation_id=n, start=True, request_id=n) for n in (1, 2, 3)
        }
        for number, start in list(starts.items()):
            with contextlib.suppress(shoal.OverLimit):
                start.result()
                continue
            del starts[number]
        one, other = starts
        for opening in (
            lambda: second.create_session("rows"),
            lambda: second.infer("piped_sum", column([1]), correlation_id=9, start=True),
        ):
            with pytest.raises(shoal.OverLimit, match="2 open sequences"):
                opening()
        assert second.infer("sum", column([1]), correlation_id=one, start=True, request_id=one)["y"].item() == 1
        second.infer("sum", column([1]), correlation_id=one, end=True)
        with first.create_session("rows"), pytest.raises(shoal.OverLimit):
            first.infer("sum", column([1]), correlation_id=4, start=True)
        first.infer("sum", column([1]), correlation_id=other, end=True)


def test_a_tenant_gets_no_more_urgency_than_it_may_have(server):
    with connect(server, "humble") as humble, connect(server, "bob") as bob:
        bob.infer("rows", column([0]), priority=3)
        assert np.median(humble.infer("piped_rows", column(range(64)), priority=1)["y"][:, 1]) <= 5


def test_tenants_at_two_routers_share_a_model_by_weight(server):
    with connect(server, "alice") as alice, connect(server, "bob", router=1) as bob:
        theirs = [bob.infer_async("rows", column([0]), priority=1) for _ in range(400)]
        theirs[0].result()
        ours = [alice.infer_async("rows", column([0]), priority=1) for _ in range(600)]
        ours[200].result()  # By now she has had what she was owed.
        before = sum(each.done() for each in theirs)
        ours[500].result()
        assert sum(each.done() for each in theirs) - before == pytest.approx(100, rel=0.3)
        for each in (*ours, *theirs):
            each.cancel()


def test_a_mistake_in_the_file_stops_the_start(tmp_path):
    (path := tmp_path / "tenants.yaml").write_text("alice:\n  tokenfile: alice\n")
    ended = serving.shoal("serve", f"--model-repository={tmp_path}", f"--tenant-file={path}")
    assert ended.returncode and f"{path}, line 2" in ended.stderr
