"""Triton's control inputs."""

import numpy as np

from shoal_cluster.config.spec import ModelSpec, wire_type
from shoal_cluster.core.request import Request
from shoal_cluster.core.tensors import DTYPES, Shape, Tensor, pack_strings
from shoal_protos.model_config_pb2 import Control


class Controls:
    """The control inputs that tell a model of a sequence's start, end, readiness and correlation ID."""

    def __init__(self, spec: ModelSpec) -> None:
        controls = [(entry.name, entry.control[0]) for entry in spec.config.sequence_batching.control_input]
        self._shape = shape = (1, 1) if spec.max_batch_size else (1,)
        self._ids = [(n, wire_type(c.data_type)) for n, c in controls if c.kind == Control.CONTROL_SEQUENCE_CORRID]
        flags = {c.kind: (n, _false_true(c, shape)) for n, c in controls if c.kind != Control.CONTROL_SEQUENCE_CORRID}
        kinds = (Control.CONTROL_SEQUENCE_START, Control.CONTROL_SEQUENCE_END, Control.CONTROL_SEQUENCE_READY)
        self._flags = [(position, *flags[kind]) for position, kind in enumerate(kinds) if kind in flags]

    def add(self, request: Request, *, ready: bool) -> None:
        values = (request.start, request.end, ready)
        for position, name, tensors in self._flags:
            request.inputs[name] = tensors[values[position]]
        for name, datatype in self._ids:
            if isinstance(sequence_id := request.sequence_id, str):
                data = pack_strings([sequence_id.encode()])
            else:
                data = sequence_id.to_bytes(8, "little")[: DTYPES[datatype].itemsize]
            request.inputs[name] = Tensor(datatype, self._shape, data)


def _false_true(control: Control, shape: Shape) -> list[Tensor]:
    if control.int32_false_true:
        values = np.array(control.int32_false_true, np.int32)
    elif control.fp32_false_true:
        values = np.array(control.fp32_false_true, np.float32)
    else:
        values = np.array(control.bool_false_true, np.bool_)
    return [Tensor.from_array(np.full(shape, value)) for value in values]
