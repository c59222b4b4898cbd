"""When the controller starts the journal, and how it waits for the journal's word before it stops anything."""

import itertools

import pytest

from shoal_cluster.controller.plan import views
from shoal_cluster.controller.plan.actions import Verb
from shoal_cluster.scheduling.routing_table import JOURNAL, JournalInfo, Report, SyncRequest

STATEFUL = "sequence_batching {}"
INFO = JournalInfo("deployment", "namespace", None, ("redis://127.0.0.1",), password="secret")
ABOUT = {"location": "redis://127.0.0.1", "bytes": 1, "survives": "much", "error": ""}
_numbers = itertools.count()


def census(world, *in_use, error=""):
    """The journal reports with the latest routing table."""
    report = Report(world.planner.routing_table.serial, set(in_use), about=ABOUT | {"error": error}, journal=INFO)
    world.planner.subscribers.heard(SyncRequest(JOURNAL, report, next(_numbers)), world.now)
    world.settle()


def errors(world):
    """What the routing table, the status and the stateful model's row of the index say is wrong."""
    table, status = world.planner.routing_table, views.journal_status(world.state, world.planner.subscribers.reports())
    return {table.journal_error, status["error"], table.index[0].reason.removeprefix("the journal ")}


def silence(world):
    for _ in range(5):
        world.step(1)
        world.planner.subscribers.expire(world.now)
    assert not world.planner.subscribers.has_journal()


def replace_version(world, config=STATEFUL):
    """Returns the instance of version 1, which a router still uses while version 2 serves."""
    world.write(config=config)
    world.load()
    census(world)
    (old,) = world.instances()
    world.report.in_use = {old.spec.revision}
    world.write(config=config, versions=[2])
    world.load()
    assert world.serving() == [2]
    return old


def test_a_stateful_model_waits_for_the_journal_which_is_started_until_it_reports(world):
    world.write(config=STATEFUL)
    world.load()
    assert world.serving() == [] and [action.verb for action in world.actions].count(Verb.START_JOURNAL) == 1
    assert [world.step(9.9), world.step(0.1)] == [[], [Verb.START_JOURNAL]] and not world.planner.settled
    census(world)
    assert world.serving() == [1] and world.planner.routing_table.journal == INFO and world.planner.settled


@pytest.mark.parametrize("cause", ["a flag", "a router"])
def test_without_a_stateful_model_only_a_flag_or_a_router_starts_the_journal(world, cause):
    world.write()
    world.load()
    assert Verb.START_JOURNAL not in [action.verb for action in world.actions]
    assert views.journal_status(world.state, world.planner.subscribers.reports()) is None
    world.configure(journal="/journal") if cause == "a flag" else world.planner.need_journal()
    assert world.step() == [Verb.START_JOURNAL]


def test_the_journal_hears_when_the_first_router_has_come(world):
    world.planner.subscribers.heard(SyncRequest(JOURNAL, Report(journal=INFO), next(_numbers)), world.now)
    world.step()
    assert not world.planner.routing_table.opened
    world.step()
    assert world.planner.routing_table.opened


def test_a_journal_that_stops_reporting_is_started_again_and_the_status_says_so(world):
    world.write(config=STATEFUL)
    world.load()
    census(world)
    assert views.journal_status(world.state, world.planner.subscribers.reports()) == ABOUT
    silence(world)
    world.step()
    world.step(4)
    assert errors(world) == {""}, "a restart after a crash takes a few seconds"
    assert world.step(2) == [Verb.START_JOURNAL] and world.planner.routing_table.journal == INFO
    assert errors(world) == {"has no process that answers"}
    assert Verb.KILL_JOURNAL not in world.step(52) and Verb.KILL_JOURNAL in world.step(2)
    census(world)
    assert errors(world) == {""}


def test_only_stateful_models_are_unavailable_while_the_journal_has_an_error(world):
    world.write(config=STATEFUL)
    world.write("stateless")
    world.load("stateless")
    world.load()
    census(world, error="is damaged")
    assert errors(world) == {"is damaged"} and world.index() == [("1", "UNAVAILABLE"), ("1", "READY")]
    silence(world)
    world.restart()
    world.step()
    assert errors(world) == {"is damaged"}, "a restart mends nothing by itself"


def test_a_journal_has_a_minute_for_its_first_start(world):
    world.configure(journal="/journal")
    world.step()
    world.step(59.9)
    assert not world.planner.routing_table.journal_error
    assert Verb.KILL_JOURNAL not in world.step(0.1) and world.planner.routing_table.journal_error


def test_a_census_from_before_the_routers_let_go_releases_nothing(world):
    old = replace_version(world)
    census(world)  # It has the table that withdrew the version, but a START is still on its way.
    world.report.in_use = set()
    world.settle()
    assert old.spec.revision in world.state.retired
    census(world, old.spec.revision, old.name)
    assert old.spec.revision in world.state.retired
    for _ in range(5):
        census(world)
    assert old.name not in world.state.instances and world.planner.settled and not world.planner.subscribers.awaited


def test_a_router_that_uses_a_revision_again_calls_for_another_census(world):
    old = replace_version(world)
    census(world)
    world.report.in_use = set()
    world.settle()
    world.report.in_use = {old.spec.revision}
    world.settle()
    census(world)
    world.report.in_use = set()
    world.settle()
    assert old.spec.revision in world.state.retired
    census(world)
    assert not world.state.retired


@pytest.mark.parametrize("config", [STATEFUL, ""], ids=["stateful", "stateless"])
def test_an_absent_journal_holds_up_only_stateful_revisions(world, config):
    old = replace_version(world, config)
    silence(world)
    world.report.in_use = set()
    world.settle()
    assert (old.name in world.state.instances) == bool(config)


def test_a_restarted_controller_waits_for_a_census_too(world):
    old = replace_version(world)
    world.restart()
    world.report.in_use = set()
    world.settle()
    silence(world)
    assert old.spec.revision in world.state.retired and world.planner.routing_table.journal == INFO
    for _ in range(5):
        census(world)
    assert old.name not in world.state.instances
