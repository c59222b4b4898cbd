"""TensorFlow Serving signatures, which a SavedModel has itself and any other model gets from its config."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from shoal_cluster.config.spec import ModelSpec, TensorSpec
from shoal_cluster.core.errors import ConfigError, InvalidRequest, ShoalError
from shoal_cluster.core.tensor_proto import NUMBERS, shape_proto
from shoal_protos import tensorflow_pb2 as pb

DEFAULT = "serving_default"
PREDICT, CLASSIFY, REGRESS = (f"tensorflow/serving/{method}" for method in ("predict", "classify", "regress"))
INITIALIZER = "__saved_model_init_op"


@dataclass(frozen=True)
class Signature:
    """A signature that offers a `shoal.Model` to TensorFlow Serving's Classify, Regress and MultiInference calls.

    The arguments name tensors of the model's config. `examples` is a BYTES input with a serialized
    `tf.train.Example` in each row, which `shoal.parse_example` reads.
    """

    _method: str
    _examples: str
    _outputs: Mapping[str, str | None]

    @classmethod
    def classify(cls, examples: str, *, classes: str | None = None, scores: str | None = None) -> "Signature":
        """`classes` is a BYTES output and `scores` an FP32 one, with a column for each class. Give one or both."""
        return cls(CLASSIFY, examples, {"classes": classes, "scores": scores})

    @classmethod
    def regress(cls, examples: str, value: str) -> "Signature":
        """`value` is an FP32 output with one number in each row."""
        return cls(REGRESS, examples, {"outputs": value})


def parse_example(serialized: bytes) -> dict[str, list[bytes] | list[float] | list[int]]:
    """Returns the features of a `tf.train.Example`. It does not need TensorFlow."""
    features = pb.Example.FromString(serialized).features.feature
    kinds = {name: feature.WhichOneof("kind") for name, feature in features.items()}
    return {name: getattr(features[name], kind).value[:] if kind else [] for name, kind in kinds.items()}


def declare(spec: ModelSpec, declared: Mapping[str, Signature]) -> bytes:
    """Returns the signatures, serialized for `ModelSpec.signatures`. Raises ConfigError."""

    def describe(tensors: dict[str, TensorSpec], tensor: str, datatype: str) -> pb.TensorInfo:
        if tensor not in tensors or tensors[tensor].datatype != datatype:
            raise ConfigError(f"signature {name!r} needs {tensor!r} to be a {datatype} tensor of the config")
        return _info(tensor, tensors[tensor])

    signatures = {}
    for name, signature in declared.items():
        if not isinstance(signature, Signature) or not any(signature._outputs.values()):
            raise ConfigError(f"signature {name!r} needs an output; use shoal.Signature.classify or regress")
        outputs = {
            alias: describe(spec.outputs, tensor, "BYTES" if alias == "classes" else "FP32")
            for alias, tensor in signature._outputs.items()
            if tensor
        }
        inputs = {"inputs": describe(spec.inputs, signature._examples, "BYTES")}
        signatures[name] = pb.Signature(inputs=inputs, outputs=outputs, method_name=signature._method)
    return pb.Signatures(signature_def=signatures).SerializeToString(deterministic=True)


@functools.lru_cache(1024)
def signatures_of(spec: ModelSpec) -> pb.Signatures:
    signatures = pb.Signatures.FromString(spec.signatures)
    if not spec.is_graph and DEFAULT not in signatures.signature_def:
        inputs, outputs = ({n: _info(n, t) for n, t in tensors.items()} for tensors in (spec.inputs, spec.outputs))
        signatures.signature_def[DEFAULT].CopyFrom(pb.Signature(inputs=inputs, outputs=outputs, method_name=PREDICT))
    return signatures


def find(spec: ModelSpec, name: str, unknown: type[ShoalError] = InvalidRequest) -> pb.Signature:
    known, name = signatures_of(spec).signature_def, name or DEFAULT
    if name not in known or name == INITIALIZER:
        raise unknown(f"model {spec.name!r} has no signature {name!r}; use one of {sorted(set(known) - {INITIALIZER})}")
    return known[name]


def _info(name: str, tensor: TensorSpec) -> pb.TensorInfo:
    return pb.TensorInfo(name=name, dtype=NUMBERS[tensor.datatype], tensor_shape=shape_proto(tensor.shape))
