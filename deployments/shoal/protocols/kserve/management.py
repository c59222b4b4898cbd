"""The metadata, statistics, load, unload and settings calls, which the HTTP and gRPC APIs share."""

import importlib.metadata
from collections.abc import Mapping
from typing import Any

import msgspec

from shoal.protocols.kserve.grpc_codec import values_of
from shoal.protocols.parameters import flag
from shoal_cluster.config.spec import TensorSpec
from shoal_cluster.controller.client import ControllerClient
from shoal_cluster.core.errors import InvalidRequest, Unsupported
from shoal_cluster.core.settings import Settings
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.scheduling.statistics import Counts
from shoal_protos import kserve_pb2 as pb

_Duration = pb.ModelStatistics.Duration
_FILE = "file:"
_EXTENSIONS = (
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "system_shared_memory",
    "schedule_policy",
    "model_configuration",
    "binary_tensor_data",
    "parameters",
    "statistics",
    "trace",
    "logging",
)
_FIELDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}


def server_metadata(settings: Settings) -> pb.ServerMetadata:
    return pb.ServerMetadata(name=settings.id, version=importlib.metadata.version("shoal"), extensions=_EXTENSIONS)


def model_metadata(gateway: Gateway, model: str, version: str) -> pb.ModelMetadata:
    def describe(tensors: dict[str, TensorSpec]) -> list[pb.ModelMetadata.Tensor]:
        return [pb.ModelMetadata.Tensor(name=n, datatype=t.datatype, shape=t.shape) for n, t in tensors.items()]

    spec = gateway.resolve(model, version).spec
    return pb.ModelMetadata(
        name=model,
        versions=[version] if version else gateway.versions(model),
        platform=spec.config.platform or spec.config.backend,
        inputs=describe(spec.inputs),
        outputs=describe(spec.outputs),
    )


async def statistics(controller: ControllerClient, model: str, version: str) -> pb.StatisticsResponse:
    return pb.StatisticsResponse(model_stats=[_statistics(*row) for row in await controller.statistics(model, version)])


async def load(controller: ControllerClient, settings: Settings, model: str, parameters: Mapping[str, Any]) -> None:
    config = parameters.get("config")
    files = {name.removeprefix(_FILE): value for name, value in parameters.items() if name.startswith(_FILE)}
    if len(parameters) > len(files) + isinstance(config, str):
        raise InvalidRequest(f"load takes only the parameters 'config', as a string of JSON, and '{_FILE}PATH'")
    if not files:
        await controller.load(model, config)
    elif not settings.allow_file_upload:
        raise Unsupported("model files cannot be uploaded; put them in the repository, or use --allow-file-upload")
    elif config is None:
        raise InvalidRequest("uploaded files need the parameter 'config' too")
    else:
        try:
            contents = msgspec.convert(files, dict[str, bytes])  # This decodes base64 if the files came in JSON.
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"an uploaded file must be bytes, or base64 in JSON: {error}") from None
        await controller.load_upload(model, config, contents)


async def unload(controller: ControllerClient, model: str, parameters: Mapping[str, Any]) -> None:
    await controller.unload(model, dependents=flag("unload_dependents", parameters.get("unload_dependents", False)))


def _statistics(model: str, version: int, counts: Counts) -> pb.ModelStatistics:
    successes, computed = counts.successes, counts.successes - counts.cache_hits
    return pb.ModelStatistics(
        name=model,
        version=str(version),
        last_inference=counts.last_inference_ms,
        inference_count=counts.rows,
        execution_count=counts.executions,
        inference_stats=pb.ModelStatistics.Requests(
            success=_Duration(count=successes, ns=counts.success_ns),
            fail=_Duration(count=counts.failures, ns=counts.failure_ns),
            queue=_Duration(count=successes, ns=counts.queue_ns),
            compute_input=_Duration(count=computed, ns=counts.input_ns),
            compute_infer=_Duration(count=computed, ns=counts.infer_ns),
            compute_output=_Duration(count=computed, ns=counts.output_ns),
            cache_hit=_Duration(count=counts.cache_hits, ns=counts.cache_hit_ns),
            cache_miss=_Duration(count=counts.cache_misses, ns=counts.cache_miss_ns),
        ),
        batch_stats=[
            pb.ModelStatistics.Batches(
                batch_size=rows,
                compute_input=_Duration(count=batches.count, ns=batches.input_ns),
                compute_infer=_Duration(count=batches.count, ns=batches.infer_ns),
                compute_output=_Duration(count=batches.count, ns=batches.output_ns),
            )
            for rows, batches in sorted(counts.batches.items())
        ],
    )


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
