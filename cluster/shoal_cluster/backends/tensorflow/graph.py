"""Runs parts of a TensorFlow graph, and finds out whether they change its state."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from shoal_cluster.backends.base import OwnState
from shoal_cluster.core.errors import Code, InvalidRequest, NotFound, Unsupported, error_for
from shoal_cluster.core.tensors import GRAPH_DTYPES, Array, Tensor

_MAX_CACHED_SUBGRAPHS = 256
_DATATYPES = {dtype: name for name, dtype in GRAPH_DTYPES.items()}
_WRITES = re.compile(
    r"Assign(Add|Sub)?(VariableOp)?|(Resource)?(Scatter|Apply|SparseApply|StridedSliceAssign).*|CountUpTo"
    r"|LookupTable(Insert|Remove|Import).*|Queue(Enqueue|Dequeue).*"
)
# TensorFlow calls these stateful, but they only read, draw random numbers, call a function or use scratch space.
_KEEPS_NOTHING = re.compile(
    r"VarHandleOp|Variable(V2|Shape)?|ReadVariableOp|ResourceGather(Nd)?|VarIsInitializedOp|IsVariableInitialized"
    r"|DisableCopyOnRead|Ref(Switch|Enter|Identity)|(Mutable(Dense)?)?HashTable.*|LookupTable(Find|Size|Export).*"
    r"|Random(Uniform(Int)?|StandardNormal|Shuffle|Gamma|PoissonV2)|TruncatedNormal|Multinomial"
    r"|StatefulPartitionedCall|If|Case|While|TensorArray.*|Assert|Print(V2)?|CheckNumerics(V2)?"
)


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


def own_state_of(graph: Any, graph_def: Any, fetches: Iterable[str]) -> OwnState:
    """`graph` is the loaded form of `graph_def`."""
    found = OwnState.NONE
    for operation in set(_operations_behind(graph_def, fetches)):
        definition = graph.op_def_for_type(operation)
        touches_state = definition.is_stateful or any(argument.is_ref for argument in definition.input_arg)
        if touches_state and not _KEEPS_NOTHING.fullmatch(operation):
            found = max(found, OwnState.CERTAIN if _WRITES.fullmatch(operation) else OwnState.POSSIBLE)
    return found


def _operations_behind(graph_def: Any, fetches: Iterable[str]) -> Iterator[str]:
    """Yields the type of each node that the fetches depend on, and of every node in the functions that those call."""
    nodes = {node.name: node for node in graph_def.node}
    functions = {function.signature.name: function for function in graph_def.library.function}
    reached = []
    names = list(fetches)
    while names:
        if node := nodes.pop(names.pop().removeprefix("^").partition(":")[0], None):
            reached.append(node)
            names += node.input
    function_names = set(functions)
    while reached:
        node = reached.pop()
        if node.op not in function_names:
            yield node.op
        called = [function.name for value in node.attr.values() for function in (value.func, *value.list.func)]
        for name in functions.keys() & {node.op, *called}:
            reached += functions.pop(name).node_def
