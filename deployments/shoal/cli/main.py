"""Parses the command line. Each command imports what it needs, so only `serve` imports Ray."""

import argparse
import importlib
import importlib.metadata
import re
import sys
from collections.abc import Sequence

from shoal.cli.flags import add_settings
from shoal_cluster.core.errors import ShoalError
from shoal_cluster.core.logs import printable

_CREDENTIALS = {
    "--token-file": "holds a bearer token; or set SHOAL_ADMIN_TOKEN or SHOAL_TOKEN",
    "--tls-ca": "the authority that signed the server's certificate",
    "--tls-cert": "this client's certificate, for mutual TLS",
    "--tls-key": "its key, unless that is in the same file",
}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    module, function = options.command.split(":")
    try:
        return int(getattr(importlib.import_module(f"shoal.cli.{module}"), function)(options))
    except ShoalError as error:
        print("\n".join(map(printable, f"shoal: {error}".split("\n"))), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shoal", description="One inference server on a Ray cluster.")
    version = f"shoal {importlib.metadata.version('shoal')}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, target: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(command=target)
        if target.startswith(("manage:", "bench:")):
            sub.add_argument("--url", default="localhost:8000", help="a router's HTTP address (default: %(default)s)")
            for flag, meaning in _CREDENTIALS.items():
                sub.add_argument(flag, default="", metavar="FILE", help=meaning)
        return sub

    serve = command("serve", "serve:run", "serve a model repository")
    serve.add_argument("--address", help="join this Ray cluster, or `auto`, instead of starting an embedded one")
    serve.add_argument("--version", action="version", version=version)
    add_settings(serve)

    check = command("check", "check:run", "validate a repository or a config without starting Ray")
    check.add_argument("paths", nargs="+", metavar="PATH", help="a repository, a model's folder or a .pbtxt file")

    status = command("status", "manage:status", "show models, instances, routers, nodes and host policies")
    status.add_argument("--json", action="store_true", help="print JSON instead of tables")

    load = command("load", "manage:load", "load or reload a model, and return when it serves everywhere")
    load.add_argument("model")
    load.add_argument("--config", metavar="FILE", help="a .pbtxt or .json file to use instead of config.pbtxt")

    bench = command("bench", "bench:run", "measure a model's throughput and latency on a running server")
    bench.add_argument("model")
    bench.add_argument(
        "--concurrency",
        type=_counts,
        default="1,4,16,64",
        metavar="N,...",
        help="numbers of clients (default: %(default)s)",
    )
    bench.add_argument("--seconds", type=float, default=3, metavar="N", help="for each of them (default: %(default)s)")
    bench.add_argument("--batch-size", type=_count, default=1, metavar="N", help="rows in a request (default: 1)")
    bench.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="INPUT:N,...",
        help="an input's dims; free ones are otherwise 16",
    )

    command("unload", "manage:unload", "unload a model").add_argument("model")
    traffic = command("traffic", "manage:traffic", "split the requests that name no version among loaded versions")
    traffic.add_argument("model")
    traffic.add_argument("weights", nargs="*", type=_weight, metavar="VERSION=WEIGHT", help="none for the config's")
    command("rollback", "manage:rollback", "end a rollout, or return to the previous revision").add_argument("model")
    command("stop", "manage:stop", "finish the accepted requests and stop the server")
    return parser


def _count(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _counts(text: str) -> tuple[int, ...]:
    return tuple(map(_count, text.split(",")))


def _weight(text: str) -> tuple[str, float]:
    if not (match := re.fullmatch(r"([0-9]+)=([0-9]*\.?[0-9]+)%?,?", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a version and its weight, such as 2=10")
    return str(int(match[1])), float(match[2])


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, dims = text.rpartition(":")
    return name, _counts(dims)
