"""Finds out whether fetching some tensors of a TensorFlow graph changes its state."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from shoal_cluster.backends.base import OwnState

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


def of_fetches(graph: Any, graph_def: Any, fetches: Iterable[str]) -> OwnState:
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
