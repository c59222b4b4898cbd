"""How a client wants its outputs, beyond their names."""

from collections.abc import Mapping
from typing import Any

import msgspec

from shoal.protocols.kserve.classification import classes_asked, classify
from shoal.protocols.kserve.shared_memory import Regions, Window
from shoal.protocols.parameters import flag
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.request import Parameters, Response
from shoal_cluster.core.tensors import Tensor


class OutputOptions(msgspec.Struct, gc=False):
    spec: ModelSpec
    id: str = ""
    traced: bool = False
    all_binary: bool = False
    binary: dict[str, bool] = {}
    classes: dict[str, int] = {}
    windows: dict[str, Window] = {}

    def note(self, output: str, parameters: Mapping[str, Any], regions: Regions) -> None:
        if "binary_data" in parameters:
            self.binary[output] = flag("binary_data", parameters["binary_data"])
            if len(parameters) == 1:
                return
        if top := classes_asked(self.spec, output, parameters):
            self.classes[output] = top
        if window := regions.window(output, parameters):
            if top:
                raise InvalidRequest(f"output {output!r} cannot be both classified and put in shared memory")
            self.windows[output] = window

    def grant(self, output: str, tensor: Tensor) -> Tensor:
        """The tensor to send. One that goes to shared memory is written there, and only described."""
        if top := self.classes.get(output):
            return classify(self.spec, output, tensor, top)
        if window := self.windows.get(output):
            window.write(tensor.data)
            return Tensor(tensor.datatype, tensor.shape, b"")
        return tensor

    def parameters_of(self, response: Response) -> Parameters | None:
        if self.traced and response.trace:
            return (response.parameters or {}) | {"shoal.trace": msgspec.json.encode(response.trace).decode()}
        return response.parameters
