"""`shoal check`, which validates models without starting Ray or running their code."""

import argparse
import pkgutil
from collections.abc import Iterator
from pathlib import Path

from shoal_cluster.backends.third_party import import_model_class
from shoal_cluster.config import defaults, rules, support
from shoal_cluster.config.backends import entry_point_problems, find_backend
from shoal_cluster.config.document import Document
from shoal_cluster.config.instance_groups import fill_instance_groups
from shoal_cluster.config.registration import BuiltInRegistration
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository.listing import absolute, find_models, is_url, list_folders
from shoal_cluster.repository.revision import read_model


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
        yield name, _check_model(name, [location])
    elif models := find_models([location]):
        yield from ((model, _check_model(model, places)) for model, places in models.items())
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


def _check_model(name: str, locations: list[str]) -> Iterator[str]:
    revisions = read_model(name, locations, Settings(), gpu_count=0)
    yield from revisions[0].warnings
    for revision in revisions:
        backend = find_backend(revision.parsed_config().backend)
        if isinstance(backend, BuiltInRegistration):
            yield from pkgutil.resolve_name(backend.check)(revision) if backend.check else ()
        elif backend:
            # The model file stays closed, because opening one, such as a pickle, can run its code.
            try:
                import_model_class(backend)
            except ConfigError as error:  # The nodes that serve the model may have what this machine lacks.
                yield f"model {name!r}: {error}"
