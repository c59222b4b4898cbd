import shutil

import pytest

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository.cache import ModelCache, read_chunk
from shoal_cluster.repository.listing import find_models
from shoal_cluster.repository.revision import read_model
from tests.support.models import XY, write_model
from tests.support.specs import revisions_of


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ("", [10]),
        ("latest { num_versions: 2 }", [2, 10]),
        ("all {}", [1, 2, 10]),
        ("specific { versions: [1, 5] }", [1]),
    ],
)
def test_version_policy(tmp_path, policy, served):
    for version in (1, 2, 10, "011", "old"):
        folder = write_model(tmp_path, "m", f"{XY}version_policy {{ {policy} }}", version=version)
    assert [revision.version for revision in revisions_of(folder)] == served


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_as_windows_and_macos_save_them_read_like_clean_ones(tmp_path, newline):
    config = XY.replace("dims: -1 }\n", "dims: -1 }\n# größe\n").replace('"y"', '"y" label_filename: "labels.txt"')
    clean = write_model(tmp_path / "clean", "m", config, files={"labels.txt": "cat\nbär\n".encode()})
    saved = {"config.pbtxt": config, "labels.txt": "cat\nbär\n", ".DS_Store": "", "1/__pycache__/m.pyc": "", "._x": ""}
    files = {name: text.replace("\n", newline).encode("utf-8-sig") for name, text in saved.items()}
    messy = write_model(tmp_path / "messy", "m", None, files=files)
    for ignored in ("__pycache__", ".git", "lost+found"):
        (messy.parent / ignored).mkdir()
    (expected,), (actual,) = revisions_of(clean), revisions_of(messy)
    assert (actual.config, actual.labels) == (expected.config, {"y": ["cat", "bär", ""]})
    assert [file.path for file in actual.files] == ["1/model.py", "labels.txt"]
    assert list(find_models([str(messy.parent)])) == ["m"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [({"config.pbtxt": XY.encode("utf-16")}, "save it as UTF-8"), ({"config.pbtxt.txt": b""}, "rename it")],
)
def test_a_config_that_cannot_be_read_says_why(tmp_path, files, expected):
    with pytest.raises(ConfigError, match=expected):
        revisions_of(write_model(tmp_path, "m", None, files=files))


def test_a_name_in_two_repositories_is_served_from_neither(tmp_path):
    places = [str(write_model(tmp_path / repository, "m", XY).parent) for repository in "ab"]
    with pytest.raises(ConfigError, match="is in both"):
        read_model("m", find_models(places)["m"], Settings(), 0)


def test_a_named_config_is_preferred(tmp_path):
    folder = write_model(tmp_path, "m", XY, files={"configs/big.pbtxt": XY.replace("8", "99").encode()})
    sizes = [revisions_of(folder, model_config_name=name)[0].parsed_config().max_batch_size for name in ("big", "no")]
    assert sizes == [99, 8]


def test_counts_and_other_versions_do_not_change_a_revision_but_its_files_do(tmp_path):
    folder = write_model(tmp_path, "m", XY)
    first = revisions_of(folder)[0].id
    write_model(tmp_path, "m", XY + "instance_group { count: 3 } version_policy { all {} }", version=2)
    assert revisions_of(folder)[0].id == first
    (folder / "1/model.py").write_text("")
    assert revisions_of(folder)[0].id != first


def test_a_node_gets_the_files_as_they_were_loaded_and_unused_copies_are_pruned(tmp_path):
    folder = write_model(tmp_path, "m", XY, source="original")
    (revision,) = revisions_of(folder)
    pinned = ModelCache(str(tmp_path / "head"), 1).pin(revision)
    cache = ModelCache(str(tmp_path / "worker"), 1)

    def ship(file):
        yield read_chunk(revision, pinned.folder, file, 0)

    assert cache.open(revision, ship, print).folder == folder
    shutil.rmtree(folder)
    copy = cache.open(revision, ship, print)
    assert (copy.folder / "1/model.py").read_text() == "original"
    cache.pin(revisions_of(write_model(tmp_path, "second", XY))[0])
    assert copy.folder.exists()
    copy.release()
    cache.pin(revisions_of(write_model(tmp_path, "third", XY))[0])
    assert not copy.folder.exists()
