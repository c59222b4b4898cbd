"""The simulated models. `history` answers a step with all its sequence's steps, so a lost or doubled one shows."""

import functools
import json

import numpy as np

from shoal_cluster.backends.base import Backend, ModelContext, OwnState
from shoal_cluster.backends.iterations import Iterations
from shoal_cluster.backends.triton_python.parents import ParentBatch
from shoal_cluster.core.errors import Code, ModelError, Unavailable
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Failure, Request, Response
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.routing.scope import Scope
from tests.simulation.network import Future
from tests.support.models import option
from tests.support.specs import spec_of

POISON, REJECTED = 200, 201
"""`history` raises on the first, and `echo` on the second."""
CALLERS = {"caller": "history", "stateful_caller": "history", "outer": "caller", "driver": "history"}
"""The model that each calling model calls."""
DRIVEN_STEPS = 6

_TENSORS = """max_batch_size: 2
    input { name: "x" data_type: TYPE_FP32 dims: -1 } output { name: "y" data_type: TYPE_FP32 dims: -1 }"""
_SEQUENCES = """sequence_batching {{ max_sequence_idle_microseconds: {idle_s}000000
    oldest {{ max_candidate_sequences: {slots} max_queue_delay_microseconds: 30000 }} }}"""
_BATCHING = "dynamic_batching {{ max_queue_delay_microseconds: 100000 }}"
_MEMBER = """step {{{{ model_name: "{}" model_version: -1
    input_map {{{{ key: "x" value: "{}" }}}} output_map {{{{ key: "y" value: "{}" }}}} }}}}"""
_PYTHON = 'backend: "python" '


def _ensemble(*models):
    names = ["x", *(f"after {model}" for model in models[:-1]), "y"]
    members = "".join(_MEMBER.format(*step) for step in zip(models, names, names[1:], strict=False))
    return 'platform: "ensemble" ensemble_scheduling {{ max_inflight_requests: 2 ' + members + " }}"


_CONFIGS = {
    "history": _SEQUENCES + " model_transaction_policy {{ decoupled: {decoupled} }}",
    "echo": _BATCHING,
    "ensemble": _ensemble("echo", "history", "echo"),
    "postprocessed": _ensemble("history", "python_echo"),
    "preprocessed": _ensemble("python_echo", "history"),
    "python_echo": _PYTHON + _BATCHING,
    "deep": _ensemble("echo", "outer"),
    "caller": _PYTHON + _BATCHING,
    "outer": _PYTHON + _BATCHING,
    "driver": _PYTHON + _BATCHING,
    "stateful_caller": _PYTHON + _SEQUENCES,
}


@functools.cache
def spec_for(model, version, mode, max_log_bytes, **options):
    recovery = option("shoal.max_replay_bytes", max_log_bytes) + (option("shoal.recovery", mode) if mode else "")
    recovery += option("shoal.target_queue_ms", 1)  # Sequences then keep moving to instances that have fewer.
    spec = spec_of(f"{_TENSORS} {_CONFIGS[model].format(**options)} {recovery}", version)
    spec.name = spec.config.name = model
    return spec


def tensor_of(values):
    return Tensor.from_array(np.float32([values]))


def values_in(tensor):
    return np.frombuffer(tensor.data, np.float32).round().astype(int).tolist()


class Model(Backend):
    """A model that takes a while, and numbers its runs so that a second run of a request shows."""

    def __init__(self, instance, spec):
        super().__init__(spec.config, ModelContext())
        self.instance, self.spec, self.world, self.random = instance, spec, instance.world, instance.clock.random
        self.own_state, self.can_snapshot = OwnState.POSSIBLE, self.world.has_snapshots
        self.memory = {}

    def load(self, spec):
        pass

    def compute(self):
        self.instance.thread.sleep(self.random.random() * (0.1 if self.random.random() < 0.95 else 1))

    def response(self, values, final=True):
        """Each run rounds in its own way, as batches of other sizes do."""
        rounded = np.float32(values) * (1 + 1e-5 * self.random.random())
        parameters = {"run": next(self.world.numbers), "padding": "." * self.world.padding_bytes}
        return Response({"y": tensor_of(rounded)}, parameters, final=final)

    def fail(self, requests, why):
        self.world.note(f"{self.spec.name} raised", [request.id for request in requests])
        raise ModelError(why)

    def snapshot(self, sequence_id):
        return json.dumps(self.memory.get(sequence_id, [])).encode()

    def restore(self, sequence_id, snapshot):
        self.memory[sequence_id] = json.loads(snapshot)

    def sequence_ended(self, sequence_id, reason):
        self.memory.pop(sequence_id, None)


class Echo(Model):
    def run(self, requests, execution):
        self.compute()
        inputs = [values_in(request.inputs["x"]) for request in requests]
        if [REJECTED] in inputs:
            self.fail(requests, "it is rejected")
        responses = list(map(self.response, inputs))
        for response, values in zip(responses, inputs, strict=True):
            response.outputs["y"] = tensor_of(values)  # A member's input must be the same in each run.
        return responses


class History(Model):
    """It appends two numbers for each step: the input, and noise if the model is not deterministic."""

    def run(self, requests, execution):
        results = self.advance(requests)
        for index, request in enumerate(requests) if self.spec.decoupled else ():
            execution.emit(index, self.response(self.memory[request.sequence_id], final=False))
        self.compute()
        for index, result in enumerate(results) if self.spec.decoupled else ():
            self.instance.call_later(self.random.random() * 0.1, execution.emit, index, result)
        return [None] * len(results) if self.spec.decoupled else results

    def advance(self, requests):
        """It raises only after it has changed the state of the steps before the poison."""
        assert len({request.sequence_id for request in requests}) == len(requests), "a batch has a sequence twice"
        for request in requests:
            (value,) = values_in(request.inputs["x"])
            if value == POISON:
                self.fail(requests, "it is poison")
            before = [] if request.start else self.memory[request.sequence_id]
            self.memory[request.sequence_id] = [*before, value, self.random.randrange(256) * self.world.noisy]
        return [self.response(self.memory[request.sequence_id]) for request in requests]


class IterativeHistory(History):
    """Each step takes two turns of the model's loop, in which only one step may be at a time if the world says so."""

    def __init__(self, instance, spec):
        super().__init__(instance, spec)
        spec.overlaps_steps = False
        self.iterations = Iterations(spec, lambda stream: None, self.turn, max_rows=self.world.rows_at_once)

    def run(self, requests, execution):
        return self.iterations.add(requests, execution)

    def turn(self, streams):
        self.compute()
        fresh = [stream for stream in streams if stream.state is None]
        if any(values_in(stream.request.inputs["x"]) == [POISON] for stream in fresh):
            self.world.note("history raised", [stream.request.id for stream in streams])
        self.advance([stream.request for stream in fresh])
        for stream in streams:
            stream.state = stream not in fresh
            stream.emit(self.response(self.memory[stream.sequence_id], final=stream.state))


class Caller(Model):
    """It passes each request on towards `history`, as the step that its parameters describe. Now and then it raises."""

    BAD_LUCK = 0.03

    def run(self, requests, execution):
        batch = ParentBatch(self.spec.name, requests, [execution])
        self.compute()
        results = [self.serve(batch, request) for request in requests]
        self.compute()
        if not self.spec.stateful and self.random.random() < self.BAD_LUCK:
            self.fail(requests, "it is unlucky")
        return results

    def serve(self, batch, request):
        if CALLERS[self.spec.name] == "history":
            return self.call(batch, Request(request.inputs, id=request.id, **request.parameters))
        return self.call(batch, Request(request.inputs, id=request.id, parameters=request.parameters))

    def call(self, batch, call):
        """As most models do, it passes on only the text of an error."""
        target, answer = CALLERS[self.spec.name], Future(self.instance.thread)
        batch.propagate_to(call, self.instance.name)
        try:
            (calls,) = batch.begin_call(target, call)
        except Unavailable as error:
            return Failure(Code.INTERNAL, str(error))
        self.instance.call_soon(
            self.instance.submit, target, call, CallbackReply(answer.set_result), Scope(tether=calls.tether_of(call))
        )
        calls.end(call, result := answer.result())
        if isinstance(result, Failure):
            return Failure(Code.INTERNAL, result.message)
        return Response(result.outputs, result.parameters)


class Driver(Caller):
    """One request drives a whole sequence, which may take longer than the retry window."""

    def serve(self, batch, request):
        for step in range(DRIVEN_STEPS):
            flags = {"start": step == 0, "end": step == DRIVEN_STEPS - 1}
            call = Request({"x": tensor_of([step])}, id=request.id, sequence_id=request.id, **flags)
            if isinstance(result := self.call(batch, call), Failure):
                break
            self.instance.thread.sleep(request.parameters["pause_s"] * (not flags["end"]))
        return result


def model_for(instance, spec):
    if spec.name == "history":
        return (IterativeHistory if instance.world.streaming == "iterative" else History)(instance, spec)
    return {"echo": Echo, "python_echo": Echo, "driver": Driver}.get(spec.name, Caller)(instance, spec)
