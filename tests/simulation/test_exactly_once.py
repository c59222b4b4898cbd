import msgspec
import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, mint_request_id
from shoal_cluster.runtime.journal import sqlite
from shoal_cluster.scheduling import dynamic_batcher
from shoal_cluster.scheduling.ensemble_scheduler import EnsembleScheduler
from shoal_cluster.scheduling.messages import Proceed
from shoal_cluster.scheduling.scheduler import Scheduler
from shoal_cluster.sequences import executor
from shoal_cluster.sequences.journal import Write
from shoal_cluster.sequences.keyed import KeyedRequest
from shoal_cluster.sequences.messages import Outcome
from shoal_cluster.sequences.owner import SequenceOwner
from shoal_cluster.sequences.recovery import RecoveryPolicy
from shoal_cluster.sequences.sequence_router import SequenceRouter
from tests.simulation.world import failure_of

EXACT = {"route": "history", "recovery": RecoveryPolicy("exact", True, 2**20), "noisy": True, "decoupled": False}


def test_no_step_is_lost_or_doubled_and_every_client_finishes():
    assert list(filter(None, map(failure_of, range(100)))) == []


def answer_before_the_commit(patch):
    finished = SequenceOwner.finished

    def hasty(self, pending, now):
        self._answer(pending, Outcome.APPLIED, pending.final)
        finished(self, pending, now)

    patch.setattr(SequenceOwner, "finished", hasty)
    return EXACT | {"fault_kinds": ["kill", "isolate"]}


def accept_any_write(transaction, write):
    row = transaction._current(write.scope, write.pin, 0) or write
    return transaction.write(msgspec.structs.replace(write, token=row.token, position=row.position))


def let_a_former_owner_write(patch):
    patch.setitem(sqlite._APPLY, Write, accept_any_write)
    return EXACT | {"fault_kinds": ["pause", "isolate"]}


def overlook_a_rollback(patch):
    current = sqlite._Transaction._current
    patch.setattr(sqlite._Transaction, "_current", lambda self, scope, pin, position: current(self, scope, pin, 0))
    return EXACT | {"fault_kinds": ["rollback", "kill"]}


def run_a_resend_without_looking_up_its_key(patch):
    may_be_known = SequenceOwner._may_be_known
    patch.setattr(
        SequenceOwner, "_may_be_known", lambda self, held, step: not step.again and may_be_known(self, held, step)
    )
    return EXACT | {"fault_kinds": ["sever"]}


def trust_a_replay(patch):
    patch.setattr(executor, "agree", lambda logged, replayed: True)
    return EXACT | {"recovery": RecoveryPolicy("replay", False, 2**20), "fault_kinds": ["kill"]}


def call_an_unknown_outcome_unavailable(patch):
    patch.setattr(Failure, "unknown", lambda cause: Failure(Code.UNAVAILABLE, cause))
    return EXACT | {"fault_kinds": ["pause", "full"]}


def go_on_after_a_dropped_step(patch):
    patch.setattr(SequenceRouter, "_gap_after", lambda *arguments: "")
    return EXACT


def never_expire_a_sequence(patch):
    patch.setattr(SequenceOwner, "_idle_too_long", lambda *arguments: None)
    return EXACT


def answer_a_keyed_request_with_its_own_run(patch):
    stored = KeyedRequest._stored
    patch.setattr(
        KeyedRequest, "_stored", lambda self, answer, result, now: stored(self, answer, bool(answer) or result, now)
    )
    return EXACT | {"fault_kinds": ["pause"]}


def split_a_batch_that_has_called_a_sequence(patch):
    patch.setattr(
        dynamic_batcher,
        "permit_calls",
        lambda target, calling, refused: target.send(Proceed(calling.batch, mint_request_id())),
    )
    return {"route": "caller", "decoupled": False, "fault_kinds": ["kill", "sever"]}


def let_steps_race_through_an_ensemble(patch):
    patch.setattr(EnsembleScheduler, "_enqueue", Scheduler._enqueue)
    return {"route": "ensemble", "decoupled": False}


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (answer_before_the_commit, "has the steps|was lost|another answer"),
        (let_a_former_owner_write, "committed twice|was lost|another answer"),
        (overlook_a_rollback, "has the steps"),
        (run_a_resend_without_looking_up_its_key, "has the steps"),
        (trust_a_replay, "was lost"),
        (call_an_unknown_outcome_unavailable, "has the steps|its answer was UNAVAILABLE"),
        (go_on_after_a_dropped_step, "has the steps"),
        (never_expire_a_sequence, "stuck"),
        (answer_a_keyed_request_with_its_own_run, "another answer"),
        (split_a_batch_that_has_called_a_sequence, "has the steps|committed twice"),
        (let_steps_race_through_an_ensemble, "has the steps"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, symptom):
    fixed = plant(monkeypatch)
    failures = (failure_of(seed, **fixed) or "" for seed in range(1000))
    assert any(words in failure for failure in failures for words in symptom.split("|"))
