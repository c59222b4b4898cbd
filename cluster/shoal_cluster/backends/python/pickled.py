"""Pickles a script's class together with the source of the script's own modules.

A pickle only names the modules that it needs. Without their source, an instance that starts later, after a crash or a
rollback, would run whatever their files hold by then.
"""

import importlib.abc
import importlib.util
import pickle
import site
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import NamedTuple

_NOT_THE_USERS = ("__main__", "shoal", "shoal_cluster", "shoal_protos")


class _Source(NamedTuple):
    """A module's file as it was."""

    path: str
    text: bytes


class WithSources:
    """Unpickling it gives what `pickled` holds, and fixes the code of the modules that this process has imported."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (_own_modules(), self._pickled)


def _own_modules() -> dict[str, _Source]:
    installed = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    found = {}
    for name, module in list(sys.modules.items()):
        path = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        is_own = isinstance(path, str) and path.endswith(".py") and not path.startswith(installed)
        if path and is_own and name.partition(".")[0] not in _NOT_THE_USERS and Path(path).is_file():
            found[name] = _Source(path, Path(path).read_bytes())
    return found


def _restore(sources: dict[str, _Source], pickled: bytes) -> object:
    sys.meta_path.insert(0, _Finder(sources))
    return pickle.loads(pickled)


class _Finder(importlib.abc.MetaPathFinder):
    """A module keeps its `__file__`, so that it finds the data beside it."""

    def __init__(self, sources: dict[str, _Source]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if not (source := self._sources.get(name)):
            is_namespace = any(other.startswith(f"{name}.") for other in self._sources)
            return (
                ModuleSpec(name, None, is_package=True)
                if is_namespace and not PathFinder.find_spec(name, path)
                else None
            )
        return importlib.util.spec_from_file_location(name, source.path, loader=_Loader(name, source))


class _Loader(SourceFileLoader):
    """Reads neither the file nor its bytecode."""

    def __init__(self, name: str, source: _Source) -> None:
        super().__init__(name, source.path)
        self._text = source.text

    def get_data(self, path: str) -> bytes:
        return self._text if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> dict[str, float]:
        raise OSError("the source has no time")
