"""The witness of a step's outputs, and the choice between logging a step and saving its state."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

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
    return agree(decode_record(encode_record(Logged(b"", (), witness_of(logged)))).witness, replayed)


def floats(size, dtype=np.float32):
    return np.random.default_rng(0).normal(size=size).astype(dtype)


@EACH_SIZE
@pytest.mark.parametrize(
    ("dtype", "rounding", "error"),
    [(np.float32, 5e-4, 3e-3), (np.float64, 5e-6, 3e-5), (np.float16, 2**-9, 2**-6), (bfloat16, 2**-6, 2**-3)],
)
def test_floats_may_differ_by_what_suits_their_type(size, dtype, rounding, error):
    values = floats(size).astype(dtype)
    outcomes = [
        replays([response(values)], [response((values.astype(np.float64) * factor).astype(dtype))])
        for factor in (1, 1 + rounding, 1 + error, -1)
    ]
    assert outcomes == [True, True, False, False]


@pytest.mark.parametrize("size", [2, 200, 50_257])
@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32])
def test_every_element_may_be_off_by_one_in_its_last_place(size, dtype):
    values = (10 * floats(size)).astype(dtype)
    bits = values.view(f"i{values.itemsize}")
    nudged = bits + np.random.default_rng(1).choice([-1, 1], size).astype(bits.dtype)
    assert replays([response(values)], [response(nudged.view(dtype))])


@pytest.mark.parametrize("size", [2, 200, 50_257])
@pytest.mark.parametrize(("first", "second"), [(0.1, 0.9), (0, np.nan), (np.nan, 0), (0, -np.inf), (1, -1)])
def test_one_element_that_differs_shows_beside_a_huge_one(size, first, second):
    logged, replayed = floats(size), floats(size)
    logged[0] = replayed[0] = 1.8e9
    logged[-1], replayed[-1] = first, second
    assert not replays([response(logged)], [response(replayed)])


@EACH_SIZE
@pytest.mark.parametrize("masked", [slice(1), slice(None, None, 2)], ids=["one", "half"])
def test_unrelated_logits_differ_under_the_same_mask(size, masked):
    logged, replayed = floats(size), floats(2 * size)[size:]
    logged[masked] = replayed[masked] = -1e9
    assert not replays([response(logged)], [response(replayed)])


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


def test_a_step_that_failed_must_fail_again_in_the_same_way():
    first = Failure(Code.INTERNAL, "bad <Thing at 0x7f01>")
    others = [Failure(Code.INTERNAL, "bad <Thing at 0x55aa>"), FAILED, Failure(Code.NOT_FOUND, first.message)]
    assert [replays([first], [other]) for other in others] == [True, False, False]


@pytest.mark.parametrize("dtype", [np.float16, np.int64])
def test_the_witness_of_a_large_output_is_small(dtype):
    assert len(encode_record(Logged(b"", (), witness_of([response(np.full(10**5, 60_000, dtype))])))) < 1000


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
