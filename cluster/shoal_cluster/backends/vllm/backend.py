"""Starts `vllm serve` with the engine arguments in `model.json`."""

import json
from pathlib import Path
from typing import Any

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.hosted.backend import HostedBackend
from shoal_cluster.backends.hosted.child import find_program
from shoal_cluster.core.errors import ConfigError, InvalidRequest
from shoal_protos.model_config_pb2 import ModelConfig

_DEFAULT_SLOTS = 256
_NOT_PASSED = ("model", "max_num_seqs", "served_model_name", "disable_log_requests")
"""Shoal gives the first three itself. The last is in many a model.json, and vLLM now logs no requests unless asked."""
_WITHOUT_NEGATION = ("disable_log_stats",)


class VllmBackend(HostedBackend):
    """Each key of `model.json` becomes the flag of the same name."""

    def __init__(self, config: ModelConfig, context: ModelContext) -> None:
        super().__init__(config, context)
        path = context.directory / config.default_model_filename
        try:
            self._arguments = json.loads(path.read_bytes())
        except ValueError as error:
            raise ConfigError(f"{path.name} is not JSON: {error}") from None
        if not isinstance(self._arguments, dict) or not isinstance(self._arguments.get("model"), str):
            raise ConfigError(f'{path.name} must be an object that names its "model"')
        if (context.directory / "multi_lora.json").exists():
            raise ConfigError("multi_lora.json is not supported; merge each adapter into a model of its own")
        self.default_slots = self._arguments.get("max_num_seqs") or _DEFAULT_SLOTS
        self._program = find_program("vllm", "get it with `pip install vllm`")

    def command(self, socket: Path, slots: int) -> list[str]:
        flags = [_flag(name, value) for name, value in self._arguments.items() if name not in _NOT_PASSED]
        fixed = [f"--uds={socket}", f"--served-model-name={self.context.name}", f"--max-num-seqs={slots}"]
        return [self._program, "serve", self._arguments["model"], *filter(None, flags), *fixed]

    def environment(self) -> dict[str, str]:
        environment = {"VLLM_HOST_IP": "127.0.0.1"} | super().environment() | {"VLLM_NO_USAGE_STATS": "1"}
        if self.context.kind == "MODEL" and (gpus := self.context.parameters.get("GPU_DEVICE_IDS")):
            environment["CUDA_VISIBLE_DEVICES"] = gpus.replace(" ", "")
        return environment

    def translate(self, body: dict[str, Any], tenant: str) -> None:
        if refused := body.keys() & {"lora_name", "kv_transfer_params"}:
            raise InvalidRequest(f"the parameter {min(refused)!r} is not supported; leave it out")
        if tenant:  # The time to a first token would otherwise tell one tenant what another has asked.
            body["cache_salt"] = f"{tenant}/{body.get('cache_salt', '')}"


def _flag(name: str, value: Any) -> str:
    flag = name.replace("_", "-")
    if value in ("true", "false"):  # Triton's own examples write them as strings.
        value = value == "true"
    if value is None or (value is False and name in _WITHOUT_NEGATION):
        return ""
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag}={value if isinstance(value, str) else json.dumps(value)}"
