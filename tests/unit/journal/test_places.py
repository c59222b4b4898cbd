"""A journal in several places, and several servers on one file."""

import fcntl
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.journal.engine import JournalError
from shoal_cluster.runtime.journal.places import Places, open_files, place_of
from shoal_cluster.runtime.journal.valkey import ValkeyEngine
from shoal_cluster.sequences import journal as j
from tests.support.valkey import Valkey

MODELS = ["a", "b", "c", "d", "e", "f"]
PINNED = [2, 0, 2, 1, 2, 0]


def do(places, model, operation):
    return places.execute(j.Batch(f"n/{model}", 0, 60_000, 2**20, [operation])).results[0]


def claim_all(places):
    for model in MODELS:
        do(places, model, j.Claim(b"s", 0, "", 0, True, model, "holder", 60_000))


def rows(places):
    return [(row.token, row.reason) for model in MODELS for row in do(places, model, j.Lookup(b"s")).rows]


@pytest.fixture
def files(tmp_path):
    def open_them(*names):
        paths = [str(tmp_path / name) for name in names]
        return open_files(paths, "n", Settings(journal=paths))

    return open_them


def test_the_place_of_a_model_is_pinned_and_its_release_is_with_it():
    assert [place_of(model, 3) for model in MODELS] == PINNED
    assert [place_of(f"{model}/release", 3) for model in MODELS] == PINNED


def test_models_are_divided_and_found_again_even_if_a_file_has_been_moved(files, tmp_path):
    claim_all(places := files("x", "y"))
    assert sorted(places.models()) == [f"n/{model}" for model in MODELS]
    assert all(1 < len(engine.models()) <= len(MODELS) for engine in places._engines)
    places.close()
    shutil.move(tmp_path / "y", tmp_path / "moved")
    assert rows(files("x", "moved")) == [(model, "") for model in MODELS]


@pytest.mark.parametrize(
    ("before", "after"), [("x", "xy"), ("x", "yx"), ("xy", "x"), ("xy", "yx"), ("xy", "xyz"), ("xy", "xz")]
)
def test_a_changed_list_is_refused_and_harms_nothing(files, before, after):
    claim_all(files(*before))
    with pytest.raises(JournalError, match="give --journal the earlier list"):
        rows(files(*after))
    assert rows(files(*before)) == [(model, "") for model in MODELS]


def test_a_place_that_loses_writes_ends_the_sequences_of_all(tmp_path):
    with Valkey(tmp_path) as one, Valkey(tmp_path) as other:
        claim_all(places := Places([ValkeyEngine(one.url), ValkeyEngine(other.url)], "n"))
        other.kill()
        other.start()
        places.close()
        do(places, next(model for model in MODELS if place_of(model, 2) == 1), j.Census())
        assert rows(places) == [(model, "lost") for model in MODELS if place_of(model, 2) == 0]
        assert rows(Places([ValkeyEngine(one.url), ValkeyEngine(other.url)], "n")) == rows(places)


@pytest.mark.parametrize(
    ("places", "words"), [(["a", "redis://h"], "one kind"), (["a", "a"], "twice"), (["http://h"], "cannot be a http")]
)
def test_a_list_that_cannot_work_is_refused(places, words):
    with pytest.raises(ConfigError, match=words):
        Settings.from_mapping({"journal": places})


def test_servers_on_one_file_take_turns(files, tmp_path):
    def count(holder):
        places = files("x")
        for number in range(200):
            assert do(places, "a", j.Keep(b"", f"c{holder}{number}".encode(), b"f", holder, bytes(20_000), 0)) is True

    with ThreadPoolExecutor() as pool:
        list(pool.map(count, "pq"))
    places = files("x")
    assert all(do(places, "a", j.Lookup(b"", f"c{h}{n}".encode())).receipt for h in "pq" for n in range(200))
    with (tmp_path / "x-lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(JournalError, match="locked by another process"):
            rows(places)
