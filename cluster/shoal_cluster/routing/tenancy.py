"""A router's side of tenants: whom it lets in, and what it counts for each."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

import msgspec

from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import Forbidden
from shoal_cluster.core.request import Failure, Request, Result
from shoal_cluster.core.tenant_file import TenantRules
from shoal_cluster.core.tenants import Tenant
from shoal_cluster.scheduling.statistics import TenantCounts

if TYPE_CHECKING:  # It needs Ray, which a client does not.
    from shoal_cluster.routing.served_model import ServedModel

_TOKEN_OUTPUTS = ("prompt_tokens", "completion_tokens")


class TenantGate:
    """Lets one tenant's requests into one router. Routers divide its rate in proportion to what each is asked for."""

    def __init__(self, rules: TenantRules, demand_elsewhere: Callable[[], Mapping[str, int]]) -> None:
        self.rules = rules
        self._demand_elsewhere = demand_elsewhere
        self._allowance = math.inf
        self._refilled = 0.0
        self._second = 0
        self._asked = self._asked_before = 0

    def admit(self, served: "ServedModel", now: float) -> Tenant:
        """Takes one request of a client. Raises Forbidden or OverLimit."""
        rules, model = self.rules, served.spec.name
        if rules.models is not None and model not in rules.models:
            raise Forbidden(f"tenant {rules.tenant.name!r} may not call model {model!r}")
        if rules.max_requests_per_sec and (wait_s := self._take(rules.max_requests_per_sec, now)):
            served.counts.of_tenant(rules.tenant.name).limited += 1
            raise Failure.over_limit(
                rules.tenant, f"{rules.max_requests_per_sec:g} requests a second", wait_s
            ).to_error()
        return rules.tenant

    def demand(self, now: float) -> int:
        """Returns how many requests came in the last whole second."""
        if (second := int(now)) != self._second:
            self._asked_before = self._asked if second == self._second + 1 else 0
            self._asked, self._second = 0, second
        return self._asked_before

    def _take(self, limit: float, now: float) -> float:
        """Returns 0, or else how long the request would have to wait. Up to a second's allowance is saved up."""
        own, elsewhere = max(self.demand(now), 1), self._demand_elsewhere().get(self.rules.tenant.name, 0)
        rate = max(limit - elsewhere, limit * own / (own + elsewhere))
        self._asked += 1
        self._allowance = min(self._allowance + rate * (now - self._refilled), max(rate, 1))
        self._refilled = now
        if self._allowance < 1:
            return math.ceil((1 - self._allowance) / rate * 1e3) / 1e3
        self._allowance -= 1
        return 0


def demand_of(gates: Iterable[TenantGate], now: float) -> dict[str, int]:
    return {gate.rules.tenant.name: demand for gate in gates if (demand := gate.demand(now))}


class Meter:
    """Counts one request's outcome and its tokens. A stream's responses each give the tokens so far."""

    def __init__(self, counts: TenantCounts, spec: ModelSpec, request: Request) -> None:
        """Has the request ask for the outputs that count tokens. An ensemble's are counted for its members."""
        self._counts = counts
        names = () if spec.is_ensemble or request.addressing else _TOKEN_OUTPUTS
        self._counted = {name: 0 for name in names if name in spec.outputs and "INT" in spec.outputs[name].datatype}
        self._unasked = [name for name in self._counted if request.outputs and name not in request.outputs]
        request.outputs += tuple(self._unasked)

    def __call__(self, result: Result) -> Result:
        counts = self._counts
        if isinstance(result, Failure):
            counts.limited += bool(result.retry_after_s)
            counts.failures += not result.retry_after_s
            return result
        counts.successes += result.final
        for name, before in self._counted.items():
            if (tensor := result.outputs.get(name)) and "INT" in tensor.datatype:
                self._counted[name] = max(int(tensor.to_array().sum()), before)
                setattr(counts, name, getattr(counts, name) + self._counted[name] - before)
        if not self._unasked:
            return result
        outputs = {name: tensor for name, tensor in result.outputs.items() if name not in self._unasked}
        return msgspec.structs.replace(result, outputs=outputs)
