"""Picks the fastest runtime on which an encoder gives the library's answers."""

import logging
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.transformers.converted import Converted, NetworkCall, Unfit
from shoal_cluster.backends.transformers.packed import pack_weights
from shoal_cluster.backends.transformers.tasks import precision_of
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.repository.listing import list_files

PROBE_TOKENS = 1024
_SENTENCE = "The texts of a trial differ in length, so that some of them are padded. "
_COPIES = 2  # Converting holds so many beside PyTorch's.
_log = logging.getLogger(__name__)


def probe_texts(limit: float) -> list[list[str]]:
    """Returns batches of several shapes. The first is padded, and the last reaches the limit or `PROBE_TOKENS`."""
    return [
        ["a", _SENTENCE],
        ["b"],
        [_SENTENCE * 3, "c d", _SENTENCE],
        [_SENTENCE + "e " * int(min(limit, PROBE_TOKENS))],
    ]


def choose_runtime(model: Any, probe: Callable[[], Any], folder: Path, context: ModelContext) -> str:
    """Has a model run on it from now on, and describes it. `probe` runs the model on batches, and returns numbers."""
    asked = precision_of(context)
    if context.kind == "GPU":
        return "PyTorch on the GPU"
    if asked == "int8" and not find_spec("nncf"):
        raise ConfigError("precision int8 needs nncf; install Shoal with its `int8` extra")
    recorded = _record_calls(list(_networks_in(model)), probe)
    identity = str(folder.resolve()), list_files(str(folder))
    reasons = []
    for precision in dict.fromkeys([asked, "fp32"]):
        try:
            _require_room(recorded)
            converted = {
                network: Converted(network, calls, precision, (identity, index), context)
                for index, (network, calls) in enumerate(recorded.items())
            }
        except Exception as error:  # Tracing runs the model's own code, which may raise anything.
            reasons.append(f"OpenVINO cannot run it in {precision}: {' '.join(str(error).split())[:200]}")
            continue
        for network, forward in converted.items():
            network.forward = forward
        torch.set_num_threads(1)  # Its idle threads would spin on the cores that OpenVINO needs.
        cosine = min(forward.cosine for forward in converted.values())
        return _announce(context, f"OpenVINO in {precision}, with a cosine of {cosine:.5f} to PyTorch in fp32", reasons)
    pack_weights(model, probe)
    return _announce(context, "PyTorch in fp32", reasons)


def _announce(context: ModelContext, runtime: str, reasons: list[str]) -> str:
    description = "; ".join([runtime, *reasons])
    _log.log(logging.WARNING if reasons else logging.INFO, "model %r runs on %s", context.name, description)
    return description


def _require_room(recorded: dict[Any, list[NetworkCall]]) -> None:
    if not recorded:
        raise Unfit("it has no network of Transformers")
    size_bytes = sum(weight.nbytes for network in recorded for weight in network.parameters())
    if _COPIES * size_bytes > psutil.virtual_memory().available:
        raise Unfit("a converted copy may not fit in this machine's memory")


def _networks_in(module: Any) -> Iterator[Any]:
    if isinstance(module, transformers.PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _networks_in(child)


def _record_calls(networks: list[Any], probe: Callable[[], Any]) -> dict[Any, list[NetworkCall]]:
    """Sentence Transformers calls `forward` itself, so a hook would not see those calls."""
    recorded: dict[Any, list[NetworkCall]] = {}

    def recording(network: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        def record(*positional: Any, **arguments: Any) -> Any:
            output = forward(*positional, **arguments)
            if not positional:
                recorded.setdefault(network, []).append(NetworkCall.of(arguments, output))
            return output

        return record

    for network in networks:
        network.forward = recording(network, network.forward)
    try:
        probe()
    finally:
        for network in networks:
            del network.forward
    return recorded
