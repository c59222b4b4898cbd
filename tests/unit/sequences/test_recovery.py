"""The witness of a step's outputs, and the choice between logging a step and saving its state."""

import numpy as np
import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Response
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.sequences.recovery import (
    Checkpoint,
    Log,
    Logged,
    RecoveryPolicy,
    agree,
    decode_record,
    encode_record,
    witness_of,
)

FAILED = Failure(Code.INTERNAL, "no")
STEP = Logged(b"request", ((1,), None), [])
STEP_BYTES = len(encode_record(STEP))
EACH_SIZE = pytest.mark.parametrize("size", [8, 5000])


def response(y, name="y"):
    return Response({name: Tensor.from_array(np.asarray(y))})


def replays(logged, replayed):
    """The witness goes through a record, as it does in the journal."""
    return agree(decode_record(encode_record(Logged(b"", (), witness_of(logged)))).witness, witness_of(replayed))


def floats(size, dtype=np.float32):
    return np.random.default_rng(0).normal(size=size).astype(dtype)


@EACH_SIZE
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("factor", "agrees"), [(1, True), (1.0005, True), (1.002, False), (-1, False)])
def test_floats_may_differ_by_a_thousandth(size, dtype, factor, agrees):
    values = floats(size, dtype)
    assert replays([response(values)], [response(values * dtype(factor))]) is agrees


@EACH_SIZE
def test_floats_with_the_same_norm_in_another_order_differ(size):
    assert not replays([response(floats(size))], [response(floats(size)[::-1].copy())])


@EACH_SIZE
@pytest.mark.parametrize("mask", [-np.inf, np.nan])
def test_a_masked_value_hides_no_difference_in_the_others(size, mask):
    values = floats(size)
    values[0] = mask
    assert replays([response(values)], [response(values * np.float32(1.0001))])
    assert not replays([response(values)], [response(values * 2)])


@EACH_SIZE
def test_integers_must_be_equal(size):
    values = np.full(size, 10**9)
    assert replays([response(values)], [response(values.copy())])
    assert not replays([response(values)], [response(values + (np.arange(size) == size - 1))])


@pytest.mark.parametrize(
    "other",
    [[response([1.0], "z")], [response([[1.0]])], [response(np.float32([1]))], [response([1.0])] * 2, [FAILED]],
    ids=["name", "shape", "type", "count", "failure"],
)
def test_outputs_of_another_form_differ(other):
    assert not replays([response([1.0])], other) and not replays(other, [response([1.0])])


def test_a_step_that_failed_must_fail_again_with_any_message():
    assert replays([FAILED], [Failure(Code.INTERNAL, "another address")])


@pytest.mark.parametrize("dtype", [np.float16, np.int64])
def test_the_witness_of_a_large_output_is_small(dtype):
    assert len(encode_record(Logged(b"", (), witness_of([response(np.full(10**5, 60_000, dtype))])))) < 100


@pytest.mark.parametrize("record", [STEP, Checkpoint(b"state")])
def test_a_record_that_is_changed_or_cut_anywhere_is_refused(record):
    data = encode_record(record)
    assert decode_record(data) == record
    for index in range(len(data)):
        for damaged in (data[:index], data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]):
            with pytest.raises(ValueError, match="damaged"):
                decode_record(damaged)


def record(log, policy, replayable=True, state=b"state"):
    data, truncates = log.record(policy, (lambda: STEP) if replayable else None, lambda: state)
    return data and decode_record(data), truncates


def test_exact_saves_the_state_after_every_step():
    log, policy = Log(), RecoveryPolicy("exact", True, 1000)
    assert [record(log, policy) for _ in range(2)] == [(Checkpoint(b"state"), True)] * 2


def test_a_state_that_cannot_be_saved_deletes_the_older_one_until_one_can():
    log, policy = Log(), RecoveryPolicy("exact", True, 1000)
    assert [record(log, policy, state=None) for _ in range(2)] == [(b"", True), (b"", False)] and not log.recoverable
    assert record(log, policy) == (Checkpoint(b"state"), True) and log.recoverable


def test_none_records_nothing_even_of_a_visible_state():
    log, policy = Log(), RecoveryPolicy("none", True, 1000)
    assert [record(log, policy)[0] for _ in range(2)] == [b"", b""] and not log.recoverable


@pytest.mark.parametrize("cause", ["the log is full", "the step cannot be replayed"])
@pytest.mark.parametrize("visible", [False, True])
def test_a_step_that_cannot_be_logged_takes_a_checkpoint_or_else_ends_the_log_for_good(visible, cause):
    log, policy = Log(), RecoveryPolicy("replay", visible, (2 if "full" in cause else 9) * STEP_BYTES)
    assert [record(log, policy) for _ in range(2)] == [(STEP, False)] * 2
    assert record(log, policy, replayable="full" in cause) == (Checkpoint(b"state") if visible else b"", True)
    assert (record(log, policy), log.recoverable) == ((STEP if visible else b"", False), visible)


def test_a_larger_state_is_saved_after_more_compute():
    def steps_between_checkpoints(state_bytes, visible=True):
        log, policy, checkpoints = Log(), RecoveryPolicy("replay", visible, 2**30), []
        for number in range(1000):
            log.compute_s += 0.003
            checkpoints += [number] * record(log, policy, state=bytes(state_bytes))[1]
        return set(np.diff(checkpoints))

    assert (steps_between_checkpoints(100), steps_between_checkpoints(2**20)) == ({1}, {29})
    assert steps_between_checkpoints(100, visible=False) == set()
