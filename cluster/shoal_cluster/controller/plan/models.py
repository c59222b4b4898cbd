"""Decides which versions of each model serve."""

from collections.abc import Callable

import msgspec

from shoal_cluster.controller.plan.actions import Action, Verb
from shoal_cluster.controller.plan.ensembles import complete_ensemble
from shoal_cluster.controller.plan.releases import Releases, describe
from shoal_cluster.controller.plan.sleep import loaded_from_config
from shoal_cluster.controller.plan.state import ClusterState, Load, ModelRecord, ModelVersion


class ModelPlanner:
    """Follows each load to its end. The versions that load serve, even if others of the same load fail."""

    def __init__(self, state: ClusterState, emit: Callable[[Action], None]) -> None:
        self._state = state
        self._emit = emit
        self._outcomes: dict[str, str] = {}
        self.releases = Releases(state, emit)

    def begin_load(self, name: str, load: Load, *, implicit: bool = False) -> None:
        """Raises ConfigError for an ensemble that does not fit the models of its steps."""
        state = self._state
        if not load.is_asked_for and state.serving_versions(name) and _is_rejected(state.models[name], load):
            self._outcomes[name], load.applied = "", True
            return
        ensembles = [version.revision for version in load.versions if version.composing_models]
        completed = {revision.id: complete_ensemble(revision, state) for revision in ensembles}
        model = state.change(name)
        model.loaded |= completed
        for asleep in (version.revision for version in load.versions if version.is_asleep):
            model.loaded.setdefault(asleep.id, loaded_from_config(asleep))
        state.needs_journal |= any(version.stateful for version in load.versions)
        model.load, model.implicit = load, implicit

    def refuse_load(self, name: str, error: str, reason: str, *, implicit: bool = False) -> None:
        """Records a load that failed before any instance was started."""
        model = self._state.change(name)
        model.load, model.error, model.failed_versions, model.implicit = None, error, {}, implicit
        self._report_failure(name, reason, error)

    def cancel_load(self, name: str, why: str = "it was unloaded while it loaded") -> None:
        if (model := self._state.models.get(name)) and model.load:
            self._report_failure(name, model.load.reason, why)
            model.load = None

    def supersede(self, name: str, newer: Load) -> None:
        """Cancels a load in progress, which may be stuck, unless the newer one is of the same files."""
        if (model := self._state.models.get(name)) and model.load:
            wanted = {version.revision.id for version in newer.versions}
            if any(version.revision.id not in wanted for version in model.load.versions):
                self.cancel_load(name, "a newer load has taken its place")

    def is_loading(self, name: str) -> bool:
        return name in self._state.models and self._state.models[name].load is not None

    def outcome(self, name: str) -> str:
        """Returns what went wrong in the model's last load, or "" if nothing did."""
        return self._outcomes.get(name, "")

    def unload(self, name: str, reason: str) -> None:
        if name in self._state.models:
            if (model := self._state.change(name)).serving:
                self._emit(Action(Verb.UNLOAD, name, describe(name, model.serving), reason))
            self.releases.serve(model, [], "its model was unloaded")
            model.rollout, model.weights, model.previous, model.rolled_back = None, {}, [], ""
            model.load, model.error, model.failed_versions = None, "", {}
            model.went_back = False

    def rescale(self, scaled: ModelVersion, reason: str) -> None:
        name = scaled.revision.model
        model = self._state.change(name)
        is_routine = scaled.is_asleep or any(v.is_asleep and v.revision.id == scaled.revision.id for v in model.serving)
        for versions in (model.serving, model.loading):
            versions[:] = [scaled if old.revision.id == scaled.revision.id else old for old in versions]
        if retired := self._state.retired.get(scaled.revision.id):
            retired.version = scaled
        subject = f"{describe(name, [scaled])} to an instance count of {len(scaled.instances)}"
        self._emit(Action(Verb.SCALE, name, subject, reason, is_routine))

    def conclude_loads(
        self, part: ClusterState, failure_of: Callable[[ModelVersion], str], is_ready: Callable[[ModelVersion], bool]
    ) -> None:
        """`part` must have all the models of a list that is being loaded, or none of them."""
        loads = {name: model.load for name, model in part.models.items() if model.load}
        atomic = {name: load for name, load in loads.items() if load.atomic}
        fatal = ""
        for load in loads.values():
            for version in list(load.versions):
                if failure := failure_of(version):
                    load.versions.remove(version)
                    load.failures[version.revision.version] = failure
                    # Clients of a label would lose their version if the rest of the list took over.
                    if load.atomic and (version.revision.version_labels or not load.versions):
                        fatal = fatal or _error_of(load)
        if fatal:
            for name, load in atomic.items():
                self._state.models[name].load = None
                self._outcomes[name] = fatal
                if load.failures:
                    self._report_failure(name, load.reason, _error_of(load))
        groups = [{name: load} for name, load in loads.items() if not load.atomic]
        for group in groups if fatal else [*groups, atomic]:
            if all(is_ready(version) for load in group.values() for version in load.versions):
                for name, load in group.items():
                    self._finish(name, load)

    def release_retired(self, is_released: Callable[[str, int], bool]) -> dict[str, str]:
        """Forgets the touched models' retired versions that nobody uses. Returns why each was retired, by revision."""
        state = self._state
        retired = state.of(state.touched).retired
        released = {key: old.reason for key, old in retired.items() if is_released(key, old.serial)}
        for key in released:
            del state.retired[key]
        part = state.of(state.touched)
        wanted = {version.revision.id for version in part.wanted()}
        for model in part.models.values():
            model.loaded = {key: loaded for key, loaded in model.loaded.items() if key in wanted}
            model.footprints = {key: footprint for key, footprint in model.footprints.items() if key in wanted}
            model.failed_starts = {key: reason for key, reason in model.failed_starts.items() if key in wanted}
            model.isolated &= wanted
        return released

    def _finish(self, name: str, load: Load) -> None:
        model = self._state.models[name]
        if changed := [version for version in load.versions if version not in model.serving]:
            self._emit(Action(Verb.LOAD, name, describe(name, changed), load.reason))
        if load.versions:
            self.releases.take_over(name, [*load.versions, *_fallbacks(model.serving, load)], load)
            load.applied = True
        model.load, model.error, model.failed_versions = None, _error_of(load), load.failures
        self._outcomes[name] = ""
        if model.error:
            self._report_failure(name, load.reason, model.error)

    def _report_failure(self, name: str, reason: str, error: str) -> None:
        self._outcomes[name] = error
        self._state.touched.add(name)
        self._emit(Action(Verb.FAIL_LOAD, name, f"model {name!r} ({reason})", error))


def _is_rejected(model: ModelRecord, load: Load) -> bool:
    return max(load.versions, key=lambda version: version.revision.version).revision.id in model.rejected


def _fallbacks(serving: list[ModelVersion], load: Load) -> list[ModelVersion]:
    """Returns one serving version for each that failed: its own earlier revision, or else the highest left."""
    loaded = {version.revision.version for version in load.versions}
    labels = {label for version in load.versions for label in version.revision.version_labels}
    displaced = [old for old in serving if old.revision.version not in loaded]
    displaced.sort(key=lambda old: (old.revision.version in load.failures, old.revision.version), reverse=True)
    fallbacks = []
    for old in displaced[: len(load.failures)]:
        unclaimed = tuple(label for label in old.revision.version_labels if label not in labels)
        revision = msgspec.structs.replace(old.revision, version_labels=unclaimed)
        fallbacks.append(msgspec.structs.replace(old, revision=revision))
    return fallbacks


def _error_of(load: Load) -> str:
    """Returns a line for each failed version, which names the version if the load had several."""
    several = len(load.versions) + len(load.failures) > 1
    failures = sorted(load.failures.items())
    return "\n".join(f"version {number}: {failure}" if several else failure for number, failure in failures)
