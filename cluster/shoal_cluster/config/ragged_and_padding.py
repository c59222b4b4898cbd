"""Validates the settings for ragged and padded batches."""

from collections.abc import Iterator

import numpy as np

from shoal_cluster.config.document import Problem
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.tensors import DTYPES
from shoal_protos.model_config_pb2 import TYPE_FP32, TYPE_INT32


def ragged_and_padding_problems(spec: ModelSpec) -> Iterator[Problem]:
    """Yields the problems of a config that is complete and has passed every other check."""
    names = set(spec.inputs)
    for index, made in enumerate(spec.config.batch_input):
        path = ("batch_input", index)
        if len(made.source_input) != 1 or made.source_input[0] not in spec.inputs:
            yield Problem(path, f"a batch_input needs exactly one source_input, out of {list(spec.inputs)}")
        if made.data_type not in (TYPE_INT32, TYPE_FP32):
            yield Problem(path, "a batch_input needs the data_type TYPE_INT32 or TYPE_FP32")
        if not made.target_name or names.intersection(made.target_name):
            yield Problem(path, "a batch_input needs a target_name that no other input has")
        names.update(made.target_name)
    for index, scatter in enumerate(spec.config.batch_output):
        path = ("batch_output", index)
        source = spec.inputs.get(scatter.source_input[0]) if len(scatter.source_input) == 1 else None
        if source is None or source.optional:
            yield Problem(path, "a batch_output needs exactly one source_input, which is not optional")
        elif not scatter.target_name or not spec.outputs.keys() >= set(scatter.target_name):
            yield Problem(path, f"a batch_output needs target names out of {list(spec.outputs)}")
        elif any(-1 in spec.outputs[name].model_shape[len(source.model_shape) :] for name in scatter.target_name):
            yield Problem(path, "a scattered output has a -1 at an axis that its source_input lacks; fix that size")
    yield from _padding_problems(spec)


def _padding_problems(spec: ModelSpec) -> Iterator[Problem]:
    options = spec.options
    for key, names, tensors in (
        ("shoal.pad_inputs", list(options.pad_inputs), spec.inputs),
        ("shoal.trim_outputs", options.trim_outputs, spec.outputs),
    ):
        eligible = [
            n for n, t in tensors.items() if -1 in t.shape[1:] and n not in spec.ragged and t.datatype != "BYTES"
        ]
        for name in names:
            if name not in eligible or not spec.max_batch_size or not options.pad_inputs:
                yield Problem(
                    ("parameters", key),
                    f"{key} cannot name {name!r}: padding needs shoal.pad_inputs, max_batch_size above 0, and numeric "
                    f"tensors with a -1 in their dims, such as {eligible}",
                )
    for name, value in options.pad_inputs.items():
        dtype = DTYPES[spec.inputs[name].datatype if name in spec.inputs else "FP64"]
        if dtype.kind in "iub" and np.array(value).astype(dtype) != value:
            yield Problem(
                ("parameters", "shoal.pad_inputs"), f"input {name!r} cannot hold {value}; pad with a value of its type"
            )
