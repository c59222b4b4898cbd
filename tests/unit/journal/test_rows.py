"""What both engines do with the rows of sequences and sessions."""

import pytest
from msgspec.structs import replace

from shoal_cluster.sequences import journal as j
from tests.unit.journal.driver import EPOCH_MS, HOLDER, TTL_MS, WINDOW_MS

OPEN = j.Claim(b"s", 0, "", 0, True, "a", HOLDER, TTL_MS)


def test_a_name_that_was_never_used_has_nothing(journal):
    assert journal.do(j.Lookup(b"s", b"key", position=5, callable=1)) == j.Found([], None, b"", server_ms=EPOCH_MS)
    assert journal.do(replace(OPEN, fresh=False)) is False


def test_the_first_of_two_claims_on_a_new_name_wins(journal):
    won, lost = journal.batch(OPEN, replace(OPEN, token="b"))
    at = won.row.position
    assert won == j.Claimed(j.Row(0, "a", HOLDER, at, False, True, "", TTL_MS, at, start_position=at), [], [])
    assert lost is False and journal.row() == won.row


def test_a_fresh_claim_cannot_replace_an_open_sequence_nor_a_takeover_revive_an_ended_one(journal):
    journal.claim("a")
    assert journal.do(replace(OPEN, expected="a", token="b")) is False
    journal.end("ended")
    assert journal.do(replace(OPEN, expected="a", token="b", fresh=False)) is False


def test_a_takeover_gets_the_records_since_the_last_truncation_and_the_keys(journal):
    journal.claim("a")
    journal.write(b"1", record=b"old")
    journal.write(b"2", record=b"\0checkpoint\xff", truncate=True)
    journal.write(record=b"step")
    last = journal.write(b"3")
    claimed = journal.claim("b", holder="elsewhere")
    position = last.position + 1
    counts = {"steps": position, "start": position - 3, "start_position": position - 3}
    assert claimed.row == j.Row(0, "b", "elsewhere", position, True, True, "", TTL_MS, **counts)
    assert (claimed.records, sorted(claimed.keys)) == ([b"\0checkpoint\xff", b"step"], [b"1", b"2", b"3"])


def test_a_row_is_dated_by_its_latest_start_and_no_two_versions_by_the_same_time(journal):
    for pin in (1, 2):
        journal.claim(f"token {pin}", pin=pin)
        journal.write(pin=pin)
    journal.write(pin=1, starts=True)
    assert j.row_of_step(journal.do(j.Lookup(b"s")).rows, 0).pin == 1
    journal.run_for(5000)
    start = journal.write(pin=2, starts=True)
    journal.run_for(700)
    journal.write(pin=2)
    assert (journal.row(pin=2).age_ms, journal.row(pin=2).start_position) == (700, start.position + 1)


def test_a_row_says_when_it_can_no_longer_be_recovered(journal):
    journal.claim("a")
    journal.write(recoverable=False)
    assert not journal.row().recoverable


def test_a_former_owner_can_neither_write_nor_end_nor_claim_again(journal):
    journal.do(OPEN)
    late = journal.step(b"key", record=b"late")
    journal.claim("b")
    assert journal.batch(late, j.End(b"s", 0, "a", late.position, "expired"), OPEN) == [False] * 3
    assert journal.receipt(b"key") is None and journal.claim("c").records == []


def test_a_former_owners_write_is_not_taken_for_a_resend_of_its_successors(journal):
    journal.claim("a")
    late = journal.step()
    journal.claim("b")
    journal.write()
    assert journal.do(late) is False


def test_a_claim_or_a_write_that_is_sent_twice_takes_effect_once(journal):
    first, again = journal.batch(OPEN, OPEN)
    write = journal.step(record=b"step")
    assert first == again and journal.batch(write, write) == [True, True]
    claimed = journal.claim("b")
    assert (claimed.records, claimed.row.position) == ([b"step"], write.position + 1)


def test_a_last_step_that_is_sent_twice_is_accepted_twice_and_its_claim_does_not_reopen_the_sequence(journal):
    journal.do(OPEN)
    assert journal.do(journal.write(b"key", reason="ended")) is True
    assert journal.do(OPEN) is False
    assert (journal.row().reason, journal.receipt(b"key").answer) == ("ended", b"to key")


def test_an_end_is_refused_if_a_step_was_committed_since_its_row_was_read(journal):
    journal.claim("a")
    assert journal.do(j.End(b"s", 0, "a", journal.write().position, "cancelled")) is False
    assert journal.row().reason == ""


def test_an_end_raises_the_position_and_is_told_apart_from_a_write(journal):
    journal.claim("a")
    committed, late = journal.write(), journal.step()
    end = j.End(b"s", 0, "a", late.position, "cancelled")
    assert journal.batch(end, end, committed, late) == [True, True, True, False]
    assert journal.row().position == late.position + 1
    journal.claim("b")
    assert journal.do(j.End(b"s", 0, "b", journal.write(reason="ended").position, "ended")) is False


def test_a_row_has_the_number_of_its_latest_step_and_the_strikes_of_its_latest_write(journal):
    first = journal.claim("a").row.steps + 1
    journal.write(b"key", number=1)
    journal.write(number=7, strikes=1)
    assert journal.do(j.Write(b"s", 0, "a", journal.row().position, True, number=9, strikes=2)) is True
    journal.end("cancelled")
    row = journal.row()
    assert (row.start, row.steps, row.number, row.strikes) == (first, first + 1, 7, 2)
    assert journal.receipt(b"key").step == first
    row = journal.claim("b").row
    assert (row.start, row.number, row.strikes) == (0, 0, 0) and row.steps == first + 1


def test_a_key_that_is_not_kept_expires_with_the_window_although_its_sequence_is_open(journal):
    journal.claim("a")
    journal.write(b"kept", starts=True)
    journal.write(b"brief", kept=False)
    journal.run_for(2 * WINDOW_MS)
    assert journal.receipt(b"kept") and not journal.receipt(b"brief")


def test_a_row_says_since_when_its_uncommitted_step_has_been_calling(journal):
    def call(key=b"k"):
        row = journal.row()
        write = j.Write(b"s", 0, row.token, row.position, True, key=key, fingerprint=b"f", calls=True)
        assert journal.do(write) is True and not journal.receipt(key)
        return journal.row().calling_ms

    assert journal.claim("a").row.calling_ms is None and call() == 0
    journal.run_for(500)
    assert call(b"other") == journal.claim("b").row.calling_ms == 500
    assert (journal.row().calling_key, journal.row().calling_fingerprint) == (b"k", b"f")
    journal.write()
    assert journal.row().calling_ms is None and call() == 0
    for stays, expected in [(True, 0), (False, None)]:
        journal.end("lost")
        assert journal.claim(str(stays), stays_calling=stays).row.calling_ms == expected


def test_the_key_of_a_call_expires_by_the_servers_clock(journal):
    journal.claim("a")
    for key in (b"client's", b"derived"):
        journal.write(key, kept=False)
    journal.model = "n/other"
    journal.run_for(WINDOW_MS)
    journal.model = "n/m"
    assert journal.receipt(b"client's") and not journal.receipt(b"derived")


def test_the_servers_clock_runs_while_any_of_its_models_does(journal):
    def clocks():
        journal.model = "n/m"
        found = journal.do(j.Lookup(b""))
        return found.now_ms, found.server_ms - EPOCH_MS

    assert clocks() == (0, 0)
    journal.model = "n/other"
    journal.run_for(20_000)
    assert clocks() == (j.MAX_TICK_MS, 20_000)
    journal.model = "another server/m"
    journal.run_for(20_000)
    assert clocks() == (2 * j.MAX_TICK_MS, 20_000 + j.MAX_TICK_MS)


def test_a_note_is_replaced_only_by_one_who_knows_it_and_does_not_expire(journal):
    first, second = j.Note(b"s", b"", b"first"), j.Note(b"s", b"first", b"second")
    assert journal.batch(first, first, j.Note(b"s", b"", b"other"), second, first) == [True, True, False, True, False]
    journal.run_for(2 * WINDOW_MS)
    assert journal.do(j.Lookup(b"s", note=True)) == j.Found(
        [], None, b"", b"second", 2 * WINDOW_MS, EPOCH_MS + 2 * WINDOW_MS
    )
    assert journal.batch(j.Note(b"s", b"second", b""), first) == [True, True]


def test_only_the_most_recently_written_notes_are_kept(journal, monkeypatch):
    monkeypatch.setattr(j, "MAX_NOTES", 2)
    for note in ((b"1", b"", b"a"), (b"2", b"", b"b"), (b"1", b"a", b"c"), (b"3", b"", b"d")):
        journal.do(j.Note(*note))
    assert [journal.do(j.Lookup(scope, note=True)).note for scope in (b"1", b"2", b"3")] == [b"c", b"", b"d"]


def test_a_note_is_kept_as_long_as_its_scope_has_a_key(journal, monkeypatch):
    monkeypatch.setattr(j, "MAX_NOTES", 1)
    journal.batch(j.Note(b"s", b"", b"a"), j.Keep(b"s", b"k", b"f", "x", b"answer", 0))
    journal.wall_ms += 100 * WINDOW_MS  # The key outlasts an outage.
    journal.do(j.Note(b"1", b"", b"b"))
    assert journal.do(j.Lookup(b"s", note=True)).note == b"a"
    journal.run_for(WINDOW_MS)
    journal.do(j.Note(b"2", b"", b"c"))
    assert journal.do(j.Lookup(b"s", note=True)).note == b""


@pytest.mark.parametrize("late", [j.Keep(b"s", b"k", b"f", "x", b"", 0), j.Keep(b"s", b"k", b"f", "x", b"no", 0, True)])
def test_a_late_release_or_denial_leaves_a_lease_that_another_has_had(journal, late):
    journal.do(j.Keep(b"s", b"k", b"f", "y", b"", 1))
    journal.run_for(1000)
    assert journal.do(late) == journal.receipt(b"k") and not journal.receipt(b"k").applied


def test_ending_an_unknown_name_leaves_a_tombstone_that_a_new_sequence_replaces(journal):
    assert journal.batch(*[j.End(b"s", 0, "", 0, "cancelled")] * 2) == [True, True]
    assert journal.row().reason == "cancelled"
    assert journal.claim("a").row.reason == ""


@pytest.mark.parametrize("clock_ms", [0, -60_000])
def test_a_new_sequence_starts_empty_and_above_the_positions_of_the_last_one(journal, clock_ms):
    journal.claim("a")
    last = journal.write(record=b"old", recoverable=False)
    journal.end("ended")
    journal.wall_ms += clock_ms
    claimed = journal.claim("b")
    assert claimed.row.position > last.position + 1
    assert (claimed.records, claimed.row.started, claimed.row.recoverable) == ([], False, True)


@pytest.mark.parametrize(
    "ahead",
    [
        lambda position: j.Write(b"s", 0, "a", position, True),
        lambda position: j.Claim(b"s", 0, "a", position, False, "b", HOLDER, TTL_MS),
        lambda position: j.End(b"s", 0, "a", position, "ended"),
        lambda position: j.Lookup(b"s", position=position),
    ],
    ids=["write", "claim", "end", "lookup"],
)
def test_a_journal_that_is_behind_its_caller_has_rolled_back_and_loses_the_sequence(journal, ahead):
    journal.claim("a")
    result = journal.do(ahead(journal.row().position + 1))
    assert result is False or result.rows[0].reason == "lost"
    assert journal.row().reason == "lost"


def test_a_write_to_a_row_that_has_vanished_loses_the_sequence(journal):
    assert journal.do(j.Write(b"s", 0, "a", 5, True)) is False
    assert journal.row().reason == "lost"


def test_versions_scopes_and_models_have_separate_rows(journal):
    for pin in (10**18 - 1, 0, 2):
        journal.claim(f"pin {pin}", pin=pin)
    assert [(row.pin, row.token) for row in journal.do(j.Lookup(b"s")).rows] == [
        (pin, f"pin {pin}") for pin in (0, 2, 10**18 - 1)
    ]
    assert journal.row(b"s\0") is None
    journal.model = "other/m"
    assert journal.row() is None


@pytest.mark.parametrize("use", [lambda journal: journal.do(j.Lookup(b"s")), lambda journal: journal.write()])
def test_a_row_expires_exactly_when_it_has_been_unused_for_its_time_to_live(journal, use):
    journal.claim("a", ttl_ms=5000)
    journal.run_for(4999)
    use(journal)
    journal.run_for(4999)
    assert (journal.row().reason, journal.row().remaining_ms) == ("", 1)
    journal.run_for(1)
    assert journal.row().reason == "expired"


def test_the_longest_idle_limit_of_a_config_does_not_overflow(journal):
    journal.claim("a", ttl_ms=2**64 // 1000)
    journal.run_for(1000)
    assert journal.row().remaining_ms == pytest.approx(2**64 // 1000)


@pytest.mark.parametrize(("jump_ms", "counted_ms"), [(86_400_000, j.MAX_TICK_MS), (-86_400_000, 0)])
def test_the_clock_stands_still_during_downtime_and_never_runs_backwards(journal, jump_ms, counted_ms):
    journal.claim("a", ttl_ms=5000)
    journal.keep(b"key", answer=b"first")
    journal.wall_ms += jump_ms
    assert journal.row().remaining_ms == 5000 - counted_ms and journal.receipt(b"key").answer == b"first"
    journal.run_for(5000 - counted_ms)
    assert journal.row().reason == "expired"


def test_only_the_latest_tombstones_are_kept(journal, monkeypatch):
    monkeypatch.setattr(j, "MAX_TOMBSTONES", 2)
    journal.claim("a", b"open")
    for scope in (b"4", b"3", b"3", b"2", b"1"):
        journal.claim(f"{journal.wall_ms}", scope)
        journal.end("ended", scope)
        journal.run_for(1)
    assert [scope for scope in (b"1", b"2", b"3", b"4", b"open") if journal.row(scope)] == [b"1", b"2", b"open"]


def test_only_open_sessions_count_toward_their_limit(journal):
    journal.claim("a", b"sequence")
    opened = [bool(journal.claim("a", scope, max_sessions=2)) for scope in (b"1", b"2", b"3")]
    assert opened == [True, True, False] and journal.row(b"3") is None
    journal.claim("b", b"1")
    assert journal.claim("a", b"3", max_sessions=2) is False
    journal.end("closed", b"1")
    assert journal.claim("a", b"3", max_sessions=2)


def test_callables_outlast_a_takeover_and_end_with_their_session(journal):
    def stored(handle):
        return journal.do(j.Lookup(b"s", callable=handle)).callable

    assert journal.do(j.SetCallable(b"s", 1, b"early")) is False
    journal.claim("a", max_sessions=1)
    assert journal.batch(j.SetCallable(b"s", 2**62, b"one"), j.SetCallable(b"s", 2**62 - 1, b"two")) == [True, True]
    journal.claim("b")
    assert journal.do(j.SetCallable(b"s", 2**62 - 1, b"")) is True
    assert (stored(2**62), stored(2**62 - 1), stored(-1)) == (b"one", b"", b"")
    journal.end("closed")
    assert journal.do(j.SetCallable(b"s", 1, b"late")) is False
    journal.claim("c")
    assert stored(2**62) == b""


def test_a_session_with_all_the_callables_it_may_have_can_still_repeat_and_release_one(journal):
    journal.claim("a", max_sessions=1)
    results = journal.batch(*(j.SetCallable(b"s", handle, b"names") for handle in range(1, j.MAX_CALLABLES + 2)))
    assert results == [True] * j.MAX_CALLABLES + [False]
    changes = [(1, b"names"), (5000, b""), (2, b""), (5000, b"names")]
    assert journal.batch(*(j.SetCallable(b"s", *change) for change in changes)) == [True] * 4


def test_a_census_counts_open_rows_and_an_unload_ends_only_those_of_its_deployment(journal):
    for scope, holder in ((b"1", "d/r/1/A"), (b"2", "d/r/1/A"), (b"3", "d/r/1/A"), (b"4", "d2/r/1/A")):
        journal.claim("a", scope, holder=holder)
    journal.claim("b", b"2", holder="d/r/1/B")
    journal.write(b"key", b"3", reason="ended")
    assert journal.do(j.Census()) == j.Population({"d/r/1/A": 1, "d/r/1/B": 1, "d2/r/1/A": 1}, True)
    assert journal.do(j.Census("d")).rows == {"d2/r/1/A": 1}
    assert [journal.row(scope).reason for scope in (b"1", b"3", b"4")] == ["unloaded", "ended", ""]
    journal.run_for(WINDOW_MS)
    assert not journal.do(j.Census()).has_keys


@pytest.mark.parametrize("name", ["n/m", "n/*", "n/[ä]?\\"])
def test_deleting_a_model_leaves_the_others_whatever_their_names(journal, name):
    for journal.model in (f"{name}:s", "n/x", name):
        journal.claim("a")
        journal.write(b"key", record=b"step")
        journal.do(j.Note(b"s", b"", b"note"))
    journal.wall_ms += 5000
    journal.engine.delete(name)
    assert journal.engine.models() == {f"{name}:s": 5000, "n/x": 5000}
    assert journal.do(j.Lookup(b"s", b"key", note=True)) == j.Found([], None, b"", server_ms=EPOCH_MS + j.MAX_TICK_MS)
    assert journal.claim("a").records == []
    for journal.model in (f"{name}:s", "n/x"):
        assert journal.claim("b").records == [b"step"]


def test_ordinals_go_on_after_an_end_unless_another_version_has_passed_them(journal):
    journal.claim("a")
    journal.write()
    first = journal.row().steps
    journal.end("restarted")
    journal.run_for(100)
    assert journal.claim("b").row.steps == first
    journal.end("expired")
    journal.claim("c", pin=1)
    journal.write(pin=1)
    journal.run_for(100)
    assert journal.claim("d").row.steps > journal.row(pin=1).steps


def test_an_outage_does_not_change_which_row_a_step_belongs_to(journal):
    journal.claim("a")
    journal.end("ended")
    journal.run_for(100)
    journal.claim("b", pin=1)
    journal.wall_ms += 20_000
    assert j.row_of_step(journal.do(j.Lookup(b"s")).rows, 0).pin == 1
