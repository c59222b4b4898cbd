"""What the Valkey engine makes of real replicas and their promotions. The arbiter is in memory."""

import signal
import socket

import pytest

from shoal_cluster.runtime.journal.engine import AwaitsReplica, JournalError, Unreachable
from shoal_cluster.runtime.journal.views import GRACE_S
from shoal_cluster.sequences import journal as j
from tests.support.processes import send_signal
from tests.support.sentinels import PASSWORD, Replicated, command, cut_off, follow, reconnect, replication
from tests.support.waiting import eventually


class Arbiter:
    def __init__(self):
        self.grants = {}

    def latest(self, birth):
        grants = self.grants.get(birth)
        return grants[max(grants)] if grants else None

    def propose(self, birth, grant):
        self.grants.setdefault(birth, {}).setdefault(grant.number, grant)
        return self.latest(birth)

    def overrules(self, birth, term):
        return self.latest(birth).term != term


class Setting:
    def __init__(self, group, drive):
        self.group, self._drive, self.arbiter, self.now = group, drive, Arbiter(), 0
        self.first, *self.replicas = group.servers
        self.journal = self.at(group.url if group.sentinels else self.first.url)
        self.journal.claim("a")
        self.journal.write(b"key", record=b"first")

    def at(self, url):
        return self._drive(url, password=PASSWORD, arbiter=self.arbiter, clock=lambda: self.now)

    def promote(self, replica):
        command(replica, "REPLICAOF", "NO", "ONE")
        return self.at(replica.url)

    def go_on_without_a_replica(self, lose):
        step = self.journal.step(record=b"second")
        lose()
        with pytest.raises(AwaitsReplica):
            self.journal.do(step)
        self.now += GRACE_S
        assert self.journal.do(step) is True


@pytest.fixture
def pair(drive, tmp_path):
    with Replicated(tmp_path, replicas=1) as group:
        yield Setting(group, drive)


def test_a_promotion_that_lost_nothing_keeps_the_sequences_and_fences_the_former_primary(pair):
    assert "by a failover to a replica" in pair.journal.engine.describe()[1]
    step = pair.journal.step(record=b"second")
    new = pair.promote(pair.replicas[0])
    assert new.row().reason == "" and not new.do(j.Lookup(b"s")).may_lack_keys
    with pytest.raises(AwaitsReplica):
        pair.journal.do(step)
    pair.now += GRACE_S
    with pytest.raises(Unreachable, match="leads to a former primary"):
        pair.journal.do(step)
    assert new.do(step) is True and new.claim("b").records == [b"first", b"second"]


def test_no_write_is_acknowledged_while_a_replica_is_frozen_until_it_has_been_given_up(pair):
    pair.go_on_without_a_replica(lambda: send_signal(pair.replicas[0].process.pid, signal.SIGSTOP))
    pair.first.kill()
    pair.replicas[0].process.send_signal(signal.SIGCONT)
    assert pair.promote(pair.replicas[0]).row().reason == "lost"


def test_a_replica_that_was_left_behind_loses_the_sequences_and_deposes_the_primary(pair):
    pair.go_on_without_a_replica(lambda: cut_off(pair.first))
    assert pair.promote(pair.replicas[0]).row().reason == "lost"
    with pytest.raises(Unreachable, match="leads to a former primary"):
        pair.journal.write()


def test_a_replica_that_has_caught_up_again_counts_again(pair):
    pair.go_on_without_a_replica(lambda: cut_off(pair.first))
    reconnect(pair.first)
    pair.group.wait_until_whole()
    pair.journal.write(record=b"third")
    pair.first.kill()
    assert pair.promote(pair.replicas[0]).claim("b").records == [b"first", b"second", b"third"]


def test_an_arbiter_that_has_not_seen_the_view_vouches_for_nothing(pair):
    pair.arbiter.grants.clear()
    assert pair.promote(pair.replicas[0]).row().reason == "lost"


def test_a_process_that_has_written_under_a_later_view_corrects_an_arbiter_that_has_forgotten_it(pair):
    pair.go_on_without_a_replica(lambda: cut_off(pair.first))
    (grants,) = pair.arbiter.grants.values()
    del grants[max(grants)]
    pair.first.kill()
    new = pair.promote(pair.replicas[0])
    assert new.row().reason == ""
    pair.journal.engine._primary.address = f"127.0.0.1:{pair.replicas[0].port}"
    pair.journal.engine.describe()
    assert new.row().reason == "lost"


def test_a_replica_that_has_restarted_from_its_snapshot_loses_the_sequences(pair):
    (replica,) = pair.replicas
    command(replica, "SAVE")
    pair.journal.write(record=b"second")
    eventually(lambda: command(replica, "TIME")[0] > pair.journal.engine._view.since_s + 2)
    pair.first.kill()
    replica.kill()
    replica._command += ["--replicaof", "127.0.0.1", str(pair.first.port)]
    replica.start()
    new = pair.promote(replica)
    assert replication(replica)["master_replid2"] == pair.journal.engine._view.history
    assert new.row().reason == "lost"


def test_a_former_primary_that_restarts_from_its_log_loses_the_sequences(pair):
    for name, value in (("appendfsync", "always"), ("appendonly", "yes")):
        command(pair.first, "CONFIG", "SET", name, value)
    eventually(lambda: not command(pair.first, "INFO", "persistence")["aof_rewrite_in_progress"])
    pair.journal.engine.describe()
    pair.first.kill()
    pair.promote(pair.replicas[0]).write()
    pair.first._command += ["--appendonly", "yes", "--appendfsync", "always"]
    pair.first.start()
    eventually(lambda: not command(pair.first, "INFO", "persistence")["loading"])
    assert pair.at(pair.first.url).row().reason == "lost"


def test_the_true_primary_is_used_again_after_a_former_one_has_come_back_for_a_moment(pair):
    command(pair.first, "SAVE")
    pair.first.kill()
    (new := pair.promote(pair.replicas[0])).write()
    pair.first.start()
    assert pair.at(pair.first.url).row().reason == "lost"
    with pytest.raises(Unreachable, match="leads to a former primary"):
        new.row()
    eventually(lambda: setattr(pair, "now", pair.now + 60) or try_to(new, j.Census()))
    assert new.row().reason == "lost" and new.claim("b")


def test_a_cluster_that_went_on_without_the_replica_corrects_another_that_has_taken_it_for_complete(pair):
    ours, other = pair.arbiter, Arbiter()
    pair.arbiter = other
    pair.at(pair.first.url).row()
    pair.go_on_without_a_replica(lambda: cut_off(pair.first))
    pair.first.kill()
    assert (theirs := pair.promote(pair.replicas[0])).row().reason == ""
    pair.arbiter = ours
    assert pair.at(pair.replicas[0].url).row().reason == theirs.row().reason == "lost"


def test_an_address_that_leads_to_a_replica_is_waited_for_and_the_roles_can_swap_back(pair):
    (replica,) = pair.replicas
    new = pair.promote(replica)
    follow(pair.first, replica)
    pair.group.servers.reverse()
    pair.group.wait_until_whole()
    new.write(record=b"second")
    for _ in range(2):
        with pytest.raises(Unreachable):
            pair.journal.row()
    command(pair.first, "REPLICAOF", "NO", "ONE")
    assert pair.journal.claim("b").records == [b"first", b"second"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_name_is_followed_to_the_new_primary_although_the_old_connection_still_works(pair, monkeypatch, is_killed):
    def resolve(host, port, *arguments):
        return getaddrinfo("127.0.0.1", target.port if host == "primary.test" else port, *arguments)

    getaddrinfo, target = socket.getaddrinfo, pair.first
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    step = (journal := pair.at("redis://primary.test")).step(record=b"second")
    if is_killed:
        pair.first.kill()
    command(target := pair.replicas[0], "REPLICAOF", "NO", "ONE")
    eventually(lambda: try_to(journal, step))
    assert journal.claim("b").records == [b"first", b"second"] and pair.at(target.url).row().token == "b"


def test_a_primary_that_its_sentinels_cannot_reach_does_not_go_on_alone(drive, tmp_path):
    with Replicated(tmp_path, sentinels=3, down_after_ms=4000) as group:
        setting = Setting(group, drive)
        step = setting.journal.step(record=b"second")
        cut_off(setting.first)
        with pytest.raises(AwaitsReplica):
            setting.journal.do(step)
        eventually(setting.journal.engine._primary.is_disputed)
        setting.now += GRACE_S
        with pytest.raises(Unreachable, match="do not vouch"):
            setting.journal.do(step)
        eventually(lambda: group.primary() is not setting.first)
        group.sentinels[1].kill()
        eventually(lambda: try_to(setting.journal, step))
        assert setting.journal.claim("b").records == [b"first", b"second"]
        for sentinel in group.sentinels:
            sentinel.kill()
        setting.journal.engine.describe()
        with pytest.raises(Unreachable, match="none of its Sentinels answers"):
            setting.at(group.url).row()


def try_to(journal, operation):
    try:
        return journal.do(operation)
    except Unreachable:
        return False


@pytest.mark.parametrize(
    ("path", "words"),
    [("/other", "No such master"), ("", "names no primary"), ("/main?sentinel_password=horse", "refused by its Sent")],
)
def test_a_mistake_in_a_url_of_sentinels_is_named(drive, tmp_path, path, words):
    with Replicated(tmp_path, replicas=0, sentinels=1) as group, pytest.raises(JournalError, match=words) as raised:
        drive(group.url.removesuffix("/main") + path).row()
    assert PASSWORD not in str(raised.value) and "horse" not in str(raised.value)
