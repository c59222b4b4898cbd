"""What a SavedModel's signatures must offer its config. `shoal check` reads them without running the graph."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.loading import context_for_check
from shoal_cluster.config import signatures
from shoal_cluster.config.defaults import SAVED_MODEL_FILES
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.repository.listing import is_url
from shoal_cluster.repository.revision import Revision
from shoal_protos.model_config_pb2 import ModelConfig
from shoal_protos.tensorflow_pb2 import Signature


def folder_of(config: ModelConfig, context: ModelContext) -> Path:
    name = config.default_model_filename
    return context.directory if name in SAVED_MODEL_FILES else context.directory / name


def tags_of(context: ModelContext) -> list[str]:
    return context.parameters.get("TF_GRAPH_TAG", "serve").split(",")


def kserve_signature(known: Mapping[str, Signature], context: ModelContext) -> Signature:
    names, chosen = sorted(known.keys() - {signatures.INITIALIZER}), context.parameters.get("TF_SIGNATURE_DEF")
    if not names or (chosen and chosen not in names):
        raise ConfigError(f"the SavedModel has the signatures {names}; export it with one, or correct TF_SIGNATURE_DEF")
    return known[chosen or (signatures.DEFAULT if signatures.DEFAULT in names else names[0])]


def require_listed(signature: Signature, config: ModelConfig) -> None:
    for kind, listed, known in (
        ("input", config.input, signature.inputs),
        ("output", config.output, signature.outputs),
    ):
        if unknown := [tensor.name for tensor in listed if tensor.name not in known]:
            raise ConfigError(f"{kind} {unknown[0]!r} is not in the signature, whose {kind}s are {sorted(known)}")


def check_revision(revision: Revision) -> list[str]:
    if is_url(revision.location):
        return []
    if not find_spec("tensorflow"):  # The nodes that serve the model may have it.
        return [f"model {revision.model!r}: its file is not checked, as tensorflow is not installed here"]
    from tensorflow.python.saved_model.loader_impl import parse_saved_model

    config, context = revision.parsed_config(), context_for_check(revision)
    with revision.document.blamed():
        try:
            graphs = parse_saved_model(str(folder := folder_of(config, context))).meta_graphs
        except OSError as error:
            raise ConfigError(f"TensorFlow cannot open {folder}; copy or export it again: {error}") from None
        tagged = [graph for graph in graphs if set(graph.meta_info_def.tags) == set(tags_of(context))]
        if not tagged:
            raise ConfigError(f"the SavedModel has no graph with the tags {tags_of(context)}; correct TF_GRAPH_TAG")
        require_listed(kserve_signature(tagged[0].signature_def, context), config)
        if any(node.op in ("VarHandleOp", "VariableV2") for node in tagged[0].graph_def.node):
            _read_variables(folder)
    return []


def _read_variables(folder: Path) -> None:
    import tensorflow as tf

    try:
        reader = tf.train.load_checkpoint(str(folder / "variables/variables"))
        for name, kind in reader.get_variable_to_dtype_map().items():
            if kind.is_floating or kind.is_integer or kind == tf.string:
                reader.get_tensor(name)
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        raise ConfigError(f"its variables cannot be read; copy or export {folder} again: {error}") from None
