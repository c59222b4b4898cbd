"""Runs one request through the steps of an ensemble."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import msgspec

from shoal_cluster.config.ensemble import EnsembleStep, upstream_steps
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import Applied, ModelError, ShoalError
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import NOT_RUN, Failure, Parameters, Request, Response, Result, derive_key
from shoal_cluster.core.tensors import Shape, Tensor, fits
from shoal_cluster.core.trace import Trace
from shoal_cluster.scheduling.effects import Effects, Reach
from shoal_cluster.scheduling.ordering import ReorderBuffer, Reservation


class Members(Protocol):
    """The models that an ensemble's steps name."""

    def spec_of(self, step: EnsembleStep) -> ModelSpec:
        """Raises ShoalError if the step's model is not being served."""

    def is_ready(self, step: EnsembleStep) -> bool: ...

    def could_step(self, step: EnsembleStep) -> bool:
        """Says whether the step's model is of a kind that could reach a sequence."""

    def reach_of(self, step: EnsembleStep) -> Reach: ...

    def submit_step(self, step: EnsembleStep, request: Request, reply: Reply, deadline: float) -> None:
        """Raises ShoalError if the request is wrong."""


@dataclass(eq=False)
class EnsembleRun:
    """One request on its way through an ensemble."""

    spec: ModelSpec
    steps: list[EnsembleStep]
    members: Members
    request: Request
    emit: Callable[[Result], None]
    """Takes the ensemble's results. It is not called after the final one, or after `cancel`."""
    deadline: float = math.inf
    stepped: Callable[[bool], None] = lambda lets_next_in: None
    """Hears that a sequence has been sent a step, and whether the next request may follow before this one ends."""
    reply: Reply | None = None
    effects: Effects = field(default_factory=Effects)
    ended: bool = False
    is_void: bool = False
    """Whether it has said what it applied, so that a member that runs on must not reach a sequence."""
    called: bool = False
    """Whether any member has called another model."""
    hides_failure: bool = False
    calls: "dict[_StepReply, None]" = field(default_factory=dict)
    """The replies of the steps that are running."""
    failure: Failure | None = None
    """Why it has stopped, while it waits to hear what its open steps have done to sequences."""
    held: "set[_Branch]" = field(default_factory=set)
    """The branches that wait for their turn."""

    def start(self) -> None:
        request = self.request
        request.ensure_key()
        values: dict[str, Tensor | None] = {name: request.inputs.get(name) for name in self.spec.inputs}
        todo = upstream_steps(self.steps, request.outputs or self.spec.outputs)
        _Branch(self, request, values, todo, (), self._deliver, partial(self.stepped, True)).advance()

    @property
    def applied(self) -> Applied:
        """What it will have done to sequences if it stops now."""
        is_open = not self.request.barred and any(Reach.CALLS in self.members.reach_of(c.step) for c in self.calls)
        return Applied.UNKNOWN if is_open else self.effects.applied

    def cancel(self) -> None:
        self.is_void |= bool(self.calls) and self.applied is not Applied.UNKNOWN
        self.ended = True
        while self.calls:
            self.calls.popitem()[0].cancel()

    def fail(self, failure: Failure, branch: "_Branch") -> None:
        if self.ended:
            return
        branches = (branch, *self.held, *(call.branch for call in self.calls))
        unrun = (step for each in branches for step in each.todo)
        could_have_stepped = any(self.members.reach_of(step) & (Reach.STEPS | Reach.UNTRIED) for step in unrun)
        self.effects.missed |= failure.code in NOT_RUN or could_have_stepped
        self.failure = self.failure or failure
        # Once one sequence may have had the step, so must any that a member has yet to be seen to call.
        awaited = [call for call in self.calls if self.applied and self.members.could_step(call.step)]
        if awaited and not (self.request.barred or any(call.member.decoupled for call in awaited)):
            return
        failure = self.effects.explain(self.failure, self.applied)
        self.cancel()
        self.emit(msgspec.structs.replace(failure, message=f"in ensemble {self.spec.name!r}, {failure.message}"))

    def _deliver(self, response: Response) -> None:
        if not self.ended:
            self.ended, response.stepped = response.final, self.applied is not Applied.NO
            response.called, response.hides_failure = self.called, self.hides_failure
            self.emit(response)


class _StepReply(Reply):
    """Brings the results of one step back to the branch that started it."""

    branch: "_Branch"
    step: EnsembleStep
    member: ModelSpec

    def is_current(self, now: float) -> bool:
        return not self.branch.run.is_void and super().is_current(now)

    def note_effect(self) -> None:
        self.branch.run.effects.doubted = True
        super().note_effect()

    def write(self, result: Result) -> None:
        self.branch.receive(self, result)


class _Branch:
    """The steps that are still to run, with the tensors computed so far.

    Each response of a decoupled step starts a new branch for the steps after it. Such a step runs only when no other
    can, so its branches already have every other tensor. Its responses are acknowledged only as their branches'
    results are, which bounds the number of branches. Branches that could step a sequence take turns, as requests do.
    """

    def __init__(
        self,
        run: EnsembleRun,
        template: Request,
        values: dict[str, Tensor | None],
        todo: list[EnsembleStep],
        path: tuple[int, ...],
        emit: Callable[[Response], None],
        let_next_in: Callable[[], None],
    ) -> None:
        self.run = run
        self._template = template
        self._values = values
        self.todo = todo
        self._path = path
        self._emit = emit
        self._let_next_in = let_next_in
        self._turns: deque[_Branch] = deque()
        """Its branch whose turn it is, and those that wait."""
        self._running = self._forks = 0
        self._order: ReorderBuffer[tuple[Response, bool]] = ReorderBuffer(self._emit_in_order)
        self._source_ended = False

    def advance(self) -> None:
        """Starts every step whose inputs are there, and emits the outputs once no step is left."""
        run = self.run
        try:
            while not (run.ended or run.failure) and (step := self._next_step()):
                self._launch(step)
        except ShoalError as error:
            run.fail(Failure.of(error), self)
        if not (run.ended or run.failure or self._running) and not self.todo:
            self._running = 1  # A step that answers at once re-enters this method, and the outputs must go only once.
            wanted = {name: run.spec.outputs[name].shape for name in run.request.outputs or run.spec.outputs}
            outputs = {name: _adapt(tensor, wanted[name]) for name in wanted if (tensor := self._values[name])}
            self._emit(Response(outputs, None, run.spec.version))

    def receive(self, call: _StepReply, result: Result) -> None:
        run = self.run
        if result.final:
            run.calls.pop(call, None)
            was_step = isinstance(result, Failure) and Reach.STEPS in run.members.reach_of(call.step)
            run.effects.add(result, was_step=was_step)
        if isinstance(result, Failure):
            run.fail(result, self)
            return
        if run.failure:
            run.fail(run.failure, self)
            return
        run.called |= result.called
        run.hides_failure |= result.hides_failure
        if run.request.trace and result.trace and result.final:
            run.request.trace.children.append(result.trace)
        values = {shared: result.outputs.get(own) for own, shared in call.step.outputs.items()}
        if result.parameters:
            self._template = _with_sequence_parameters(self._template, result.parameters)
        if call.member.decoupled:
            self._fork(values, result)
        else:
            self._values |= values
            self._running -= 1
            self.advance()

    def _next_step(self) -> EnsembleStep | None:
        ready = [step for step in self.todo if all(name in self._values for name in step.inputs.values())]
        plain = (step for step in ready if not self.run.members.spec_of(step).decoupled)
        return next(plain, None if self._running else next(iter(ready), None))

    def _launch(self, step: EnsembleStep) -> None:
        run, member = self.run, self.run.members.spec_of(step)
        request = msgspec.structs.replace(
            self._template,
            inputs=_inputs_for(step, member, self._values),
            outputs=tuple(step.outputs),
            request_id=0,
            number=None,
            trace=run.request.trace and Trace(),
            by_policy=_policy_inputs_for(step, member, run.request),
        )
        derive_key(request, run.spec.name, run.request, *self._path, step.position)
        run.calls[call := _StepReply(self, step, member, outer=run.reply)] = None
        self.todo.remove(step)
        self._running += 1
        if request.sequence_id and not self._could_step():
            call.on_started = self._let_next_in
        try:
            run.members.submit_step(step, request, call, run.deadline)
        except ShoalError as error:
            call.send(Failure.of(error))
        if request.sequence_id and (member.stateful or member.is_ensemble):
            run.stepped(False)

    def _fork(self, values: dict[str, Tensor | None], source: Response) -> None:
        if source.outputs:
            self._open_branch(values, source)
        else:
            source.acknowledge()
        if source.final:
            self._source_ended = True
            self._end_if_drained({})
            self._let_next_in_if_clear()

    def _open_branch(self, values: dict[str, Tensor | None], source: Response) -> None:
        run, place = self.run, self._order.reserve()
        self._forks += 1

        def collect(response: Response) -> None:
            has_ended = response.final
            self._collect(place, source.on_acknowledge, response)
            if has_ended:
                pass_turn()

        def pass_turn() -> None:
            if self._turns and self._turns[0] is branch:
                self._turns.popleft()
                if self._turns:
                    run.held.remove(self._turns[0])
                    self._turns[0].advance()
                self._let_next_in_if_clear()

        path = (*self._path, -self._forks)
        branch = _Branch(run, self._template, self._values | values, list(self.todo), path, collect, pass_turn)
        if self._could_step():
            self._turns.append(branch)
        if len(self._turns) > 1:
            run.held.add(branch)
        else:
            branch.advance()

    def _let_next_in_if_clear(self) -> None:
        """Its source has ended, and every branch that is still open has let the next one in."""
        if self._source_ended and self._could_step() and not (self._turns or self.run.ended or self.run.failure):
            self._let_next_in()

    def _could_step(self) -> bool:
        return bool(self._template.sequence_id) and any(map(self.run.members.could_step, self.todo))

    def _collect(
        self, place: Reservation[tuple[Response, bool]], acknowledge_source: object, response: Response
    ) -> None:
        """Takes a response of a forked branch. The branch's final response is not yet the ensemble's final one."""
        if not response.final:
            self._order.add(place, (response, False))
        else:
            response.final, response.on_acknowledge = False, acknowledge_source
            if response.outputs:
                self._order.settle(place, (response, True))
            else:
                self._order.settle(place)
                response.acknowledge()
        self._end_if_drained({})

    def _emit_in_order(self, item: tuple[Response, bool]) -> None:
        response, ends_its_branch = item
        if not (ends_its_branch and self._end_if_drained(response.outputs)):
            self._emit(response)

    def _end_if_drained(self, outputs: dict[str, Tensor]) -> bool:
        """Emits the final response if the decoupled step and all its branches have ended, and says whether it did."""
        if drained := self._source_ended and not self._order:
            self._source_ended = False
            self._emit(Response(outputs, None, self.run.spec.version))
        return drained


def _with_sequence_parameters(request: Request, parameters: Parameters) -> Request:
    """As in Triton, a step's response can set the sequence ID and flags of the steps after it."""
    changed = msgspec.structs.replace(
        request,
        sequence_id=parameters.get("sequence_id", request.sequence_id),
        start=_flag(parameters, "sequence_start", request.start),
        end=_flag(parameters, "sequence_end", request.end),
    )
    if "sequence_id" in parameters:
        changed.check_types()
    return changed


def _flag(parameters: Parameters, name: str, default: bool) -> bool:
    if (value := parameters.get(name, default)) not in (0, 1):
        raise ModelError(f"a step's response has the parameter {name}={value!a:.80}; use true or false")
    return bool(value)


def _inputs_for(step: EnsembleStep, member: ModelSpec, values: dict[str, Tensor | None]) -> dict[str, Tensor]:
    return {
        own: _adapt(tensor, member.inputs[own].shape) if own in member.inputs else tensor
        for own, shared in step.inputs.items()
        if (tensor := values.get(shared))
    }


def _policy_inputs_for(step: EnsembleStep, member: ModelSpec, request: Request) -> dict[str, dict[str, Tensor]] | None:
    copies = {policy: _inputs_for(step, member, dict(inputs)) for policy, inputs in (request.by_policy or {}).items()}
    return {policy: inputs for policy, inputs in copies.items() if inputs} or None


def _adapt(tensor: Tensor, wanted: Shape) -> Tensor:
    """Adds or removes a leading 1 between a model that batches and one that does not."""
    shapes = (tensor.shape, (1, *tensor.shape), *([tensor.shape[1:]] if tensor.shape[:1] == (1,) else []))
    return tensor.with_shape(next((shape for shape in shapes if fits(shape, wanted)), tensor.shape))
