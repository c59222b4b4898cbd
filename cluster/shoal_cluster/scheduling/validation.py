"""Checks a request against its model before it joins a batch, so that bad input fails only its sender."""

import math
from collections.abc import Hashable

import msgspec

from shoal_cluster.config.spec import ModelSpec, TensorSpec
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.request import Addressing, Request
from shoal_cluster.core.tensors import (
    DTYPES,
    MAX_RANK,
    Shape,
    Tensor,
    check_booleans,
    check_string_count,
    element_count,
    fits,
    show_shape,
    unpack_strings,
)

_MAX_CACHED = 1024
_MAX_STRINGS_CHECKED = 4096
_OVERHEAD_BYTES = 2048  # This is roughly the memory that a queued request takes in addition to its data.


class BatchingInfo(msgspec.Struct, frozen=True, gc=False):
    """The facts that a scheduler needs to queue and batch a valid request."""

    rows: int
    layout: Hashable
    """Requests with equal layouts can share a batch. A request whose layout is None runs alone."""
    size_bytes: int
    policies: frozenset[str] | None = None
    """The host policies whose instances can run the request, or None if every instance can."""
    avoid: frozenset[str] | None = None
    """The instances that must not get it."""
    is_split: bool = False
    """Whether the server chose its version by weight, and so may choose another."""
    is_pinned: bool = False
    """Whether it is a stream that names its version, and so cannot wait for another instead."""
    affinity: int = 0
    is_large: bool = False
    """Whether it has more rows than a batch, and runs in parts."""


class RequestValidator:
    """Validates the requests to one model.

    A model sees few combinations of names, types and sizes, so the result for each combination is cached.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._passed: dict[Hashable, BatchingInfo] = {}
        self._checked_by_content = [name for name, t in spec.inputs.items() if t.datatype in ("BYTES", "BOOL")]

    def validate(self, request: Request) -> BatchingInfo:
        """Returns the request's batching information, or raises InvalidRequest."""
        if request.addressing:
            return _graph_batching_info(self._spec, request)
        if request.by_policy:
            return self._validate_policy_inputs(request, request.by_policy)
        if request.may_split and _runs_in_parts(self._spec, request):  # Each part's content is checked in its turn.
            return msgspec.structs.replace(_check_metadata(self._spec, request, math.inf), is_large=True)
        inputs = request.inputs
        metadata = (
            request.outputs,
            *[(n, t.datatype, t.shape, -1 if t.reference else len(t.data)) for n, t in inputs.items()],
        )
        if (batching := self._passed.get(metadata)) is None:
            if len(self._passed) >= _MAX_CACHED:
                self._passed.clear()
            batching = self._passed[metadata] = _check_metadata(self._spec, request, self._spec.max_batch_size)
        if self._spec.stateful:
            _check_step(self._spec, request, batching.rows)
        for name in self._checked_by_content:
            if name in inputs and not inputs[name].reference:
                _check_content(self._spec, name, inputs[name])
        if request.parameters or len(request.id) > _OVERHEAD_BYTES:
            extra = len(request.id) + len(msgspec.msgpack.encode(request.parameters))
            return BatchingInfo(batching.rows, batching.layout, batching.size_bytes + extra)
        return batching

    def _validate_policy_inputs(self, request: Request, by_policy: dict[str, dict[str, Tensor]]) -> BatchingInfo:
        names = set(request.inputs).union(*by_policy.values())
        variants = {policy: request.for_policy(policy) for policy in ("", *by_policy)}
        whole = {policy: variant for policy, variant in variants.items() if variant.inputs.keys() == names}
        if not whole:
            raise InvalidRequest(f"no host policy has a buffer for each of {sorted(names)}; add the missing ones")
        infos = [self.validate(variant) for variant in whole.values()]
        if len({tuple(variant.inputs[name].shape for name in names) for variant in whole.values()}) > 1:
            raise InvalidRequest("the buffers of one input differ in shape; give them all the same")
        policies = None if "" in whole else frozenset(whole)
        if policies and self._spec.stateful:
            raise InvalidRequest("a sequence may move to any instance, so each input also needs a plain buffer")
        first = infos[0]
        return BatchingInfo(first.rows, first.layout, sum(each.size_bytes for each in infos), policies)


def _graph_batching_info(spec: ModelSpec, request: Request) -> BatchingInfo:
    """Describes a request for a graph's tensors. The graph checks those itself, so an unbatchable one runs alone."""
    tensors = request.inputs.values()
    size_bytes = _OVERHEAD_BYTES + sum(len(tensor.data) for tensor in tensors)
    rows = {tensor.shape[0] if tensor.shape else 0 for tensor in tensors}
    if request.addressing is Addressing.GRAPH_ALONE or len(rows) != 1 or not 0 < max(rows) <= spec.max_batch_size:
        return BatchingInfo(1, None, size_bytes)
    feeds = (part for name, t in sorted(request.inputs.items()) for part in (name, t.datatype, t.shape[1:]))
    return BatchingInfo(max(rows), (*feeds, None, *request.outputs), size_bytes)


def _runs_in_parts(spec: ModelSpec, request: Request) -> bool:
    if spec.stateful or spec.decoupled or request.sequence_id or any(t.reference for t in request.inputs.values()):
        return False
    return 0 < spec.max_batch_size < spec.rows_in(request)


def _check_metadata(spec: ModelSpec, request: Request, max_rows: float) -> BatchingInfo:
    inputs = request.inputs
    if inputs.keys() != spec.inputs.keys():
        _check_names(spec, request)
    size_bytes = _OVERHEAD_BYTES
    rows = None
    layout: list[Shape | None] = []
    for name, wanted in spec.inputs.items():
        tensor = inputs.get(name)
        if tensor is None:
            layout.append(None)
            continue
        element_count(name, tensor.shape)
        if tensor.datatype != wanted.datatype or not fits(tensor.shape, wanted.shape):
            raise InvalidRequest(_mismatch(spec, name, tensor, wanted))
        _check_size(spec, name, tensor)
        size_bytes += len(tensor.data)
        layout.append(_shape_in_batch(spec, name, tensor.shape))
        if spec.max_batch_size and tensor.shape[0] != rows:
            rows = _check_rows(spec, name, tensor.shape[0], rows, max_rows)
    for name in request.outputs:
        if name not in spec.outputs:
            raise InvalidRequest(
                f"unexpected inference output {name!r} for model {spec.name!r}; its outputs are {list(spec.outputs)}"
            )
    if len(spec.options.pad_inputs) > 1:
        layout.append(_equal_lengths(spec, request))
    return BatchingInfo(rows or 1, tuple(layout), size_bytes)


def _equal_lengths(spec: ModelSpec, request: Request) -> Shape:
    """Returns a pattern that says which of the padded inputs are equally long.

    A model may require equal lengths, and padding would hide a violation. As part of the layout, the pattern keeps a
    request that violates it out of the batches of valid requests.
    """
    padded = [name for name in spec.options.pad_inputs if name in request.inputs]
    lengths = [request.inputs[name].shape[spec.inputs[name].length_axis] for name in padded]
    return tuple(map(lengths.index, lengths))


def _shape_in_batch(spec: ModelSpec, name: str, shape: Shape) -> Shape:
    """Returns the part of a shape that must be equal for two requests' tensors to be batched together."""
    if name in spec.ragged:
        return ()
    if name not in spec.options.pad_inputs:
        return shape[1:]
    axis = spec.inputs[name].length_axis
    bucket = min((edge for edge in spec.options.pad_buckets if edge >= shape[axis]), default=shape[axis])
    return (*shape[1:axis], bucket, *shape[axis + 1 :])


def _check_step(spec: ModelSpec, request: Request, rows: int) -> None:
    what = f"inference request to model {spec.name!r}"
    if not request.sequence_id:
        raise InvalidRequest(f"{what} must specify a non-zero or non-empty correlation ID; set sequence_id")
    if rows != 1:
        raise InvalidRequest(f"{what} must specify batch-size 1, as it is a step of a sequence; send one row at a time")
    if spec.sequence_id_type not in (None, type(request.sequence_id)):
        kind = "a string" if spec.sequence_id_type is str else "a number"
        raise InvalidRequest(f"{what} must have {kind} as its sequence_id, to match CONTROL_SEQUENCE_CORRID")


def _check_names(spec: ModelSpec, request: Request) -> None:
    for name in request.inputs:
        if name not in spec.inputs:
            raise InvalidRequest(
                f"unexpected inference input {name!r} for model {spec.name!r}; its inputs are {list(spec.inputs)}"
            )
    required = [name for name, wanted in spec.inputs.items() if not wanted.optional]
    if missing := [name for name in required if name not in request.inputs]:
        expected = f"{len(required)} inputs"
        if len(required) < len(spec.inputs):
            expected = f"number of inputs between {len(required)} and {len(spec.inputs)}"
        given, lacking = (",".join(map(repr, names)) for names in (request.inputs, missing))
        raise InvalidRequest(
            f"expected {expected} but got {len(request.inputs)} inputs for model {spec.name!r}. Got input(s) "
            f"[{given}], but missing required input(s) [{lacking}]. Please provide all required input(s)."
        )


def _mismatch(spec: ModelSpec, name: str, tensor: Tensor, wanted: TensorSpec) -> str:
    if tensor.datatype != wanted.datatype:
        return (
            f"inference input {name!r} data-type is {tensor.datatype!r}, but model {spec.name!r} "
            f"expects {wanted.datatype!r}; convert it before sending"
        )
    batching = ", whose first size counts the rows of the batch" if spec.max_batch_size else ""
    return (
        f"unexpected shape for input {name!r} for model {spec.name!r}. Expected {show_shape(wanted.shape)}, "
        f"got {show_shape(tensor.shape[:MAX_RANK])}; send the expected shape{batching}"
    )


def _check_rows(spec: ModelSpec, name: str, rows: int, earlier: int | None, max_rows: float) -> int:
    if earlier is not None:
        raise InvalidRequest(
            f"input {name!r} batch size does not match other inputs for {spec.name!r}: "
            f"it has {rows} rows and they have {earlier}; give every input the same first size"
        )
    if not 1 <= rows <= max_rows:
        raise InvalidRequest(
            f"inference request batch-size must be <= {spec.max_batch_size} for {spec.name!r}, and at least 1, "
            f"but input {name!r} has {rows} rows; split the request or raise max_batch_size"
        )
    return rows


def _check_size(spec: ModelSpec, name: str, tensor: Tensor) -> None:
    count = element_count(name, tensor.shape)
    if tensor.datatype == "BYTES":
        check_string_count(name, count)
    elif not tensor.reference and len(tensor.data) != (expected := count * DTYPES[tensor.datatype].itemsize):
        raise InvalidRequest(
            f"input byte size mismatch for input {name!r} for model {spec.name!r}. Expected {expected}, "
            f"got {len(tensor.data)}; send one {tensor.datatype} for each element of {show_shape(tensor.shape)}"
        )


def _check_content(spec: ModelSpec, name: str, tensor: Tensor) -> None:
    if tensor.datatype != "BYTES":
        check_booleans(name, tensor.data)
    elif not is_checked_late(tensor):
        check_strings(spec, name, tensor)


def is_checked_late(tensor: Tensor) -> bool:
    """Says whether a tensor has so many strings that its instance checks them, because a router would stall."""
    return tensor.datatype == "BYTES" and min(math.prod(tensor.shape), len(tensor.data) // 4) > _MAX_STRINGS_CHECKED


def check_strings(spec: ModelSpec, name: str, tensor: Tensor) -> None:
    count, strings = math.prod(tensor.shape), unpack_strings(tensor.data)
    try:
        found = sum(1 for _ in zip(range(count + 1), strings, strict=False))
        problem = "" if found == count else f"got {found if found < count else 'more'}"
    except ValueError as error:
        problem = str(error)
    if problem:
        raise InvalidRequest(
            f"expected {count} string elements for inference input {name!r} for model {spec.name!r}, but "
            f"{problem}; send each as a 4-byte little-endian length followed by its bytes"
        )
    if spec.config.backend == "onnxruntime":
        try:
            b"\n".join(unpack_strings(tensor.data)).decode()
        except UnicodeDecodeError:
            raise InvalidRequest(f"input {name!r} goes to an ONNX model; send its strings as UTF-8") from None
