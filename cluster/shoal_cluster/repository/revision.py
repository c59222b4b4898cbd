"""Reads a model's folder into revisions: one for each version that its policy serves."""

import hashlib
import posixpath
import re
from collections.abc import Iterator

import msgspec

from shoal_cluster.config import defaults, rules, support
from shoal_cluster.config.backends import backend_names
from shoal_cluster.config.document import Document, Problem
from shoal_cluster.config.instance_groups import fill_instance_groups
from shoal_cluster.config.spec import Labels
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository import model_list
from shoal_cluster.repository.listing import File, list_files, list_folders, read_file
from shoal_protos.model_config_pb2 import ModelConfig
from shoal_protos.serving_pb2 import ListedModel

_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
_PADDED_VERSION = re.compile(r"0*[0-9]{1,18}")


class Revision(msgspec.Struct, frozen=True):
    """One version of a model with its files and config as they were when it was read."""

    id: str
    """Equal for revisions that the same instance can serve, so a change of counts reloads nothing."""
    model: str
    version: int
    location: str
    files: list[File]
    document: Document
    config: bytes
    labels: Labels
    warnings: list[str]
    folder: str
    """The version's, whose name may have leading zeros."""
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
    if len(locations) > 1:
        raise ConfigError(f"model {name!r} is in both {' and '.join(locations)}; rename or remove one")
    (location,) = locations
    files = list_files(location)
    document = _document(name, location, files, settings, override)
    config = document.parse()
    if listed and listed.model_version_policy.ListFields():
        model_list.copy_version_policy(listed, config)
    folders = _version_folders(location, files)
    present = sorted(folders)
    versions = _served_versions(config, present)

    prefix = f"{folders.get(max(versions or present, default=1))}/"
    names = {file.path.removeprefix(prefix).split("/")[0] for file in files if file.path.startswith(prefix)}
    defaults.fill_identity(config, name, names)
    fill_instance_groups(config, gpu_count)
    if settings.enable_batching and config.backend == "tensorflow" and not document.text:
        config.MergeFrom(model_list.read_batching(settings.batching_parameters_file))
    document.refuse(
        [
            *rules.problems(config, name, complete=settings.disable_auto_complete_config),
            *support.refusals(config),
            *_missing_files(config, {file.path for file in files}, folders, versions),
        ]
    )
    labels = {
        output.name: _read_labels(name, location, output.label_filename)
        for output in config.output
        if output.label_filename
    }
    remarks = [*support.warnings(config), *_absent_versions(config, present), *_stray_configs(document, files)]
    warnings = list(map(document.describe, remarks))
    revisions = []
    for version in versions:
        own = [file for file in files if _belongs(file.path, folders[version])]
        identity = _identity(config, version, location, own, settings)
        data = config.SerializeToString()
        aliases = tuple(sorted(label for label, v in listed.version_labels.items() if v == version)) if listed else ()
        revisions.append(
            Revision(
                identity, name, version, location, own, document, data, labels, warnings, folders[version], aliases
            )
        )
    return revisions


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
    """Only a warning, since Triton would serve the model without them."""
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
    if config.backend in backend_names():
        wanted |= {f"{folders[v]}/{config.default_model_filename}": ("default_model_filename",) for v in versions}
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
    # Only listed files pass, so no name in a config can reach outside the model's folder.
    for written, field in wanted.items():
        path = posixpath.normpath(written)
        if path not in paths and not any(other.startswith(f"{path}/") for other in paths):
            yield Problem(field, f"{written!r} is not in the model's folder; add it or correct the name")


def _read_labels(model: str, location: str, path: str) -> list[str]:
    text = Document.from_file(model, f"{location}/{path}", read_file(location, posixpath.normpath(path))).text
    return text.split("\n")


def _belongs(path: str, version_folder: str) -> bool:
    folder, nested, _ = path.partition("/")
    if nested and folder.isdigit():
        return folder == version_folder
    return path != "config.pbtxt" and not (folder == "configs" and path.endswith(".pbtxt"))


def _identity(config: ModelConfig, version: int, location: str, files: list[File], settings: Settings) -> str:
    essence = ModelConfig()
    essence.CopyFrom(config)
    essence.ClearField("instance_group")
    essence.ClearField("version_policy")
    completion = (settings.disable_auto_complete_config, settings.default_max_batch_size)
    facts = (essence.SerializeToString(deterministic=True), version, location, files, completion)
    return hashlib.sha256(msgspec.msgpack.encode(facts)).hexdigest()[:16]
