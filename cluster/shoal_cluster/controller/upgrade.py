"""Tells a deployment's code and settings from an earlier one's, so that only the outdated actors are replaced."""

import functools
import hashlib
import importlib.util
from pathlib import Path

import msgspec
import ray

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.journal.engine import location_of

_PACKAGES = ("shoal", "shoal_cluster", "shoal_protos")
ACTOR_SETTINGS = (
    "cache_bytes",
    "cache_dir",
    "install_requirements",
    "instance_wait_secs",
    "journal",
    "journal_bytes",
    "journal_forget_secs",
    "link_ports",
    "local_link",
    "max_execution_secs",
    "max_sessions",
    "node_link",
    "rate_limit",
    "rate_limit_resource",
    "retry_bytes",
    "retry_window_secs",
    "session_idle_secs",
)
"""The settings that instances and the journal read once, at their start."""


@functools.cache
def environment_digest() -> str:
    """Identifies this process's Shoal and `runtime_env`. The actors that it starts inherit the latter."""
    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
    files = (file for spec in specs for file in sorted(Path(spec.origin or "").parent.rglob("*.py")))
    return _digest(dict(ray.get_runtime_context().runtime_env), [file.read_bytes() for file in files])


def generation_of(environment: str, settings: Settings) -> str:
    return _digest(environment, [getattr(settings, name) for name in ACTOR_SETTINGS])


def journal_change(running: Settings, wanted: Settings) -> ConfigError | None:
    """Returns why the journal cannot move. The credentials and options of its URL may change."""
    before, after = location_of(running.journal), location_of(wanted.journal)
    if before == after:
        return None
    return ConfigError(
        f"`journal` cannot change from {before or 'the default'} to {after or 'the default'} while the server runs, "
        "as its sequences would stay behind; delete the application and deploy it again"
    )


def _digest(*facts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(facts, order="sorted")).hexdigest()[:16]
