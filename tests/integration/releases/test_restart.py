"""Rollbacks, rejected releases and traffic weights outlive a server that has a journal."""

import shutil

import pytest

from tests.integration.sequences.test_journal import crash
from tests.support.clients import ONE, infer
from tests.support.models import XY, option, scaler, write_model
from tests.support.serving import Served
from tests.support.serving import shoal as command
from tests.support.stateful import DIGITS, IO, sequences, total
from tests.support.valkey import Valkey
from tests.support.waiting import eventually

ALL = "version_policy { all {} }"
EXPLICIT = ("--model-control-mode=explicit", "--load-model=*")
POLL = ("--model-control-mode=poll", "--repository-poll-secs=0.2")


def factor(server, model):
    return infer(server.grpc_client(), model, {"x": ONE}).as_numpy("y").item()


def manage(server, *words):
    assert (done := command(*words, f"--url={server.http}")).returncode == 0, done.stderr


def rolled_back(server):
    return {row["name"] for row in server.status()["models"] if row["rolled_back"]}


def copy_anew(repository):
    """Gives every file a new time, as a new container does that downloads them."""
    shutil.copytree(repository.rename(old := repository.with_name("old")), repository, copy_function=shutil.copy)
    shutil.rmtree(old)


def test_rollbacks_withdrawals_and_weights_outlive_a_crash(tmp_path):
    models, flags = tmp_path / "models", (f"--journal={tmp_path}/journal", f"--cache-dir={tmp_path}/cache")
    write_model(models, "talk", IO + sequences(""), DIGITS)
    write_model(models, "edited", XY, scaler(2))
    write_model(models, "guarded", XY + option("shoal.rollout_secs", 1), scaler(2))
    for version in (1, 2):
        write_model(models, "split", XY + ALL, scaler(version), version)
    with Served(models, *flags, *EXPLICIT) as server:
        assert total(server.grpc_client(), "talk", 1, 1, start=True) == 1
        write_model(models, "talk", None, DIGITS.replace("10 *", "99 *"), 2)
        shutil.rmtree(models / "talk/1")
        write_model(models, "edited", None, scaler(3))
        write_model(models, "guarded", None, scaler("1 / 0"), 2)
        for model in ("talk", "edited", "guarded"):
            server.load(model)
        eventually(lambda: [server.y("guarded") for _ in range(50)] and rolled_back(server))
        manage(server, "traffic", "split", "1=1")
        manage(server, "rollback", "talk")
        manage(server, "rollback", "edited")
        crash(server)

    copy_anew(models)
    with Served(models, *flags, *POLL) as server:
        assert total(server.grpc_client(), "talk", 1, 2) == 12
        assert [factor(server, model) for model in ("edited", "guarded", "split")] == [2, 2, 1]
        assert rolled_back(server) == {"talk", "edited", "guarded"}
        write_model(models, "edited", None, scaler(4))
        eventually(lambda: factor(server, "edited") == 4)
        manage(server, "rollback", "talk")
        assert total(server.grpc_client(), "talk", 2, 1, start=True) == 1
        assert total(server.grpc_client(), "talk", 2, 1) == 100
        assert factor(server, "guarded") == 2


@pytest.mark.long
def test_without_its_cache_a_server_finds_the_good_files_in_the_repository_or_fails_loudly(tmp_path):
    models, names = tmp_path / "models", ("kept", "gone", "mended")
    for name in names:
        write_model(models, name, XY, scaler(2))
    with Valkey(tmp_path) as valkey:
        flags = (f"--journal={valkey.url}", *EXPLICIT, "--exit-on-error=false")
        with Served(models, *flags) as server:
            for name in names:
                write_model(models, name, None, scaler(3), 2)
                server.load(name)
                manage(server, "rollback", name)
        copy_anew(models)
        write_model(models, "gone", None, scaler(9))
        write_model(models, "mended", None, scaler(4), 2)
        with Served(models, *flags) as server:
            assert [factor(server, name) for name in ("kept", "mended")] == [2, 4]
            assert not server.ask("gone").ok and "neither in --cache-dir nor in the repository" in server.log
            server.load("gone")
            assert factor(server, "gone") == 3
            crash(server)
        with Served(models, *flags) as server:
            assert [factor(server, name) for name in names] == [2, 3, 4]


@pytest.mark.long
def test_a_journal_that_works_only_after_the_start_still_brings_its_rollback_back(tmp_path):
    models, path = tmp_path / "models", tmp_path / "journal"
    flags = (f"--journal={path}", f"--cache-dir={tmp_path}/cache", *EXPLICIT)
    write_model(models, "m", XY, scaler(2))
    with Served(models, *flags) as server:
        write_model(models, "m", None, scaler(3))
        server.load("m")
        manage(server, "rollback", "m")
    path.rename(tmp_path / "aside")
    path.write_text("This is not a database.\n" * 100)
    with Served(models, *flags) as server:
        assert "releases that were rolled back may serve again" in server.log
        assert "would not outlive a restart" in command("traffic", "m", "1=1", f"--url={server.http}").stderr
        (tmp_path / "aside").rename(path)
        eventually(lambda: factor(server, "m") == 2)
