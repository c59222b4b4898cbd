"""Tells a deployment's code and settings from an earlier one's, so that only the outdated actors are replaced."""

import functools
import hashlib
import importlib.util
from pathlib import Path

import msgspec
import ray

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings, Trait
from shoal_cluster.runtime.journal.engine import location_of

_PACKAGES = ("shoal", "shoal_cluster", "shoal_protos")


@functools.cache
def environment_digest() -> str:
    """Identifies this process's Shoal and `runtime_env`. The actors that it starts inherit the latter."""
    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
    paths = (path for spec in specs for path in sorted(Path(spec.origin or "").parent.rglob("*")))
    files = (path for path in paths if path.is_file() and path.parent.name != "__pycache__")
    return _digest(dict(ray.get_runtime_context().runtime_env), [file.read_bytes() for file in files])


def generation_of(environment: str, settings: Settings) -> str:
    return _digest(environment, [getattr(settings, name) for name in Settings.having(Trait.READ_AT_START)])


def journal_change(running: Settings, wanted: Settings) -> ConfigError | None:
    """Returns why the journal cannot move. The credentials and options of its URL may change."""
    before, after = (", ".join(map(location_of, settings.journal)) for settings in (running, wanted))
    if before == after:
        return None
    return ConfigError(
        f"`journal` cannot change from {before or 'the default'} to {after or 'the default'} while the server runs, "
        "as its sequences would stay behind; delete the application and deploy it again"
    )


def _digest(*facts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(facts, order="sorted")).hexdigest()[:16]
