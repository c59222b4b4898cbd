"""Checks an ensemble against the models of its steps, as they are being served."""

from collections.abc import Mapping, Sequence

from shoal_cluster.config.ensemble import EnsembleStep, member_problems, steps_of
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.controller.plan.state import ClusterState
from shoal_cluster.instance.spec import Loaded
from shoal_cluster.repository.revision import Revision
from shoal_protos.model_config_pb2 import ModelConfig


def closes_cycle(name: str, pending: Mapping[str, Sequence[str]], state: ClusterState) -> bool:
    """Returns whether an ensemble would be, through its steps, a step of itself.

    `pending` has the composing models of that ensemble, and of the others that wait for theirs to load.
    """
    reached, unvisited = set[str](), list(pending[name])
    while unvisited:
        if (model := unvisited.pop()) not in reached:
            reached.add(model)
            unvisited += pending.get(model, ())
            if record := state.models.get(model):
                unvisited += (step for v in (*record.serving, *record.loading) for step in v.composing_models)
    return name in reached


def complete_ensemble(revision: Revision, state: ClusterState) -> Loaded:
    """Completes an ensemble's config, as an instance does for any other model. Raises ConfigError."""

    def find(step: EnsembleStep) -> ModelSpec | None:
        serving = (version.revision for version in state.serving_versions(step.model))
        matching = [other for other in serving if step.version in ("", str(other.version))]
        if (highest := max(matching, key=lambda other: other.version, default=None)) is None:
            return None
        return ModelSpec(ModelConfig.FromString(state.loaded(highest).config), highest.version)

    config = revision.parsed_config()
    revision.document.refuse(list(member_problems(ModelSpec(config, revision.version), find)))
    if any(spec.decoupled for spec in filter(None, map(find, steps_of(config)))):
        config.model_transaction_policy.decoupled = True
    return Loaded(config.SerializeToString(), recoverable=False)
