"""Runs steps of sequences on any backend, with Triton's control inputs, implicit state and batch slots."""

import logging
import time
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import TypeAlias, cast

import msgspec
import numpy as np

from shoal_cluster.backends.runner import Runner
from shoal_cluster.backends.warmup import initial_states
from shoal_cluster.config.spec import wire_type
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.request import Failure, Request, Response, Result, SequenceId
from shoal_cluster.core.tensors import DTYPES, Shape, Tensor, pack_strings
from shoal_cluster.scheduling.messages import Timing
from shoal_cluster.scheduling.validation import RequestValidator
from shoal_cluster.sequences.holder import Stepped
from shoal_cluster.sequences.messages import Work, encode, encode_results
from shoal_protos.model_config_pb2 import Control

Tensors: TypeAlias = dict[str, Tensor]

_decode_request = msgspec.msgpack.Decoder(Request).decode
_decode_saved = msgspec.msgpack.Decoder(tuple[Tensors, bytes | None]).decode
_log = logging.getLogger(__name__)


class ModelStepper:
    """The adapter that turns a batch of sequence steps into requests for a runner, and saves their state."""

    def __init__(self, runner: Runner, model_folder: Path, policy: str) -> None:
        spec, batching = runner.spec, runner.spec.config.sequence_batching
        rows = (1,) if spec.max_batch_size else ()
        self._runner = runner
        self._policy = policy
        self._backend = runner.backend
        self._recoverable = runner.recoverable
        self._validator = RequestValidator(spec)
        self._is_direct = not batching.HasField("oldest")
        self._all_outputs = tuple(spec.outputs)
        self._states = {state.input_name: state.output_name for state in batching.state}
        self._initial = initial_states(spec, model_folder)
        self._controls = _Controls([(entry.name, entry.control[0]) for entry in batching.control_input], (*rows, 1))

    def begin(self, sequence_id: SequenceId, saved: bytes | None) -> Tensors | None:
        if saved is None:
            return dict(self._initial)
        tensors, snapshot = _decode_saved(saved)
        try:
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

    def step(self, batch: Sequence[tuple[Work, Tensors]]) -> tuple[Sequence[Stepped | Failure], Timing]:
        results: dict[int, Stepped | Failure] = {}
        now, epoch_s = time.monotonic(), time.time()
        # States that have grown to different shapes cannot share a batch, and the scheduler does not see them.
        groups: dict[Hashable, list[tuple[int, Request]]] = {}
        for index, (work, state) in enumerate(batch):
            request = _decode_request(work.request).for_policy(self._policy)
            request.arrive(now, epoch_s)
            request.sequence_id, request.start = work.sequence_id, work.number == 1
            if refusal := (self._check(request) if work.unchecked else None) or self._runner.fetch_inputs(request):
                results[index] = refusal
                continue
            request.inputs |= state
            self._controls.add(request, ready=True)
            groups.setdefault(tuple([tensor.shape for tensor in state.values()]), []).append((index, request))
        timing = Timing(len(batch) - len(results))
        for group in groups.values():
            asked = [request.outputs or self._all_outputs for _, request in group]
            produced = self._run([(batch[index][0].slot, request) for index, request in group], timing)
            for (index, _), outputs, own in zip(group, asked, produced, strict=True):
                results[index] = self._finish_step(*batch[index], outputs, own)
        return [results[index] for index in range(len(batch))], timing

    def _check(self, request: Request) -> Failure | None:
        try:
            self._validator.validate(request)
        except InvalidRequest as error:
            return Failure.of(error)
        return None

    def _run(self, steps: list[tuple[int, Request]], timing: Timing) -> Sequence[list[Result]]:
        requests = [request for _, request in steps]
        for request in requests if self._states else ():
            request.outputs = tuple(dict.fromkeys([*(request.outputs or self._all_outputs), *self._states.values()]))
        if self._is_direct:
            by_row = dict(steps)
            filler = self._filler(requests[0]) if len(steps) <= max(by_row) else requests[0]
            requests = [by_row.get(row, filler) for row in range(max(by_row) + 1)]
        results, outcome = self._runner.run_whole(requests)
        timing.input_ns += outcome.input_ns
        timing.infer_ns += outcome.infer_ns
        timing.output_ns += outcome.output_ns
        return [results[slot] for slot, _ in steps] if self._is_direct else results

    def _filler(self, like: Request) -> Request:
        inputs = {name: Tensor.zeros(tensor.datatype, tensor.shape) for name, tensor in like.inputs.items()}
        filler = Request(inputs, like.outputs, sequence_id=type(like.sequence_id)())
        self._controls.add(filler, ready=False)
        return filler

    def _finish_step(self, work: Work, state: Tensors, asked: tuple[str, ...], results: list[Result]) -> Stepped:
        if (succeeded := isinstance(results[-1], Response)) and self._states:
            for response in cast(list[Response], results):
                for input_name, output_name in self._states.items():
                    if tensor := response.outputs.get(output_name):
                        # The bytes are copied, because a view would keep the whole batch's output alive.
                        state[input_name] = Tensor(tensor.datatype, tensor.shape, bytes(tensor.data))
                response.outputs = {name: response.outputs[name] for name in asked if name in response.outputs}
        saved = self._save(work, state) if self._recoverable and not work.end else None
        return Stepped(encode_results(results), succeeded, saved)

    def _save(self, work: Work, state: Tensors) -> bytes | None:
        try:
            return encode((state, self._backend.snapshot(work.sequence_id) if self._backend.can_snapshot else None))
        except Exception:
            _log.exception("model %r could not snapshot a sequence, which a crash would lose", self._runner.spec.name)
            return None


class _Controls:
    """The control inputs that tell a model of a sequence's start, end, readiness and correlation ID."""

    def __init__(self, controls: list[tuple[str, Control]], shape: Shape) -> None:
        self._shape = shape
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
