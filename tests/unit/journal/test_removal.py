"""When the records of a model that is in no repository are deleted."""

import pytest

from shoal_cluster.core.settings import Settings
from shoal_cluster.scheduling.routing_table import IndexEntry, JournalInfo, RevisionInfo, RoutingTable
from shoal_cluster.sequences import journal as j
from shoal_cluster.sequences.census import RELEASE, Janitor

HOUR_S, DAY_S = 3600, 86_400
NAMES = ["n/m", "n/m" + RELEASE]
SERVED = RoutingTable(revisions={"r": RevisionInfo("m", 1, b"", {}, True, True, {}, frozenset())})


class Server:
    def __init__(self, journal):
        self.journal = journal
        self.janitor = Janitor(journal.engine.execute, JournalInfo("d", "n", None), Settings())

    def after(self, seconds, present=("other",), table=None):
        """Returns what it would delete."""
        self.journal.wall_ms += seconds * 1000
        self.janitor.take_census(table or RoutingTable(), self.journal.engine.models())
        return sorted(self.janitor.removed(self.journal.engine.models(), present, self.journal.wall_ms / 1e3))


@pytest.fixture
def server(journal):
    for journal.model in (*NAMES, "another server/m"):
        journal.do(j.Note(b"", b"", b"note"))
    return Server(journal)


def test_a_removed_model_goes_a_day_after_its_last_use(server):
    assert [server.after(seconds) for seconds in (0, DAY_S - 1, 1)] == [[], [], NAMES]


def test_after_an_outage_a_model_must_be_absent_for_a_whole_hour(server):
    assert [server.after(7 * DAY_S), server.after(HOUR_S - 1), server.after(1, present=["m"])] == [[], [], []]
    assert [server.after(1), server.after(HOUR_S - 1), server.after(1)] == [[], [], NAMES]


@pytest.mark.parametrize("present", [["m"], []], ids=["it is not loaded", "the repository looks empty"])
def test_a_model_that_may_still_exist_stays(server, present):
    assert [server.after(7 * DAY_S, present) for _ in range(2)] == [[], []]


def test_a_model_that_another_server_of_the_name_has_stays(server):
    other = Server(server.journal)
    for _ in range(3):
        other.after(DAY_S, ["m"], SERVED)
        assert server.after(1) == []


def test_neither_the_census_of_an_unloaded_model_nor_a_check_of_other_notes_counts_as_a_use(server):
    unloaded = RoutingTable(index=[IndexEntry("m", "1", "UNAVAILABLE", "unloaded")])
    assert server.janitor.read_releases(server.journal.engine.models(), None) == {"m": b"note"}
    assert server.after(0, table=unloaded) == server.after(DAY_S - 1, table=unloaded) == []
    assert server.janitor.read_releases(server.journal.engine.models(), ["other"]) == {}
    assert server.after(1, table=unloaded) == NAMES
