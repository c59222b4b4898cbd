"""The registry of the backends that a config can name.

A built-in backend is a folder of `shoal_cluster.backends` whose `__init__.py` has a `REGISTRATION`. Any other is an
entry point. An entry point is imported only for a model that no built-in backend takes, so a broken one cannot harm
the models of the built-in backends. Both kinds are looked up once in each process.
"""

import fnmatch
import functools
import importlib
import logging
import pkgutil
from collections.abc import Iterable
from importlib import metadata
from typing import NamedTuple

from shoal_cluster.config.registration import BackendRegistration, BuiltInRegistration
from shoal_protos.model_config_pb2 import ModelConfig

ENTRY_POINT_GROUP = "shoal.backends"
ENSEMBLE = "ensemble"
_BUILT_IN_PACKAGE = "shoal_cluster.backends"
_log = logging.getLogger(__name__)


class ModelFormat(NamedTuple):
    """The default name of a model file, with the backend and the platform that it implies."""

    backend: str
    platform: str
    filename: str
    """It may be a pattern, such as `*.gguf`."""

    def is_among(self, names: Iterable[str]) -> bool:
        return any(is_named(name, self.filename) for name in names)


def is_named(path: str, name: str) -> bool:
    """A name's only wildcard is one `*` for the start of its last part."""
    start, star, end = name.partition("*")
    if not star:
        return path == name
    return path.startswith(start) and path.endswith(end) and "/" not in path[len(start) :]


# Triton searches a version folder in this order. A backend that is not listed comes after those that are.
_TRITON_ORDER = ("tensorflow", "tensorrt", "onnxruntime", "openvino", "pytorch", "python")
# No built-in backend runs these. They are recognised so that the error can name the format.
_OTHER_TRITON_FORMATS = (
    ModelFormat("tensorflow", "tensorflow_graphdef", "model.graphdef"),
    ModelFormat("tensorrt", "tensorrt_plan", "model.plan"),
)


def backend_names() -> list[str]:
    """Returns the name of every installed backend, broken or not, without importing an entry point."""
    return sorted(_built_ins().keys() | _entry_points().keys())


def find_backend(name: str) -> BackendRegistration | None:
    """Returns None if the backend is not installed, or if `entry_point_problem` has a reason why it cannot be used."""
    if name in _built_ins():
        return _built_ins()[name]
    loaded = _load_entry_point(name) if name in _entry_points() else None
    return loaded if isinstance(loaded, BackendRegistration) else None


def entry_point_problem(name: str) -> str:
    """Returns why the entry point of this name is not used, or "" if it is used or there is none."""
    loaded = _load_entry_point(name) if name in _entry_points() else None
    return loaded if isinstance(loaded, str) else ""


def entry_point_problems() -> list[str]:
    """Imports every entry point, and returns a message for each that is not used."""
    return list(filter(None, map(entry_point_problem, sorted(_entry_points()))))


def known_formats(backend: str = "") -> list[ModelFormat]:
    """Returns the built-in formats in search order, after those of `backend` if it is not searched by default."""
    is_listed = any(model_format.backend == backend for model_format in _built_in_formats())
    registration = find_backend(backend) if backend and not (is_listed and backend in _built_ins()) else None
    return [*_formats_of([registration] if registration else []), *_built_in_formats()]


def third_party_formats() -> list[ModelFormat]:
    """Imports every entry point, and returns the formats of those that work."""
    return _formats_of(filter(None, map(find_backend, sorted(_entry_points().keys() - _built_ins().keys()))))


def _formats_of(registrations: Iterable[BackendRegistration]) -> list[ModelFormat]:
    return [ModelFormat(r.name, platform, filename) for r in registrations for filename, platform in r.files.items()]


@functools.cache
def _built_ins() -> dict[str, BuiltInRegistration]:
    # The backends depend on this package, so they are imported by name.
    modules = pkgutil.iter_modules(importlib.import_module(_BUILT_IN_PACKAGE).__path__, f"{_BUILT_IN_PACKAGE}.")
    folders = [importlib.import_module(module.name) for module in modules if module.ispkg]
    return {folder.REGISTRATION.name: folder.REGISTRATION for folder in folders if hasattr(folder, "REGISTRATION")}


@functools.cache
def _built_in_formats() -> list[ModelFormat]:
    rank = {backend: position for position, backend in enumerate(_TRITON_ORDER)}
    formats = [*_formats_of(r for r in _built_ins().values() if not r.needs_naming), *_OTHER_TRITON_FORMATS]
    return sorted(formats, key=lambda model_format: rank.get(model_format.backend, len(rank)))


@functools.cache
def _entry_points() -> dict[str, dict[str, metadata.EntryPoint]]:
    """Returns the entry points by backend name, and then by the name of the package that declares them."""
    found: dict[str, dict[str, metadata.EntryPoint]] = {}
    # metadata.entry_points() would raise for all packages if the metadata of one were malformed.
    for distribution in metadata.distributions():
        try:
            for entry_point in distribution.entry_points.select(group=ENTRY_POINT_GROUP):
                found.setdefault(entry_point.name, {}).setdefault(str(distribution.name), entry_point)
        except Exception as error:
            _log.warning("a package in %s has unreadable entry points: %r", distribution.locate_file(""), error)
    return found


@functools.cache
def _load_entry_point(name: str) -> BackendRegistration | str:
    """Returns the registration, or a message that says why there is none."""
    (package, entry_point), *others = sorted(_entry_points()[name].items())
    packages = " and ".join(map(repr, sorted(_entry_points()[name])))
    if name in _built_ins() or name == ENSEMBLE:
        return f"backend {name!r} of {packages} is ignored, because that name is built in; rename or uninstall it"
    if others:
        return f"backend {name!r} is registered by {packages}; uninstall all but one"
    try:
        registration = entry_point.load()
    except (Exception, SystemExit) as error:
        reason = f"raised {type(error).__name__}: {error}"
    else:
        if not isinstance(registration, BackendRegistration):
            reason = "is not a shoal.BackendRegistration"
        elif registration.name != name:
            reason = f"registers the name {registration.name!r}, which differs from the entry point's"
        elif taken := sorted(_reserved_platforms(name).intersection(registration.files.values())):
            reason = f"claims the built-in platform {taken[0]!r}"
        else:
            return registration
    return f"backend {name!r} of {package!r} is broken: {entry_point.value} {reason}; repair or uninstall the package"


def _reserved_platforms(backend: str) -> set[str]:
    return {ENSEMBLE, *(f.platform for f in _built_in_formats() if f.platform and f.backend != backend)}


def can_share_a_process(config: ModelConfig) -> bool:
    backend = find_backend(config.backend)
    if not isinstance(backend, BuiltInRegistration) or config.parameters.keys() & set(backend.process_parameters):
        return False
    return any(fnmatch.fnmatch(config.default_model_filename, pattern) for pattern in backend.shared_files)
