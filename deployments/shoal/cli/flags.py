"""A flag for each setting, spelled as Triton spells it."""

import argparse
from typing import Any

import msgspec.inspect

from shoal_cluster.errors import ConfigError
from shoal_cluster.host_policy import read_policies
from shoal_cluster.settings import Settings

_ALIASES = {"model_repository": ["--model-store"]}
_SWITCHES = {"yes": "true", "on": "true", "no": "false", "off": "false"}


def add_settings(parser: argparse.ArgumentParser) -> None:
    described: Any = msgspec.inspect.type_info(Settings)
    for field in described.fields:
        if not isinstance(field.type, msgspec.inspect.Metadata):
            continue
        kind, summary = field.type.type, (field.type.extra_json_schema or {})["description"]
        options: dict[str, Any] = {"metavar": "N" if hasattr(kind, "ge") else "TEXT"}
        if isinstance(kind, msgspec.inspect.ListType):
            options["action"], summary = "append", f"{summary}; may be repeated"
        elif isinstance(kind, msgspec.inspect.LiteralType):
            options = {"choices": kind.values}
        elif isinstance(kind, msgspec.inspect.BoolType):
            options = {"nargs": "?", "const": "true", "type": _switch, "metavar": "BOOL"}
        if field.default not in (msgspec.NODEFAULT, ""):
            summary += f" (default: {str(field.default).lower()})"
        flags = [f"--{field.name.replace('_', '-')}", *_ALIASES.get(field.name, [])]
        parser.add_argument(*flags, default=argparse.SUPPRESS, help=summary, **options)
    parser.add_argument(
        "--host-policy", action="append", default=[], metavar="NAME,SETTING=VALUE", help="may be repeated"
    )
    parser.add_argument("--host-policy-file", metavar="FILE", help="host policies as YAML")


def settings_from(options: argparse.Namespace, **defaults: object) -> Settings:
    given = {name: value for name, value in vars(options).items() if name in Settings.__struct_fields__}
    if not given.get("model_repository"):
        raise ConfigError("there is nothing to serve; name a folder with --model-repository")
    policies = read_policies(options.host_policy_file, options.host_policy)
    return Settings.from_mapping(defaults | given | {"host_policies": policies})


def _switch(text: str) -> str:
    return _SWITCHES.get(text.lower(), text.lower())
