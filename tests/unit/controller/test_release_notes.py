"""What a new server makes of the releases that an earlier one noted in the journal."""

import asyncio
import os
import shutil

import pytest

from shoal_cluster.controller import release_notes
from shoal_cluster.controller.pins import Pins
from shoal_cluster.controller.plan.instance_groups import expand
from shoal_cluster.controller.plan.state import Load
from shoal_cluster.controller.release_notes import ReleaseNotes
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.formats import pack, unpack
from shoal_cluster.repository.revision import read_model
from shoal_cluster.runtime.journal.sqlite import SqliteEngine
from shoal_cluster.scheduling.routing_table import JournalInfo
from shoal_cluster.sequences.census import RELEASE, Janitor
from shoal_cluster.sequences.journal import Batch
from tests.support.models import XY, option, scaler, write_model
from tests.unit.controller.conftest import World

ALL = "version_policy { all {} }"


class Server:
    """A planner with its notes, which a real engine stores. It loads the model "m" as the model manager does."""

    def __init__(self, folder):
        self.folder = folder
        self.engine = SqliteEngine(":memory:", durable=False)
        self.pins = Pins(lambda: self.world.planner.settings)
        self.restart()

    async def call_journal(self, server, method, argument):
        if method == "execute":
            batch = unpack(argument, Batch, "")
            batch.model = f"n/{batch.model}"
            return pack(self.engine.execute(batch))
        janitor = Janitor(self.engine.execute, JournalInfo("d", "n", None), self.world.planner.settings)
        return pack((janitor.read_releases(self.engine.models(), argument), ""))

    @property
    def model(self):
        return self.world.state.models["m"]

    def restart(self):
        self.pins.keep_only(())
        self.world = World(self.folder / "models")
        self.world.configure(journal="/journal", cache_dir=self.folder / "cache")
        self.notes = ReleaseNotes(self.world.planner, self.pins)

    def write(self, factor, version=1, config=""):
        write_model(self.world.repository, "m", XY + config, scaler(factor), version)

    def touch(self):
        for path in self.world.repository.rglob("*.py"):
            os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))

    def load(self, asked=False):
        offered = self.expand(read_model("m", [str(self.world.repository / "m")], self.world.planner.settings, 0))
        asyncio.run(self.notes.wait_for_notes())
        instead = asyncio.run(self.notes.recall("m", offered, asked=asked))
        return self.serve(Load(self.expand(instead) or offered, "", is_asked_for=asked or bool(instead)))

    def roll_back(self):
        return self.serve(Load(self.expand(self.model.previous), "by hand", is_asked_for=True, is_rollback=True))

    def expand(self, revisions):
        for revision in revisions:
            self.pins.pin(revision)
        return [expand(revision, self.world.planner.settings, self.world.nodes) for revision in revisions]

    def serve(self, load):
        """Returns the factor of each version that then serves."""
        self.world.planner.begin_load("m", load)
        self.world.settle()
        self.store()
        sources = (self.pins.pin(v.revision) / v.revision.folder / "model.py" for v in self.model.serving)
        return [int(path.read_text().partition(" * inputs")[0][-1]) for path in sources]

    def store(self):
        asyncio.run(self.notes.store())


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = Server(tmp_path)
    monkeypatch.setattr(release_notes, "call_journal", server.call_journal)
    yield server
    server.pins.keep_only(())
    server.engine.close()


@pytest.fixture(params=[1, 2], ids=["in place", "a new version"])
def rolled_back(request, server):
    server.write(2)
    server.load()
    server.write(3, request.param)
    assert (server.load(), server.roll_back()) == ([3], [2])
    return server


@pytest.mark.parametrize("copied", [False, True])
def test_a_rollback_outlives_restarts_and_a_second_one_undoes_it(rolled_back, copied):
    for _ in range(2):
        if copied:
            rolled_back.touch()
        rolled_back.restart()
        assert rolled_back.load() == rolled_back.load() == [2] and "by hand" in rolled_back.model.rolled_back
    assert rolled_back.roll_back() == [3]
    rolled_back.restart()
    assert rolled_back.load() == [3]


@pytest.mark.parametrize("way", ["a request", "new files"])
def test_a_rejection_is_lifted_for_good(rolled_back, way):
    rolled_back.restart()
    if way == "new files":
        rolled_back.write(4, max(int(path.name) for path in rolled_back.world.repository.glob("m/[0-9]")))
    lifted = rolled_back.load(asked=way == "a request")
    assert lifted == [4 if way == "new files" else 3] and not rolled_back.model.rolled_back
    rolled_back.restart()
    assert (rolled_back.load(), rolled_back.roll_back()) == (lifted, [2])


def test_a_load_that_cannot_find_the_good_files_fails_and_keeps_the_note(rolled_back):
    rolled_back.restart()
    if (rolled_back.world.repository / "m/2").exists():
        rolled_back.write(9)
    cache = (rolled_back.folder / "cache").rename(rolled_back.folder / "aside")
    with pytest.raises(ConfigError, match="by hand, and the files that served instead are neither"):
        rolled_back.load()
    rolled_back.store()
    rolled_back.restart()
    shutil.rmtree(rolled_back.folder / "cache")
    cache.rename(rolled_back.folder / "cache")
    assert rolled_back.load() == [2]


def test_a_rollback_of_a_version_that_is_not_the_highest_outlives_a_restart(server):
    server.write(2, 1, ALL)
    server.write(5, 2, ALL)
    server.load()
    server.write(3, 1, ALL)
    assert (server.load(), server.roll_back()) == ([3, 5], [2, 5])
    server.restart()
    assert server.load() == [2, 5]


def test_a_withdrawn_candidate_stays_rejected_even_after_an_unload(server):
    server.write(2, 1, guarded := option("shoal.rollout_secs", 40))
    server.load()
    server.write(3, 2, guarded)
    assert server.load() == [2, 3]
    server.world.planner.models.releases.withdraw("m", "it failed")
    server.store()
    server.world.planner.models.unload("m", "")
    server.store()
    server.restart()
    assert server.load() == [2]


@pytest.mark.parametrize(("change", "weights"), [("none", {1: 1}), ("a version", {}), ("an unload", {})])
def test_weights_last_as_long_as_they_would_have_without_a_restart(server, change, weights):
    server.write(2, 1, ALL)
    server.write(3, 2, ALL)
    server.load()
    server.world.planner.models.releases.split("m", {1: 1})
    server.store()
    if change == "a version":
        server.write(4, 3, ALL)
    elif change == "an unload":
        server.world.planner.models.unload("m", "")
        server.store()
    server.restart()
    server.load()
    assert server.model.weights == weights


def test_a_note_that_the_journal_has_lost_is_written_again(rolled_back):
    rolled_back.engine.delete(f"n/m{RELEASE}")
    asyncio.run(rolled_back.notes.read())
    rolled_back.store()
    rolled_back.restart()
    assert rolled_back.load() == [2]


def test_a_model_with_nothing_to_remember_has_no_note(server):
    server.write(2)
    assert server.load() == [2] and not server.engine.models()
