"""`shoal serve`, which starts a server and runs until it is stopped."""

import argparse
import contextlib
import io
import json
import logging
import math
import os
import shlex
import signal
import sys
from typing import Any
from urllib.parse import quote

from shoal.cli import tables
from shoal.cli.endpoint import RouterClient
from shoal.cli.flags import settings_from
from shoal.client.embedded import EMBEDDED_SETTINGS, EmbeddedRay
from shoal_cluster.core.errors import ShoalError
from shoal_cluster.repository import hub

_EXAMPLE_ELEMENTS = 32
_EXAMPLE_VALUES = {"BOOL": True, "BYTES": "hello"}


def run(options: argparse.Namespace) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if options.log_file:
        _write_output_to(options.log_file)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Otherwise a pipe gets what models print only at exit.
    settings = settings_from(options, **({} if options.address else EMBEDDED_SETTINGS))
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    os.environ.setdefault("RAY_COLOR_PREFIX", str(int(sys.stderr.isatty())))
    as_json = settings.log_format == "json"
    os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", str(int(as_json)))
    if not as_json:
        print("Starting Shoal...", file=sys.stderr)
    with contextlib.ExitStack() as cleanup, contextlib.suppress(KeyboardInterrupt):
        for source in () if options.address else settings.model:
            if not hub.is_local(source):
                hub.fetch(source)  # Here the progress bar has a terminal.
        if options.address:
            _join(options.address)
        else:
            cleanup.enter_context(EmbeddedRay(settings)).connect()
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has replaced the handler set above.
        from shoal.client.launch import Launch

        launch = Launch(settings)
        cleanup.callback(launch.stop)
        _announce(launch.start(), "https" if settings.tls_cert else "http")
        launch.wait()
    return 0


def _write_output_to(path: str) -> None:
    try:
        with open(path, "a") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
    except OSError as error:
        raise ShoalError(f"--log-file: cannot write {path}: {error.strerror}") from None


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise ShoalError(f"cannot join the Ray cluster at {address}: {error}") from None


def _announce(status: Any, scheme: str) -> None:
    tables.show_models(status)
    for protocol, label in (("http", "HTTP"), ("grpc", "gRPC"), ("metrics", "Metrics")):
        for address in dict.fromkeys(router[protocol] for router in status["routers"] if protocol in router):
            print(f"{label}  {address}")
    if http := status["routers"][0].get("http", "").replace("0.0.0.0", "127.0.0.1"):
        print(f"Status page  {scheme}://{http}/ui")
        with contextlib.suppress(ShoalError):  # There is no example for a server that wants credentials.
            print(f"\nTry it:\n  {_example(http, status)}\n")
    print("Shoal is ready. Ctrl-C stops it.", flush=True)


def _example(address: str, status: Any) -> str:
    """Returns a curl command for the first model whose inputs are short enough to type."""
    for model in (row["name"] for row in status["models"] if row["state"] == "READY"):
        path = f"/v2/models/{quote(model)}"
        metadata = RouterClient(f"http://{address}").call("GET", path)
        inputs = [tensor | {"shape": list(map(abs, tensor["shape"]))} for tensor in metadata["inputs"]]
        types = {tensor["datatype"] for tensor in (*inputs, *metadata["outputs"])}
        if body_of := _text_example(metadata):
            return shlex.join(["curl", f"{address}/v1/{body_of[0]}", "-d", json.dumps({"model": model} | body_of[1])])
        if sum(math.prod(tensor["shape"]) for tensor in inputs) > _EXAMPLE_ELEMENTS or types & {"FP16", "BF16"}:
            continue
        for tensor in inputs:
            tensor["data"] = [_EXAMPLE_VALUES.get(tensor["datatype"], 1)] * math.prod(tensor["shape"])
        body: dict[str, object] = {"inputs": inputs}
        config = RouterClient(f"http://{address}").call("GET", f"{path}/config")
        if config.get("model_transaction_policy", {}).get("decoupled"):
            continue
        if "sequence_batching" in config:
            body["parameters"] = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
        return shlex.join(["curl", f"{address}{path}/infer", "-d", json.dumps(body, separators=(",", ":"))])
    return shlex.join(["curl", "-X", "POST", f"{address}/v2/repository/index"])


def _text_example(metadata: Any) -> tuple[str, dict[str, str]] | None:
    names = {tensor["name"] for tensor in (*metadata["inputs"], *metadata["outputs"])}
    if {"text_input", "text_output"} <= names:
        return "completions", {"prompt": "Once upon a time"}
    return ("embeddings", {"input": "hello"}) if {"text_input", "embedding"} <= names else None
