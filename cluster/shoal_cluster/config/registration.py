"""The record with which a backend tells the server what it can run."""

import pkgutil
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from shoal_cluster.core.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class BackendRegistration:
    """A description of a backend, which a package publishes as an entry point in the group `shoal.backends`.

    The entry point has the backend's name:

        [project.entry-points."shoal.backends"]
        sklearn = "shoal_sklearn:REGISTRATION"

    Install the package on every node before the server starts. The process that reads configs imports the module
    that holds the registration, so that module must not import the model framework at its top level.
    """

    name: str
    """The name that a config gives as `backend`."""
    implementation: str
    """The subclass of `shoal.BackendModel`, as "module:Class". The router and the controller never look it up."""
    files: Mapping[str, str]
    """The default names of the model file, each with the `platform` that it implies, or with "" for none.

    A version folder that holds one of them needs no config. Built-in backends are tried first, then the others in
    the order of their names.
    """
    parameters: Collection[str] | None = ()
    """The keys of a config's `parameters` that the backend reads. Other keys draw a warning, unless this is None."""
    package: str = ""
    """The import name of a top-level package that the backend needs. Without it, loading fails with a clear error."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.]+:[\w.]+", self.implementation):
            raise ValueError(f'implementation is {self.implementation!r}; write it as "module:Class"')
        files = self.files if isinstance(self.files, Mapping) else {}
        if not files or "" in files or not all(isinstance(text, str) for text in (*files, *files.values())):
            raise ValueError(f'files is {self.files!r}; map each file name to a platform, as in {{"model.bin": ""}}')
        if isinstance(self.parameters, str) or not isinstance(self.parameters, Collection | None):
            raise ValueError(f"parameters is {self.parameters!r}; give a list of keys, or None")


@dataclass(frozen=True, kw_only=True)
class BuiltInRegistration(BackendRegistration):
    """The registration of one of Shoal's own backends, with the fields that are not public.

    Its `implementation` names a callable that takes the config and the context and returns a `Backend`.
    """

    extra: str = ""
    """The extra of Shoal that installs `package`."""
    optimizations: Collection[str] = ()
    """The fields under a config's `optimization` that only some backends honour, and that this one does."""
    needs_naming: bool = False
    """Whether it runs only the models whose config names it, because its files have names that others use too."""
    source_parameter: str = ""
    """The parameter with which a config can say where the model is, in place of a version folder."""
    shared_files: Collection[str] = ()
    """The patterns of the model files that run none of their author's code, and so may share a process."""
    process_parameters: Collection[str] = ()
    """The parameters that affect a whole process. A model that sets one shares none."""
    check: str = ""
    """The function, as "module:function", that `shoal check` calls with each revision to get a list of warnings."""


def import_implementation(registration: BackendRegistration) -> Any:
    """Imports what `implementation` names, and with it the model framework. Raises ConfigError."""
    if registration.package and not find_spec(registration.package):
        extra = registration.extra if isinstance(registration, BuiltInRegistration) else ""
        remedy = f"install Shoal with its `{extra}` extra" if extra else "install it on every node"
        raise ConfigError(f"this model needs {registration.package}; {remedy}")
    try:
        return pkgutil.resolve_name(registration.implementation)
    except Exception as error:
        raise ConfigError(
            f"backend {registration.name!r} cannot import {registration.implementation}: "
            f"{type(error).__name__}: {error}; repair its installation"
        ) from error
