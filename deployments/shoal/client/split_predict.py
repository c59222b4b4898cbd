"""The client's side of PredictStreamed, which splits inputs into messages and joins responses into outputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from shoal_cluster.backends.tensorflow import splitting
from shoal_cluster.core import tensor_proto
from shoal_cluster.core.tensors import Tensor
from shoal_protos import serving_pb2 as pb

PIECE_BYTES = 4_000_000
_MAX_OUTPUT_BYTES = 2**40


def messages(model_spec: pb.ModelSpec, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> Iterator[bytes]:
    """Yields the messages of one split request. Each is encoded only when it is about to be sent."""
    cuts = {alias: splitting.cut(tensor, PIECE_BYTES) for alias, tensor in inputs.items()}
    axes = {alias: axis for alias, (axis, _) in cuts.items() if axis is not None}
    options = pb.StreamOptions(request_state=pb.StreamOptions.SPLIT, split_dimensions=axes)
    yield pb.PredictRequest(
        model_spec=model_spec, output_filter=outputs, predict_streamed_options=options
    ).SerializeToString()
    for alias, (_, pieces) in cuts.items():
        for piece in pieces:
            message = pb.PredictRequest(inputs={alias: tensor_proto.encode(piece)}, predict_streamed_options=options)
            yield message.SerializeToString()
    yield pb.PredictRequest(predict_streamed_options={"request_state": "END_SPLIT"}).SerializeToString()


def outputs_of(responses: Iterable[bytes]) -> dict[str, Tensor]:
    joiner = splitting.Joiner()
    for payload in responses:
        for alias, proto in pb.PredictResponse.FromString(payload).outputs.items():
            marked = (axis for axis, dim in enumerate(proto.tensor_shape.dim) if dim.name == splitting.SPLIT_AXIS)
            joiner.add(alias, tensor_proto.decode(alias, proto, _MAX_OUTPUT_BYTES), next(marked, 0))
    return joiner.outputs()
