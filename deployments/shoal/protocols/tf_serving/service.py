"""Carries out TensorFlow Serving's calls, whether they come by gRPC or by REST."""

from collections.abc import Sequence

from shoal.protocols.parameters import Origin, apply_metadata
from shoal.transports.offload import helpers
from shoal_cluster.backends.tensorflow.tasks import Tasks
from shoal_cluster.controller.client import ControllerClient
from shoal_cluster.core.errors import InvalidRequest, NotFound, Unavailable
from shoal_cluster.core.request import Request, Response
from shoal_cluster.core.tensors import size_of
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.scope import Scope
from shoal_cluster.routing.served_model import ServedModel
from shoal_cluster.scheduling.routing_table import IndexEntry
from shoal_protos import serving_pb2 as pb

_STATES = {"READY": pb.VersionStatus.AVAILABLE, "LOADING": pb.VersionStatus.LOADING}


class Service:
    """The model lookup, inference and status calls that TensorFlow Serving's gRPC and REST APIs share."""

    def __init__(self, gateway: Gateway, controller: ControllerClient) -> None:
        self.gateway = gateway
        self.controller = controller

    def resolve(self, model_spec: pb.ModelSpec) -> ServedModel:
        _require_name(model_spec)
        if model_spec.version_label:
            return self.gateway.resolve_label(model_spec.name, model_spec.version_label)
        try:
            return self.gateway.resolve(
                model_spec.name, str(model_spec.version.value) if model_spec.HasField("version") else ""
            )
        except Unavailable as error:  # An unloaded version is UNAVAILABLE in Triton, but NOT_FOUND here.
            raise NotFound(str(error)) from None

    def choose(self, model_spec: pb.ModelSpec, origin: Origin | None = None) -> ServedModel:
        """Applies the traffic's weights now, as a request is built from its version's own signatures."""
        served, key = self.resolve(model_spec), origin and origin.metadata("idempotency-key")
        return served if scope_of(model_spec).pinned else self.gateway.by_weight(served, key)

    async def run(self, served: ServedModel, model_spec: pb.ModelSpec, request: Request, origin: Origin) -> Response:
        apply_metadata(request, origin, served)
        return await self.gateway.infer(served, request, origin.deadline, scope_of(model_spec), origin)

    async def run_tasks(self, tasks: Sequence[pb.Task], examples: pb.Input, origin: Origin) -> list[pb.TaskResult]:
        if not tasks:
            raise InvalidRequest("there is no task; send at least one")
        served = self.choose(first := tasks[0].model_spec, origin)
        for model_spec in (task.model_spec for task in tasks[1:]):
            if (
                model_spec.name == first.name
                and scope_of(model_spec).pinned
                and not self._refers_to(model_spec, served)
            ):
                raise InvalidRequest(f"the first task runs on version {served.spec.version}; name that in all, or none")
        size_bytes, limit = examples.ByteSize(), self.gateway.settings.grpc_max_input_size
        planned = await helpers.decode(size_bytes, Tasks, served.spec, list(tasks), examples, limit)
        response = await self.run(served, first, planned.request, origin)
        return await helpers.run(size_of(response.outputs), planned.results, response)

    async def status(self, model_spec: pb.ModelSpec) -> pb.StatusResponse:
        _require_name(model_spec)
        statuses = (await self.statuses()).get(model_spec.name, [])
        if not (
            wanted := [
                s for s in statuses if not model_spec.HasField("version") or s.version == model_spec.version.value
            ]
        ):
            raise NotFound(f"model {model_spec.name!r} has no {'such version' if statuses else 'versions'}")
        return pb.StatusResponse(model_version_status=wanted)

    async def statuses(self) -> dict[str, list[pb.VersionStatus]]:
        """Returns, for each model, the status of every version seen so far, newest first."""
        found: dict[str, list[pb.VersionStatus]] = {}
        for entry in await self.controller.index():
            if entry.state:
                found.setdefault(entry.name, []).insert(0, _status_of(entry))
        return found

    def _refers_to(self, model_spec: pb.ModelSpec, served: ServedModel) -> bool:
        return model_spec.version_label in served.info.version_labels or (
            model_spec.HasField("version") and model_spec.version.value == served.spec.version
        )


def scope_of(model_spec: pb.ModelSpec) -> Scope:
    return Scope(pinned=model_spec.HasField("version") or bool(model_spec.version_label), is_chosen=True)


def _require_name(model_spec: pb.ModelSpec) -> None:
    if not model_spec.name:
        raise InvalidRequest("the request names no model; set model_spec.name")


def _status_of(entry: IndexEntry) -> pb.VersionStatus:
    failed = entry.state == "UNAVAILABLE" and entry.reason != "unloaded"
    status = pb.Status(error_code=pb.Status.UNKNOWN, error_message=entry.reason) if failed else pb.Status()
    state = _STATES.get(entry.state, pb.VersionStatus.END)
    return pb.VersionStatus(version=int(entry.version or 0), state=state, status=status)
