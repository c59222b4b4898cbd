"""Models and requests for tests that need no server."""

import numpy as np
from google.protobuf import text_format

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.loading import load_backend, parameters_of
from shoal_cluster.backends.runner import Runner
from shoal_cluster.config.defaults import fill_scheduler
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.request import Request
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.repository.revision import read_model
from shoal_cluster.scheduling.budget import MemoryBudget
from shoal_protos.model_config_pb2 import ModelConfig


def spec_of(text, version=1, labels=None):
    config = text_format.Parse(text, ModelConfig(name="m"))
    fill_scheduler(config)
    return ModelSpec(config, version, labels)


def request_of(arrays, **fields):
    return Request({name: Tensor.from_array(np.asarray(array)) for name, array in arrays.items()}, **fields)


def revisions_of(folder, **settings):
    return read_model(folder.name, [str(folder)], Settings(**settings), gpu_count=0)


def runner_of(folder, kind="CPU", **settings):
    revision = revisions_of(folder, **settings)[-1]
    parameters = parameters_of(revision.parsed_config())
    context = ModelContext(name=folder.name, directory=folder / revision.folder, parameters=parameters, kind=kind)
    return Runner(*load_backend(revision, context, Settings(**settings)))


def account_of(limit_bytes=2**30):
    """Returns the account of a model that has a router's budget to itself."""
    return MemoryBudget(limit_bytes).for_model("m")
