"""Compares the instances that are wanted with the actors that exist."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from shoal_cluster.controller.plan.state import InstanceRecord, Lifecycle
from shoal_cluster.instance.spec import InstanceSpec

_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 30
_STABLE_S = 30


@dataclass
class Difference:
    """The instances to start, to drain and to stop."""

    start: list[InstanceSpec] = field(default_factory=list)
    drain: list[InstanceRecord] = field(default_factory=list)
    stop: list[InstanceRecord] = field(default_factory=list)


def reconcile(
    wanted: Collection[InstanceSpec],
    routable: Iterable[InstanceSpec],
    instances: Iterable[InstanceRecord],
    may_start: Callable[[InstanceSpec], bool],
    is_drained: Callable[[InstanceRecord], bool],
) -> Difference:
    """`routable` are the wanted instances that already take requests, whose number must not dip."""
    difference = Difference()
    current: dict[InstanceSpec, InstanceRecord] = {}
    surplus = []
    for instance in instances:
        if instance.phase is Lifecycle.DRAINING and is_drained(instance):
            difference.stop.append(instance)
        elif instance.phase in (Lifecycle.STARTING, Lifecycle.READY):
            if instance.spec in wanted and instance.spec not in current and not instance.replaced:
                current[instance.spec] = instance
            elif instance.phase is Lifecycle.STARTING:
                difference.stop.append(instance)
            else:
                surplus.append(instance)
    difference.start = [spec for spec in wanted if spec not in current and may_start(spec)]

    # A surplus instance goes on serving until its successor is ready.
    ready = ready_specs(current.values())
    missing = Counter(spec.revision for spec in routable if spec not in ready)
    for instance in surplus:
        if missing[instance.spec.revision] > 0:
            missing[instance.spec.revision] -= 1
        else:
            difference.drain.append(instance)
    return difference


def ready_specs(instances: Iterable[InstanceRecord]) -> set[InstanceSpec]:
    return {instance.spec for instance in instances if instance.phase is Lifecycle.READY and not instance.replaced}


class Backoff:
    """Delays restarts. The first is immediate, and each further one in quick succession waits twice as long."""

    def __init__(self) -> None:
        self._delays: dict[InstanceSpec, tuple[float, float]] = {}

    def crashed(self, instance: InstanceRecord, now: float) -> float:
        """Returns how long the restart must wait."""
        stable = instance.phase is not Lifecycle.STARTING and now > instance.since + _STABLE_S
        if stable or instance.spec not in self._delays:
            delay_s = 0.0
        else:
            delay_s = min(max(2 * self._delays[instance.spec][0], _FIRST_BACKOFF_S), _MAX_BACKOFF_S)
        self._delays[instance.spec] = (delay_s, now + delay_s)
        return delay_s

    def allows(self, spec: InstanceSpec, now: float) -> bool:
        return spec not in self._delays or now >= self._delays[spec][1]

    def keep_only(self, is_wanted: Callable[[InstanceSpec], bool]) -> None:
        self._delays = {spec: delay for spec, delay in self._delays.items() if is_wanted(spec)}
