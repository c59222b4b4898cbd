"""Keeps folders for models that are in no repository: a script's classes, and a client's uploads."""

import hashlib
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec
from google.protobuf import text_format

from shoal_cluster.config.document import Document
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.runtime.actors import private_folder

_CLASS_LOADER = b"""\
import pathlib, pickle
Served = pickle.loads(pathlib.Path(__file__).with_suffix(".pickle").read_bytes())
"""


def class_files(config: str, pickled: bytes) -> dict[str, bytes]:
    return {"config.pbtxt": config.encode(), "1/model.py": _CLASS_LOADER, "1/model.pickle": pickled}


def uploaded_files(model: str, config: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    parsed = Document(model, "the config given with the load request", config, is_json=True).parse()
    return {**files, "config.pbtxt": text_format.MessageToString(parsed).encode()}


def write(server: str, model: str, files: Mapping[str, bytes], salt: str = "") -> Path:
    """The same files and `salt` get the same folder, so loading them again changes nothing."""
    if "/" in model or model.startswith("."):
        raise InvalidRequest(f"{model!r} cannot name a model; leave out slashes and leading dots")
    for path in (model, *files):
        if not path.isprintable() or {"", ".", ".."}.intersection(path.split("/")):
            raise InvalidRequest(f"{path!r} is not a path inside the model's folder; write one such as 1/model.onnx")
    digest = hashlib.sha256(msgspec.msgpack.encode((model, files, salt), order="sorted")).hexdigest()[:16]
    if not (folder := _root(server) / digest / model).parent.exists():
        try:
            for path, data in files.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(data)
        except OSError as error:
            shutil.rmtree(folder.parent, ignore_errors=True)
            raise InvalidRequest(f"the files of model {model!r} cannot be written: {error.strerror}") from None
    return folder


def keep_only(server: str, folders: Collection[str]) -> None:
    for folder in _root(server).glob("*/*"):
        if str(folder) not in folders:
            shutil.rmtree(folder.parent, ignore_errors=True)


def _root(server: str) -> Path:
    return private_folder() / f"uploads-{server}"
