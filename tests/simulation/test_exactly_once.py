import msgspec
import pytest

from shoal_cluster.backends.calls import OutgoingCalls
from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Request
from shoal_cluster.instance.step_execution import StepExecution
from shoal_cluster.runtime.journal import transaction
from shoal_cluster.scheduling.gaps import Gaps
from shoal_cluster.scheduling.turns import Turns
from shoal_cluster.sequences import answers, executor
from shoal_cluster.sequences.expiry import Expiry
from shoal_cluster.sequences.journal import Claimed, Write
from shoal_cluster.sequences.keyed import KeyedRequest
from shoal_cluster.sequences.messages import Outcome
from shoal_cluster.sequences.owner import SequenceOwner
from shoal_cluster.sequences.sequence_router import SequenceRouter
from tests.simulation.processes import Store
from tests.simulation.world import failure_of

EXACT = {
    "route": "history",
    "has_snapshots": True,
    "mode": "",
    "noisy": True,
    "streaming": "",
    "has_correlation_ids": True,
}
PIPELINE = EXACT | {"shared": False, "fault_kinds": ["kill", "sever"]}


def test_no_step_is_lost_or_doubled_and_every_client_finishes():
    assert list(filter(None, map(failure_of, range(100)))) == []


@pytest.mark.parametrize("seed", [844, 1445, 1450, 3239, 4289, 7626, 11607, 18142])
def test_a_schedule_that_has_shown_a_fault_passes(seed):
    assert not failure_of(seed)


def answer_before_the_commit(patch):
    finished = SequenceOwner.finished

    def hasty(self, pending, now):
        self._answer(pending, Outcome.APPLIED, pending.final)
        finished(self, pending, now)

    patch.setattr(SequenceOwner, "finished", hasty)
    return EXACT | {"fault_kinds": ["kill", "isolate"]}


def accept_any_write(batch, write):
    row = batch._current(write.scope, write.pin, 0) or write
    return batch.write(msgspec.structs.replace(write, token=row.token, position=row.position))


def let_a_former_owner_write(patch):
    patch.setitem(transaction._APPLY, Write, accept_any_write)
    return EXACT | {"fault_kinds": ["pause", "isolate"]}


def overlook_a_rollback(patch):
    patch.setattr(Store, "lose_open_rows", lambda self: None)
    current = transaction.Transaction._current
    patch.setattr(transaction.Transaction, "_current", lambda self, scope, pin, position: current(self, scope, pin, 0))
    return EXACT | {"fault_kinds": ["rollback", "kill"]}


def run_a_resend_without_looking_up_its_key(patch):
    may_be_known = SequenceOwner._may_be_known
    patch.setattr(SequenceOwner, "_may_be_known", lambda self, one: not one.step.again and may_be_known(self, one))
    return EXACT | {"fault_kinds": ["sever"]}


def run_a_step_that_was_taken_back_before_its_claim(patch):
    claimed = SequenceOwner._claimed

    def unwary(self, held, was_taken, result, now):
        if isinstance(result, Claimed):
            held.claim.position = result.row.position
        claimed(self, held, was_taken, result, now)

    patch.setattr(SequenceOwner, "_claimed", unwary)
    return EXACT | {"fault_kinds": ["pause"], "slots": 8, "shared": False}


def trust_a_replay(patch):
    patch.setattr(executor, "agree", lambda logged, replayed: True)
    return EXACT | {"has_snapshots": False, "fault_kinds": ["kill"]}


def call_an_unknown_outcome_unavailable(patch):
    patch.setattr(Failure, "unknown", lambda cause: Failure(Code.UNAVAILABLE, cause))
    return EXACT | {"fault_kinds": ["pause", "full"]}


def go_on_after_a_dropped_step(patch):
    patch.setattr(SequenceRouter, "_gap_after", lambda *arguments: "")
    return EXACT


def never_expire_a_sequence(patch):
    patch.setattr(Expiry, "start", lambda *arguments: None)
    return EXACT


def answer_a_keyed_request_with_its_own_run(patch):
    stored = KeyedRequest._stored
    patch.setattr(
        KeyedRequest, "_stored", lambda self, answer, last, result, now: stored(self, answer, last, True, now)
    )
    return EXACT | {"fault_kinds": ["pause"]}


def let_a_shared_batch_call_a_sequence(patch):
    begin = OutgoingCalls.begin

    def unbarred(self, *arguments):
        self.parent = self.parent or Request({})
        begin(self, *arguments)

    patch.setattr(OutgoingCalls, "begin", unbarred)
    return PIPELINE | {"route": "outer"}


def let_steps_race_through_a_pipeline(patch):
    submit = Turns.submit
    patch.setattr(Turns, "submit", lambda self, *arguments, **options: submit(self, *arguments, keeps_order=True))
    return PIPELINE | {"route": "caller"}


def forget_the_gaps_of_a_stream(patch):
    patch.setattr(Gaps, "add", lambda *arguments, **options: None)
    return PIPELINE | {"route": "ensemble"}


def run_any_number(patch):
    patch.setattr(answers, "out_of_turn", lambda *arguments, **options: None)
    return EXACT


def go_on_from_a_batch_that_raised(patch):
    patch.setattr(SequenceOwner, "_restore", lambda *arguments: None)
    return EXACT | {"slots": 4}


def fail_the_neighbours_of_a_bad_step(patch):
    conclude = StepExecution.conclude
    patch.setattr(StepExecution, "conclude", lambda *arguments, spoiled: conclude(*arguments, spoiled=False))
    return EXACT | {"slots": 4}


def trust_an_expired_key_of_a_long_caller(patch):
    patch.setattr(Request, "doubt", lambda self, since: None)
    return PIPELINE | {"route": "driver", "idle_s": 100}


def answer_with_an_earlier_sequences_receipt(patch):
    answer = answers.answer_to_repeat

    def ageless(receipt, row, *arguments, **options):
        is_clients = arguments[0].startswith(answers.CLIENT_KEY)
        return answer(receipt, msgspec.structs.replace(row, start=0) if is_clients else row, *arguments, **options)

    patch.setattr(answers, "answer_to_repeat", ageless)
    return EXACT


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (answer_before_the_commit, "has the steps|was lost|another answer"),
        (let_a_former_owner_write, "committed twice|was lost|another answer"),
        (overlook_a_rollback, "has the steps"),
        (run_a_resend_without_looking_up_its_key, "has the steps"),
        (run_a_step_that_was_taken_back_before_its_claim, "has the steps|committed twice"),
        (trust_a_replay, "was lost"),
        (call_an_unknown_outcome_unavailable, "has the steps|its answer said that it was not"),
        (go_on_after_a_dropped_step, "has the steps"),
        (never_expire_a_sequence, "stuck"),
        (answer_a_keyed_request_with_its_own_run, "another answer"),
        (let_a_shared_batch_call_a_sequence, "has the steps|committed twice"),
        (let_steps_race_through_a_pipeline, "has the steps"),
        (forget_the_gaps_of_a_stream, "has the steps"),
        (run_any_number, "has the steps"),
        (go_on_from_a_batch_that_raised, "has the steps"),
        (fail_the_neighbours_of_a_bad_step, "it is poison"),
        (trust_an_expired_key_of_a_long_caller, "has the steps|committed twice"),
        (answer_with_an_earlier_sequences_receipt, "the earlier client's answer"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, symptom):
    fixed = plant(monkeypatch)
    failures = (failure_of(seed, **fixed) or "" for seed in range(1000))
    assert any(words in failure for failure in failures for words in symptom.split("|"))
