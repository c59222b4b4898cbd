"""Sequences across the loading and unloading of versions, and the census that tells the controller of them."""

import pytest
from msgspec.structs import replace

from shoal_cluster.core.errors import Code
from shoal_cluster.scheduling.routing_table import IndexEntry
from tests.unit.sequences.harness import JOURNAL, Cluster


def report_of(cluster, is_stale=False):
    cluster.janitor.take_census(cluster.table, cluster.engine.models())
    return cluster.janitor.report(cluster.table, is_stale=is_stale)


@pytest.mark.parametrize("router", "xy")
def test_open_sequences_finish_on_the_old_version_and_new_ones_start_on_the_new(router):
    cluster = Cluster()
    cluster.step(1, "[a")
    cluster.update("A", "B")
    assert [cluster.say(1, "b", router=router), cluster.say(2, "[x", router=router)] == ["ab", "x"]
    assert cluster.say(1, "[c", router=router) == "c"
    assert (cluster["A"].batches, cluster["B"].batches) == ([[1], [1]], [[2], [1]])
    assert cluster["A"].endings == [(1, "restarted")]


def test_a_sequence_on_an_old_version_is_recovered_on_that_version():
    cluster = Cluster()
    cluster.step(1, "[a")
    cluster.update("C", "B")
    assert (cluster.say(1, "b"), cluster["B"].batches) == ("ab", [])


def test_a_step_may_name_the_version_of_its_sequence_but_no_sequence_starts_on_a_replaced_one():
    cluster = Cluster()
    cluster.step(1, "[a")
    cluster.step(2, "[x", pin=1)
    cluster.update("A", "B")
    assert [cluster.say(1, "b", pin=1), cluster.say(2, "y")] == ["ab", "xy"]
    assert "START" in cluster.say(1, "c", pin=2)
    assert cluster.step(3, "[a", pin=1).code is Code.UNAVAILABLE


def test_one_correlation_id_can_have_a_sequence_on_each_version():
    cluster = Cluster()
    cluster.step(1, "[a", pin=1)
    cluster.update("A", "B")
    cluster.step(1, "[x", pin=2)
    assert [cluster.say(1, "b", pin=1), cluster.say(1, "y", pin=2)] == ["ab", "xy"]


def test_a_step_after_its_sequence_has_ended_does_not_fall_into_an_older_one_of_another_version():
    cluster = Cluster()
    cluster.step(1, "[a", pin=1)
    cluster.update("A", "B")
    cluster.at(1)
    assert [cluster.say(1, "[x"), cluster.say(1, "y]")] == ["x", "xy"]
    assert "it has ended" in cluster.say(1, "z")
    assert cluster.say(1, "b", pin=1) == "ab"


def test_a_numbered_step_never_gets_the_answer_of_another_versions_earlier_sequence():
    cluster = Cluster(idle_s=2)
    cluster.step(1, "[a", number=1)
    cluster.at(5)
    cluster.step(1, "[p", number=1, pin=1)
    cluster.step(1, "b]", number=2, pin=1)
    cluster.at(6)
    assert [cluster.say(1, "[x", number=1), cluster.say(1, "b]", number=2)] == ["x", "xb"]


def test_a_stateless_version_takes_no_step_of_an_open_sequence_but_all_other_requests():
    cluster, stateless = Cluster(), []
    cluster.step(1, "[a")
    cluster.update("A", "B", stateless=True)
    for sequence_id, value in ((1, "b"), (2, "[x"), (2, "y"), (1, "c]"), (1, "d")):
        step = cluster.step(sequence_id, value, otherwise=lambda *_, value=value: stateless.append(value))
        assert step.text == {"b": "ab", "c]": "abc"}.get(value)
    assert stateless == ["[x", "y", "d"]


def test_a_sequence_whose_revision_is_not_loaded_says_so_and_goes_on_once_it_is():
    cluster = Cluster()
    cluster.step(1, "[a")
    cluster.update("", "B")
    table = cluster.table
    cluster["y"].links.update(replace(table, revisions={"r2": table.revisions["r2"]}), 0)
    step = cluster.step(1, "b", router="y")
    assert step.code is Code.FAILED_PRECONDITION and "version 1 that is not loaded" in step.text
    cluster.update("C", "B")
    assert cluster.say(1, "b") == "ab"


def test_a_census_keeps_the_revisions_and_instances_of_open_sequences_and_sessions():
    cluster = Cluster(instances="AB")
    cluster.step(1, "[a")
    cluster.open_session("s")
    cluster.update("AB", "C")
    report = report_of(cluster)
    assert (report.in_use - {""}, report.sequences, report.journal) == ({"r1", "A"}, {"r1": 1}, JOURNAL)
    cluster.step(1, "]")
    assert (report_of(cluster).in_use - {""}, report_of(cluster).sequences) == ({"r1"}, {})


def test_a_census_that_failed_keeps_every_stateful_revision():
    cluster = Cluster()
    cluster.update("A", "B", stateless=True)
    assert (report_of(cluster).in_use, report_of(cluster, is_stale=True).in_use) == (set(), {"r1", "A"})


def test_unloading_a_model_ends_its_sequences_and_its_next_revision_says_so():
    cluster = Cluster(retry_window_secs=20)
    cluster.step(1, "[a", "k")
    instance = cluster["A"]
    instance.executor.prepare(instance.owner.close("unloaded", cluster.now))
    cluster.update()
    cluster.table = replace(cluster.table, index=[IndexEntry("m", "1", "UNAVAILABLE", "unloaded")])
    cluster.at(30)
    cluster.update("B")
    assert "its model was unloaded" in cluster.say(1, "b") and instance.endings == [(1, "unloaded")]


def test_time_stands_still_for_a_model_that_no_server_has():
    cluster = Cluster()
    cluster.step(1, "[a")
    cluster["A"].paused = True
    cluster.kill_router("x")
    cluster.update()
    cluster.at(1000)
    cluster.update("B")
    assert cluster.say(1, "b", router="y") == "ab"
