"""Repositories in object stores, through the real drivers and local stand-ins for the services."""

import base64
import shutil
import subprocess
import sys
import uuid

import fsspec
import psutil
import pytest

from benchmarks.peers import PEERS
from benchmarks.servers import free_port
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository import cache, remote
from shoal_cluster.repository.cache import ModelCache, read_chunk
from shoal_cluster.repository.listing import absolute, find_models, list_files
from shoal_cluster.repository.revision import read_model
from tests.support.models import XY
from tests.support.pipelines import ensemble
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def environment():
    with pytest.MonkeyPatch.context() as patch:
        yield patch


@pytest.fixture(scope="module")
def s3(environment):
    from moto.server import ThreadedMotoServer

    # With credentials given, the driver does not look for them at a cloud metadata address.
    environment.setenv("AWS_ACCESS_KEY_ID", "test")
    environment.setenv("AWS_SECRET_ACCESS_KEY", "test")
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    yield f"s3://127.0.0.1:{port}/"
    server.stop()


@pytest.fixture(scope="module")
def gcs(environment):
    from gcp_storage_emulator.server import create_server

    server = create_server("127.0.0.1", port := free_port(), in_memory=True)
    environment.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    # These two keep the driver from asking Google for credentials and for the bucket's kind.
    environment.setitem(fsspec.config.conf, "gs", {"token": "anon"})
    environment.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    server.start()
    yield "gs://"
    server.stop()


@pytest.fixture(scope="module")
def azure(environment):
    if not shutil.which("npm"):
        pytest.skip("Microsoft's emulator needs npm")
    if not (program := PEERS / "azurite/node_modules/.bin/azurite-blob").exists():
        subprocess.run(["npm", "install", "--silent", "--prefix", PEERS / "azurite", "azurite"], check=True)
    port, key = free_port(), base64.b64encode(b"test").decode()
    endpoint = f"BlobEndpoint=http://127.0.0.1:{port}/account"
    environment.setenv("AZURITE_ACCOUNTS", f"account:{key}")
    environment.setenv("AZURE_STORAGE_CONNECTION_STRING", f"AccountName=account;AccountKey={key};{endpoint}")
    flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    with subprocess.Popen([program, "--blobHost=127.0.0.1", f"--blobPort={port}", *flags]) as server:
        try:
            eventually(psutil.Process(server.pid).net_connections, 120)
            yield "as://account/"
        finally:
            server.kill()


class Bucket:
    def __init__(self, service):
        self.name = uuid.uuid4().hex
        self.url = f"{service}{self.name}/models"
        self.filesystem, self.root = remote.open_location(self.url)
        self.filesystem.mkdir(self.name)

    def put(self, path, text):
        self.filesystem.pipe_file(f"{self.root}/{path}", text.encode())

    def read(self, name):
        (revision,) = read_model(name, find_models([self.url])[name], Settings(), gpu_count=0)
        return revision

    def add_model(self):
        self.put("m/config.pbtxt", XY)
        self.put("m/1/model.py", "old weights")
        return self.read("m")


@pytest.fixture(params=["s3", "gcs", pytest.param("azure", marks=pytest.mark.long)])
def bucket(request):
    return Bucket(request.getfixturevalue(request.param))


def fetch(revision, folder, pinned=None):
    """Returns the model's file as a node with an empty cache gets it."""
    copy = ModelCache(str(folder), 2**20).open(
        revision, lambda file: iter([read_chunk(revision, pinned or folder / "nothing", file, 0)]), lambda *_: None
    )
    return (copy.folder / "1/model.py").read_text()


def test_an_object_that_is_overwritten_at_the_same_size_never_passes_for_the_old_one(bucket, tmp_path):
    revision = bucket.add_model()
    assert fetch(revision, tmp_path / "early") == "old weights"
    pinned = ModelCache(str(tmp_path / "head"), 2**20).pin(revision)
    bucket.put("m/1/model.py", "new weights")
    assert fetch(revision, tmp_path / "late", pinned.folder) == "old weights"
    with pytest.raises(ConfigError, match=r"1/model\.py has changed since the model was loaded"):
        fetch(revision, tmp_path / "unpinned")
    assert (newer := bucket.read("m")).id != revision.id and fetch(newer, tmp_path / "late") == "new weights"


def test_an_empty_prefix_has_no_models_but_a_missing_bucket_is_an_error(bucket):
    assert find_models([bucket.url]) == {}
    with pytest.raises(ConfigError, match="cannot read the model repository"):
        find_models([bucket.url.replace(bucket.name, "misspelt")])


def test_an_ensemble_needs_no_object_in_its_version_folder(bucket):
    bucket.put("outer/config.pbtxt", ensemble("m x>y"))
    assert bucket.read("outer").version == 1


@pytest.mark.parametrize("deleted", [False, True])
def test_a_bucket_that_keeps_versions_gives_the_one_that_was_loaded(s3, tmp_path, deleted):
    bucket = Bucket(s3)
    bucket.filesystem.make_bucket_versioned(bucket.name)
    revision = bucket.add_model()
    bucket.put("m/1/model.py", "new weights")
    if deleted:
        bucket.filesystem.rm_file(f"{bucket.root}/m/1/model.py")
    assert fetch(revision, tmp_path) == "old weights"


def test_an_object_that_changes_during_its_download_leaves_no_copy(gcs, tmp_path, monkeypatch):
    bucket, node = Bucket(gcs), ModelCache(str(tmp_path), 2**20)
    revision = bucket.add_model()
    monkeypatch.setattr(cache, "CHUNK_BYTES", 4)
    with pytest.raises(ConfigError, match="has changed"):
        node.open(revision, None, lambda done, total: bucket.put("m/1/model.py", "new weights"))
    assert not list(tmp_path.glob("*/whole"))


@pytest.mark.parametrize(
    ("written", "url", "options"),
    [
        ("s3://bucket/a:1/b", "s3://bucket/a:1/b", {}),
        ("s3://minio:9000/bucket/", "s3://bucket", {"endpoint_url": "http://minio:9000"}),
        ("s3://https://s3.example:443/bucket/a", "s3://bucket/a", {"endpoint_url": "https://s3.example:443"}),
        ("as://me/container/a", "az://container/a", {"account_name": "me", "account_key": "key"}),
        ("as://me.blob.core.windows.net/container", "az://container", {"account_name": "me", "account_key": "key"}),
    ],
)
def test_tritons_spellings(monkeypatch, written, url, options):
    monkeypatch.setenv("AZURE_STORAGE_KEY", "key")
    assert remote.in_fsspec_terms(absolute(written)) == (url, options)


def test_a_missing_driver_is_named_by_its_extra():
    code = "import sys; sys.modules['adlfs'] = None\nfrom shoal_cluster.repository.listing import find_models\n"
    run = subprocess.run([sys.executable, "-c", code + "find_models(['as://a/b'])"], capture_output=True, text=True)
    assert "install Shoal with the extra 'azure'" in run.stderr.splitlines()[-1]


def test_a_listing_without_sizes_is_whole_and_one_that_fails_in_part_is_an_error():
    class Careless(fsspec.AbstractFileSystem):
        failing = None

        def ls(self, path, **_):
            if path == self.failing:
                raise PermissionError(path)
            entries = {"m": [("m/1", "directory")], "m/1": [("m/1/model.py", "file")]}
            return [{"name": name, "type": kind, "size": None} for name, kind in entries.get(path, ())]

        def info(self, path, **_):
            return {"name": path, "type": "file" if "." in path else "directory", "size": None}

        def cat_file(self, path, **_):
            return b"abc"

    Careless.protocol = "careless"
    fsspec.register_implementation("careless", Careless)
    assert [(file.path, file.size) for file in list_files("careless://m")] == [("1/model.py", 3)]
    Careless.failing = "m/1"
    with pytest.raises(ConfigError, match="cannot list"):
        list_files("careless://m")
