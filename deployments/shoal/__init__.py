"""Shoal makes a Ray cluster act as one inference server."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shoal.client.server import Server, connect
    from shoal.client.sessions import Callable, Session
    from shoal_cluster.backends.base import ModelContext
    from shoal_cluster.backends.model import Model
    from shoal_cluster.errors import (
        Aborted,
        ConfigError,
        DeadlineExceeded,
        InvalidRequest,
        ModelError,
        NotFound,
        ShoalError,
        Unavailable,
        Unsupported,
    )

__all__ = [
    "Aborted",
    "Callable",
    "ConfigError",
    "DeadlineExceeded",
    "InvalidRequest",
    "Model",
    "ModelContext",
    "ModelError",
    "NotFound",
    "Server",
    "Session",
    "ShoalError",
    "Unavailable",
    "Unsupported",
    "connect",
]

_HOMES = {
    "connect": "shoal.client.server",
    "Server": "shoal.client.server",
    "Session": "shoal.client.sessions",
    "Callable": "shoal.client.sessions",
    "Model": "shoal_cluster.backends.model",
    "ModelContext": "shoal_cluster.backends.base",
}


def __getattr__(name: str) -> object:
    """Imports on first use, so that `import shoal` costs nothing."""
    if name not in __all__:
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "shoal_cluster.errors")), name)
