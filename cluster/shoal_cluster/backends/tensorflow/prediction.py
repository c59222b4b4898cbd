"""Translates a Predict call from a signature's aliases to a request, and its response back."""

from collections.abc import Mapping, Sequence

from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core import tensor_proto
from shoal_cluster.core.errors import InvalidRequest, Unsupported
from shoal_cluster.core.request import Addressing, Request, Response
from shoal_cluster.core.tensors import Tensor, fits
from shoal_protos import tensorflow_pb2 as pb

_MAX_DEFAULT_BYTES = 2**31


class Prediction:
    """One Predict call, with the request that runs it and the aliases of its outputs."""

    def __init__(
        self, spec: ModelSpec, signature: pb.Signature, inputs: Mapping[str, Tensor], output_filter: Sequence[str]
    ) -> None:
        """Raises InvalidRequest."""
        for kind, given, known in (("input", inputs, signature.inputs), ("output", output_filter, signature.outputs)):
            if unknown := [alias for alias in given if alias not in known]:
                raise InvalidRequest(f"the signature has no {kind} {unknown[0]!r}; its {kind}s are {sorted(known)}")
        if len(set(output_filter)) < len(output_filter):
            raise InvalidRequest("output_filter names an output twice; name each once")
        feeds = []
        for alias, info in signature.inputs.items():
            if alias in inputs:
                feeds.append((info, inputs[alias]))
            elif alias in signature.defaults:
                feeds.append((info, tensor_proto.decode(alias, signature.defaults[alias], _MAX_DEFAULT_BYTES)))
            elif spec.is_graph:  # For other models, request validation knows which inputs are optional.
                raise InvalidRequest(f"input {alias!r} is missing; send each of {sorted(signature.inputs)}")
        fetches = {alias: signature.outputs[alias] for alias in output_filter or sorted(signature.outputs)}
        self._names = {alias: info.name for alias, info in fetches.items()}
        self.request = request_for(spec, feeds, list(fetches.values()))

    def outputs(self, response: Response) -> dict[str, Tensor]:
        return {alias: response.outputs[name] for alias, name in self._names.items() if name in response.outputs}


def request_for(
    spec: ModelSpec, feeds: Sequence[tuple[pb.TensorInfo, Tensor]], fetches: Sequence[pb.TensorInfo]
) -> Request:
    """Builds the request. A tensor that has several aliases is fed or fetched once."""
    if not all(info.name for info in (*fetches, *(info for info, _ in feeds))):
        raise Unsupported("the signature has a sparse or composite tensor; export its parts as dense tensors")
    request = Request({info.name: tensor for info, tensor in feeds}, tuple(dict.fromkeys(i.name for i in fetches)))
    if spec.is_graph:
        can_batch = all(_is_as_declared(*feed) for feed in feeds) and all(map(_has_rows, fetches))
        request.addressing = Addressing.GRAPH if can_batch else Addressing.GRAPH_ALONE
    return request


def _has_rows(info: pb.TensorInfo) -> bool:
    return info.tensor_shape.unknown_rank or tensor_proto.shape_of(info)[:1] == (-1,)


def _is_as_declared(info: pb.TensorInfo, tensor: Tensor) -> bool:
    return _has_rows(info) and (info.tensor_shape.unknown_rank or fits(tensor.shape, tensor_proto.shape_of(info)))
