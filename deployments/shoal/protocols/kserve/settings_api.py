"""Triton's trace and log settings calls, over HTTP and gRPC. A change holds for the whole cluster."""

from collections.abc import Mapping
from typing import Any

import msgspec

from shoal.protocols.kserve.grpc_codec import values_of
from shoal_cluster.controller.client import ControllerClient
from shoal_protos import kserve_pb2 as pb

_FIELDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}


async def log_settings(controller: ControllerClient, changes: Mapping[str, Any]) -> dict[str, Any]:
    return {"log_file": "", **msgspec.structs.asdict((await controller.change_live_settings("logs", "", changes)).logs)}


async def trace_settings(
    controller: ControllerClient, model: str, changes: Mapping[str, Any]
) -> dict[str, str | list[str]]:
    settings = msgspec.structs.asdict(
        (await controller.change_live_settings("traces", model, changes)).traces_of(model)
    )
    texts = {key: list(value) if isinstance(value, tuple) else str(value) for key, value in settings.items()}
    return {**texts, "trace_file": "", "trace_mode": "opentelemetry"}


async def log_settings_by_grpc(controller: ControllerClient, request: pb.LogSettings) -> pb.LogSettings:
    changes = {key: value for key, value in values_of(request.settings).items() if value is not None}
    settings = await log_settings(controller, changes)
    return pb.LogSettings(settings={key: pb.LogSettings.Value(**{_FIELDS[type(v)]: v}) for key, v in settings.items()})


async def trace_settings_by_grpc(controller: ControllerClient, request: pb.TraceSettings) -> pb.TraceSettings:
    changes = {key: v.value[0] if len(v.value) == 1 else v.value[:] or None for key, v in request.settings.items()}
    settings = await trace_settings(controller, request.model_name, changes)
    return pb.TraceSettings(
        settings={k: pb.TraceSettings.Values(value=v if isinstance(v, list) else [v]) for k, v in settings.items()}
    )
