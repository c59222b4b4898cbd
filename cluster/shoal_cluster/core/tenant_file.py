"""Reads the YAML of --tenant-file. Each mistake is reported with its line."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.tenants import LOWEST_PRIORITY, Tenant
from shoal_cluster.core.tokens import digest, read_text, read_tokens

_Count = Annotated[int, msgspec.Meta(ge=1, lt=LOWEST_PRIORITY)]
_Positive = Annotated[float, msgspec.Meta(ge=1e-3, le=1e9)]
_Text = Annotated[str, msgspec.Meta(min_length=1)]
_FIELDS: dict[str, tuple[Any, str]] = {
    "token_file": (_Text, "the path of a file with a token on each line"),
    "weight": (_Positive, "a number above 0"),
    "priority": (_Count, "a whole number from 1, or lowest"),
    "max_requests_per_sec": (_Positive, "a number above 0"),
    "max_sequences": (_Count, "a whole number from 1"),
    "models": (list[_Text] | _Text, "a list of names"),
}


class TenantRules(msgspec.Struct, frozen=True):
    """All that the file says of one tenant."""

    tenant: Tenant
    tokens: frozenset[bytes]
    """Their digests."""
    max_requests_per_sec: float = 0
    models: frozenset[str] | None = None


class _Mistake(Exception):
    """What is wrong with one part of the file."""

    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def read_tenants(path: str) -> list[TenantRules]:
    """Raises ConfigError. A relative `token_file` is beside the file."""
    if not path:
        return []
    tenants: list[TenantRules] = []
    try:
        if (root := yaml.compose(read_text(path), yaml.SafeLoader)) is None:
            raise ConfigError(f"{path} names no tenant; write `NAME: {{token_file: PATH}}` for each")
        for name, key, value in _entries(root, "each tenant's name, with its settings below it"):
            rules = _rules_of(name, key, value, Path(path).expanduser().parent)
            if other := next((other for other in tenants if other.tokens & rules.tokens), None):
                raise _Mistake(key, f"tenant {name!r} has a token of {other.tenant.name!r}; give each its own")
            tenants.append(rules)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: this is not YAML: {error.problem}") from None
    except (_Mistake, yaml.YAMLError) as error:
        raise ConfigError(f"{path}, {error}") from None
    return tenants


def _entries(node: yaml.Node, expected: str) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    if not (isinstance(node, yaml.MappingNode) and node.value):
        raise _Mistake(node, f"write {expected}")
    seen = set()
    for key, value in node.value:
        if (name := str(key.value)) in seen:
            raise _Mistake(key, f"{name!r} comes twice; keep one")
        seen.add(name)
        yield name, key, value


def _rules_of(name: str, key: yaml.Node, node: yaml.Node, folder: Path) -> TenantRules:
    if not re.fullmatch(r"[\w.-]{1,64}", name):
        raise _Mistake(key, f"{name!r:.80} cannot name a tenant; use up to 64 letters, digits, dots and dashes")
    fields: dict[str, Any] = {}
    tokens: list[str] = []
    for field, label, value in _entries(node, f"the settings of tenant {name!r}, such as `token_file: PATH`"):
        if field not in _FIELDS:
            raise _Mistake(label, f"a tenant has no setting {field!r:.80}; use {', '.join(_FIELDS)}")
        kind, remedy = _FIELDS[field]
        try:
            is_lowest = (field, value.value) == ("priority", "lowest")
            fields[field] = LOWEST_PRIORITY if is_lowest else msgspec.convert(_texts_in(value), kind, strict=False)
            if field == "token_file":
                tokens = read_tokens(str(folder / Path(fields[field]).expanduser()), "")
        except msgspec.ValidationError:
            raise _Mistake(label, f"{field} of tenant {name!r} must be {remedy}") from None
        except ConfigError as error:
            raise _Mistake(label, str(error)) from None
    if not tokens:
        raise _Mistake(key, f"tenant {name!r} needs a token_file")
    tenant = Tenant(name, fields.get("weight", 1.0), fields.get("priority", 0), fields.get("max_sequences", 0))
    models = fields.get("models")
    allowed = None if models is None else frozenset([models] if isinstance(models, str) else models)
    return TenantRules(tenant, frozenset(map(digest, tokens)), fields.get("max_requests_per_sec", 0), allowed)


def _texts_in(node: yaml.Node) -> object:
    """Each value is read as text, so that a model may be called 007 or `no`."""
    if isinstance(node, yaml.SequenceNode):
        return [item.value if isinstance(item, yaml.ScalarNode) else None for item in node.value]
    return node.value if isinstance(node, yaml.ScalarNode) else None
