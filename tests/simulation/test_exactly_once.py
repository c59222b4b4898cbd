import pytest

from shoal_cluster.sequences import holder
from shoal_cluster.sequences.keeper import Keeper
from shoal_cluster.sequences.receipts import Receipts
from shoal_cluster.sequences.replication.replica import Replica, Role
from shoal_cluster.sequences.replication.views import Ack, Append
from tests.simulation.world import failure_of


def test_no_step_is_lost_or_doubled_and_every_client_finishes():
    assert list(filter(None, map(failure_of, range(500)))) == []


def reply_before_the_acknowledgement(patch):
    append = Replica._append

    def hasty(self, changes, now):
        append(self, changes, now)
        if self.role is Role.PRIMARY:
            self._acknowledged = self._number
            self._release(now)

    patch.setattr(Replica, "_append", hasty)


def skip_the_seal(patch):
    """Makes a backup that has taken over keep acknowledging its former primary."""
    receive = Keeper.receive

    def unsealed(self, message, reply, now):
        if isinstance(message, Append) and message.number > 1 and message.view not in self._backups:
            reply(Ack(message.view, message.number))
        else:
            receive(self, message, reply, now)

    patch.setattr(Keeper, "receive", unsealed)


def replicate_state_but_not_keys(patch):
    keep = Receipts.keep
    patch.setattr(Receipts, "keep", lambda *arguments, replicate: keep(*arguments, replicate=False))


def run_an_uncommitted_step_again(patch):
    patch.setattr(holder, "_must_reuse", lambda last, work: False)


@pytest.mark.parametrize(
    "plant",
    [reply_before_the_acknowledgement, skip_the_seal, replicate_state_but_not_keys, run_an_uncommitted_step_again],
)
def test_a_planted_bug_is_caught(monkeypatch, plant):
    plant(monkeypatch)
    assert any("AssertionError" in (failure_of(seed) or "") for seed in range(2000))
