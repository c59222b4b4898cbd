"""The commands that talk to a running server."""

import argparse
import json
import sys
import threading
import time
from pathlib import Path
from urllib.parse import quote

from shoal.cli import tables
from shoal.cli.endpoint import RouterClient
from shoal_cluster.config.document import Document, to_json
from shoal_cluster.core.errors import ConfigError, ShoalError, Unavailable
from shoal_cluster.core.logs import printable

_POLL_S = 0.25


def status(options: argparse.Namespace) -> int:
    answer = RouterClient.of(options).call("GET", "/shoal/status")
    if options.json:
        print(json.dumps(answer, indent=2))
    else:
        tables.show_status(answer)
    return 0


def load(options: argparse.Namespace) -> int:
    parameters = {"config": _read_config(options.model, options.config)} if options.config else {}
    done = threading.Event()
    threading.Thread(target=_show_progress, args=(RouterClient.of(options), options.model, done), daemon=True).start()
    try:
        RouterClient.of(options).call("POST", _model_path(options.model, "load"), {"parameters": parameters})
    finally:
        done.set()
    print(f"loaded {options.model}")
    return 0


def unload(options: argparse.Namespace) -> int:
    if options.model not in (entry["name"] for entry in RouterClient.of(options).call("POST", "/v2/repository/index")):
        raise ShoalError(f"there is no model {options.model!r}; `shoal status` lists them")
    RouterClient.of(options).call("POST", _model_path(options.model, "unload"))
    print(f"unloaded {options.model}")
    return 0


def traffic(options: argparse.Namespace) -> int:
    RouterClient.of(options).call(
        "POST", f"/shoal/models/{quote(options.model, safe='')}/traffic", dict(options.weights)
    )
    return _show_model(options)


def rollback(options: argparse.Namespace) -> int:
    RouterClient.of(options).call("POST", f"/shoal/models/{quote(options.model, safe='')}/rollback")
    return _show_model(options)


def _show_model(options: argparse.Namespace) -> int:
    answer = RouterClient.of(options).call("GET", "/shoal/status")
    tables.show_models(answer | {"models": [row for row in answer["models"] if row["name"] == options.model]})
    return 0


def stop(options: argparse.Namespace) -> int:
    RouterClient.of(options).call("POST", "/shoal/stop")
    try:
        while True:
            time.sleep(_POLL_S)
            RouterClient.of(options).call("GET", "/v2/health/live")
    except Unavailable:
        print("stopped")
    return 0


def _model_path(model: str, action: str) -> str:
    return f"/v2/repository/models/{quote(model, safe='')}/{action}"


def _read_config(model: str, path: str) -> str:
    try:
        document = Document.from_file(model, path, Path(path).read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    return document.text if path.endswith(".json") else json.dumps(to_json(document.parse()))


def _show_progress(endpoint: RouterClient, model: str, done: threading.Event) -> None:
    shown = set()
    while not done.wait(_POLL_S):
        try:
            instances = endpoint.call("GET", "/shoal/status")["instances"]
        except ShoalError:
            continue
        for instance in instances:
            line = f"{instance['name']}: {instance['detail']}"
            if instance["model"] == model and instance["detail"] and line not in shown:
                shown.add(line)
                print(printable(line), file=sys.stderr)
