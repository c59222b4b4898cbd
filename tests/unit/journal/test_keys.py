"""What both engines do with keys, their answers and their leases."""

import pytest

from shoal_cluster.sequences import journal as j
from shoal_cluster.sequences.journal import KEPT_STEPS, KEY_BYTES, Receipt
from tests.unit.journal.driver import EPOCH_MS, WINDOW_MS


def answers(journal, keys):
    return [(receipt := journal.receipt(key)) and receipt.answer for key in keys]


def test_a_key_lasts_exactly_the_window_after_its_sequence_has_ended(journal):
    step = journal.claim("a").row.steps + 1
    journal.write(b"key", reason="ended")
    journal.run_for(WINDOW_MS - 1)
    assert journal.receipt(b"key") == Receipt(b"f", True, b"to key", step=step)
    assert journal.receipt(b"key", b"other") is None
    journal.run_for(1)
    assert journal.receipt(b"key") is None


def test_the_keys_of_the_latest_steps_last_as_long_as_their_sequence(journal):
    journal.claim("a")
    keys = [journal.write(b"%d" % number).key for number in range(KEPT_STEPS + 1)]
    journal.run_for(3 * WINDOW_MS)
    assert sorted(journal.claim("b").keys) == sorted(keys[1:])
    assert answers(journal, keys[:3]) == [None, b"to 1", b"to 2"]
    journal.write()
    assert answers(journal, keys[:3]) == [None, None, b"to 2"]
    journal.end("ended")
    assert journal.receipt(keys[-1]) is None


def test_a_write_that_is_not_a_step_pushes_no_key_out(journal):
    journal.claim("a")
    position = journal.write(b"key").position + 1
    assert all(journal.batch(*(j.Write(b"s", 0, "a", position + number, True) for number in range(KEPT_STEPS))))
    journal.run_for(WINDOW_MS)
    assert journal.receipt(b"key").answer == b"to key"


@pytest.mark.parametrize("ends_first", [True, False])
def test_a_new_sequence_does_not_keep_the_keys_of_the_last_one_under_its_id(journal, ends_first):
    journal.claim("a")
    journal.write(b"old")
    if ends_first:
        journal.end("ended")
        assert journal.claim("b").keys == [b"old"]
    journal.write(b"new", starts=True)
    journal.run_for(WINDOW_MS)
    assert answers(journal, [b"old", b"new"]) == [None, b"to new"]


def test_the_oldest_answers_are_evicted_first_and_their_keys_stay(journal):
    journal.max_bytes, keys = 4 * KEY_BYTES + 200, [b"d", b"c", b"b", b"a"]
    for key in keys:
        journal.keep(key, answer=key * 100)
        journal.run_for(1)
    assert answers(journal, keys) == [b"", b"", b"b" * 100, b"a" * 100]
    assert journal.receipt(b"d") == Receipt(b"f", True, b"", step=EPOCH_MS)


def test_an_answer_that_could_never_fit_is_evicted_and_later_ones_are_kept(journal):
    journal.max_bytes = 4 * KEY_BYTES
    journal.keep(b"large", answer=bytes(journal.max_bytes))
    journal.keep(b"small", answer=b"fits")
    assert answers(journal, [b"large", b"small"]) == [b"", b"fits"]


def test_answers_stay_bounded_after_a_restart_with_a_shorter_window(journal):
    journal.max_bytes = 8 * KEY_BYTES
    journal.keep(b"before", answer=bytes(journal.max_bytes))
    journal.window_ms = WINDOW_MS // 2
    journal.keep(b"after", answer=bytes(journal.max_bytes))
    assert answers(journal, [b"before", b"after"]) == [b"", b""]


def test_a_full_table_refuses_only_new_leases_and_empties_with_the_window(journal):
    journal.max_bytes = 2 * KEY_BYTES
    assert (journal.keep(b"1", answer=b"one"), journal.full) == (True, False)
    assert (journal.keep(b"2", lease_ms=1000), journal.full) == (True, True)
    assert journal.keep(b"3", lease_ms=1000) is False
    assert journal.keep(b"1", lease_ms=1000) == Receipt(b"f", True, b"", step=EPOCH_MS)
    assert journal.keep(b"2", lease_ms=1000) is journal.keep(b"2", answer=b"two") is True
    journal.claim("a")
    journal.write(b"step")  # It has run already, so it must be recorded.
    journal.run_for(WINDOW_MS)
    assert not journal.full and journal.keep(b"3", lease_ms=1000) is True


def test_keys_that_no_client_chose_or_that_are_past_the_window_do_not_fill_the_table(journal):
    journal.max_bytes = 2 * KEY_BYTES - 1
    journal.claim("a")
    journal.write(b"router's", counted=False)
    assert not journal.full
    journal.write(b"client's")
    assert journal.full
    journal.run_for(WINDOW_MS)
    assert not journal.full and journal.receipt(b"client's").answer == b"to client's"


def test_a_lease_holds_others_off_until_it_is_no_longer_renewed(journal):
    assert journal.keep(b"key", "x", lease_ms=1000) is True
    journal.run_for(999)
    assert journal.keep(b"key", "x", lease_ms=1000) is True
    journal.run_for(999)
    assert journal.keep(b"key", "y", lease_ms=1000) == Receipt(b"f", False, b"", leased=True, step=EPOCH_MS)
    journal.run_for(1)
    assert journal.keep(b"key", "y", lease_ms=1000) is True
    assert journal.keep(b"key", "x", lease_ms=1000).leased


def test_a_lapsed_lease_stays_for_the_window(journal):
    journal.keep(b"key", "x", lease_ms=1000)
    journal.run_for(1000 + WINDOW_MS - 1)
    assert journal.receipt(b"key") == Receipt(b"f", False, b"", step=EPOCH_MS)
    journal.run_for(1)
    assert journal.receipt(b"key") is None


def test_a_key_remembers_when_it_was_first_leased(journal):
    journal.do(j.Census())
    for holder in "xxy":
        journal.run_for(500)
        assert journal.keep(b"key", holder, lease_ms=100) is True
    assert journal.keep(b"key", "y", answer=b"answer") is True
    assert journal.receipt(b"key").step == EPOCH_MS + 500


def test_only_its_holder_can_release_a_lease(journal):
    journal.keep(b"key", "x", lease_ms=1000)
    assert journal.keep(b"key", "y").leased
    assert journal.keep(b"key", "x") is True and journal.receipt(b"key") is None


def test_the_first_answer_stands_even_against_the_holder_of_the_lease(journal):
    journal.keep(b"key", "x", lease_ms=1000)
    assert journal.keep(b"key", "y", answer=b"first") is True
    for holder in "xy":
        for late in ({"answer": b"second"}, {"lease_ms": 1000}, {}):
            assert journal.keep(b"key", holder, **late) == Receipt(b"f", True, b"first", step=EPOCH_MS)


def test_an_answer_under_a_lease_can_be_replaced_by_its_holder_alone(journal):
    journal.keep(b"key", "x", answer=b"for now", lease_ms=1000)
    assert journal.keep(b"key", "y", answer=b"other") == Receipt(b"f", True, b"for now", leased=True, step=EPOCH_MS)
    assert journal.keep(b"key", "x", answer=b"final") is True
    assert journal.receipt(b"key") == Receipt(b"f", True, b"final", step=EPOCH_MS)


def test_another_payload_cannot_settle_a_leased_key(journal):
    journal.keep(b"key", "x", lease_ms=1000)
    assert journal.keep(b"key", "y", answer=b"other", fingerprint=b"g") == Receipt(
        b"f", False, b"", leased=True, step=EPOCH_MS
    )


def test_the_answer_of_a_run_whose_key_has_expired_does_not_bring_the_key_back(journal):
    journal.keep(b"key", lease_ms=1)
    late = j.Keep(b"s", b"key", b"payload", "stalled", b"answer", 0, leased_ms=journal.receipt(b"key").step)
    journal.run_for(WINDOW_MS + 1000)
    assert journal.do(late) is True and journal.receipt(b"key") is None
