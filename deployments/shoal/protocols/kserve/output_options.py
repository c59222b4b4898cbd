"""The options that a KServe request can give for its outputs."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from shoal.protocols.kserve.classification import classes_asked, classify
from shoal.protocols.kserve.elements import require_json_form
from shoal.protocols.kserve.shared_memory import Regions, RegionSlice
from shoal.protocols.parameters import flag
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.request import Parameters, Response
from shoal_cluster.core.tensors import Tensor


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
        if top := classes_asked(self.spec, output, parameters):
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
