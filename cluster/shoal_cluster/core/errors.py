"""Shoal's errors. Each says whose fault it is, and whether sending the request again is safe."""

import enum
from collections.abc import Mapping
from types import MappingProxyType
from typing import ClassVar


class Code(enum.IntEnum):
    """An error's status, numbered as gRPC numbers it. Each other protocol maps these in one table."""

    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class Applied(enum.IntEnum):
    """Says whether a request that failed has taken effect. Statuses, retries and stored answers follow from it."""

    NO = 0
    YES = 1
    UNKNOWN = 2
    """It may have, or has in part. Only a repeat under the same key or `sequence_step` is safe."""

    def __str__(self) -> str:
        return self.name.lower()


class ShoalError(Exception):
    """The base of every error that Shoal raises on purpose."""

    code: Code = Code.UNKNOWN
    applied: Applied = Applied.NO
    retryable: ClassVar[bool] = False
    """Whether the request took no effect and may succeed if it is sent again unchanged."""
    retry_after_s: float = 0
    """How long to wait before sending the request again, if the server has said."""
    buffers: Mapping[str, object] = MappingProxyType({})
    """The buffers that the request's allocator had already handed out, by output name."""


class InvalidRequest(ShoalError):
    """The request is wrong and never ran."""

    code = Code.INVALID_ARGUMENT


class NotFound(ShoalError):
    """The model, version or tensor that the request names does not exist."""

    code = Code.NOT_FOUND


class AlreadyExists(ShoalError):
    """The name is taken, or the `request_id` was applied and its reply has expired."""

    code = Code.ALREADY_EXISTS


class Forbidden(ShoalError):
    """The caller is not allowed to make this request."""

    code = Code.PERMISSION_DENIED


class Unauthenticated(ShoalError):
    """The token is missing or wrong."""

    code = Code.UNAUTHENTICATED


class TooLarge(ShoalError):
    """The request exceeds one of the server's limits."""

    code = Code.RESOURCE_EXHAUSTED


class OverLimit(TooLarge):
    """The caller's tenant is at one of its limits. `retry_after_s` says when to try again."""

    retryable = True


class FailedPrecondition(ShoalError):
    """The signature, version or earlier step that the request relies on is not there."""

    code = Code.FAILED_PRECONDITION


class Cancelled(ShoalError):
    """The caller cancelled the request."""

    code = Code.CANCELLED


class Aborted(ShoalError):
    """The session is closed, expired or lost. Another can be created."""

    code = Code.ABORTED


class Unsupported(ShoalError):
    """The request asks for something that Shoal does not do."""

    code = Code.UNIMPLEMENTED


class Unavailable(ShoalError):
    """The request was refused or timed out before it took effect."""

    code = Code.UNAVAILABLE
    retryable = True


class DeadlineExceeded(ShoalError):
    """The caller's deadline passed. The request may have run: retry it only with its `request_id`."""

    code = Code.DEADLINE_EXCEEDED


class OutcomeUnknown(ShoalError):
    """The request may or may not have taken effect. It is safe to send again only with the same `request_id`."""

    applied = Applied.UNKNOWN
    request_id: int | str = 0
    """The key that the Python client sent with it, whether or not the caller chose one."""


class ModelError(ShoalError):
    """The model ran and failed."""

    code = Code.INTERNAL


class ConfigError(ShoalError):
    """A setting, a repository or a model's config is wrong, or the model could not be loaded."""

    code = Code.INVALID_ARGUMENT


CONTEXT_EXCEEDED = "context_length_exceeded"


def context_exceeded(limit: int, problem: str) -> InvalidRequest:
    """OpenAI's routes give the first word as the error's code, and LiteLLM looks for the words after it."""
    return InvalidRequest(f"{CONTEXT_EXCEEDED}: this model's maximum context length is {limit} tokens, and {problem}")


_BY_CODE: dict[Code, type[ShoalError]] = {
    kind.code: kind
    for kind in (
        InvalidRequest,
        NotFound,
        AlreadyExists,
        Forbidden,
        Unauthenticated,
        TooLarge,
        FailedPrecondition,
        Cancelled,
        Aborted,
        Unsupported,
        Unavailable,
        DeadlineExceeded,
        OutcomeUnknown,
        ModelError,
    )
}


def error_for(code: Code, message: str, applied: Applied = Applied.NO, retry_after_s: float = 0) -> ShoalError:
    """Returns an error with the given code, of the class that stands for that code if there is one."""
    is_the_models_own = code is Code.UNKNOWN and applied is not Applied.UNKNOWN
    kind = _BY_CODE.get(Code.FAILED_PRECONDITION if code is Code.OUT_OF_RANGE else code, ShoalError)
    error = (ModelError if is_the_models_own else OverLimit if retry_after_s else kind)(message)
    error.code, error.applied = code, applied
    error.retry_after_s = retry_after_s
    return error
