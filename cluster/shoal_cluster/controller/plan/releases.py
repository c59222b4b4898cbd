"""Changes which revisions of a model serve: at once, through a rollout, or by rolling back."""

from collections.abc import Callable, Collection

from shoal_cluster.config.options import ModelOptions
from shoal_cluster.controller.plan import rollout as rule
from shoal_cluster.controller.plan.actions import Action, Verb
from shoal_cluster.controller.plan.rollout import Verdict
from shoal_cluster.controller.plan.state import ClusterState, Load, ModelRecord, ModelVersion, RetiredVersion, Rollout
from shoal_cluster.core.errors import FailedPrecondition, InvalidRequest, NotFound
from shoal_cluster.scheduling.routing_table import Report

_REMEMBERED_VERSIONS = 100
_REMEMBERED_REJECTIONS = 16


class Releases:
    """Keeps each model's serving versions, its split, its rollout and what it would roll back to."""

    def __init__(self, state: ClusterState, emit: Callable[[Action], None]) -> None:
        self._state = state
        self._emit = emit

    def take_over(self, name: str, versions: list[ModelVersion], load: Load) -> None:
        """Serves the versions of a load that has ended, through a rollout if their config asks for one."""
        model, newest = self._state.models[name], max(versions, key=lambda version: version.revision.version)
        stable, options = stable_of(model), ModelOptions.of(newest.revision.parsed_config())
        if not (options.rollout_secs and stable) or newest.revision.id in _ids(stable) or load.is_rollback:
            if load.is_rollback:
                self._reject(name, stable[-1], load.reason)
            self._replace(name, versions, "the last load selected other versions", rolls_back=load.is_rollback)
            return
        if not model.rollout or model.rollout.candidate != newest.revision.id:
            bound_s = options.rollout_max_latency_ms and options.rollout_max_latency_ms / 1e3
            model.rollout = Rollout(newest.revision.id, _ids(stable), [], options.rollout_secs, bound_s)
            self._say(Verb.ROLL_OUT, name, [newest], f"it gets {rule.SHARES[0]:.0%} of the requests")
        model.rollout.wanted, model.rolled_back = _ids(versions), ""
        self.serve(
            model, [*(old for old in stable if old.revision.id not in _ids(versions)), *versions], "it was replaced"
        )

    def review(self, part: ClusterState, reports: list[Report], now: float) -> None:
        for name, model in part.models.items():
            if (rollout := model.rollout) is None:
                continue
            rollout.stage_began = rollout.stage_began or now
            (candidate,) = _among(model, [rollout.candidate])
            new, old = (rule.outcomes_of(rollout, keys, reports) for keys in ([rollout.candidate], rollout.stable))
            faults = filter(None, (model.faults.get(spec.key) for spec in candidate.instances))
            verdict, reason = rule.decide(rollout, new, old, sum(history.restarts for history in faults), now)
            if verdict is Verdict.WITHDRAW:
                self.withdraw(name, reason)
            elif verdict is Verdict.WIDEN:
                rollout.stage, rollout.stage_began = rollout.stage + 1, now
                self._say(Verb.ROLL_OUT, name, [candidate], reason)
            elif verdict is Verdict.PROMOTE:
                self._say(Verb.PROMOTE, name, [candidate], reason)
                self._replace(name, _among(model, rollout.wanted), "the rollout has ended")

    def withdraw(self, name: str, reason: str) -> None:
        model = self._state.change(name)
        assert model.rollout
        self._reject(name, _among(model, [model.rollout.candidate])[0], reason)
        stable, model.rollout = stable_of(model), None
        self.serve(model, stable, "its revision was rolled back")

    def split(self, name: str, weights: dict[int, float]) -> None:
        """Empty weights return to the config's."""
        if not (loaded := [version.revision.version for version in self._state.serving_versions(name)]):
            raise NotFound(f"model {name!r} is not loaded")
        if (model := self._state.change(name)).rollout:
            raise FailedPrecondition(f"a rollout is splitting the traffic of model {name!r}; wait, or roll it back")
        if absent := sorted(weights.keys() - loaded):
            raise InvalidRequest(f"model {name!r} has no version {absent[0]} loaded, but {loaded}; see version_policy")
        if weights and not any(weights.values()):
            raise InvalidRequest("give at least one version a weight above 0")
        model.weights = weights
        said = ", ".join(f"version {number} has weight {weight:g}" for number, weight in sorted(weights.items()))
        self._emit(Action(Verb.SPLIT, name, f"model {name!r}", said or "its config decides again"))

    def serve(self, model: ModelRecord, versions: list[ModelVersion], reason: str) -> None:
        state = self._state
        for old in model.serving:
            state.retired[old.revision.id] = RetiredVersion(old, state.serial, reason)
        for version in versions:
            state.retired.pop(version.revision.id, None)
        numbers = {version.revision.version for version in versions}
        gone = [*model.unloaded_versions, *(old.revision.version for old in model.serving)]
        model.unloaded_versions = [number for number in gone if number not in numbers][-_REMEMBERED_VERSIONS:]
        model.serving = sorted(versions, key=lambda version: version.revision.version)

    def _replace(self, name: str, versions: list[ModelVersion], why: str, *, rolls_back: bool = False) -> None:
        model, numbers = self._state.models[name], {version.revision.version for version in versions}
        if dropped := [old for old in model.serving if old.revision.version not in numbers]:
            self._say(Verb.UNLOAD, name, dropped, why)
        if (stable := stable_of(model)) and set(_ids(stable)) != set(_ids(versions)):
            model.previous = [version.revision for version in stable]
            model.rolled_back = model.rolled_back if rolls_back else ""
            model.went_back = rolls_back
        if stable and split_of(versions) != split_of(stable):
            model.weights = {}
        model.rollout, model.rejected = None, [key for key in model.rejected if key not in _ids(versions)]
        self.serve(model, versions, "its revision was replaced")

    def _reject(self, name: str, version: ModelVersion, reason: str) -> None:
        model = self._state.models[name]
        others = [key for key in model.rejected if key != version.revision.id]
        model.rejected = [*others, version.revision.id][-_REMEMBERED_REJECTIONS:]
        model.last_rejected = version.revision
        model.rolled_back = f"version {version.revision.version} was rolled back: {reason}"
        self._say(Verb.ROLL_BACK, name, [version], reason)

    def _say(self, verb: Verb, name: str, versions: list[ModelVersion], reason: str) -> None:
        self._emit(Action(verb, name, describe(name, versions), reason))


def describe(name: str, versions: list[ModelVersion]) -> str:
    numbers = ", ".join(str(version.revision.version) for version in versions)
    return f"model {name!r} version{'s' if len(versions) > 1 else ''} {numbers}"


def _ids(versions: list[ModelVersion]) -> list[str]:
    return [version.revision.id for version in versions]


def _among(model: ModelRecord, revisions: Collection[str]) -> list[ModelVersion]:
    return [version for version in model.serving if version.revision.id in revisions]


def stable_of(model: ModelRecord) -> list[ModelVersion]:
    return _among(model, model.rollout.stable) if model.rollout else model.serving


def split_of(versions: list[ModelVersion]) -> dict[int, float | None]:
    return {version.revision.version: version.weight for version in versions}
