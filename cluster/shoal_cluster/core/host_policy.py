"""Host policies: which nodes an instance may run on, what it reserves there, and what it is bound to."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from shoal_cluster.core.errors import ConfigError

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class HostPolicy(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The placement constraints, reservations and CPU and memory binding of a group of instances."""

    numa_node: Annotated[int, msgspec.Meta(ge=0, lt=1024)] | None = None
    cpu_cores: str | int | None = None
    """The cores to bind to, written as ranges such as "0-3,8-11"."""
    labels: dict[str, str] = {}
    accelerator_type: str | None = None
    resources: dict[str, _Amount] = {}
    cpus: _Amount = 0
    gpus: _Amount = 0
    memory: str | int = 0
    """The memory to reserve, in bytes or with a unit, as in "4GiB"."""

    def __post_init__(self) -> None:
        self.cores()
        self.memory_bytes()
        if self.gpus > 1 and self.gpus % 1:
            raise ValueError(f"gpus is {self.gpus}; use a fraction of one GPU or a whole number")

    def __hash__(self) -> int:
        return hash(msgspec.json.encode(self, order="sorted"))

    def cores(self) -> set[int]:
        cores: set[int] = set()
        for item in [] if self.cpu_cores is None else str(self.cpu_cores).split(","):
            match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", item.strip())
            if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
                raise ValueError(f"cpu-cores is {self.cpu_cores!r}; write ranges such as 0-3,8-11")
            cores.update(span)
        return cores

    def memory_bytes(self) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", str(self.memory))
        if not match:
            raise ValueError(f"memory is {self.memory!r}; write bytes or a size such as 4GiB")
        return int(float(match[1]) * _UNITS[match[2] or ""])


def parse_selector(selector: str) -> tuple[list[str], bool]:
    """Returns the values in a label selector of Ray's (a, !a, in(a,b) or !in(a,b)), and whether it excludes them."""
    listed = selector.removeprefix("!")
    values = listed[3:-1].split(",") if listed.startswith("in(") else [listed]
    return [value.strip() for value in values], selector.startswith("!")


def read_policies(path: str | None, flags: Iterable[str]) -> dict[str, HostPolicy]:
    """Reads the policies of a YAML file, then applies flags of the form NAME,SETTING=VALUE on top of them."""
    written = _read_file(path) if path else {}
    for flag in flags:
        match = re.fullmatch(r"([^,]+),([^=]+)=(.*)", flag)
        if not match:
            raise ConfigError(f"--host-policy={flag}: write NAME,SETTING=VALUE, as in fast,cpu-cores=0-3")
        name, setting, value = match.groups()
        table, dot, key = setting.partition(".")
        if dot:
            written.setdefault(name, {}).setdefault(table, {})[key] = value
        else:
            written.setdefault(name, {})[setting] = value
    return {name: make_policy(name, settings) for name, settings in written.items()}


def make_policy(name: str, settings: dict[str, Any]) -> HostPolicy:
    try:
        fields = {key.replace("-", "_"): value for key, value in settings.items()}
        if isinstance(labels := fields.get("labels"), dict):  # A value may have been parsed as a number or bool.
            fields["labels"] = {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in labels.items()}
        return msgspec.convert(fields, HostPolicy, strict=False)
    except msgspec.ValidationError as error:
        known = ", ".join(field.replace("_", "-") for field in HostPolicy.__struct_fields__)
        raise ConfigError(f"host policy {name!r}: {error}. The settings are {known}") from None


def _read_file(path: str) -> dict[str, dict[str, Any]]:
    try:
        # Every scalar stays text until its field's type is known, so a label "true" or "010" is kept.
        written = yaml.load(Path(path).read_bytes(), yaml.BaseLoader)
        return msgspec.convert(written or {}, dict[str, dict[str, Any]])
    except (OSError, yaml.YAMLError, msgspec.ValidationError) as error:
        raise ConfigError(f"{path} must map each host policy's name to its settings: {error}") from None
