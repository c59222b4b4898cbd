"""One request's way through an ensemble."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import msgspec

from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.errors import ShoalError
from shoal_cluster.pipelines.graph import Step, needed
from shoal_cluster.request import Cancel, Failure, Piece, Reply, Request, Response, Result, derived_key
from shoal_cluster.scheduling.ordering import InOrder, Place
from shoal_cluster.tensors import Shape, Tensor, fits
from shoal_cluster.trace import Trace

_OVERRIDES = {"sequence_id": "sequence_id", "sequence_start": "start", "sequence_end": "end"}


class Members(Protocol):
    def spec_of(self, step: Step) -> ModelSpec:
        """Raises ShoalError if the step's model is not being served."""

    def is_ready(self, step: Step) -> bool: ...

    def submit_step(self, step: Step, request: Request, reply: Reply, deadline: float) -> Cancel:
        """Raises ShoalError if the request is wrong."""


@dataclass(eq=False)
class Job:
    """What all the branches of one request share."""

    spec: ModelSpec
    steps: list[Step]
    members: Members
    request: Request
    reply: Reply
    deadline: float = math.inf
    ended: bool = False
    calls: dict[object, Cancel] = field(default_factory=dict)

    def start(self) -> None:
        request = self.request
        values: dict[str, Tensor | None] = {name: request.inputs.get(name) for name in self.spec.inputs}
        todo = needed(self.steps, request.outputs or self.spec.outputs)
        _Branch(self, request, values, todo, (), self._deliver).advance()

    def cancel(self) -> None:
        self.ended = True
        while self.calls:
            self.calls.popitem()[1]()

    def fail(self, failure: Failure) -> None:
        if not self.ended:
            self.cancel()
            self.reply(Failure(failure.code, f"in ensemble {self.spec.name!r}, {failure.message}"))

    def _deliver(self, result: Result) -> None:
        if not self.ended:
            self.ended = not isinstance(result, Piece)
            self.reply(result)


class _Branch:
    """Each response of a decoupled step starts a branch for the steps after it.

    Such a step runs only when nothing else can, so its branches find every other tensor there already. Its
    model gets leave to send more only as the branches' results are taken, which bounds them.
    """

    def __init__(
        self,
        job: Job,
        template: Request,
        values: dict[str, Tensor | None],
        todo: list[Step],
        path: tuple[int, ...],
        reply: Reply,
    ) -> None:
        self._job = job
        self._template = template
        self._values = values
        self._todo = todo
        self._path = path
        self._reply = reply
        self._running = self._forks = 0
        self._order: InOrder[tuple[Piece, bool]] = InOrder(self._hand_on)
        self._source_ended = False

    def advance(self) -> None:
        job = self._job
        try:
            while not job.ended and (step := self._next_step()):
                self._launch(step)
        except ShoalError as error:
            job.fail(Failure.of(error))
        if not job.ended and not self._running and not self._todo:
            self._running = 1  # A step that answers at once comes through here twice.
            wanted = {name: job.spec.outputs[name].shape for name in job.request.outputs or job.spec.outputs}
            outputs = {name: _adapt(tensor, wanted[name]) for name in wanted if (tensor := self._values[name])}
            self._reply(Response(outputs, None, job.spec.version))

    def _next_step(self) -> Step | None:
        ready = [step for step in self._todo if all(name in self._values for name in step.inputs.values())]
        plain = (step for step in ready if not self._job.members.spec_of(step).decoupled)
        return next(plain, None if self._running else next(iter(ready), None))

    def _launch(self, step: Step) -> None:
        job, member = self._job, self._job.members.spec_of(step)
        self._todo.remove(step)
        self._running += 1
        request = msgspec.structs.replace(
            self._template,
            inputs=_inputs_for(step, member, self._values),
            outputs=tuple(step.outputs),
            request_id=derived_key(job.spec.name, job.request, *self._path, step.position),
            trace=job.request.trace and Trace(),
            by_policy=_copies_for(step, member, job.request),
        )
        token = object()
        job.calls[token] = lambda: None
        cancel = job.members.submit_step(
            step, request, partial(self._hear, step, member.decoupled, token), job.deadline
        )
        if token in job.calls:
            job.calls[token] = cancel

    def _hear(self, step: Step, streaming: bool, token: object, result: Result) -> None:
        job = self._job
        if not isinstance(result, Piece):
            job.calls.pop(token, None)
        if isinstance(result, Failure):
            job.fail(result)
            return
        if job.request.trace and result.trace and not isinstance(result, Piece):
            job.request.trace.children.append(result.trace)
        values = {shared: result.outputs.get(own) for own, shared in step.outputs.items()}
        if changes := {_OVERRIDES[k]: v for k, v in (result.parameters or {}).items() if k in _OVERRIDES}:
            self._template = msgspec.structs.replace(self._template, **changes)
        if streaming:
            self._fork(values, result)
        else:
            self._values |= values
            self._running -= 1
            self.advance()

    def _fork(self, values: dict[str, Tensor | None], source: Response) -> None:
        taken = source.taken if isinstance(source, Piece) else lambda: None
        if source.outputs:
            self._forks += 1
            reply = partial(self._collect, self._order.reserve(), taken)
            path = (*self._path, -self._forks)
            _Branch(self._job, self._template, self._values | values, list(self._todo), path, reply).advance()
        else:
            taken()
        if not isinstance(source, Piece):
            self._source_ended = True
            self._end_if_drained(Response({}, None, self._job.spec.version))

    def _collect(self, place: Place[tuple[Piece, bool]], taken: Callable[[], None], result: Result) -> None:
        if isinstance(result, Piece):
            self._order.add(place, (result, False))
        elif isinstance(result, Response) and result.outputs:
            self._order.settle(place, (Piece.of(result, taken), True))
        else:
            self._order.settle(place)
            taken()
        self._end_if_drained(Response({}, None, self._job.spec.version))

    def _hand_on(self, item: tuple[Piece, bool]) -> None:
        piece, ends_its_branch = item
        if not (ends_its_branch and self._end_if_drained(Response(piece.outputs, None, piece.version))):
            self._reply(piece)

    def _end_if_drained(self, final: Response) -> bool:
        if drained := self._source_ended and not self._order:
            self._source_ended = False
            self._reply(final)
        return drained


def _inputs_for(step: Step, member: ModelSpec, values: dict[str, Tensor | None]) -> dict[str, Tensor]:
    return {
        own: _adapt(tensor, member.inputs[own].shape) if own in member.inputs else tensor
        for own, shared in step.inputs.items()
        if (tensor := values.get(shared))
    }


def _copies_for(step: Step, member: ModelSpec, request: Request) -> dict[str, dict[str, Tensor]] | None:
    copies = {policy: _inputs_for(step, member, dict(inputs)) for policy, inputs in (request.by_policy or {}).items()}
    return {policy: inputs for policy, inputs in copies.items() if inputs} or None


def _adapt(tensor: Tensor, wanted: Shape) -> Tensor:
    """Adds or removes a leading 1 between a model that batches and one that does not."""
    shapes = (tensor.shape, (1, *tensor.shape), *([tensor.shape[1:]] if tensor.shape[:1] == (1,) else []))
    return tensor.with_shape(next((shape for shape in shapes if fits(shape, wanted)), tensor.shape))
