"""Fits a config's tensors to `forward`. `shoal check` does so from the archive's text, because loading can run code."""

import ast
import json
import pickletools
import re
import zipfile
from collections.abc import Mapping, Sequence

from shoal_cluster.backends.loading import context_for_check
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.tensors import Shape, show_shape
from shoal_cluster.repository.listing import is_url
from shoal_cluster.repository.revision import Revision
from shoal_protos.model_config_pb2 import ModelConfig

NEEDS_TENSORS = "the model's file does not describe its tensors; list them in config.pbtxt"


def input_names(config: ModelConfig) -> list[str]:
    batching = config.sequence_batching
    return [
        *(tensor.name for tensor in config.input),
        *(name for entry in config.batch_input for name in entry.target_name),
        *(control.name for control in batching.control_input),
        *(state.input_name for state in batching.state),
    ]


def arguments_for(inputs: Sequence[str], parameters: Sequence[str], required: int) -> dict[str, str]:
    """Maps each input to a parameter of `forward`, by name or else by position, as Triton does."""
    by_name = set(inputs) <= set(parameters)
    positions = {name: parameters.index(name) for name in inputs} if by_name else positions_of(inputs)
    taken = set(positions.values())
    if len(taken) < len(inputs) or not set(range(required)) <= taken <= set(range(len(parameters))):
        raise ConfigError(
            f"the inputs {list(inputs)} do not fit forward({', '.join(parameters)}); "
            "name them after its arguments, or end their names in __0, __1 and so on"
        )
    return {name: parameters[position] for name, position in positions.items()}


def positions_of(names: Sequence[str]) -> dict[str, int]:
    """Returns each name's position, from a suffix such as __0 if all have one, or else from the config's order."""
    suffixes = {name: int(match[1]) for name in names if (match := re.fullmatch(r".*__(\d+)", name))}
    return suffixes if len(suffixes) == len(names) else {name: position for position, name in enumerate(names)}


def require_shapes(config: ModelConfig, exported: Mapping[str, Shape]) -> None:
    """Refuses a config that allows only requests which an exported program would refuse, or batches of another size."""
    spec = ModelSpec(config, 0)
    arguments = arguments_for(input_names(config), list(exported), len(exported))
    for name, tensor in spec.inputs.items():
        shape, written = exported[arguments[name]], tensor.model_shape
        clashes = len(shape) != len(written) or any(
            -1 not in pair and pair[0] != pair[1] for pair in zip(shape, written, strict=True)
        )
        has_fixed_batch = config.max_batch_size and shape[:1] != (-1,) and (config.max_batch_size, *shape[:1]) != (1, 1)
        if (clashes or has_fixed_batch) and name not in spec.ragged:
            raise ConfigError(
                f"input {name!r} was exported with shape {show_shape(shape)} but has {show_shape(written)} in the "
                "config, counting the batch dimension; change its dims or max_batch_size"
            )


def check_revision(revision: Revision) -> list[str]:
    config, context = revision.parsed_config(), context_for_check(revision)
    path = context.directory / config.default_model_filename
    is_exported = path.suffix == ".pt2"
    with revision.document.blamed():
        context.whole_number("INTRA_OP_THREAD_COUNT")
        if not is_exported and not (config.input and config.output):
            raise ConfigError(NEEDS_TENSORS)
        if is_url(revision.location):
            return []
        try:
            with zipfile.ZipFile(path) as archive:
                files = {name.partition("/")[2]: name for name in archive.namelist()}
                (_check_exported if is_exported else _check_torchscript)(config, archive, files)
        except (zipfile.BadZipFile, LookupError, ValueError):
            if is_exported:
                raise ConfigError(f"{path.name} holds no exported program; write it with torch.export.save") from None
            raise ConfigError(
                f"{path.name} is not TorchScript; write it with torch.jit.save, and not torch.save"
            ) from None
    return []


def _check_exported(config: ModelConfig, archive: zipfile.ZipFile, files: Mapping[str, str]) -> None:
    if "serialized_exported_program.json" in archive.namelist():  # PyTorch wrote this format before 2.8.
        return
    module = json.loads(archive.read(files["models/model.json"]))["graph_module"]
    given = (spec["user_input"]["arg"] for spec in module["signature"]["input_specs"] if "user_input" in spec)
    names = [argument["as_tensor"]["name"] for argument in given if "as_tensor" in argument]
    sizes = {name: module["graph"]["tensor_values"][name]["sizes"] for name in names}
    # A config that lists less is completed from the file, and so fits it.
    if config.input and config.output and all(tensor.dims for tensor in config.input):
        require_shapes(config, {name: tuple(size.get("as_int", -1) for size in sizes[name]) for name in names})


def _check_torchscript(config: ModelConfig, archive: zipfile.ZipFile, files: Mapping[str, str]) -> None:
    """The archive's pickle begins with the model's class, whose source is close enough to Python's for its methods."""
    named = (
        str(argument)
        for code, argument, _ in pickletools.genops(archive.read(files["data.pkl"]))
        if code.name == "GLOBAL"
    )
    module, _, name = next(named, "").partition(" ")
    source = archive.read(files[f"code/{module.replace('.', '/')}.py"]).decode()
    found = re.search(rf"(?s)def forward\(\w+: {re.escape(f'{module}.{name}')}\b(.*?)\) -> ", source)
    if not found:
        raise ConfigError("the model has no method forward; give it one, and save it again")
    forward = ast.parse(f"def forward(self{found[1]}): ...").body[0]
    assert isinstance(forward, ast.FunctionDef)
    parameters = forward.args.args[1:]
    if [ast.unparse(parameter.annotation or forward) for parameter in parameters] != ["Dict[str, Tensor]"]:
        required = len(parameters) - len(forward.args.defaults)
        arguments_for(input_names(config), [parameter.arg for parameter in parameters], required)
