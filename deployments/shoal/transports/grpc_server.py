"""Chooses the gRPC transport."""

import logging
from typing import Any

import grpc

from shoal.transports.grpc_aio import AioServer
from shoal.transports.grpc_methods import CallGuard, GrpcServer, Methods
from shoal.transports.grpc_probe import probe
from shoal.transports.reply_budget import ReplyBudget
from shoal_cluster.core.settings import Settings

_log = logging.getLogger(__name__)


def make_grpc_server(
    address: str, methods: Methods, guard: CallGuard, settings: Settings, credentials: Any, budget: ReplyBudget
) -> GrpcServer:
    """Returns a server on the transport that the settings name, or on `aio` if the completion queue does not work."""
    if settings.grpc_transport == "queue":
        try:
            from shoal.transports.grpc_queue import QueueServer, native_credentials

            native_credentials(credentials)
            probe(QueueServer)
        except Exception as error:
            _log.warning(
                "using the slower aio gRPC transport, because the completion queue of grpcio %s does not work as "
                "Shoal expects: %s",
                grpc.__version__,
                " ".join(f"{type(error).__name__}: {error}".split()),
            )
        else:
            return QueueServer(address, methods, guard, settings, credentials, budget)
    return AioServer(address, methods, guard, settings, credentials, budget)
