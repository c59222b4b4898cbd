"""Picks a revision's backend, completes its config and loads it."""

import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType

from shoal_cluster.backends.base import Backend, ModelContext
from shoal_cluster.backends.model import Model, ModelBackend
from shoal_cluster.backends.triton_python import utils
from shoal_cluster.backends.triton_python.backend import TritonPythonBackend
from shoal_cluster.config import defaults, rules, support
from shoal_cluster.config.document import Problem
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ConfigError, ModelError
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository.revision import Revision
from shoal_protos.model_config_pb2 import ModelConfig

# Only an instance that needs a framework imports it.
_FRAMEWORKS = {
    "onnxruntime": ("onnxruntime", "onnx", "onnx.backend", "OnnxBackend"),
    "pytorch": ("torch", "torch", "pytorch.backend", "TorchBackend"),
    "tensorflow": ("tensorflow", "tensorflow", "tensorflow.backend", "SavedModelBackend"),
}


def load_backend(revision: Revision, context: ModelContext, settings: Settings) -> tuple[Backend, ModelSpec]:
    """Raises ConfigError, or whatever the model's own code raises."""
    config = revision.parsed_config()
    try:
        backend = _open(config, context)
        if not settings.disable_auto_complete_config:
            backend.complete(config, settings.default_max_batch_size)
        defaults.fill_scheduler(config)
        problems = [*rules.problems(config, revision.model, complete=True), *support.refusals(config)]
        if not config.output and isinstance(backend, ModelBackend):
            problems.append(Problem((), "the config lists no output; describe the tensors in config.pbtxt"))
        if not problems:
            spec = ModelSpec(config, revision.version, revision.labels)
            backend.load(spec)
    except (ConfigError, ModelError) as error:
        problems = [Problem((), str(error))]
    revision.document.refuse(problems)
    return backend, spec


def parameters_of(config: ModelConfig) -> dict[str, str]:
    return {key: parameter.string_value for key, parameter in config.parameters.items()}


def _open(config: ModelConfig, context: ModelContext) -> Backend:
    if config.backend == "python":
        return _open_python(config, context)
    package, extra, module, name = _FRAMEWORKS[config.backend]
    if not importlib.util.find_spec(package):
        raise ConfigError(f"this model needs {package}; install Shoal with its `{extra}` extra")
    backend: type[Backend] = getattr(importlib.import_module(f"shoal_cluster.backends.{module}"), name)
    return backend(config, context)


def _open_python(config: ModelConfig, context: ModelContext) -> Backend:
    utils.model_directory = str(context.directory)
    sys.modules["triton_python_backend_utils"] = utils
    module = _import(context.directory / config.default_model_filename)
    if triton_class := getattr(module, "TritonPythonModel", None):
        return TritonPythonBackend(config, context, triton_class)
    classes = {c for _, c in inspect.getmembers(module, inspect.isclass) if issubclass(c, Model)}
    leaves = [c for c in classes if not any(c in other.__mro__[1:] for other in classes) and c is not Model]
    if len(leaves) != 1:
        raise ConfigError(
            f"{config.default_model_filename} must have a TritonPythonModel or exactly one subclass of "
            f"shoal.Model, and has {sorted(c.__name__ for c in leaves) or 'none'}"
        )
    return ModelBackend(config, context, leaves[0])


def _import(path: Path) -> ModuleType:
    # Bytecode in the repository would look like a change to it, and can hide an edit made within a second.
    sys.dont_write_bytecode = True
    sys.path[:0] = [str(path.parent), str(path.parent.parent)]
    # Triton imports the file as `<version>.model`, and models rely on that for relative imports.
    package = ModuleType(path.parent.name)
    package.__path__ = [str(path.parent)]
    sys.modules[package.__name__] = package
    spec = importlib.util.spec_from_file_location(f"{package.__name__}.{path.stem}", path)
    if not spec or not spec.loader:
        raise ConfigError(f"{path.name} is not a Python file; give it a name that ends in .py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
