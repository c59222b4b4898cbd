"""Defines a flag for each setting, spelled as Triton or TensorFlow Serving spells it."""

import argparse
import os
import sys
from functools import partial
from typing import Any

import msgspec.inspect

from shoal.cli.foreign_flags import add_foreign_flags, translate
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.host_policy import read_policies
from shoal_cluster.core.logs import printable
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tokens import VARIABLES

_FROM_TF_SERVING = (
    "model_name",
    "model_base_path",
    "model_config_file",
    "model_config_file_poll_wait_seconds",
    "file_system_poll_wait_seconds",
    "enable_batching",
    "batching_parameters_file",
    "enable_serialization_as_tensor_content",
)
_ALIASES = {"model_repository": ["--model-store", "--model-repo"], "grpc_port": ["--port"]} | {
    n: [f"--{n}"] for n in _FROM_TF_SERVING
}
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
            options = {"choices": kind.values, "type": partial(_choice, kind.values)}
        elif isinstance(kind, msgspec.inspect.BoolType):
            options = {"nargs": "?", "const": "true", "type": _switch, "metavar": "BOOL"}
        if field.default not in (msgspec.NODEFAULT, ""):
            summary += f" (default: {str(field.default).lower()})"
        flags = [f"--{field.name.replace('_', '-')}", *_ALIASES.get(field.name, [])]
        parser.add_argument(*flags, default=argparse.SUPPRESS, help=summary, **options)
    parser.add_argument("--rest_api_port", type=int, metavar="N", help="--http-port, except that 0 turns HTTP off")
    parser.add_argument(
        "--host-policy", action="append", default=[], metavar="NAME,SETTING=VALUE", help="may be repeated"
    )
    parser.add_argument("--host-policy-file", metavar="FILE", help="host policies as YAML")
    parser.add_argument("--log-file", metavar="FILE", help="append all output to this file")
    add_foreign_flags(parser)


def settings_from(options: argparse.Namespace, **defaults: object) -> Settings:
    given = {name: value for name, value in vars(options).items() if name in Settings.__struct_fields__}
    for warning in translate(options, given):
        print(f"WARNING {printable(warning)}", file=sys.stderr)
    if isinstance(verbose := given.get("log_verbose"), str):
        given["log_verbose"] = {"true": 1, "false": 0}.get(_switch(verbose), verbose)
    if options.rest_api_port is not None:
        given |= {"http_port": options.rest_api_port, "allow_http": options.rest_api_port != 0}
    if not given.keys() & {"model_repository", "model", "model_base_path", "model_config_file", "allow_graph_sessions"}:
        raise ConfigError(
            "there is nothing to serve; name a folder with --model-repository, or a hub's model with --model"
        )
    for name, variable in zip(("token_file", "admin_token_file"), VARIABLES, strict=True):
        if given.get(name) == "" and variable not in os.environ:  # An unset shell variable must not open the server.
            raise ConfigError(f"--{name.replace('_', '-')} is empty; name a file, or leave the flag out")
    if given.get("tenant_file") == "":
        raise ConfigError("--tenant-file is empty; name a file, or leave the flag out")
    policies = read_policies(options.host_policy_file, options.host_policy)
    return Settings.from_mapping(defaults | given | {"host_policies": policies})


def _switch(text: str) -> str:
    return _SWITCHES.get(text.lower(), text.lower())


def _choice(choices: tuple[Any, ...], text: str) -> str:
    return next((choice for choice in choices if choice.lower() == text.lower()), text)
