"""Imports a model.py and picks the backend for the class in it."""

import asyncio
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType

from shoal_cluster.backends.base import Backend, ModelContext
from shoal_cluster.backends.model import IterativeModel, Model
from shoal_cluster.backends.python.backend import ModelBackend
from shoal_cluster.backends.python.streaming import StreamingBackend, is_streaming
from shoal_cluster.backends.triton_python import utils
from shoal_cluster.backends.triton_python.backend import TritonPythonBackend
from shoal_cluster.core.errors import ConfigError
from shoal_protos.model_config_pb2 import ModelConfig

_BASES = (Model, IterativeModel)


def open_backend(config: ModelConfig, context: ModelContext) -> Backend:
    utils.model_directory = str(context.directory)
    sys.modules["triton_python_backend_utils"] = sys.modules["c_python_backend_utils"] = utils
    asyncio.set_event_loop(asyncio.new_event_loop())
    module = _import(context.directory / config.default_model_filename)
    if triton_class := getattr(module, "TritonPythonModel", None):
        return TritonPythonBackend(config, context, triton_class)
    classes = {c for _, c in inspect.getmembers(module, inspect.isclass) if issubclass(c, Model) and c not in _BASES}
    most_derived = [c for c in classes if not any(c in other.__mro__[1:] for other in classes)]
    if len(most_derived) != 1:
        raise ConfigError(
            f"{config.default_model_filename} must have a TritonPythonModel or exactly one subclass of "
            f"shoal.Model, and has {sorted(c.__name__ for c in most_derived) or 'none'}"
        )
    return (StreamingBackend if is_streaming(most_derived[0], config) else ModelBackend)(
        config, context, most_derived[0]
    )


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
