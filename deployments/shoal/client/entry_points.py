"""Defines `shoal.serve` and `shoal.connect`. A client that connects over gRPC never imports Ray."""

import contextlib
import functools
import logging
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

from shoal.client.connection import Connection, Remote, wait
from shoal.client.server import Server
from shoal.transports.tls import Tls
from shoal_cluster.core.errors import InvalidRequest, Unavailable
from shoal_cluster.core.settings import Settings


def serve(model_repository: str | os.PathLike[str] | Sequence[str] = (), **settings: Any) -> Server:
    """Starts a server in the Ray cluster that this process is connected to, or else in an embedded one.

    The keywords are the settings of `shoal serve`, with underscores. It returns when the models are loaded, and the
    server runs until the object is closed or the process ends.
    """
    from shoal.client.embedded import EMBEDDED_SETTINGS, EmbeddedRay

    is_connected = (ray := sys.modules.get("ray")) and ray.is_initialized()
    given = {"model_repository": model_repository} | settings
    checked = Settings.from_mapping(given if is_connected else EMBEDDED_SETTINGS | given)
    with contextlib.ExitStack() as cleanup:
        if not is_connected:
            cleanup.enter_context(EmbeddedRay(checked)).connect()
        from shoal.client.launch import Launch

        launch = Launch(checked)
        cleanup.callback(launch.stop)
        launch.start()
        return _open(checked.name, cleanup)


def connect(
    address: str | Sequence[str] | None = None,
    *,
    name: str = "shoal",
    retry_for_s: float = 20,
    token: str = "",
    tls: bool = False,
    tls_ca: str | os.PathLike[str] = "",
    tls_cert: str | os.PathLike[str] = "",
    tls_key: str | os.PathLike[str] = "",
) -> Server:
    """Attaches to a running server: by the gRPC address of one router or of several, or else as a Ray driver.

    Over gRPC, a call that finds no router or is refused as unavailable is repeated for up to `retry_for_s`. Keep
    that below the server's retry window. As a driver, it joins the Ray cluster of this machine if need be.

    `token` and the TLS options are for gRPC. Naming a file turns TLS on; `tls` alone trusts the public authorities.
    """
    if address is not None and not address:
        raise InvalidRequest("connect needs at least one address, or None for the Ray cluster")
    with contextlib.ExitStack() as cleanup:
        if address is None:
            _join_ray()
            return _open(name, cleanup)
        files = Tls(os.fspath(tls_cert), os.fspath(tls_key), os.fspath(tls_ca))
        addresses = (address,) if isinstance(address, str) else tuple(address)
        return _open(Remote(addresses, retry_for_s, token.strip(), files if tls or files != Tls() else None), cleanup)


def _join_ray() -> None:
    import ray

    try:
        if not ray.is_initialized():
            ray.init(address="auto", logging_level=logging.ERROR)
    except ConnectionError:
        raise Unavailable(
            "no Ray cluster runs here; for `shoal serve`, give its gRPC address, localhost:8001"
        ) from None


def _open(server: str | Remote, cleanup: contextlib.ExitStack) -> Server:
    connection = _connection(server)
    cleanup.callback(lambda: wait(connection.close()))
    if isinstance(server, str):
        wait(connection.status())  # This reports a missing server now, and not at the first request.
    owned = cleanup.pop_all()
    # A plain atexit handler would run after Python has stopped taking work for threads.
    threading._register_atexit(owned.close)  # type: ignore[attr-defined]
    return Server(connection, functools.partial(_unpickle_server, server), owned)


def _connection(server: str | Remote) -> Connection:
    """Makes a gRPC connection or, given a name, a connection to that server in this Ray cluster."""
    if isinstance(server, Remote):
        from shoal.client.remote import RemoteConnection

        return RemoteConnection(server)
    from shoal.client.in_cluster import ClusterConnection

    return ClusterConnection(server)


@functools.lru_cache(16)
def _unpickle_server(server: str | Remote) -> Server:
    """Unpickles a server. All the tasks of a worker share one connection, which none of them can close."""
    reconnect = functools.partial(_unpickle_server, server)
    return Server(_connection(server), reconnect, contextlib.ExitStack())
