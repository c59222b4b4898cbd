"""`shoal check`: everything that can be known of a model without Ray and without running its code."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.loading import load_backend, parameters_of
from shoal_cluster.config import defaults, rules, support
from shoal_cluster.config.document import Document
from shoal_cluster.config.instance_groups import fill_instance_groups
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository.listing import absolute, find_models, is_url, list_folders, read_file
from shoal_cluster.repository.revision import Revision, read_model


def run(options: argparse.Namespace) -> int:
    passed = [_report(name, check) for path in options.paths for name, check in _checks(absolute(path))]
    return 0 if all(passed) else 1


def _checks(location: str) -> Iterator[tuple[str, Iterator[str]]]:
    """Each check yields warnings, and raises ConfigError."""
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
    # With no files to go by, a config that names no backend is taken for one that Shoal has.
    defaults.fill_identity(config, name, ["model.onnx"])
    fill_instance_groups(config, gpu_count=0)
    yield from map(document.describe, support.warnings(config))
    document.refuse([*rules.problems(config, name, complete=False), *support.refusals(config)])


def _check_model(name: str, locations: list[str]) -> Iterator[str]:
    revisions = read_model(name, locations, Settings(), gpu_count=0)
    yield from revisions[0].warnings
    for revision in revisions:
        if (backend := revision.parsed_config().backend) == "python":
            yield from _check_source(revision)
        elif backend == "onnxruntime" and not is_url(revision.location):
            _open_onnx(revision)


def _check_source(revision: Revision) -> Iterator[str]:
    """Its imports could still bring what the file seems to lack, so that is only a warning."""
    config = revision.parsed_config()
    path = f"{revision.folder}/{config.default_model_filename}"
    subject, source = f"model {revision.model!r}: {revision.location}/{path}", read_file(revision.location, path)
    try:
        compile(source, path, "exec")
    except (SyntaxError, ValueError) as error:
        raise ConfigError(f"{subject}:{getattr(error, 'lineno', 1)}: {error.args[0]}") from None
    if b"TritonPythonModel" in source:
        return
    if not (re.search(rb"class \w+\s*\(", source) and b"infer" in source):
        yield f"{subject}: it shows no TritonPythonModel, and no subclass of shoal.Model with an infer method"
    if not config.output:
        yield f"{subject}: a shoal.Model needs a config.pbtxt that lists its inputs and outputs"


def _open_onnx(revision: Revision) -> None:
    directory = Path(revision.location, revision.folder)
    context = ModelContext(name=revision.model, directory=directory, parameters=parameters_of(revision.parsed_config()))
    load_backend(revision, context, Settings())
