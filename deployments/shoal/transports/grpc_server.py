"""Chooses the gRPC transport."""

from typing import Any

from shoal.transports.grpc_aio import AioServer
from shoal.transports.grpc_methods import CallGuard, GrpcServer, Methods
from shoal.transports.grpc_queue import QueueServer
from shoal_cluster.core.settings import Settings


def make_grpc_server(
    address: str, methods: Methods, guard: CallGuard, settings: Settings, credentials: Any
) -> GrpcServer:
    transport = QueueServer if settings.grpc_transport == "queue" else AioServer
    return transport(address, methods, guard, settings, credentials)
