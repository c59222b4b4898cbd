"""Turns what a model raises into what its client is told."""

import logging

from shoal_cluster.core.errors import Code, InvalidRequest, ModelError
from shoal_cluster.core.request import Failure

_log = logging.getLogger(__name__)


def failure_of(model: str, error: BaseException) -> Failure:
    """Also logs the traceback for the operator."""
    if isinstance(error, InvalidRequest):
        return Failure.of(error)
    is_expected = isinstance(error, ModelError)
    reason = str(error) if is_expected else f"{type(error).__name__}: {error}"
    _log.error("model %r failed: %r", model, reason, exc_info=None if is_expected else error)
    return Failure.from_text(Code.INTERNAL, f"Failed to process the request(s) for model {model!r}, message: {reason}")
