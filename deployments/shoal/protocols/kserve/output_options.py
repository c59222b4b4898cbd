"""The options that a KServe request can give for its outputs, such as Triton's classification."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np

from shoal.protocols.kserve.elements import require_json_form
from shoal.protocols.kserve.shared_memory import Regions, RegionSlice
from shoal.protocols.parameters import count, flag
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.request import Parameters, Response
from shoal_cluster.core.tensors import Tensor, pack_strings

_MAX_CLASSES = 1_000_000


class OutputOptions(msgspec.Struct, gc=False):
    """The form in which one request wants its outputs: as JSON, as binary, classified or in shared memory."""

    spec: ModelSpec
    id: str = ""
    traced: bool = False
    all_binary: bool = False
    binary: dict[str, bool] = {}
    classes: dict[str, int] = {}
    shared_memory: dict[str, RegionSlice] = {}

    def add_output(self, output: str, parameters: Mapping[str, Any], regions: Regions) -> None:
        """Records the parameters of one requested output."""
        if "binary_data" in parameters:
            self.binary[output] = flag("binary_data", parameters["binary_data"])
            if len(parameters) == 1:
                return
        if top := _classes_asked(self.spec, output, parameters):
            self.classes[output] = top
        if target := regions.slice_for(output, parameters):
            if top:
                raise InvalidRequest(f"output {output!r} cannot be both classified and put in shared memory")
            self.shared_memory[output] = target

    def needs_converting(self, output: str) -> bool:
        """Says whether an HTTP reply has to go through the output's elements one by one."""
        return output in self.classes or not (output in self.shared_memory or self.binary.get(output, self.all_binary))

    def require_json_forms(self, outputs: Iterable[str]) -> None:
        """Refuses a step whose reply could not be written, before it is applied."""
        for name in outputs or self.spec.outputs:
            if name in self.spec.outputs and name not in self.classes and self.needs_converting(name):
                require_json_form(name, self.spec.outputs[name].datatype)

    def prepare(self, output: str, tensor: Tensor) -> Tensor:
        """Returns the tensor to send. An output in shared memory is written there, and returned without its data."""
        if top := self.classes.get(output):
            return classify(self.spec, output, tensor, top)
        if target := self.shared_memory.get(output):
            target.write(tensor.data)
            return Tensor(tensor.datatype, tensor.shape, b"")
        return tensor

    def parameters_of(self, response: Response) -> Parameters | None:
        if self.traced and response.trace:
            return (response.parameters or {}) | {"shoal.trace": msgspec.json.encode(response.trace).decode()}
        return response.parameters


def _classes_asked(spec: ModelSpec, name: str, parameters: Mapping[str, Any]) -> int:
    """Returns the number of classes that the client asked for in an output, or 0."""
    top = count("classification", parameters.get("classification", 0))
    if top and name in spec.outputs and (datatype := spec.outputs[name].datatype) in ("BOOL", "BYTES", "FP16", "BF16"):
        raise InvalidRequest(f"output {name!r} is {datatype}, which cannot be classified; ask for it as it is")
    return top


def classify(spec: ModelSpec, name: str, tensor: Tensor, top: int) -> Tensor:
    rows = tensor.shape[:1] if spec.max_batch_size else ()
    classes = math.prod(tensor.shape[len(rows) :])
    if classes > _MAX_CLASSES:
        raise InvalidRequest(f"output {name!r} has {classes} classes; classification takes {_MAX_CLASSES}")
    scores = tensor.to_array().reshape(math.prod(rows), classes)
    is_float = scores.dtype.kind == "f"
    # Inverting the bits reverses integers without overflow. A stable sort puts the lower index first in a tie.
    best = np.argsort(-scores if is_float else ~scores, axis=1, kind="stable")[:, :top]
    labels, entries = spec.labels.get(name, []), []
    for row, indices in zip(scores, best, strict=True):
        for index in indices:
            label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
            entries.append(f"{row[index]:{'f' if is_float else 'd'}}:{index}{label}".encode())
    return Tensor("BYTES", (*rows, best.shape[1]), pack_strings(entries))
