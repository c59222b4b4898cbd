"""What TensorFlow Serving's calls do, whether they come by gRPC or by REST."""

from collections.abc import Sequence

from shoal.protocols.metadata import Origin, apply_metadata
from shoal_cluster.backends.tensorflow.tasks import Tasks
from shoal_cluster.controller.client import ControllerClient
from shoal_cluster.core.errors import InvalidRequest, NotFound, Unavailable
from shoal_cluster.core.request import Request, Response
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.homes import Scope
from shoal_cluster.routing.served_model import ServedModel
from shoal_cluster.scheduling.routing_table import IndexEntry
from shoal_protos import serving_pb2 as pb

_STATES = {"READY": pb.VersionStatus.AVAILABLE, "LOADING": pb.VersionStatus.LOADING}


class Service:
    def __init__(self, gateway: Gateway, controller: ControllerClient) -> None:
        self.gateway = gateway
        self.controller = controller

    def resolve(self, named: pb.ModelSpec) -> ServedModel:
        _require_name(named)
        if named.version_label:
            return self.gateway.resolve_label(named.name, named.version_label)
        try:
            return self.gateway.resolve(named.name, str(named.version.value) if named.HasField("version") else "")
        except Unavailable as error:  # Triton's word for a version that was unloaded.
            raise NotFound(str(error)) from None

    async def run(self, served: ServedModel, named: pb.ModelSpec, request: Request, origin: Origin) -> Response:
        apply_metadata(request, origin)
        return await self.gateway.infer(served, request, origin.deadline, scope_of(named))

    async def run_tasks(self, tasks: Sequence[pb.Task], examples: pb.Input, origin: Origin) -> list[pb.TaskResult]:
        if not tasks:
            raise InvalidRequest("there is no task; send at least one")
        served = self.resolve(first := tasks[0].model_spec)
        for named in (task.model_spec for task in tasks[1:]):
            if named.name == first.name and scope_of(named).pinned and not self._names(named, served):
                raise InvalidRequest(f"the first task runs on version {served.spec.version}; name that in all, or none")
        planned = Tasks(served.spec, tasks, examples, self.gateway.settings.grpc_max_input_size)
        return planned.results(await self.run(served, first, planned.request, origin))

    async def status(self, named: pb.ModelSpec) -> pb.StatusResponse:
        _require_name(named)
        statuses = (await self.statuses()).get(named.name, [])
        if not (wanted := [s for s in statuses if not named.HasField("version") or s.version == named.version.value]):
            raise NotFound(f"model {named.name!r} has no {'such version' if statuses else 'versions'}")
        return pb.StatusResponse(model_version_status=wanted)

    async def statuses(self) -> dict[str, list[pb.VersionStatus]]:
        """Of every version seen so far, newest first."""
        found: dict[str, list[pb.VersionStatus]] = {}
        for entry in await self.controller.index():
            if entry.state:
                found.setdefault(entry.name, []).insert(0, _status_of(entry))
        return found

    def _names(self, named: pb.ModelSpec, served: ServedModel) -> bool:
        return named.version_label in served.info.version_labels or (
            named.HasField("version") and named.version.value == served.spec.version
        )


def scope_of(named: pb.ModelSpec) -> Scope:
    return Scope(pinned=named.HasField("version") or bool(named.version_label))


def _require_name(named: pb.ModelSpec) -> None:
    if not named.name:
        raise InvalidRequest("the request names no model; set model_spec.name")


def _status_of(entry: IndexEntry) -> pb.VersionStatus:
    failed = entry.state == "UNAVAILABLE" and entry.reason != "unloaded"
    status = pb.Status(error_code=pb.Status.UNKNOWN, error_message=entry.reason) if failed else pb.Status()
    state = _STATES.get(entry.state, pb.VersionStatus.END)
    return pb.VersionStatus(version=int(entry.version or 0), state=state, status=status)
