"""Shoal makes a Ray cluster act as one inference server."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shoal.client.entry_points import connect as connect
    from shoal.client.entry_points import serve as serve
    from shoal.client.requests import Request as Request
    from shoal.client.requests import SequenceFlags as SequenceFlags
    from shoal.client.responses import Response as Response
    from shoal.client.responses import ResponseFuture as ResponseFuture
    from shoal.client.server import Server as Server
    from shoal.client.sessions import Callable as Callable
    from shoal.client.sessions import Session as Session
    from shoal_cluster.backends.base import ModelContext as ModelContext
    from shoal_cluster.backends.completion import TensorMetadata as TensorMetadata
    from shoal_cluster.backends.iterations import Stream as Stream
    from shoal_cluster.backends.model import IterativeModel as IterativeModel
    from shoal_cluster.backends.model import Model as Model
    from shoal_cluster.backends.third_party import BackendModel as BackendModel
    from shoal_cluster.config.registration import BackendRegistration as BackendRegistration
    from shoal_cluster.config.signatures import Signature as Signature
    from shoal_cluster.config.signatures import parse_example as parse_example
    from shoal_cluster.core.errors import Aborted as Aborted
    from shoal_cluster.core.errors import AlreadyExists as AlreadyExists
    from shoal_cluster.core.errors import Applied as Applied
    from shoal_cluster.core.errors import Cancelled as Cancelled
    from shoal_cluster.core.errors import ConfigError as ConfigError
    from shoal_cluster.core.errors import DeadlineExceeded as DeadlineExceeded
    from shoal_cluster.core.errors import FailedPrecondition as FailedPrecondition
    from shoal_cluster.core.errors import Forbidden as Forbidden
    from shoal_cluster.core.errors import InvalidRequest as InvalidRequest
    from shoal_cluster.core.errors import ModelError as ModelError
    from shoal_cluster.core.errors import NotFound as NotFound
    from shoal_cluster.core.errors import OutcomeUnknown as OutcomeUnknown
    from shoal_cluster.core.errors import OverLimit as OverLimit
    from shoal_cluster.core.errors import ShoalError as ShoalError
    from shoal_cluster.core.errors import TooLarge as TooLarge
    from shoal_cluster.core.errors import Unauthenticated as Unauthenticated
    from shoal_cluster.core.errors import Unavailable as Unavailable
    from shoal_cluster.core.errors import Unsupported as Unsupported
    from shoal_cluster.core.tenants import LOWEST_PRIORITY as LOWEST_PRIORITY
    from shoal_cluster.core.trace import Trace as Trace

_EXPORTS = {
    "shoal.client.entry_points": "connect serve",
    "shoal.client.requests": "Request SequenceFlags",
    "shoal.client.responses": "Response ResponseFuture",
    "shoal.client.server": "Server",
    "shoal.client.sessions": "Callable Session",
    "shoal_cluster.backends.base": "ModelContext",
    "shoal_cluster.backends.completion": "TensorMetadata",
    "shoal_cluster.backends.iterations": "Stream",
    "shoal_cluster.backends.model": "IterativeModel Model",
    "shoal_cluster.backends.third_party": "BackendModel",
    "shoal_cluster.config.registration": "BackendRegistration",
    "shoal_cluster.core.errors": "Aborted AlreadyExists Applied Cancelled ConfigError DeadlineExceeded "
    "FailedPrecondition Forbidden InvalidRequest ModelError NotFound OutcomeUnknown OverLimit ShoalError TooLarge "
    "Unauthenticated Unavailable Unsupported",
    "shoal_cluster.config.signatures": "Signature parse_example",
    "shoal_cluster.core.tenants": "LOWEST_PRIORITY",
    "shoal_cluster.core.trace": "Trace",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> object:
        """Imports a public name on first use, which keeps `import shoal` fast."""
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'shoal' has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_OF[name]), name)

    def __dir__() -> list[str]:
        return __all__
