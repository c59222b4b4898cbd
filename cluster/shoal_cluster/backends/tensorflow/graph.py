"""Runs parts of a TensorFlow graph, for SavedModels and for graph sessions."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from shoal_cluster.core.errors import Code, InvalidRequest, NotFound, Unsupported, error_for
from shoal_cluster.core.tensors import GRAPH_DTYPES, Array, Tensor

_MAX_CACHED_SUBGRAPHS = 256
_DATATYPES = {dtype: name for name, dtype in GRAPH_DTYPES.items()}


class Graph:
    """A TensorFlow session with a cache of the subgraphs that it has run."""

    def __init__(self, config: Any) -> None:
        tf.get_logger().setLevel("ERROR")
        with translating_errors():
            self.session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        self.subgraph = functools.lru_cache(_MAX_CACHED_SUBGRAPHS)(self._subgraph)

    def _subgraph(
        self, feeds: tuple[str, ...], fetches: tuple[str, ...], targets: tuple[str, ...] = (), run_options: bytes = b""
    ) -> "Subgraph":
        options = CallableOptions(feed=feeds, fetch=fetches, target=targets)
        options.run_options.ParseFromString(run_options)
        return Subgraph(self.session, options.SerializeToString())


class Subgraph:
    """A callable that runs a fixed set of feeds, fetches and targets.

    It avoids `Session.run`, which casts feeds and checks their static shapes. TensorFlow Serving does neither.
    """

    def __init__(self, session: Any, serialized_options: bytes) -> None:
        options = CallableOptions.FromString(serialized_options)
        if not options.fetch and not options.target:
            raise InvalidRequest("there is nothing to do; name a tensor to fetch or an operation to run")
        self._feeds = [(name, _tensor_named(session.graph, name).dtype.base_dtype) for name in options.feed]
        # TensorFlow leaves the second copy of a fetch empty.
        distinct = list(dict.fromkeys(options.fetch))
        self._positions = list(map(distinct.index, options.fetch))
        options.fetch[:] = distinct
        with translating_errors():
            self._call = session._make_callable_from_options(options)

    def __call__(self, feeds: Sequence[Array], metadata: Any = None) -> list[Array]:
        if len(feeds) != len(self._feeds):
            raise InvalidRequest(f"there are {len(feeds)} feeds for {[name for name, _ in self._feeds]}")
        for array, (name, dtype) in zip(feeds, self._feeds, strict=True):
            if tf.as_dtype(array.dtype) != dtype:
                raise InvalidRequest(f"{name!r} takes {dtype.name}, not {tf.as_dtype(array.dtype).name}; convert it")
        with translating_errors():
            fetched = self._call(*feeds, run_metadata=metadata)
        return [np.asarray(fetched[at], object if isinstance(fetched[at], bytes) else None) for at in self._positions]


def to_tensor(array: Array) -> Tensor:
    if array.dtype not in _DATATYPES:
        raise Unsupported(f"a tensor of {array.dtype} cannot be sent; fetch a plain one")
    return Tensor.view_of(array, _DATATYPES[array.dtype])


@contextlib.contextmanager
def translating_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise error_for(Code(error.error_code), error.message) from None
    except UnicodeDecodeError as error:  # TensorFlow's error message quoted an input that is not text.
        raise InvalidRequest(error.object.decode(errors="backslashreplace")) from None


def _tensor_named(graph: Any, name: str) -> Any:
    try:
        return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
    except (KeyError, ValueError):
        raise NotFound(f"the graph has no tensor {name!r}") from None
