"""Shoal's additions to a config: the `parameters` whose keys start with `shoal.`."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
import yaml

from shoal_cluster.config.document import Problem
from shoal_protos.model_config_pb2 import ModelConfig

_PREFIX = "shoal."
_Count = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
_Duration = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
Weights = dict[int, Annotated[float, msgspec.Meta(ge=0, le=1e9)]]
"""Each version's part of the requests that name none."""
TRAFFIC = "shoal.traffic"


class ModelOptions(msgspec.Struct, frozen=True):
    """The values of a config's `shoal.` parameters."""

    priority_aging_ms: _Duration | None = None
    max_priority_wait_ms: _Duration = 50
    check_outputs: bool = True
    max_execution_secs: _Duration | None = None
    max_consecutive_failures: _Count = 10
    max_open_streams: _Count = 4096
    min_instances: Annotated[int, msgspec.Meta(ge=0, le=2**31)] | None = None
    max_instances: _Count | None = None
    target_queue_ms: _Duration = 100
    scale_down_delay_secs: _Duration = 60
    runtime_env: dict[str, Any] = {}
    pad_inputs: dict[str, int | float] = {}
    trim_outputs: list[str] = []
    pad_buckets: list[_Count] = msgspec.field(default_factory=lambda: [16, 32, 64, 128, 256, 512])
    recovery: Literal["exact", "replay", "none"] | None = None
    max_replay_bytes: _Count = 64 * 2**20
    default_priority_level: _Count = 100
    max_backlog: Annotated[int, msgspec.Meta(ge=0)] = 10_000
    traffic: Weights = {}
    rollout_secs: _Duration | None = None
    rollout_max_latency_ms: _Duration | None = None

    @classmethod
    def of(cls, config: ModelConfig) -> "ModelOptions":
        return cls(**{name: _convert(name, text) for name, text in _shoal_parameters(config)})


_TYPES = {field.name: field.type for field in msgspec.structs.fields(ModelOptions)}


def option_problems(config: ModelConfig) -> Iterator[Problem]:
    values = {}
    for name, text in _shoal_parameters(config):
        key = _PREFIX + name
        if name not in _TYPES:
            known = ", ".join(_PREFIX + name for name in _TYPES)
            yield Problem(("parameters", key), f"unknown parameter {key!r}; use one of {known}")
            continue
        try:
            values[name] = _convert(name, text)
        except (msgspec.ValidationError, yaml.YAMLError) as error:
            yield Problem(("parameters", key), f"parameter {key!r} cannot be {text!r}: {error}")
    if values.get("min_instances", 0) > values.get("max_instances", math.inf):
        yield Problem(
            ("parameters", "shoal.min_instances"),
            "shoal.min_instances needs a shoal.max_instances that is at least as large",
        )
    if values.get("traffic") and not any(values["traffic"].values()):
        yield Problem(("parameters", TRAFFIC), f"{TRAFFIC} needs a weight above 0")
    if "rollout_max_latency_ms" in values and "rollout_secs" not in values:
        yield Problem(("parameters", "shoal.rollout_max_latency_ms"), "that bound needs shoal.rollout_secs")


def _shoal_parameters(config: ModelConfig) -> Iterator[tuple[str, str]]:
    for key in sorted(config.parameters):
        text = config.parameters[key].string_value
        if key == "shoal.replicate_state":  # Stored configs have this earlier name for `recovery: none`.
            if text.strip().lower() in ("false", "no", "off", "0") and "shoal.recovery" not in config.parameters:
                yield "recovery", "none"
        elif key.startswith(_PREFIX):
            yield key.removeprefix(_PREFIX), text


def _convert(name: str, text: str) -> Any:
    return msgspec.convert(yaml.safe_load(text), _TYPES[name], strict=False)
