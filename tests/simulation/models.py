"""The simulated models. `history` answers a step with all its sequence's steps, so a lost or doubled one shows."""

import functools

from shoal_cluster.backends.base import Backend, ModelContext
from shoal_cluster.backends.triton_python.calls import ParentBatch
from shoal_cluster.core.errors import Code, ModelError, Unavailable
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Failure, Request, Response
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.routing.scope import Scope
from tests.simulation.network import Future
from tests.support.specs import spec_of

MODEL_FAILED = "the model failed"
_TENSORS = """max_batch_size: 2
    input { name: "x" data_type: TYPE_UINT8 dims: -1 } output { name: "y" data_type: TYPE_UINT8 dims: -1 }"""
_SEQUENCES = """sequence_batching {{ max_sequence_idle_microseconds: {idle_s}000000
    oldest {{ max_candidate_sequences: {slots} max_queue_delay_microseconds: 30000 }} }}"""
_BATCHING = "dynamic_batching {{ max_queue_delay_microseconds: 100000 }}"
_MEMBER = """step {{{{ model_name: "{}" model_version: -1
    input_map {{{{ key: "x" value: "{}" }}}} output_map {{{{ key: "y" value: "{}" }}}} }}}}"""
_CONFIGS = {
    "history": _SEQUENCES + " model_transaction_policy {{ decoupled: {decoupled} }}",
    "echo": _BATCHING,
    "ensemble": 'platform: "ensemble" ensemble_scheduling {{ max_inflight_requests: 2 '
    + (_MEMBER.format("echo", "x", "between") + _MEMBER.format("history", "between", "y") + " }}"),
    "caller": 'backend: "python" ' + _BATCHING,
    "stateful_caller": 'backend: "python" ' + _SEQUENCES,
}


@functools.cache
def spec_for(model, version, **options):
    spec = spec_of(f"{_TENSORS} {_CONFIGS[model].format(**options)}", version)
    spec.name = spec.config.name = model
    return spec


def tensor_of(data):
    return Tensor("UINT8", (1, len(data)), bytes(data))


class Model(Backend):
    """A model that takes a while, and numbers its runs so that a second run of a request shows."""

    def __init__(self, instance, spec):
        super().__init__(spec.config, ModelContext())
        self.instance, self.spec, self.world, self.random = instance, spec, instance.world, instance.clock.random
        self.memory = {}

    def load(self, spec):
        pass

    def run(self, requests, execution):
        self.compute()
        return [self.response(request.inputs["x"].data) for request in requests]

    def compute(self):
        self.instance.thread.sleep(self.random.random() * (0.1 if self.random.random() < 0.95 else 1))

    def response(self, data, final=True):
        return Response({"y": tensor_of(data)}, {"run": next(self.world.numbers)}, final=final)

    def snapshot(self, sequence_id):
        return self.memory.get(sequence_id, b"")

    def restore(self, sequence_id, snapshot):
        self.memory[sequence_id] = snapshot

    def sequence_ended(self, sequence_id, reason):
        self.memory.pop(sequence_id, None)


class History(Model):
    """It appends two bytes for each step: the input, and noise if the model is not deterministic."""

    def run(self, requests, execution):
        assert len({request.sequence_id for request in requests}) == len(requests), "a batch has a sequence twice"
        results = []
        for index, request in enumerate(requests):
            step = bytes([*request.inputs["x"].data, self.random.randrange(256) * self.world.noisy])
            self.memory[request.sequence_id] = (b"" if request.start else self.memory[request.sequence_id]) + step
            results.append(self.response(self.memory[request.sequence_id]))
            if self.spec.decoupled:
                execution.emit(index, self.response(self.memory[request.sequence_id], final=False))
        self.compute()
        for index, result in enumerate(results) if self.spec.decoupled else ():
            self.instance.call_later(self.random.random() * 0.1, execution.emit, index, result)
        return [None] * len(results) if self.spec.decoupled else results


class Caller(Model):
    """It passes each request on to `history`, as the step that its parameters describe. Now and then it raises."""

    def run(self, requests, execution):
        batch, results = ParentBatch(self.spec.name, requests, execution), []
        self.compute()
        for request in requests:
            call, answer = Request(request.inputs, **request.parameters), Future(self.instance.thread)
            try:
                batch.give_key("history", call)
            except Unavailable as error:
                raise ModelError(f"{MODEL_FAILED}: {error}") from None
            self.instance.call_soon(self.instance.submit, "history", call, CallbackReply(answer.set_result), Scope())
            result = answer.result()
            failed = isinstance(result, Failure)
            results.append(Failure(Code.INTERNAL, f"{MODEL_FAILED}: {result.message}") if failed else result)
        self.compute()
        if not self.spec.stateful and self.random.random() < 0.05:
            self.world.faults.add("raise")
            raise ModelError(MODEL_FAILED)
        return results


BACKENDS = {"history": History, "echo": Model, "caller": Caller, "stateful_caller": Caller}
