"""Which revisions are wanted. A model's new revisions load beside the old, and replace them all at once."""

from collections.abc import Callable, Iterator, Mapping

import msgspec

from shoal_cluster.config.options import ModelOptions
from shoal_cluster.core.host_policy import HostPolicy
from shoal_cluster.instance.spec import InstanceSpec, Loaded
from shoal_cluster.repository.revision import Revision
from shoal_protos.model_config_pb2 import InstanceGroup

_REMEMBERED_VERSIONS = 100


class Plan(msgspec.Struct):
    revision: Revision
    seats: list[InstanceSpec]
    scale: int
    """The count of the first instance group, which is the one that autoscaling changes."""


def make_plan(revision: Revision, policies: Mapping[str, HostPolicy], gpu_count: int, scale: int | None = None) -> Plan:
    config = revision.parsed_config()
    if not config.instance_group:  # An ensemble.
        return Plan(revision, [], 0)
    options, first = ModelOptions.of(config), config.instance_group[0]
    if options.max_instances:
        first.count = min(max(scale or first.count, options.min_instances or 1), options.max_instances)
    seats = [seat for group in config.instance_group for seat in _seats(revision, group, policies, gpu_count)]
    return Plan(revision, seats, first.count)


def _seats(
    revision: Revision, group: InstanceGroup, policies: Mapping[str, HostPolicy], gpu_count: int
) -> Iterator[InstanceSpec]:
    kind = InstanceGroup.Kind.Name(group.kind).removeprefix("KIND_")
    reserves_gpus = policies.get(group.host_policy, HostPolicy()).gpus > 0
    devices = (group.gpus or range(max(gpu_count, 1))) if kind == "GPU" and not reserves_gpus else [0]
    for number, device in enumerate(device for _ in range(group.count) for device in devices):
        policy_name = group.host_policy or (f"gpu_{device}" if kind == "GPU" else kind.lower())
        policy = policies.get(policy_name, HostPolicy())
        name = f"{group.name}_{number}"
        yield InstanceSpec(
            revision.id, revision.model, revision.version, name, kind, device, group.passive, policy_name, policy
        )


class Entry(msgspec.Struct):
    serving: list[Plan] = []
    candidate: list[Plan] = []
    error: str = ""
    """Why the last load failed."""
    failed_versions: list[int] = []
    unloaded_versions: list[int] = []
    implicit: bool = False
    """It was loaded only because an ensemble needs it."""


class Retired(msgspec.Struct):
    plan: Plan
    serial: int
    """Of the first routes that no longer have it as current."""


class Catalog(msgspec.Struct):
    models: dict[str, Entry] = {}
    retired: dict[str, Retired] = {}
    loaded: dict[str, Loaded] = {}
    together: list[str] = []
    """Models whose candidates either all take over, at one moment, or none does."""

    def propose(self, model: str, plans: list[Plan]) -> None:
        self.models.setdefault(model, Entry()).candidate = plans

    def reject(self, model: str, error: str) -> None:
        """Whatever was serving goes on serving."""
        entry = self.models.setdefault(model, Entry())
        entry.failed_versions = [plan.revision.version for plan in entry.candidate]
        entry.candidate, entry.error = [], error

    def conclude_loads(self, failure_of: Callable[[Plan], str], is_ready: Callable[[Plan], bool], serial: int) -> None:
        loading = [model for model, entry in self.models.items() if entry.candidate]
        alone = [[model] for model in loading if model not in self.together]
        for group in (*alone, [model for model in loading if model in self.together]):
            plans = [plan for model in group for plan in self.models[model].candidate]
            error, ready = next(filter(None, map(failure_of, plans)), ""), all(map(is_ready, plans))
            for model in group:
                if error:
                    self.reject(model, error)
                elif ready:
                    self.promote(model, serial)

    def promote(self, model: str, serial: int) -> None:
        self._replace(self.models[model], self.models[model].candidate, serial)

    def unload(self, model: str, serial: int) -> None:
        if entry := self.models.get(model):
            self._replace(entry, [], serial)

    def _replace(self, entry: Entry, plans: list[Plan], serial: int) -> None:
        for plan in entry.serving:
            self.retired[plan.revision.id] = Retired(plan, serial)
        for plan in plans:
            self.retired.pop(plan.revision.id, None)
        versions = {plan.revision.version for plan in plans}
        gone = [*entry.unloaded_versions, *(plan.revision.version for plan in entry.serving)]
        entry.unloaded_versions = [version for version in gone if version not in versions][-_REMEMBERED_VERSIONS:]
        entry.serving, entry.candidate, entry.error = plans, [], ""

    def serving(self) -> list[Plan]:
        return [plan for entry in self.models.values() for plan in entry.serving]

    def routable(self) -> list[Plan]:
        return [*self.serving(), *(retired.plan for retired in self.retired.values())]

    def wanted(self) -> list[Plan]:
        return [*(plan for entry in self.models.values() for plan in entry.candidate), *self.routable()]

    def forget_unwanted(self) -> None:
        wanted = {plan.revision.id for plan in self.wanted()}
        self.loaded = {revision: facts for revision, facts in self.loaded.items() if revision in wanted}
