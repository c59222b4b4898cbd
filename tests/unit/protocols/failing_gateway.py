"""A gateway without a cluster behind it, for tests of the APIs."""

from pathlib import Path
from types import SimpleNamespace

from shoal.protocols.context import ApiContext
from shoal.protocols.registry import make_apis
from shoal.transports.access import Access
from shoal_cluster.config.ensemble import steps_of
from shoal_cluster.core.errors import NotFound
from shoal_cluster.core.request import Response
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tokens import Tokens
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.scheduling.effects import Reach
from shoal_cluster.scheduling.ensemble_run import EnsembleRun
from tests.support.specs import spec_of

TENSORS = 'input { name: "x" data_type: TYPE_FP32 dims: 1 } output { name: "y" data_type: TYPE_FP32 dims: 1 }'
STEP = 'step { model_name: "plain" input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } }'
SPECS = {
    "plain": spec_of(TENSORS),
    "decoupled": spec_of(f"{TENSORS} model_transaction_policy {{ decoupled: true }}"),
    "ensemble": spec_of(f'{TENSORS} platform: "ensemble" ensemble_scheduling {{ {STEP} }}'),
}


class FailingGateway(Gateway):
    """A gateway whose models all end with one given failure. The decoupled one first echoes its input."""

    def __init__(self, failure):
        self.settings = Settings()
        self._failure, self._plans = failure, {}

    def resolve(self, model, version=""):
        if model not in SPECS:
            raise NotFound(f"there is no model {model!r}")
        return SimpleNamespace(spec=SPECS[model])

    def submit(self, served, request, reply, deadline, scope):
        if served.spec.is_ensemble:
            EnsembleRun(served.spec, steps_of(served.spec.config), self, request, reply.send).start()
            return
        if served.spec.decoupled:
            reply.send(Response({"y": request.inputs["x"]}, None, 1, final=False))
        reply.send(self._failure)

    def spec_of(self, step):
        return SPECS[step.model]

    def could_step(self, step):
        return False

    def reach_of(self, step):
        return Reach.CALLS | Reach.STEPS if self.could_step(step) else Reach.NONE

    def submit_step(self, step, request, reply, deadline):
        self.submit(self.resolve(step.model), request, reply, deadline, None)


def real_apis(failure=None):
    """Returns every API of a router, on a gateway whose models end with `failure`."""
    return make_apis(ApiContext(FailingGateway(failure), None, Access(Tokens()), Path()))
