"""The one request and the one result that every protocol is translated to and from."""

import enum
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import msgspec

from shoal_cluster.errors import Code, ShoalError, error_for
from shoal_cluster.tensors import Tensor
from shoal_cluster.trace import Trace

Parameters: TypeAlias = dict[str, bool | int | float | str]
SequenceId: TypeAlias = int | str
RequestId: TypeAlias = int | str


class Addressing(enum.IntEnum):
    """What the names of a request's tensors refer to."""

    CONFIG = 0
    GRAPH = 1
    """The tensors of a SavedModel's graph. Nothing is checked against the config."""
    GRAPH_ALONE = 2
    """The same, in shapes that the signature does not declare as rows of a batch."""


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
    by_policy: dict[str, dict[str, Tensor]] | None = None
    """Inputs for the instances under some host policies, which they use instead of the plain ones."""
    trace: Trace | None = None
    deadline: float | None = None
    """For the calls that the model makes. It travels as the time remaining."""
    addressing: Addressing = Addressing.CONFIG
    traceparent: str = ""

    def for_policy(self, policy: str) -> "Request":
        if not self.by_policy:
            return self
        return msgspec.structs.replace(self, inputs=self.inputs | self.by_policy.get(policy, {}), by_policy=None)

    def arrive(self, now: float, epoch_s: float) -> None:
        """Called at the instance, with its monotonic and its wall clock."""
        if self.deadline is not None:
            self.deadline += now
        if self.trace:
            self.trace.batched, self.trace.transferred = self.trace.batched or epoch_s, epoch_s


class Response(msgspec.Struct, array_like=True, tag=0, gc=False):
    outputs: dict[str, Tensor]
    parameters: Parameters | None = None
    version: int = 0
    trace: Trace | None = None
    earlier: "list[Response] | None" = None
    """The responses before this last one, where a decoupled model's had to be kept and handed on together."""


class Piece(Response, tag=5):
    """A decoupled model's response with more to follow. It never crosses a process."""

    taken: Any = None
    """Call it when there is room for more. Until then the model is held back."""

    @classmethod
    def of(cls, response: Response, taken: Callable[[], object] = lambda: None) -> "Piece":
        return cls(response.outputs, response.parameters, response.version, taken=taken)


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
"""Called with any number of pieces and then one other result, unless it is cancelled first. It must not raise."""
Cancel: TypeAlias = Callable[[], object]


def bundle(results: Sequence[Result]) -> Result:
    *earlier, last = results
    if earlier and isinstance(last, Response):
        last.earlier = [Response(r.outputs, r.parameters, r.version) for r in earlier if isinstance(r, Response)]
    return last


def derived_key(model: str, parent: Request, *position: int) -> RequestId:
    """The key of a call that a pipeline makes, so that the parent's retry repeats none of them."""
    if not parent.request_id:
        return 0
    return hashlib.sha256(msgspec.msgpack.encode((model, parent.sequence_id, parent.request_id, position))).hexdigest()[
        :32
    ]
