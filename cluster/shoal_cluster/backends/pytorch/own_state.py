"""Finds out whether a PyTorch model changes itself when it runs."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from shoal_cluster.backends.base import OwnState

_KNOWN_NAMESPACES = ("aten::", "prim::", "quantized::")
_OPAQUE = ("prim::CallFunction", "prim::CallMethod", "aten::set_", "aten::set_data")
_IMMUTABLE = ("BoolType", "DeviceObjType", "FloatType", "IntType", "NoneType", "NumberType", "StringType")
_UPDATES_STATISTICS = ("training", "use_input_stats")


def of_exported(program: Any) -> OwnState:
    """The functional form of a program returns each buffer or parameter that it changes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            signature = program.run_decompositions({}).graph_signature
    except Exception:  # PyTorch's exceptions have no common base class.
        return OwnState.POSSIBLE
    if signature.buffers_to_mutate or signature.parameters_to_mutate:
        return OwnState.CERTAIN
    return OwnState.POSSIBLE if signature.input_tokens else OwnState.NONE  # A token orders an operator's effects.


def of_torchscript(module: Any) -> OwnState:
    """Looks for a write to any value that may outlive the call.

    PyTorch's own alias analysis would not do, because it takes every tensor in a list for an attribute.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            # Freezing a copy inlines its calls and drops the branches for training.
            frozen = torch.jit.freeze(module, optimize_numerics=False)
    except Exception:
        return OwnState.POSSIBLE
    graph = frozen.graph
    nodes = list(_nodes_in(graph))
    itself, *arguments = graph.inputs()
    lasting = {itself.unique()}
    for value, declared in zip(arguments, module.forward.schema.arguments[1:], strict=True):
        if declared.has_default_value():
            lasting.add(value.unique())
    count = 0
    while count < len(lasting):  # A loop can carry a value back to earlier nodes.
        count = len(lasting)
        for node in nodes:
            lasting.update(v.unique() for v in _aliases_made_by(node, lasting) if v.type().kind() not in _IMMUTABLE)
    return max((_effect_of(node, lasting) for node in nodes), default=OwnState.NONE)


def _nodes_in(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes_in(inner)


def _schema_of(node: Any) -> Any:
    text = node.schema()
    return None if text == "(no schema)" else torch._C.parse_schema(text)


def _aliases_made_by(node: Any, lasting: set[int]) -> list[Any]:
    """Returns the node's values that may share memory with one in `lasting`, or that last by themselves."""
    made = [*node.outputs(), *(value for block in node.blocks() for value in block.inputs())]
    if node.kind() == "prim::Constant":
        return made
    sources = [*node.inputs(), *(value for block in node.blocks() for value in block.outputs())]
    if any(value.unique() in lasting for value in sources) and (schema := _schema_of(node)):
        sources = _returnable_inputs(node, schema)
    return made if any(value.unique() in lasting for value in sources) else []


def _returnable_inputs(node: Any, schema: Any) -> list[Any]:
    name = ".".join(filter(None, (schema.name, schema.overload_name)))
    if not torch._C._dispatch_has_kernel(name):  # It is one of the interpreter's own, as for lists and dicts.
        return list(node.inputs())
    inputs = list(zip(node.inputs(), schema.arguments, strict=False))
    returnable = [value for value, argument in inputs if argument.alias_info]
    # These may return their first tensor or a view of it without saying so, as dropout does.
    if "unsafe" in name or torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd"):
        returnable += [value for value, argument in inputs if "Tensor" in str(argument.type)][:1]
    return returnable


def _effect_of(node: Any, lasting: set[int]) -> OwnState:
    inputs = list(node.inputs())
    written = inputs[:1] if node.kind() == "prim::SetAttr" else []
    named = {}
    if schema := _schema_of(node):
        named = {argument.name: value for value, argument in zip(inputs, schema.arguments, strict=False)}
        written += [named[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    if any(value.unique() in lasting for value in written):
        return OwnState.CERTAIN
    if not node.kind().startswith(_KNOWN_NAMESPACES) or node.kind() in _OPAQUE or node.hasAttribute("Subgraph"):
        return OwnState.POSSIBLE
    if not any(value.unique() in lasting for value in inputs):
        return OwnState.NONE
    # What is put into a container is not followed, and a normalisation's schema hides its writes.
    fills_container = any(value.type().kind() != "TensorType" for value in written)
    is_training = any(named[flag].toIValue() is not False for flag in _UPDATES_STATISTICS if flag in named)
    has_statistics = "running_mean" in named and named["running_mean"].unique() in lasting
    return OwnState.POSSIBLE if fills_container or (is_training and has_statistics) else OwnState.NONE
