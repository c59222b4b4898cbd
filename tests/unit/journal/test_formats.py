"""This release reads the journals that were written in each format. If a test here fails, raise JOURNAL_FORMAT."""

import json
import shutil

import msgspec
import numpy as np
import pytest

from shoal_cluster.sequences import answers
from shoal_cluster.sequences import journal as j
from shoal_cluster.sequences.recovery import decode_record
from shoal_cluster.sequences.stored import decode_request, decode_results
from tests.unit.journal.driver import TTL_MS, WINDOW_MS
from tests.unit.journal.sample import (
    CALLABLE,
    FOLDER,
    SEQUENCES,
    SESSION,
    STATELESS,
    STREAM,
    Sequence,
    identity_of,
    request_for,
)


@pytest.fixture(params=range(1, j.JOURNAL_FORMAT + 1), ids="format {}".format)
def version(request):
    return request.param


@pytest.fixture(params=["sqlite", "valkey"])
def stored(request, version, drive, tmp_path):
    if request.param == "sqlite":
        return drive(shutil.copy(FOLDER / f"{version}.sqlite", tmp_path))
    client = request.getfixturevalue("client")
    for key, dump in json.loads((FOLDER / f"{version}.valkey.json").read_text()).items():
        client.restore(bytes.fromhex(key), 0, bytes.fromhex(dump))
    client.hset("shoal:journal", "run", client.info()["run_id"])  # Shoal is upgraded beside a server that goes on.
    return request.getfixturevalue("valkey")


def values_in(results):
    (response,) = results
    outputs = response.outputs
    return np.frombuffer(outputs["y"].data, np.float32)[0], np.frombuffer(outputs["counts"].data, np.int64)[0]


def repeat(stored, request):
    scope, key, fingerprint = identity_of(request)
    return (receipt := stored.receipt(key, scope)) and answers.first_answer(receipt, fingerprint)


@pytest.mark.parametrize("kind", SEQUENCES)
def test_a_stored_sequence_goes_on(stored, tmp_path, kind):
    requests = SEQUENCES[kind]
    sequence, scope = Sequence(tmp_path, requests[0].sequence_id), identity_of(requests[0])[0]
    row = stored.row(scope)
    counts = row.start + len(requests) - 1, row.start, len(requests)
    wanted = j.Row(0, f"1.router.{kind}", row.holder, row.position, True, True, "", TTL_MS, *counts)
    assert row == msgspec.structs.replace(wanted, start_position=row.start, age_ms=row.age_ms)
    assert j.Holder.parse(row.holder) == ("deployment", sequence.content, 1, "instance", "")
    claimed = stored.claim("new", scope)
    assert sorted(claimed.keys) == sorted(identity_of(request)[1] for request in requests)
    records = list(map(decode_record, claimed.records))
    if kind == "replay":
        assert [decode_request(record.request) for record in records] == requests
        assert [record.layout for record in records] == [((1,),)] * 2
        assert [sequence.replay(record, record is records[0]).lost for record in records] == [False, False]
    else:
        (sequence.held.checkpoint,) = (record.state for record in records)
    assert values_in(decode_results(sequence.run(request_for(10, sequence_id=1)).answer)) == (13, len(requests) + 1)
    stored.write(b"next", scope)


def test_repeats_get_their_stored_answers_for_as_long_as_they_would_have(stored):
    steps = [request for requests in SEQUENCES.values() for request in requests]
    assert repeat(stored, STATELESS) == STREAM
    stored.run_for(WINDOW_MS)
    assert [values_in(repeat(stored, step)) for step in steps] == [(1, 1), (3, 2), (1, 1), (3, 2), (3, 1)]
    assert repeat(stored, STATELESS) is None


def test_a_stored_session_has_its_callable_and_counts_toward_the_limit(stored):
    found = stored.do(j.Lookup(answers.scope_of(0, SESSION), callable=CALLABLE))
    assert msgspec.msgpack.decode(found.callable) == [["x"], ["y", "wide"]]
    assert [bool(stored.claim("a", max_sessions=limit)) for limit in (1, 2)] == [False, True]


def test_the_stored_counts_tombstones_and_deadlines_hold(stored):
    assert stored.engine.models() == {stored.model: 0} and stored.row(answers.scope_of(8)).reason == "cancelled"
    for stored.max_bytes, full in ((7 * j.KEY_BYTES, False), (7 * j.KEY_BYTES - 1, True)):
        assert list(stored.do(j.Census()).rows.values()) == [3] and stored.full is full
    stored.run_for(TTL_MS)
    assert stored.do(j.Census()).rows == {}
