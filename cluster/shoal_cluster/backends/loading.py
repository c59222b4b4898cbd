"""Picks a revision's backend, completes its config and loads it."""

import dataclasses
import logging
from importlib.util import find_spec
from pathlib import Path

from shoal_cluster.backends.base import Backend, ModelContext, NoGpu
from shoal_cluster.backends.third_party import ThirdPartyBackend, import_model_class
from shoal_cluster.config import defaults, rules, support
from shoal_cluster.config.backends import entry_point_problem, find_backend
from shoal_cluster.config.registration import BuiltInRegistration, import_implementation
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository.listing import is_url
from shoal_cluster.repository.revision import Revision
from shoal_protos.model_config_pb2 import InstanceGroup, ModelConfig

_log = logging.getLogger(__name__)


def load_backend(revision: Revision, context: ModelContext, settings: Settings) -> tuple[Backend, ModelSpec]:
    """Returns the loaded backend and its spec. Raises ConfigError, or whatever the model's own code raises."""
    config = revision.parsed_config()
    with revision.document.blamed():
        backend = _open_on_a_usable_device(revision, config, context, settings)
        if not settings.disable_auto_complete_config:
            backend.complete(config, settings.default_max_batch_size)
        defaults.fill_scheduler(config)
        problems = [*rules.problems(config, revision.model, complete=True), *support.refusals(config)]
        if not problems:
            spec = ModelSpec(config, revision.version, revision.labels)
            backend.load(spec)
    revision.document.refuse(problems)
    return backend, spec


def context_for_check(revision: Revision) -> ModelContext:
    directory, parameters = Path(revision.location, revision.folder), parameters_of(revision.parsed_config())
    return ModelContext(name=revision.model, directory=directory, parameters=parameters)


def check_by_loading(revision: Revision) -> list[str]:
    """What `shoal check` does with a local file whose loading runs none of its author's code. Raises ConfigError."""
    registration, context = find_backend(revision.parsed_config().backend), context_for_check(revision)
    if is_url(revision.location) or "CPU_EXTENSION_PATH" in context.parameters:
        return []
    if registration and not find_spec(registration.package):  # The nodes that serve the model may have it.
        return [f"model {revision.model!r}: its file is not checked, as {registration.package} is not installed here"]
    load_backend(revision, context, Settings())
    return []


def parameters_of(config: ModelConfig) -> dict[str, str]:
    return {key: parameter.string_value for key, parameter in config.parameters.items()}


def _open_on_a_usable_device(
    revision: Revision, config: ModelConfig, context: ModelContext, settings: Settings
) -> Backend:
    """An instance that got a GPU without asking for one runs on the CPU if its framework cannot use the GPU."""
    try:
        return _open(config, context)
    except NoGpu as error:
        reserving = {name for name, policy in settings.host_policies.items() if policy.gpus or policy.accelerator_type}
        written = revision.document.parse().instance_group
        if any(g.kind == InstanceGroup.KIND_GPU or g.gpus or g.host_policy in reserving for g in written):
            raise ConfigError(f"{error}, or use KIND_CPU") from None
        _log.warning("model %r runs on the CPU although its node has a GPU: %s", context.name, error)
        return _open(config, dataclasses.replace(context, kind="CPU"))


def _open(config: ModelConfig, context: ModelContext) -> Backend:
    registration = find_backend(config.backend)
    if registration is None:  # The controller found the backend, but it may run on another node.
        missing = f"backend {config.backend!r} is not installed on this node; install its package on every node"
        raise ConfigError(entry_point_problem(config.backend) or missing)
    if not isinstance(registration, BuiltInRegistration):
        return ThirdPartyBackend(config, context, import_model_class(registration))
    backend: Backend = import_implementation(registration)(config, context)
    return backend
