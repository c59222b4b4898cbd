"""`shoal check`, which validates models without starting Ray or running their code."""

import argparse
import pkgutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from shoal_cluster.backends.third_party import import_model_class
from shoal_cluster.config import defaults, rules, support
from shoal_cluster.config.backends import entry_point_problems, find_backend
from shoal_cluster.config.defaults import fill_instance_groups
from shoal_cluster.config.document import Document
from shoal_cluster.config.ensemble import EnsembleStep, member_problems, steps_of
from shoal_cluster.config.registration import BuiltInRegistration
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.controller.plan.sleep import config_says_all
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository.listing import absolute, find_models, is_url, list_folders, read_file
from shoal_cluster.repository.revision import Revision, read_model


def run(options: argparse.Namespace) -> int:
    for problem in entry_point_problems():
        print(f"warning  {problem}")
    passed = [_report(name, check) for path in options.paths for name, check in _checks(absolute(path))]
    return 0 if all(passed) else 1


def _checks(location: str) -> Iterator[tuple[str, Iterator[str]]]:
    """Yields each model's name with its check, a generator that yields warnings and may raise ConfigError."""
    name = location.rpartition("/")[2]
    if not is_url(location) and Path(location).is_file():
        yield name, _check_config(Path(location))
    elif any(folder.isdigit() for folder in list_folders(location)):
        yield name, _check_model(name, {name: [location]})
    elif models := find_models([location]):
        yield from ((model, _check_model(model, models)) for model in models)
    else:
        raise ConfigError(f"{location} holds no model; a repository has MODEL/1/model.onnx or MODEL/1/model.py")


def _report(name: str, check: Iterator[str]) -> bool:
    try:
        for warning in check:
            print(f"warning  {warning}")
    except ConfigError as error:
        print("\n".join(f"error    {line}" for line in str(error).splitlines()))
        return False
    print(f"ok       {name}")
    return True


def _check_config(path: Path) -> Iterator[str]:
    document = Document.from_file(path.parent.name, str(path), path.read_bytes())
    config = document.parse()
    name = path.parent.name if path.name == "config.pbtxt" else config.name or path.stem
    document = Document(name, document.origin, document.text)
    # There are no model files to imply a backend, so a config that names none is checked as an ONNX model's.
    defaults.fill_identity(config, name, ["model.onnx"])
    fill_instance_groups(config, gpu_count=0)
    yield from map(document.describe, support.warnings(config))
    document.refuse([*rules.problems(config, name, complete=False), *support.refusals(config)])


def _check_model(name: str, models: Mapping[str, list[str]]) -> Iterator[str]:
    revisions = read_model(name, models[name], Settings(), gpu_count=0)
    yield from revisions[0].warnings
    for revision in revisions:
        yield from _check_members(revision, models)
        backend = find_backend(revision.parsed_config().backend)
        if isinstance(backend, BuiltInRegistration):
            yield from pkgutil.resolve_name(backend.check)(revision) if backend.check else ()
        elif backend:
            # The model file stays closed, because opening one, such as a pickle, can run its code.
            try:
                import_model_class(backend)
            except ConfigError as error:  # The nodes that serve the model may have what this machine lacks.
                yield f"model {name!r}: {error}"


def _check_members(ensemble: Revision, models: Mapping[str, list[str]]) -> Iterator[str]:
    """Compares an ensemble with the models of its steps, if opening them would add nothing to their configs."""
    config, members = ensemble.parsed_config(), {}
    for name in dict.fromkeys(step.model for step in steps_of(config)):
        if name not in models:
            yield f"model {ensemble.model!r}: its step {name!r} is not among the models checked with it"
            return
        try:
            members[name] = read_model(name, models[name], Settings(), gpu_count=0)
        except ConfigError:
            raise ConfigError(f"model {ensemble.model!r}: its step {name!r} cannot load") from None

    def find(step: EnsembleStep) -> ModelSpec | None:
        specs = (ModelSpec(member.parsed_config(), member.version) for member in members[step.model])
        return max((s for s in specs if step.version in ("", str(s.version))), key=lambda s: s.version, default=None)

    revisions = [revision for versions in members.values() for revision in versions]
    if revisions and all(config_says_all(member, partial(read_file, member.location)) for member in revisions):
        ensemble.document.refuse(list(member_problems(ModelSpec(config, ensemble.version), find)))
