"""Reads a model's folder into revisions: one for each version that its policy serves."""

import hashlib
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from shoal_cluster.config import defaults, rules, support
from shoal_cluster.config.backends import backend_names, find_backend, is_named
from shoal_cluster.config.defaults import fill_instance_groups
from shoal_cluster.config.document import Document, Problem
from shoal_cluster.config.options import TRAFFIC
from shoal_cluster.config.registration import BuiltInRegistration
from shoal_cluster.config.spec import Labels
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository import model_list
from shoal_cluster.repository.listing import File, list_files, list_folders, read_file
from shoal_protos.model_config_pb2 import ModelConfig
from shoal_protos.serving_pb2 import ListedModel

REQUIREMENTS = "requirements.txt"
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
_PADDED_VERSION = re.compile(r"0*[0-9]{1,18}")
_DIGESTED_PLATFORMS = {
    "fil": "",
    "onnxruntime": "onnxruntime_onnx",
    "openvino": "",
    "python": "",
    "tensorflow": "tensorflow_savedmodel",
    "transformers": "",
}
"""The platform in the digest of a config that names none. That of any other backend follows from its file's format."""


class Revision(msgspec.Struct, frozen=True):
    """One version of a model with its files and config as they were when it was read."""

    id: str
    """Revisions that the same instance can serve have the same ID, so a change of counts reloads nothing."""
    model: str
    version: int
    location: str
    files: list[File]
    document: Document
    config: bytes
    labels: Labels
    warnings: list[str]
    folder: str
    """The name of the version's folder, which may have leading zeros."""
    version_labels: tuple[str, ...] = ()

    def parsed_config(self) -> ModelConfig:
        return ModelConfig.FromString(self.config)


def read_model(
    name: str,
    locations: list[str],
    settings: Settings,
    gpu_count: int,
    override: str | None = None,
    listed: ListedModel | None = None,
) -> list[Revision]:
    """Raises ConfigError with every problem that can be found without opening the model itself."""
    revisions, failures = read_versions(name, locations, settings, gpu_count, override, listed)
    if failures:
        raise ConfigError("\n".join(failures.values()))
    return revisions


def read_versions(
    name: str,
    locations: list[str],
    settings: Settings,
    gpu_count: int,
    override: str | None = None,
    listed: ListedModel | None = None,
    policy_gpus: Mapping[str, int] | None = None,
) -> tuple[list[Revision], dict[int, str]]:
    """Returns the revisions that can be loaded, and why each other version cannot. Raises ConfigError if none can."""
    if len(locations) > 1:
        raise ConfigError(f"model {name!r} is in both {' and '.join(locations)}; rename or remove one")
    (location,) = locations
    files = list_files(location)
    document = _document(name, location, files, settings, override)
    config = document.parse()
    if listed and listed.model_version_policy.ListFields():
        model_list.copy_version_policy(listed, config)
    folders = _version_folders(location, files)
    if not folders and (config.HasField("ensemble_scheduling") or _is_kept_elsewhere(config)):
        folders = {1: "1"}  # Its version folder is empty, and Git and object stores drop empty folders.
    present = sorted(folders)
    versions = _served_versions(config, present)

    paths = {file.path for file in files}
    candidates = [folders[version] for version in reversed(versions or present[-1:])]
    defaults.fill_identity(config, name, _typical_files(config, name, paths, candidates))
    fill_instance_groups(config, gpu_count, policy_gpus)
    if settings.enable_batching and config.backend == "tensorflow" and not document.text:
        config.MergeFrom(model_list.read_batching(settings.batching_parameters_file))
    incomplete = _incomplete_versions(config, paths, {version: folders[version] for version in versions})
    problems = [
        *rules.problems(config, name, complete=settings.disable_auto_complete_config),
        *support.refusals(config),
        *_missing_files(config, paths, folders, versions),
    ]
    if problems or len(incomplete) == len(versions):
        document.refuse([*problems, *incomplete.values()])
    labels = {
        output.name: _read_labels(name, location, output.label_filename)
        for output in config.output
        if output.label_filename
    }
    remarks = [*support.warnings(config), *_absent_versions(config, present), *_stray_configs(document, files)]
    if config.backend == "python" and not settings.install_requirements:
        found = paths & {REQUIREMENTS, *(f"{folders[version]}/{REQUIREMENTS}" for version in versions)}
        remarks += [Problem((), f"{REQUIREMENTS} is ignored without --install-requirements")] * bool(found)
    warnings = list(map(document.describe, remarks))
    revisions, elsewhere = [], _files_kept_elsewhere(config)
    for version in (version for version in versions if version not in incomplete):
        own = [file for file in files if _belongs(file.path, folders[version])]
        identity = _identity(config, version, location, own + elsewhere, settings)
        data = config.SerializeToString()
        aliases = tuple(sorted(label for label, v in listed.version_labels.items() if v == version)) if listed else ()
        revisions.append(
            Revision(
                identity, name, version, location, own, document, data, labels, warnings, folders[version], aliases
            )
        )
    return revisions, {version: document.describe(problem) for version, problem in incomplete.items()}


def _is_kept_elsewhere(config: ModelConfig) -> bool:
    backend = find_backend(config.backend)
    return isinstance(backend, BuiltInRegistration) and backend.source_parameter in config.parameters


def _files_kept_elsewhere(config: ModelConfig) -> list[File]:
    """Lists the local folder that a config names in place of a version's, so that a load notices a change to it."""
    backend = find_backend(config.backend)
    if not isinstance(backend, BuiltInRegistration) or backend.source_parameter not in config.parameters:
        return []
    source = config.parameters[backend.source_parameter].string_value.strip()
    return list_files(source) if posixpath.isabs(source) else []


def _typical_files(config: ModelConfig, name: str, paths: set[str], folders: list[str]) -> set[str]:
    """Returns the entries of the first version folder that has a model file, or else of the first of all."""
    listings = [{path.split("/")[1] for path in paths if path.startswith(f"{folder}/")} for folder in folders]
    for entries in listings:
        trial = ModelConfig.FromString(config.SerializeToString())
        defaults.fill_identity(trial, name, entries)
        top = posixpath.normpath(trial.default_model_filename).split("/")[0]
        if any(is_named(entry, top) for entry in entries):
            return entries
    return listings[0] if listings else set()


def _version_folders(location: str, files: list[File]) -> dict[int, str]:
    """In TensorFlow Serving's layout, a number may have leading zeros, and an unfinished export does not count."""
    exported = [
        top for top, _, rest in (file.path.partition("/") for file in files) if rest in defaults.SAVED_MODEL_FILES
    ]
    folders = list(filter(_PADDED_VERSION.fullmatch, exported)) or filter(_VERSION.fullmatch, list_folders(location))
    return {int(folder): folder for folder in folders}


def _document(name: str, location: str, files: list[File], settings: Settings, override: str | None) -> Document:
    if override is not None:
        return Document(name, "the config given with the load request", override, is_json=True)
    present = {file.path for file in files}
    for path in (f"configs/{settings.model_config_name}.pbtxt", "config.pbtxt"):
        if path in present:
            return Document.from_file(name, f"{location}/{path}", read_file(location, path))
    if misnamed := [path for path in sorted(present) if re.fullmatch(r"(?i)config\.pbtxt(\.txt)?", path)]:
        raise ConfigError(f"model {name!r}: {location}/{misnamed[0]} must be named config.pbtxt; rename it")
    return Document(name, location)


def _served_versions(config: ModelConfig, present: list[int]) -> list[int]:
    policy = config.version_policy
    if policy.HasField("all"):
        return present
    if policy.HasField("specific"):
        return [version for version in present if version in policy.specific.versions]
    return present[-(policy.latest.num_versions or 1) :]


def _absent_versions(config: ModelConfig, present: list[int]) -> Iterator[Problem]:
    for version in config.version_policy.specific.versions:
        if version not in present:
            yield Problem(("version_policy",), f"version {version} has no folder and is skipped")


def _stray_configs(document: Document, files: list[File]) -> Iterator[Problem]:
    """These draw only a warning, since Triton would serve the model without them."""
    for file in files:
        if not document.text and re.fullmatch(r"(?i)(\d+/config\.pbtxt|config\.pb(?!txt$)\w+)", file.path):
            yield Problem((), f"{file.path} is not read; a config is named config.pbtxt and lies beside the versions")


def _missing_files(
    config: ModelConfig, paths: set[str], folders: dict[int, str], versions: list[int]
) -> Iterator[Problem]:
    if not folders:
        yield Problem((), "there is no version folder; put the model file in a folder named 1")
    elif not versions:
        yield Problem(("version_policy",), f"the version policy selects none of the versions {sorted(folders)}")

    wanted: dict[str, tuple[str | int, ...]] = {}
    for index, output in enumerate(config.output):
        if output.label_filename:
            wanted[output.label_filename] = ("output", index, "label_filename")
    for index, sample in enumerate(config.model_warmup):
        for tensor in sample.inputs.values():
            if tensor.input_data_file:
                wanted[f"warmup/{tensor.input_data_file}"] = ("model_warmup", index)
    for index, state in enumerate(config.sequence_batching.state):
        for initial in state.initial_state:
            if initial.data_file:
                wanted[f"initial_state/{initial.data_file}"] = ("sequence_batching", "state", index)
    for written, field in wanted.items():
        yield from _missing_file(written, field, paths)


def _incomplete_versions(config: ModelConfig, paths: set[str], folders: dict[int, str]) -> dict[int, Problem]:
    if config.backend not in backend_names() or _is_kept_elsewhere(config):
        return {}
    return {
        version: problem
        for version, folder in folders.items()
        for problem in _missing_file(f"{folder}/{config.default_model_filename}", ("default_model_filename",), paths)
    }


def _missing_file(written: str, field: tuple[str | int, ...], paths: set[str]) -> Iterator[Problem]:
    """Only listed files pass, so no name in a config can reach outside the model's folder."""
    path = posixpath.normpath(written)
    if not any(is_named(other, path) or other.startswith(f"{path}/") for other in paths):
        yield Problem(field, f"{written!r} is not in the model's folder; add it or correct the name")


def _read_labels(model: str, location: str, path: str) -> list[str]:
    text = Document.from_file(model, f"{location}/{path}", read_file(location, posixpath.normpath(path))).text
    return text.split("\n")


def _belongs(path: str, version_folder: str) -> bool:
    folder, nested, _ = path.partition("/")
    if nested and folder.isdigit():
        return folder == version_folder
    return path != "config.pbtxt" and not (folder == "configs" and path.endswith(".pbtxt"))


def content_of(revision: Revision, folder: Path) -> str:
    """Returns a digest that is the same wherever and whenever a model was stored. The journal's format includes it."""
    digests = []
    for file in revision.files:
        if file.path != "config.pbtxt" and not file.path.startswith("configs/"):
            with open(folder / file.path, "rb") as stream:
                digests.append((file.path, hashlib.file_digest(stream, "sha256").digest()))
    return _digest(_essence(_config_as_given(revision)), revision.version, digests)


def _config_as_given(revision: Revision) -> ModelConfig:
    """Returns what the user wrote, with the backend and the file that it leads to, and none of Shoal's defaults.

    Any change to the result strands the sequences and sessions of every stored journal.
    """
    given = revision.document.parse()
    filled = revision.parsed_config()
    given.name = revision.model
    given.backend = filled.backend
    given.default_model_filename = filled.default_model_filename
    given.platform = given.platform or _DIGESTED_PLATFORMS.get(filled.backend, filled.platform)
    for key in [key for key in given.parameters if key.startswith("shoal.")]:
        del given.parameters[key]
    queue_size = filled.dynamic_batching.default_queue_policy.max_queue_size
    if filled.backend == "tensorflow" and not revision.document.text and filled.max_batch_size and queue_size:
        # TensorFlow Serving's flags gave these in place of a config.
        given.max_batch_size = filled.max_batch_size
        given.dynamic_batching.max_queue_delay_microseconds = filled.dynamic_batching.max_queue_delay_microseconds
        given.dynamic_batching.default_queue_policy.max_queue_size = queue_size
    return given


def _identity(config: ModelConfig, version: int, location: str, files: list[File], settings: Settings) -> str:
    completion = (settings.disable_auto_complete_config, settings.default_max_batch_size)
    return _digest(_essence(config), version, location, files, completion)


def _essence(config: ModelConfig) -> bytes:
    essence = ModelConfig()
    essence.CopyFrom(config)
    essence.ClearField("instance_group")
    essence.ClearField("version_policy")
    essence.parameters.pop(TRAFFIC, None)
    return essence.SerializeToString(deterministic=True)


def _digest(*facts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(facts)).hexdigest()[:16]
