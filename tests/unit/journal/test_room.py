"""What both engines do when the logs reach their bound, and when their stores are really full."""

import random

import pytest
import redis

from shoal_cluster.runtime.journal.engine import Unreachable
from shoal_cluster.sequences import journal as j
from tests.support.valkey import Valkey
from tests.unit.journal.disk import fill
from tests.unit.journal.driver import HOLDER, TTL_MS, WINDOW_MS

MIB = 2**20


def logs(journal, *scopes):
    """Returns the size of each sequence's log, or None if it cannot be recovered."""
    claims = [journal.claim(journal.row(scope).token, scope) for scope in scopes]
    assert all(claimed.row.recoverable or not claimed.records for claimed in claims)
    return [sum(map(len, claimed.records)) if claimed.row.recoverable else None for claimed in claims]


def start(journal, **sizes):
    for name, size in sizes.items():
        journal.claim("a", name.encode())
        journal.write(scope=name.encode(), record=bytes(size))


@pytest.fixture
def bounded(drive, place):
    return drive(place, max_log_bytes=1000)


@pytest.fixture(params=["sqlite", "valkey"])
def small(request, drive, tmp_path):
    """A journal whose store has 32 MiB."""
    if request.param == "sqlite":
        yield drive(request.getfixturevalue("small_disk") / "journal", durable=True)
    else:
        with Valkey(tmp_path, "--maxmemory", "32mb") as server:
            yield drive(server.url)


def test_the_largest_log_of_any_model_goes_first(bounded):
    start(bounded, hog=600, other=200)
    bounded.model = "n/second"
    start(bounded, s=200)
    assert bounded.crowded and logs(bounded, b"s") == [200]
    bounded.write(record=b"1")
    assert not bounded.crowded and logs(bounded, b"s") == [201]
    bounded.model = "n/m"
    assert logs(bounded, b"hog", b"other") == [None, 200]


def test_a_log_that_would_be_the_largest_costs_no_other_and_its_step_is_committed(bounded):
    start(bounded, other=400, s=300)
    write = bounded.write(b"key", record=bytes(301))
    assert logs(bounded, b"s", b"other") == [None, 400]
    assert bounded.receipt(b"key").answer == b"to key" and bounded.do(write) is True


def test_a_dropped_log_takes_no_record_until_a_checkpoint_fits(bounded):
    start(bounded, s=1001)
    for fields in ({"record": b"step"}, {}, {"record": bytes(1001), "truncate": True}):
        bounded.write(**fields)
        assert logs(bounded, b"s") == [None]
    bounded.write(record=bytes(999), truncate=True)
    bounded.write(record=bytes(999), truncate=True)
    bounded.write(record=b"1")
    assert logs(bounded, b"s") == [1000]


@pytest.mark.parametrize("way", ["end", "expiry", "deletion"])
def test_a_sequence_that_is_gone_leaves_its_room(bounded, way):
    start(bounded, s=901)
    assert bounded.crowded
    if way == "end":
        bounded.end("ended")
    elif way == "expiry":
        bounded.run_for(TTL_MS)
    else:
        bounded.engine.delete(bounded.model)
    start(bounded, other=900)
    assert not bounded.crowded and logs(bounded, b"other") == [900]


def test_servers_of_other_names_have_bounds_of_their_own(bounded):
    for bounded.model in ("n/m", "n2/m", "n./m"):
        start(bounded, s=900)
    for bounded.model in ("n/m", "n2/m", "n./m"):
        assert logs(bounded, b"s") == [900]


def test_a_lowered_bound_takes_effect_at_once(drive, place):
    start(drive(place), hog=900, s=200)
    (journal := drive(place, max_log_bytes=1000)).do(j.Census())
    assert logs(journal, b"hog", b"s") == [None, 200]


def test_what_no_batch_can_carry_is_left_out_and_holds_up_nothing_else(journal, monkeypatch):
    monkeypatch.setattr(j, "MAX_BATCH_BYTES", 10_000)
    start(journal, huge=1, s=1)
    huge = journal.step(b"key", b"huge", record=bytes(10_001), answer=bytes(10_001))
    keep = j.Keep(b"s", b"kept", b"f", "x", bytes(10_001), 0)
    assert journal.batch(huge, keep, journal.step(record=bytes(9000))) == [True] * 3
    assert logs(journal, b"huge", b"s") == [None, 9001]
    for receipt in (journal.receipt(b"key", b"huge"), journal.receipt(b"kept")):
        assert (receipt.applied, receipt.answer) == (True, b"")


def test_a_record_above_the_limit_of_redis_is_left_out_after_a_few_attempts(drive, tmp_path):
    with Valkey(tmp_path, "--proto-max-bulk-len", "1mb") as server:
        start(journal := drive(server.url), huge=1, s=1)
        batch = journal.step(scope=b"huge", record=bytes(2 * MIB)), journal.step(record=bytes(1000))
        for _ in range(2):
            with pytest.raises(Unreachable):
                journal.batch(*batch)
        assert journal.batch(*batch) == [True, True] and logs(journal, b"huge", b"s") == [None, 1001]


def test_a_log_that_fills_the_store_is_dropped_and_the_others_stay(small):
    start(small, hog=1, s=1)
    was_crowded = False
    for _ in range(200):
        assert small.batch(small.step(scope=b"hog", record=bytes(MIB // 4)), small.step(record=b"1")) == [True, True]
        was_crowded |= small.crowded
    assert was_crowded and not small.crowded and logs(small, b"hog", b"s") == [None, 201]


def test_a_record_that_is_larger_than_the_store_costs_only_its_own_log(small):
    start(small, huge=1, s=MIB)
    assert small.batch(small.step(scope=b"huge", record=bytes(40 * MIB)), small.step(record=b"1")) == [True, True]
    assert logs(small, b"huge", b"s") == [None, MIB + 1]


def test_answers_give_way_before_any_log(small):
    start(small, s=MIB)
    for number in range(200):
        assert small.keep(b"%d" % number, answer=bytes(MIB // 4)) is True and not small.crowded
        small.wall_ms += 1
    assert [len(small.receipt(key).answer) for key in (b"0", b"199")] == [0, MIB // 4] and logs(small, b"s") == [MIB]


def test_a_disk_that_something_else_has_filled_still_commits_ends_and_expires(drive, small_disk):
    """Small records share their pages, so deleting one log writes far more than the write-ahead log holds."""
    journal, scopes = drive(small_disk / "journal"), [b"%d" % number for number in range(8)]
    claims = journal.batch(*(j.Claim(scope, 0, "", 0, True, "a", HOLDER, TTL_MS) for scope in scopes))
    for step in range(3000):
        rows = zip(scopes, (claimed.row.position + step for claimed in claims), strict=True)
        assert all(journal.batch(*(j.Write(scope, 0, "a", at, True, True, record=bytes(400)) for scope, at in rows)))
    fill(small_disk / "other")
    journal.end("ended", b"0")
    journal.write(b"last", b"1", reason="ended")
    for number in range(300):
        journal.write(b"%d" % number, b"2", record=bytes(MIB // 16), answer=bytes(MIB // 16))
        fill(small_disk / "other")
    assert logs(journal, b"2", b"3") == [None, 3000 * 400]
    journal.run_for(TTL_MS + WINDOW_MS)
    assert journal.do(j.Census()) == j.Population({}, False) and not journal.crowded
    start(journal, s=MIB)
    assert logs(journal, b"s") == [MIB]


def test_a_redis_that_something_else_has_filled_still_commits_ends_and_expires(drive, tmp_path):
    with Valkey(tmp_path, "--maxmemory", "32mb") as server, redis.Redis(port=server.port) as other:
        start(journal := drive(server.url), s=100, ending=100, idle=100)
        other.setrange("other", 40 * MIB, "x")
        journal.engine.close()
        journal.write(b"key", record=bytes(1000))
        journal.end("ended", b"ending")
        assert journal.crowded and journal.keep(b"stateless", lease_ms=1000) is False
        assert logs(journal, b"s", b"idle") == [None, 100] and journal.receipt(b"key").answer == b"to key"
        journal.run_for(TTL_MS)
        assert journal.row(b"idle").reason == "expired"
        other.delete("other")
        assert journal.keep(b"stateless", lease_ms=1000) is True and not journal.crowded


@pytest.mark.parametrize("seed", [2, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 16))])
def test_no_write_fails_and_no_log_has_a_gap_while_the_disk_fills_and_empties(drive, small_disk, seed):
    journal, rng, written = drive(small_disk / "journal"), random.Random(seed), {}
    for number in range(600):
        journal.wall_ms += 100
        if rng.random() < 0.05:
            fill(small_disk / "other")
        elif rng.random() < 0.03:
            (small_disk / "other").unlink(missing_ok=True)
        writes = []
        for scope in rng.sample([b"%d" % each for each in range(20)], 4):
            if scope not in written:
                journal.claim(str(number), scope)
            size, truncate, ends = int(2 ** rng.uniform(4, 22)), rng.random() < 0.05, rng.random() < 0.02
            fields = {"record": bytes(size), "truncate": truncate, "answer": bytes(int(2 ** rng.uniform(4, 18)))}
            writes.append(journal.step(b"%d" % number, scope, reason="ended" * ends, **fields))
            written[scope] = size + (0 if truncate else written.get(scope, 0))
            if ends:
                del written[scope]
        assert journal.batch(*writes) == [True] * 4
    sizes = logs(journal, *written)
    assert any(sizes) and all(size in (None, whole) for size, whole in zip(sizes, written.values(), strict=True))
