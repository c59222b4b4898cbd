"""Takes a request's rows a few at a time, and joins the responses to those pieces."""

import itertools
import math
from collections.abc import Mapping, Sequence

import msgspec

from shoal_cluster.core.request import Response
from shoal_cluster.core.tensors import Tensor, unpack_strings


class RowCursor:
    """Goes through tensors that all have the same number of rows."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = dict(tensors)
        self._offsets = dict.fromkeys(tensors, 0)
        self.remaining = next(iter(tensors.values())).shape[0]

    def take(self, rows: int) -> dict[str, Tensor]:
        """Raises ValueError if a tensor's strings are malformed."""
        self.remaining -= rows
        return {name: self._next_rows(name, tensor, rows) for name, tensor in self._tensors.items()}

    def _next_rows(self, name: str, tensor: Tensor, rows: int) -> Tensor:
        shape, rest = (rows, *tensor.shape[1:]), memoryview(tensor.data)[self._offsets[name] :]
        if not self.remaining:
            size = len(rest)
        elif tensor.datatype == "BYTES":
            size = sum(4 + len(string) for string in itertools.islice(unpack_strings(rest), math.prod(shape)))
        else:
            size = len(tensor.data) // tensor.shape[0] * rows
        self._offsets[name] += size
        return Tensor(tensor.datatype, shape, rest[:size])


def join_rows(pieces: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Returns a copy of the pieces, one after the other."""
    joined = {}
    for name, first in pieces[0].items():
        shape = sum(piece[name].shape[0] for piece in pieces), *first.shape[1:]
        joined[name] = Tensor(first.datatype, shape, b"".join(piece[name].data for piece in pieces))
    return joined


def join_responses(pieces: Sequence[tuple[int, Response]]) -> Response | None:
    """Takes the rows and the response of each piece. Returns None if those are not the rows of one response."""
    first = pieces[0][1]
    for rows, response in pieces:
        wanted = {name: (tensor.datatype, rows, *tensor.shape[1:]) for name, tensor in first.outputs.items()}
        found = {name: (tensor.datatype, *tensor.shape) for name, tensor in response.outputs.items()}
        if found != wanted or response.parameters != first.parameters:
            return None
    responses = [response for _, response in pieces]
    return msgspec.structs.replace(
        first,
        outputs=join_rows([response.outputs for response in responses]),
        stepped=any(response.stepped for response in responses),
        called=any(response.called for response in responses),
        hides_failure=any(response.hides_failure for response in responses),
    )
