"""Checks the order of a PredictStreamed call's messages, and assembles them into requests."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from shoal_cluster.backends.tensorflow import splitting
from shoal_cluster.backends.tensorflow.prediction import Prediction
from shoal_cluster.config import signatures
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core import tensor_proto
from shoal_cluster.core.errors import Cancelled, FailedPrecondition, InvalidRequest
from shoal_cluster.core.tensors import Tensor, check_string_count, fits
from shoal_protos.serving_pb2 import PredictRequest, StreamOptions
from shoal_protos.tensorflow_pb2 import Signature

_MESSAGE_BYTES = 256  # Each turn and piece counts this much beyond its data, which bounds their number too.


@dataclass
class Turn:
    """One request of a PredictStreamed call, whose inputs may arrive in pieces over several messages."""

    signature_name: str
    signature: Signature
    axes: dict[str, int]
    output_filter: list[str] = field(default_factory=list)
    pieces: dict[str, list[Tensor]] = field(default_factory=dict)
    strings: Counter[str] = field(default_factory=Counter)
    size_bytes: int = 0

    def assemble(self, spec: ModelSpec) -> Prediction:
        """Returns the whole request, and releases each input's pieces once they are joined."""
        inputs = {}
        while self.pieces:
            alias, pieces = self.pieces.popitem()
            inputs[alias] = splitting.join(alias, pieces, self.axes[alias]) if alias in self.axes else pieces[0]
        return Prediction(spec, self.signature, inputs, self.output_filter)


class TurnAssembler:
    """The state of one PredictStreamed call, which collects its messages into turns."""

    def __init__(self, spec: ModelSpec, max_bytes: int, reserve: Callable[[int], object]) -> None:
        """`max_bytes` limits one message. `reserve` is called with the size of everything kept, and may raise."""
        self._spec = spec
        self._max_bytes = max_bytes
        self._reserve = reserve
        self._first: PredictRequest | None = None
        self._open: Turn | None = None

    def add(self, message: PredictRequest) -> Turn | None:
        """Returns the turn that the message completes. Raises if the stream must end."""
        options = message.predict_streamed_options
        require_not_cancelled(message)
        self._check_against_first(message)
        turn = self._open = self._open or self._begin(message)
        if options.request_state != StreamOptions.NONE and options.split_dimensions not in ({}, turn.axes):
            raise InvalidRequest("split_dimensions changed within a turn; give it in the turn's first message")
        if message.model_spec.signature_name not in ("", turn.signature_name):
            raise InvalidRequest("signature_name changed within a turn; give it in the turn's first message")
        turn.output_filter = turn.output_filter or message.output_filter[:]
        wanted = [(a, proto) for a, proto in message.inputs.items() if a in turn.axes or a not in turn.pieces]
        for (alias, _), piece in zip(wanted, tensor_proto.decode_all(wanted, self._max_bytes), strict=True):
            self._keep(turn, alias, piece)
        if options.request_state == StreamOptions.SPLIT:
            return None
        self._open = None
        return turn

    def close(self) -> None:
        if self._open:
            raise InvalidRequest("the stream was closed after a SPLIT; end each turn with END_SPLIT")

    def _check_against_first(self, message: PredictRequest) -> None:
        options, named = message.predict_streamed_options, message.model_spec
        if options.request_state not in StreamOptions.State.values():
            raise InvalidRequest(f"request_state {options.request_state} is unknown; use NONE, SPLIT or END_SPLIT")
        first = self._first = self._first or PredictRequest(model_spec=named, predict_streamed_options=options)
        if bool(options.request_state) != bool(first.predict_streamed_options.request_state):
            raise InvalidRequest("NONE cannot share a stream with SPLIT or END_SPLIT; use END_SPLIT for a whole turn")
        if options.return_single_response != first.predict_streamed_options.return_single_response:
            raise InvalidRequest("return_single_response changed; set it alike in every message of a stream")
        same_version = not named.HasField("version") or named.version.value == self._spec.version
        same_label = named.version_label in ("", first.model_spec.version_label)
        if named.name not in ("", first.model_spec.name) or not same_version or not same_label:
            raise InvalidRequest("the model or its version changed; open a stream for each")

    def _begin(self, message: PredictRequest) -> Turn:
        assert self._first
        options = message.predict_streamed_options
        earlier = "" if message.HasField("model_spec") else self._first.model_spec.signature_name
        name = message.model_spec.signature_name or earlier or signatures.DEFAULT
        turn = Turn(name, signatures.find(self._spec, name, FailedPrecondition), {})
        if options.request_state != StreamOptions.NONE:
            turn.axes = dict(options.split_dimensions)
        if unknown := sorted(turn.axes.keys() - turn.signature.inputs):
            raise InvalidRequest(
                f"split_dimensions names {unknown[0]!r}; the inputs are {sorted(turn.signature.inputs)}"
            )
        self._charge(turn, message.ByteSize() - sum(proto.ByteSize() for proto in message.inputs.values()))
        return turn

    def _keep(self, turn: Turn, alias: str, piece: Tensor) -> None:
        if alias not in turn.signature.inputs:
            raise InvalidRequest(
                f"the signature has no input {alias!r}; its inputs are {sorted(turn.signature.inputs)}"
            )
        pieces, axis = turn.pieces.setdefault(alias, []), turn.axes.get(alias)
        # A row may be written without the axis that it is joined along.
        declared = tensor_proto.shape_of(turn.signature.inputs[alias])
        is_as_declared = not pieces or len(pieces[0].shape) == len(declared)
        if axis == 0 and declared and is_as_declared and fits(piece.shape, declared[1:]):
            piece = piece.with_shape((1, *piece.shape))
        if axis is not None:
            splitting.require_joinable(alias, pieces[0] if pieces else piece, piece, axis)
        if piece.datatype == "BYTES":
            turn.strings[alias] += math.prod(piece.shape)
            check_string_count(alias, turn.strings[alias])
        self._charge(turn, len(piece.data))
        pieces.append(piece)

    def _charge(self, turn: Turn, size_bytes: int) -> None:
        self._reserve(size_bytes + _MESSAGE_BYTES)
        turn.size_bytes += size_bytes + _MESSAGE_BYTES


def require_not_cancelled(message: PredictRequest) -> None:
    if message.predict_streamed_options.request_state == StreamOptions.CANCEL:
        raise Cancelled("the client cancelled the stream")
