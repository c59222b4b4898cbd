"""Starts `llama-server` on a GGUF file."""

import re
import shlex
from pathlib import Path
from typing import Any

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.hosted.backend import HostedBackend
from shoal_cluster.backends.hosted.child import find_program
from shoal_cluster.core.errors import ConfigError
from shoal_protos.model_config_pb2 import ModelConfig

_CONTEXT_TOKENS = 4096
_CACHE_MIB = 1024  # Its own default would let every instance keep 8 GiB of earlier prompts.
_LATER_SHARD = re.compile(r"-(?!0*1-)\d{5}-of-\d{5}\.gguf$")
_REMEDY = "get it with `conda install -c conda-forge llama.cpp`, or from a release of llama.cpp"


class LlamaCppBackend(HostedBackend):
    """Gives each slot a context of its own, so that no request can take another's room."""

    default_slots = 4

    def __init__(self, config: ModelConfig, context: ModelContext) -> None:
        super().__init__(config, context)
        self._files = _files_of(config, context)
        self._program = find_program("llama-server", _REMEDY)
        self._context_tokens = context.whole_number("context_size") or _CONTEXT_TOKENS
        self._shares_prompts = context.switch("share_prompts")
        self._first_tenant: str | None = None
        self._has_other_tenants = False
        try:
            self._arguments = shlex.split(context.parameters.get("arguments", ""))
        except ValueError as error:
            raise ConfigError(f"parameter 'arguments' cannot be split as a shell would: {error}") from None

    def command(self, socket: Path, slots: int) -> list[str]:
        # Of two equal flags the later holds, so the config can change the defaults and not the rest.
        defaults = ["--log-verbosity", 2, "--no-mmproj-auto", *self._files, "--cache-ram", _CACHE_MIB]
        if {"--threads", "-t"}.isdisjoint(self._arguments):  # It would warn of the second.
            defaults += ["--threads", self.context.threads]
        defaults += ["--device", "none"] * (self.context.kind == "CPU")
        fixed = ["--host", socket, "--parallel", slots, "--ctx-size", slots * self._context_tokens, "--no-kv-unified"]
        fixed += ["--offline", "--no-webui", "--no-slots"]
        return list(map(str, [self._program, *defaults, *self._arguments, *fixed]))

    def begin_with(self, text: str, body: dict[str, Any]) -> bool:
        """Unlike a longer prompt, a grammar suits any chat template, and leaves limits and usage to the engine."""
        if text:
            body["grammar"] = 'root ::= "' + "".join(f"\\U{ord(character):08x}" for character in text) + '" .*'
        return True

    def translate(self, body: dict[str, Any], tenant: str) -> None:
        body.pop("id_slot", None)  # A request that waited for one slot would leave another empty.
        # The engine has one cache of prefixes, and its hits would let a tenant guess another's prompt token by token.
        self._first_tenant = tenant if self._first_tenant is None else self._first_tenant
        self._has_other_tenants |= tenant != self._first_tenant
        if self._has_other_tenants and not self._shares_prompts:
            body["cache_prompt"] = False
        if "repetition_penalty" in body:
            body["repeat_penalty"] = body.pop("repetition_penalty")


def _files_of(config: ModelConfig, context: ModelContext) -> list[object]:
    """Returns the flags that name the model, and its projector for images if that lies beside it in a version."""
    source, projectors = context.parameters.get("model", "").strip(), []
    if source:
        models = [Path(source)] if Path(source).is_absolute() and Path(source).is_file() else []
    else:
        files = sorted(path for path in context.directory.glob(config.default_model_filename) if path.name[0] != ".")
        models = [path for path in files if "mmproj" not in path.name and not _LATER_SHARD.search(path.name)]
        projectors = sorted(context.directory.glob("[!.]*mmproj*.gguf")) + sorted(
            context.directory.glob("mmproj*.gguf")
        )
    if not models:
        raise ConfigError(f"{source or 'its version'} holds no GGUF model on this node; a path must be absolute")
    if len(models) > 1:
        names = ", ".join(path.name for path in models)
        raise ConfigError(f"its version has several models, {names}; name one as default_model_filename")
    with models[0].open("rb") as file:
        if (start := file.read(32))[:4] != b"GGUF":
            cause = "only a Git LFS pointer; run git lfs pull" if b"git-lfs" in start else "not a GGUF file"
            raise ConfigError(f"{models[0].name} is {cause}")
    return ["--model", models[0], *(["--mmproj", projectors[0]] if projectors else [])]
