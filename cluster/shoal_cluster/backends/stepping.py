"""Turns steps of sequences into requests for any backend, with Triton's control inputs, implicit state and slots."""

import logging
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from shoal_cluster.backends.base import OwnState
from shoal_cluster.backends.runner import Runner
from shoal_cluster.backends.warmup import initial_states
from shoal_cluster.config.spec import ModelSpec, wire_type
from shoal_cluster.core.errors import ConfigError, InvalidRequest
from shoal_cluster.core.request import Failure, Request, Response, SequenceId
from shoal_cluster.core.tensors import DTYPES, Shape, Tensor, pack_strings
from shoal_cluster.scheduling.validation import RequestValidator
from shoal_cluster.sequences import stored
from shoal_cluster.sequences.held import Pending
from shoal_cluster.sequences.recovery import RecoveryPolicy
from shoal_protos.model_config_pb2 import Control

Tensors: TypeAlias = dict[str, Tensor]

_log = logging.getLogger(__name__)


class Controls:
    """The control inputs that tell a model of a sequence's start, end, readiness and correlation ID."""

    def __init__(self, spec: ModelSpec) -> None:
        controls = [(entry.name, entry.control[0]) for entry in spec.config.sequence_batching.control_input]
        self._shape = shape = (1, 1) if spec.max_batch_size else (1,)
        self._ids = [(n, wire_type(c.data_type)) for n, c in controls if c.kind == Control.CONTROL_SEQUENCE_CORRID]
        flags = {c.kind: (n, _false_true(c, shape)) for n, c in controls if c.kind != Control.CONTROL_SEQUENCE_CORRID}
        kinds = (Control.CONTROL_SEQUENCE_START, Control.CONTROL_SEQUENCE_END, Control.CONTROL_SEQUENCE_READY)
        self._flags = [(position, *flags[kind]) for position, kind in enumerate(kinds) if kind in flags]

    def add(self, request: Request, *, ready: bool) -> None:
        values = (request.start, request.end, ready)
        for position, name, tensors in self._flags:
            request.inputs[name] = tensors[values[position]]
        for name, datatype in self._ids:
            if isinstance(sequence_id := request.sequence_id, str):
                data = pack_strings([sequence_id.encode()])
            else:
                data = sequence_id.to_bytes(8, "little")[: DTYPES[datatype].itemsize]
            request.inputs[name] = Tensor(datatype, self._shape, data)


def _false_true(control: Control, shape: Shape) -> list[Tensor]:
    if control.int32_false_true:
        values = np.array(control.int32_false_true, np.int32)
    elif control.fp32_false_true:
        values = np.array(control.fp32_false_true, np.float32)
    else:
        values = np.array(control.bool_false_true, np.bool_)
    return [Tensor.from_array(np.full(shape, value)) for value in values]


class BatchRow(NamedTuple):
    """One request of a batch, with its step and the outputs that the client asked for. A filler has no step."""

    request: Request
    pending: Pending | None = None
    asked: tuple[str, ...] = ()


class ModelStepper:
    """The adapter that turns a batch of sequence steps into requests for a runner, and saves their state."""

    def __init__(self, runner: Runner, model_folder: Path, policy: str) -> None:
        spec, batching = runner.spec, runner.spec.config.sequence_batching
        self._runner = runner
        self._policy = policy
        self._backend = runner.backend
        self._validator = RequestValidator(spec)
        self._is_direct = not batching.HasField("oldest")
        self._all_outputs = tuple(spec.outputs)
        self._states = {state.input_name: state.output_name for state in batching.state}
        self._initial = initial_states(spec, model_folder)
        self._controls = Controls(spec)

    def begin(self, sequence_id: SequenceId, saved: bytes | None) -> Tensors | None:
        if saved is None:
            return dict(self._initial)
        try:
            tensors, snapshot = stored.decode_state(saved)
            if snapshot is not None:
                self._backend.restore(sequence_id, snapshot)
        except Exception:
            _log.exception("model %r could not restore a sequence", self._runner.spec.name)
            return None
        return tensors

    def end(self, sequence_id: SequenceId, reason: str) -> None:
        try:
            self._backend.sequence_ended(sequence_id, reason)
        except Exception:
            _log.exception("model %r failed in sequence_ended", self._runner.spec.name)

    def save(self, sequence_id: SequenceId, state: Tensors) -> bytes | None:
        try:
            return stored.encode_state(
                state, self._backend.snapshot(sequence_id) if self._backend.can_snapshot else None
            )
        except Exception:
            _log.exception("model %r could not snapshot a sequence, which a crash would lose", self._runner.spec.name)
            return None

    def batches(self, steps: Sequence[Pending], refuse: Callable[[Pending, Failure], None]) -> list[list[BatchRow]]:
        """Returns the batches in which the steps can run. The others are passed to `refuse`."""
        now, epoch_s = time.monotonic(), time.time()
        # States that have grown to different shapes cannot share a batch, and the scheduler does not see them.
        groups: dict[Hashable, dict[int, BatchRow]] = {}
        for pending in steps:
            held, request = pending.held, stored.decode_request(pending.step.request).for_policy(self._policy)
            request.sequence_id, request.start = held.sequence_id, pending.starts
            if pending.logged:  # Nobody waits for a replay.
                request.timeout_us, request.deadline, request.trace, request.callers = 0, None, None, ()
            if refusal := self._complete(pending, request):
                refuse(pending, refusal)
                continue
            request.arrive(now, epoch_s)
            row = BatchRow(request, pending, request.outputs or self._all_outputs)
            if self._states:
                request.inputs |= held.state
                request.outputs = tuple(dict.fromkeys([*row.asked, *self._states.values()]))
            self._controls.add(request, ready=True)
            groups.setdefault(tuple([tensor.shape for tensor in held.state.values()]), {})[held.slot] = row
        return [self._in_slots(rows) if self._is_direct else list(rows.values()) for rows in groups.values()]

    def take_state(self, row: BatchRow, response: Response) -> None:
        """Moves the new state out of a response."""
        if self._states and row.pending and (state := row.pending.held.state) is not None:
            for input_name, output_name in self._states.items():
                if tensor := response.outputs.get(output_name):
                    # The bytes are copied, because a view would keep the whole batch's output alive.
                    state[input_name] = Tensor(tensor.datatype, tensor.shape, bytes(tensor.data))
        if self._states:
            response.outputs = {name: response.outputs[name] for name in row.asked if name in response.outputs}

    def _complete(self, pending: Pending, request: Request) -> Failure | None:
        """Checks a request if its router could not, and fetches its inputs from the object store."""
        try:
            if pending.step.unchecked:
                self._validator.validate(request)
        except InvalidRequest as error:
            return Failure.of(error)
        has_references = any(tensor.reference for tensor in request.inputs.values())
        if refusal := self._runner.fetch_inputs(request):
            return refusal
        if has_references:
            pending.step.request = stored.encode_request(request)  # The objects will be gone by the time of a replay.
        return None

    def _in_slots(self, rows: dict[int, BatchRow]) -> list[BatchRow]:
        filler = like = next(iter(rows.values()))
        if len(rows) <= max(rows):
            inputs = {name: Tensor.zeros(tensor.datatype, tensor.shape) for name, tensor in like.request.inputs.items()}
            filler = BatchRow(Request(inputs, like.request.outputs, sequence_id=type(like.request.sequence_id)()))
            self._controls.add(filler.request, ready=False)
        return [rows.get(slot, filler) for slot in range(max(rows) + 1)]


def recovery_policy(runner: Runner) -> RecoveryPolicy:
    """Raises ConfigError if the config asks for more than the model allows."""
    options = runner.spec.options
    visible = _has_visible_state(runner)
    if options.recovery == "exact" and not visible:
        raise ConfigError(
            f"model {runner.spec.name!r}: shoal.recovery cannot be exact, because the model keeps its state to itself; "
            "move all of it to the state tensors of sequence_batching, add snapshot and restore methods, or use replay"
        )
    mode = options.recovery or ("exact" if visible else "replay")
    return RecoveryPolicy(mode, visible, options.max_replay_bytes)


def _has_visible_state(runner: Runner) -> bool:
    """A model that declares state is taken to have no other, unless its file shows otherwise."""
    backend = runner.backend
    if backend.own_state is OwnState.POSSIBLE:
        return backend.can_snapshot or bool(runner.spec.state_outputs)
    return backend.own_state is OwnState.NONE
