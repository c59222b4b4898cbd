"""The facts of a config that the request path needs, computed once because protobuf fields are slow to read."""

from dataclasses import dataclass
from typing import TypeAlias, cast

from shoal_cluster.config.options import ModelOptions
from shoal_cluster.core.request import Request
from shoal_cluster.core.tensors import Shape
from shoal_protos.model_config_pb2 import TYPE_STRING, Control, DataType, Input, ModelConfig, Output

Labels: TypeAlias = dict[str, list[str]]
"""The lines of each output's label file."""
_SEEDS = ("seed", "random_seed")


def wire_type(data_type: int) -> str:
    name: str = DataType.Name(data_type).removeprefix("TYPE_")
    return "BYTES" if name == "STRING" else name


def config_type(datatype: str) -> DataType:
    return cast(DataType, DataType.Value("TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"))


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """The datatype and shape of one input or output of a config."""

    datatype: str
    shape: Shape
    """The shape that clients see. It starts with -1 if the model batches."""
    model_shape: Shape
    """The shape that the model sees, which differs if the config has a `reshape`."""
    optional: bool = False

    @property
    def length_axis(self) -> int:
        """The first axis after the batch's whose size is free."""
        return self.shape.index(-1, 1)

    @classmethod
    def of(cls, tensor: Input | Output, batches: bool) -> "TensorSpec":
        rows = (-1,) if batches else ()
        inner = tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims
        optional = isinstance(tensor, Input) and tensor.optional
        return cls(wire_type(tensor.data_type), (*rows, *tensor.dims), (*rows, *inner), optional)


@dataclass(frozen=True, slots=True)
class Capacity:
    """What a batch job must know of a model."""

    max_batch_size: int
    instances: int
    """For an ensemble, it is the most that a member has."""
    is_plain: bool
    """Whether it is stateless and gives one response."""
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]


class ModelSpec:
    """One version of a model, as its completed config describes it."""

    def __init__(
        self, config: ModelConfig, version: int, labels: Labels | None = None, signatures: bytes = b""
    ) -> None:
        batches = config.max_batch_size > 0
        self.config = config
        self.name = config.name
        self.version = version
        self.labels = labels or {}
        self.signatures = signatures
        """The model's own signatures, serialized. Its backend sets them when it loads."""
        self.max_batch_size = config.max_batch_size
        self.inputs = {tensor.name: TensorSpec.of(tensor, batches) for tensor in config.input}
        self.outputs = {tensor.name: TensorSpec.of(tensor, batches) for tensor in config.output}
        self.ragged = {tensor.name for tensor in config.input if tensor.allow_ragged_batch}
        self.scattered = {name: s for e in config.batch_output for s in e.source_input for name in e.target_name}
        """Maps each `batch_output` to the input by whose shapes it is split among the requests."""
        self.decoupled = config.model_transaction_policy.decoupled
        self.is_ensemble = config.HasField("ensemble_scheduling")
        self.stateful = config.HasField("sequence_batching")
        self.iterative = config.sequence_batching.iterative_sequence
        self.overlaps_steps = self.decoupled and not self.iterative
        """Whether the model may need a sequence's next step before it can end the current one."""
        seeds = (name for name, t in self.inputs.items() if name in _SEEDS and t.optional and "INT" in t.datatype)
        self.seed_input = next(seeds, "") if self.decoupled else ""
        self.may_call = config.backend == "python"
        """Whether the model can call other models."""
        self.is_graph = config.backend == "tensorflow" and not self.stateful
        self.state_outputs = {
            state.output_name: TensorSpec(wire_type(state.data_type), shape, shape)
            for state in config.sequence_batching.state
            for shape in [(*[-1] * batches, *state.dims)]
        }
        controls = (control for entry in config.sequence_batching.control_input for control in entry.control)
        declared = [control.data_type for control in controls if control.kind == Control.CONTROL_SEQUENCE_CORRID]
        self.sequence_id_type = None if not declared else str if declared == [TYPE_STRING] else int
        self.sequence_id_bits = 32 if any("32" in wire_type(data_type) for data_type in declared) else 64
        self.options = ModelOptions.of(config)
        self.checks_outputs = self.options.check_outputs
        self.is_cached = config.response_cache.enable and not (self.stateful or self.decoupled)

    def rows_in(self, request: Request) -> int:
        first = next(iter(request.inputs.values()), None)
        return first.shape[0] if first and first.shape and self.max_batch_size else 1
