"""Neither engine grows while sequences, sessions and keys come and go."""

import contextlib
import sqlite3

import pytest

from shoal_cluster.sequences import journal as j
from tests.unit.journal.driver import HOLDER, WINDOW_MS


@pytest.fixture(autouse=True)
def few_tombstones(monkeypatch):
    monkeypatch.setattr(j, "MAX_TOMBSTONES", 50)


def churn(journal, rounds):
    """Each round has sequences that end, sessions that expire, stateless keys, and a step of one endless sequence."""
    for _ in range(rounds):
        scopes = [b"%d.%d" % (journal.wall_ms, number) for number in range(10)]
        claims = journal.batch(*(j.Claim(scope, 0, "", 0, True, "a", HOLDER, 4000, 999) for scope in scopes))
        operations = [journal.step(scopes[0], record=bytes(2000), truncate=True)]
        for number, (scope, claimed) in enumerate(zip(scopes, claims, strict=True)):
            step = (True, True, True, False, bytes(2000), b"key", b"f", bytes(500), True, "ended" * (number % 2))
            operations += [j.SetCallable(scope, 1, bytes(500)), j.Write(scope, 0, "a", claimed.row.position, *step)]
            operations.append(j.Keep(b"", scope, b"f", "x", bytes(500 * (number % 2)), 1000))
        assert all(journal.batch(*operations))
        journal.wall_ms += WINDOW_MS // 4


def test_a_sqlite_file_stays_the_same_size(sqlite):
    def pages():
        with contextlib.closing(sqlite3.connect(sqlite.engine.location)) as database:
            return database.execute("PRAGMA page_count").fetchone()[0]

    sqlite.claim("a")
    churn(sqlite, j.KEPT_STEPS + 16)
    before = pages()
    churn(sqlite, 120)
    assert pages() <= 1.05 * before


def test_valkey_holds_the_same_amount(valkey, client):
    def contents():
        length = {b"hash": client.hlen, b"zset": client.zcard, b"list": client.llen, b"string": client.exists}
        return sum(length[client.type(key)](key) for key in client.keys("*"))

    valkey.claim("a")
    churn(valkey, j.KEPT_STEPS + 16)
    before = contents()
    churn(valkey, 40)
    assert contents() == before
    valkey.engine.delete(valkey.model)
    assert client.keys() == [b"shoal:journal"]
