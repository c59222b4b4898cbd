"""The one request and the one result that every protocol is translated to and from."""

from collections.abc import Callable
from typing import TypeAlias

import msgspec

from shoal_cluster.errors import Code, ShoalError, error_for
from shoal_cluster.tensors import Tensor

Parameters: TypeAlias = dict[str, bool | int | float | str]
SequenceId: TypeAlias = int | str
RequestId: TypeAlias = int | str


class Request(msgspec.Struct, array_like=True, gc=False):
    inputs: dict[str, Tensor]
    outputs: tuple[str, ...] = ()
    """Empty asks for all of them."""
    id: str = ""
    """KServe's `id`, which is echoed and means nothing to the server."""
    parameters: Parameters | None = None
    priority: int = 0
    timeout_us: int = 0
    sequence_id: SequenceId = 0
    start: bool = False
    end: bool = False
    request_id: RequestId = 0
    """The key under which a repeat gets the first reply. Zero or empty is none."""


class Response(msgspec.Struct, array_like=True, tag=0, gc=False):
    outputs: dict[str, Tensor]
    parameters: Parameters | None = None
    version: int = 0


class Failure(msgspec.Struct, array_like=True, tag=1, frozen=True, gc=False):
    code: Code
    message: str

    @classmethod
    def of(cls, error: ShoalError) -> "Failure":
        return cls.saying(error.code, str(error))

    @classmethod
    def saying(cls, code: Code, text: str) -> "Failure":
        """For text from outside, whose lone surrogates no protocol could encode."""
        return cls(code, text.encode(errors="backslashreplace").decode())

    def to_error(self) -> ShoalError:
        return error_for(self.code, self.message)


Result: TypeAlias = Response | Failure
Reply: TypeAlias = Callable[[Result], None]
"""Called once with a request's result, unless the request is cancelled first. It must not raise."""
Cancel: TypeAlias = Callable[[], None]
