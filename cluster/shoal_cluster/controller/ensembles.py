"""Checks an ensemble against the models of its steps, as they are being served."""

from shoal_cluster.config.ensemble import Step, member_problems, steps_of
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.controller.catalog import Catalog
from shoal_cluster.instance.spec import Loaded
from shoal_cluster.repository.revision import Revision
from shoal_protos.model_config_pb2 import ModelConfig


def members_of(revision: Revision) -> list[str]:
    return list(dict.fromkeys(step.model for step in steps_of(revision.parsed_config())))


def complete_ensemble(revision: Revision, catalog: Catalog) -> Loaded:
    """Does for an ensemble what an instance does for any other model. Raises ConfigError."""

    def find(step: Step) -> ModelSpec | None:
        revisions = [plan.revision for plan in catalog.serving() if plan.revision.model == step.model]
        matching = [member for member in revisions if step.version in ("", str(member.version))]
        if (member := max(matching, key=lambda member: member.version, default=None)) is None:
            return None
        return ModelSpec(ModelConfig.FromString(catalog.loaded[member.id].config), member.version)

    config = revision.parsed_config()
    revision.document.refuse(list(member_problems(ModelSpec(config, revision.version), find)))
    if any(member.decoupled for member in filter(None, map(find, steps_of(config)))):
        config.model_transaction_policy.decoupled = True
    return Loaded(config.SerializeToString(), recoverable=False)
