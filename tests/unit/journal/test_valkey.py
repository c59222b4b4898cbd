"""How the Valkey engine connects, which servers it refuses, and what it makes of a restart."""

import pytest
import redis

from shoal_cluster.runtime.journal.engine import JournalError, Unreachable
from shoal_cluster.runtime.journal.valkey import ValkeyEngine
from shoal_cluster.sequences import journal as j
from tests.support.certificates import write_certificates
from tests.support.valkey import Valkey
from tests.support.waiting import eventually
from tests.unit.journal.driver import WINDOW_MS

SYNCED = ("--appendonly", "yes", "--appendfsync", "always")


@pytest.fixture
def configure(client):
    """Changes the shared server's settings until the end of the test."""
    before = {}

    def change(name, value):
        before.update(client.config_get(name) | before)
        client.config_set(name, value)

    yield change
    for name, value in before.items():
        client.config_set(name, value)


def complaint(journal, kind=JournalError):
    with pytest.raises(JournalError) as raised:
        journal.do(j.Lookup(b"s"))
    assert raised.type is kind and journal.engine.location in str(raised.value)
    return str(raised.value)


def command(server, *words):
    with redis.Redis.from_url(server.url, protocol=2) as client:
        return client.execute_command(*words)


def follow(replica, primary):
    command(replica, "REPLICAOF", "127.0.0.1", primary.port)
    eventually(lambda: command(replica, "INFO", "replication")["master_link_status"] == "up")


def restart(server, journal):
    def answers():
        try:
            return journal.do(j.Census())
        except Unreachable:  # It is still loading.
            return None

    server.kill()
    complaint(journal, Unreachable)
    server.start()
    eventually(answers)


def test_the_password_comes_from_the_url_or_an_argument_and_is_never_shown(drive, shared_server, configure):
    configure("requirepass", "right/horse")
    url = shared_server.url
    assert drive(url, password="right/horse").claim("a")
    in_url = drive(url.replace("redis://", "valkey://default:right%2Fhorse@"))
    assert in_url.row().token == "a" and "horse" not in in_url.engine.location
    for refused in (drive(url), drive(url, password="wrong-horse"), drive(url.replace("//", "//:wrong-horse@"))):
        assert "refuses the password" in (text := complaint(refused)) and "horse" not in text


@pytest.mark.parametrize(
    "form", ["redis://:horse/battery@{}", "redis://:horse#battery@{}", "redis://user:1?horse=battery@{}"]
)
def test_a_malformed_url_is_refused_without_showing_its_secrets(drive, shared_server, form):
    text = complaint(drive(form.format(f"127.0.0.1:{shared_server.port}")))
    assert "is not a valid URL" in text and "horse" not in text and "battery" not in text


@pytest.mark.parametrize("option", ["decode_responses", "health_check_interval", "protocol", "misspelt"])
def test_an_option_that_could_do_harm_is_refused_by_name(drive, shared_server, client, option):
    assert f"cannot have the option {option};" in complaint(drive(f"{shared_server.url}?{option}=3"))
    assert drive(f"{shared_server.url}?db=0&client_name=shoal&socket_timeout=9&socket_keepalive=yes").claim("a")


def test_tls_needs_the_servers_authority(drive, tmp_path):
    write_certificates(tmp_path)
    pem = tmp_path / "server.pem"
    with Valkey(
        tmp_path, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no", tls_port=True
    ) as s:
        assert drive(f"{s.url}?ssl_ca_certs={tmp_path}/ca.pem").claim("a")
        assert "certificate verify failed" in complaint(drive(s.url), Unreachable)


def test_tls_refuses_a_certificate_for_another_host(drive, tmp_path):
    write_certificates(tmp_path, hosts=["elsewhere.test"])
    pem = tmp_path / "server.pem"
    with Valkey(
        tmp_path, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no", tls_port=True
    ) as s:
        assert "mismatch" in complaint(drive(f"{s.url}?ssl_ca_certs={tmp_path}/ca.pem"), Unreachable)


def test_a_server_that_may_evict_records_is_refused(valkey, configure):
    configure("maxmemory", "1gb")
    configure("maxmemory-policy", "allkeys-lru")
    assert "maxmemory-policy is allkeys-lru; set that to noeviction" in complaint(valkey)
    configure("maxmemory-policy", "volatile-lru")  # The journal sets no expiry, so this evicts none of it.
    assert valkey.claim("a")


def test_a_newer_format_is_refused_and_left_as_it_is(valkey, client):
    client.hset("shoal:journal", "format", 99)
    assert f"format version 99, but this release of Shoal reads version {j.JOURNAL_FORMAT}" in complaint(valkey)
    assert client.keys() == [b"shoal:journal"] and client.hgetall("shoal:journal") == {b"format": b"99"}


@pytest.mark.parametrize("key", ["shoal:models", "shoal:3:n/m:model", "shoal:3:n/m:s:s"])
def test_a_key_that_something_else_has_overwritten_is_called_damage(valkey, client, key):
    valkey.claim("a")
    client.set(key, b"\xc1")
    assert "is damaged" in complaint(valkey)


def test_the_script_is_loaded_again_after_the_server_has_forgotten_it(valkey, client):
    valkey.claim("a")
    client.script_flush()
    assert valkey.row().token == "a"


def test_by_default_the_time_is_the_servers(shared_server, client):
    engine = ValkeyEngine(shared_server.url)
    engine.execute(j.Batch("n/m", 0, 1000, 2**20, [j.Claim(b"s", 0, "", 0, True, "a", "holder", 1)]))
    eventually(lambda: not engine.execute(j.Batch("n/m", 0, 1000, 2**20, [j.Census()])).results[0].rows)
    assert 0 <= engine.models()["n/m"] < 60_000
    engine.close()


def test_a_replica_is_read_only_and_once_promoted_it_loses_the_open_sequences(drive, tmp_path):
    """It may lack the latest claim, and a former owner could then write again."""
    (tmp_path / "replica").mkdir()
    with (
        Valkey(tmp_path, "--appendonly", "yes", "--repl-diskless-sync-delay", "0") as primary,
        Valkey(tmp_path / "replica", "--appendonly", "yes") as replica,
    ):
        (first := drive(primary.url)).claim("a")
        first.write(b"key")
        follow(replica, primary)
        assert "is read-only" in complaint(second := drive(replica.url))
        command(replica, "REPLICAOF", "NO", "ONE")
        assert (second.row().reason, second.receipt(b"key").answer) == ("lost", b"to key")


@pytest.mark.parametrize("rewritten", [False, True])
def test_with_every_write_synced_a_sequence_survives_restarts(drive, tmp_path, rewritten):
    with Valkey(tmp_path, *SYNCED) as server:
        (journal := drive(server.url)).claim("a")
        journal.write(b"key", record=b"first")
        if rewritten:
            command(server, "BGREWRITEAOF")
            eventually(lambda: not command(server, "INFO", "persistence")["aof_rewrite_in_progress"])
            journal.engine.describe()
        next_step = journal.step(record=b"second")
        restart(server, journal)
        restart(server, journal)
        assert journal.do(next_step) is True and journal.claim("b").records == [b"first", b"second"]
        assert journal.receipt(b"key").answer == b"to key" and "not a failover" in journal.engine.describe()[1]


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (("--appendfsync", "everysec"), "set appendfsync to always"),
        (("--no-appendfsync-on-rewrite", "yes"), "set no-appendfsync-on-rewrite to no"),
        (("--rename-command", "CONFIG", ""), "CONFIG GET"),
    ],
)
def test_a_restart_that_may_have_lost_writes_ends_every_sequence_and_session(drive, tmp_path, flags, remedy):
    with Valkey(tmp_path, *SYNCED, *flags) as server:
        (journal := drive(server.url)).claim("a")
        journal.claim("a", b"session", max_sessions=1)
        journal.write(b"key")
        restart(server, journal)
        assert [journal.row(scope).reason for scope in (b"s", b"session")] == ["lost", "lost"]
        assert journal.receipt(b"key").answer == b"to key" and remedy in journal.engine.describe()[1]


def test_a_loss_leaves_no_reply_under_a_number_because_a_later_start_may_be_missing(drive, tmp_path):
    with Valkey(tmp_path, *SYNCED, "--appendfsync", "everysec") as server:
        (journal := drive(server.url)).claim("a")
        journal.write(b"s\x02")
        assert journal.receipt(b"s\x02").applied
        restart(server, journal)
        assert journal.receipt(b"s\x02") is None


def test_a_claim_from_before_a_loss_does_not_reopen_a_row_that_was_lost_whole(drive, tmp_path):
    with Valkey(tmp_path, *SYNCED, "--appendfsync", "everysec") as server:
        before = (journal := drive(server.url)).do(j.Lookup(b"s")).generation
        restart(server, journal)
        after = journal.do(j.Lookup(b"s")).generation
        stale, fresh = (j.Claim(b"s", 0, "", 0, True, "a", "h", 1000, generation=seen) for seen in (before, after))
        assert journal.do(stale) is False and journal.do(fresh).row.token == "a"


@pytest.mark.parametrize("flags", [(*SYNCED, "--appendfsync", "everysec"), ("--appendonly", "no", "--save", "")])
def test_for_one_retry_window_after_a_loss_a_lookup_says_that_keys_may_be_missing(drive, tmp_path, flags):
    with Valkey(tmp_path, *flags) as server:
        journal = drive(server.url)
        assert not journal.do(j.Lookup(b"s")).may_lack_keys
        restart(server, journal)
        journal.wall_ms = journal.do(j.Lookup(b"s")).generation * 1000 + WINDOW_MS
        assert journal.do(j.Lookup(b"s")).may_lack_keys
        journal.wall_ms += 1000
        assert not journal.do(j.Lookup(b"s")).may_lack_keys


def test_what_counts_is_how_the_run_that_ended_synced_its_log(drive, tmp_path):
    with Valkey(tmp_path, *SYNCED) as server:
        (journal := drive(server.url)).claim("a")
        command(server, "CONFIG", "SET", "appendfsync", "no")
        journal.engine.describe()
        restart(server, journal)
        assert journal.row().reason == "lost"


def test_a_promoted_replica_loses_the_sequences_even_when_it_no_longer_shows_that_it_was_one(drive, tmp_path):
    (tmp_path / "replica").mkdir()
    with (
        Valkey(tmp_path, *SYNCED, "--repl-diskless-sync-delay", "0") as primary,
        Valkey(tmp_path / "replica", *SYNCED) as replica,
    ):
        (first := drive(primary.url)).claim("a")
        follow(replica, primary)
        first.engine.describe()
        command(replica, "REPLICAOF", "NO", "ONE")
        first.write()
        eventually(lambda: not command(replica, "INFO", "persistence")["aof_rewrite_in_progress"])
        replica.kill()
        replica.start()
        eventually(lambda: not command(replica, "INFO", "persistence")["loading"])
        assert not command(replica, "INFO", "replication")["master_replid2"]
        assert drive(replica.url).row().reason == "lost"


def test_a_primary_that_has_followed_its_replica_in_between_loses_the_sequences(drive, tmp_path):
    (tmp_path / "replica").mkdir()
    flags = (*SYNCED, "--repl-diskless-sync-delay", "0")
    with Valkey(tmp_path, *flags) as primary, Valkey(tmp_path / "replica", *flags) as replica:
        (journal := drive(primary.url)).claim("a")
        follow(replica, primary)
        command(replica, "REPLICAOF", "NO", "ONE")
        journal.write()
        follow(primary, replica)
        command(primary, "REPLICAOF", "NO", "ONE")
        assert drive(primary.url).row().reason == "lost"


def test_a_snapshot_of_a_server_that_synced_every_write_loses_the_sequences(drive, tmp_path):
    with Valkey(tmp_path, *SYNCED) as server:
        (journal := drive(server.url)).claim("a")
        command(server, "SAVE")
        journal.write()
    with Valkey(tmp_path, "--appendfsync", "always") as server:
        eventually(lambda: not command(server, "INFO", "persistence")["loading"])
        command(server, "CONFIG", "SET", "appendonly", "yes")
        assert drive(server.url).row().reason == "lost"


def test_what_a_server_says_while_it_loads_its_log_loses_no_sequence(drive, tmp_path):
    with Valkey(tmp_path, "--appendonly", "yes", "--appendfsync", "always", "--key-load-delay", "300") as server:
        (journal := drive(server.url)).claim("a")
        journal.write(b"key", record=b"first")
        with redis.Redis(port=server.port) as client:
            pipeline = client.pipeline(transaction=False)
            for number in range(8000):
                pipeline.set(number, number)
            pipeline.execute()
            server.kill()
            server.start()
            engine, ask, loading = journal.engine, journal.engine._info, []

            def ask_and_outwait_the_load(section):
                loading.append((info := ask(section)).get("loading"))
                eventually(lambda: not client.info()["loading"])
                return info

            engine.close()
            engine._info = ask_and_outwait_the_load
            with pytest.raises(Unreachable):
                engine.models()
        assert loading == ["1"] and journal.claim("b").records == [b"first"]


@pytest.mark.parametrize("snapshot", [False, True], ids=["empty", "from a snapshot"])
def test_without_appendonly_a_restart_loses_a_sequence_and_gives_it_to_no_former_owner(drive, tmp_path, snapshot):
    with Valkey(tmp_path) as server:
        (journal := drive(server.url)).claim("a")
        former_owners = journal.step()
        if snapshot:
            command(server, "SAVE")
        journal.claim("b")
        restart(server, journal)
        assert journal.do(former_owners) is False and journal.row().reason == "lost"
        assert "set appendonly to yes" in journal.engine.describe()[1]
        journal.claim("c")
        assert drive(server.url).row().reason == ""  # A later connection finds no new restart.


def test_an_emptied_server_is_found_out_although_a_new_process_has_reached_it_first(drive, tmp_path):
    with Valkey(tmp_path) as server:
        journals = [drive(server.url) for _ in range(2)]
        assert [journal.do(j.Lookup(b"s")).generation for journal in journals] == [0, 0]
        server.kill()
        server.start()
        lookups = [eventually(lambda: drive(server.url).do(j.Lookup(b"s")))]
        for journal in journals:
            journal.engine.close()
            lookups.append(journal.do(j.Lookup(b"s")))
        new, first, second = lookups
        assert new.generation < first.generation == second.generation


def test_a_server_that_is_flushed_while_it_runs_is_found_out(drive, tmp_path):
    with Valkey(tmp_path) as server:
        (journal := drive(server.url)).claim("a")
        command(server, "FLUSHALL")
        drive(server.url).engine.describe()
        journal.engine.describe()
        assert journal.do(j.Lookup(b"s")).generation > 0
