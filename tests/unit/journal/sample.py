"""The sample journal that is kept for each format, so that later releases prove that they can still read it.

After raising JOURNAL_FORMAT, run `python -m tests.unit.journal.sample` to add one. Never change one that was released.
"""

import contextlib
import json
import sqlite3
import tempfile
from pathlib import Path

import numpy as np
import redis

from shoal_cluster.backends.stepping import ModelStepper
from shoal_cluster.core.request import KeyOrigin, Response
from shoal_cluster.repository.revision import content_of
from shoal_cluster.runtime.journal.sqlite import SqliteEngine
from shoal_cluster.runtime.journal.valkey import ValkeyEngine
from shoal_cluster.scheduling.validation import RequestValidator
from shoal_cluster.sequences import answers, stored
from shoal_cluster.sequences import journal as j
from shoal_cluster.sequences.executor import Executor, Job
from shoal_cluster.sequences.held import Held, Pending
from shoal_cluster.sequences.messages import Step
from shoal_cluster.sequences.recovery import RecoveryPolicy
from tests.support.models import write_model
from tests.support.specs import request_of, revisions_of, runner_of
from tests.support.valkey import Valkey
from tests.unit.journal.driver import Driver

FOLDER = Path(__file__).parent / "formats"
SESSION, CALLABLE = "a session's handle", 2**61 + 1

# The samples hold a digest of this config and this source, so neither may change.
CONFIG = """
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
output { name: "wide" data_type: TYPE_FP32 dims: 100 }
output { name: "counts" data_type: TYPE_INT64 dims: 100 }
sequence_batching {
  oldest {}
  state { input_name: "sum" output_name: "y" data_type: TYPE_FP32 dims: 1 }
}
"""
SOURCE = """
    import numpy as np
    import shoal

    class Sample(shoal.Model):
        count = 0

        def infer(self, inputs):
            self.count += 1
            y = inputs["sum"] + inputs["x"]
            return {"y": y, "wide": y * np.arange(100, dtype=np.float32), "counts": np.full((1, 100), self.count)}

        def snapshot(self, sequence_id):
            return bytes([self.count])

        def restore(self, sequence_id, snapshot):
            self.count = snapshot[0]
"""


def request_for(x, **fields):
    return request_of({"x": np.float32([[x]])}, **fields)


SEQUENCES = {
    "exact": [
        request_for(1, sequence_id=7, start=True, request_id=1),
        request_for(2, sequence_id=7, request_id="é", outputs=("y", "counts"), parameters={"b": 1.5, "a": True}),
    ],
    "replay": [
        request_for(1, sequence_id="s", start=True, request_id=-1, id="first", priority=2, timeout_us=3),
        request_for(2, sequence_id="s", request_id="derived", key_origin=KeyOrigin.DERIVED),
    ],
    "session": [request_for(3, sequence_id=9, request_id=42, session=answers.scope_of(0, SESSION).hex())],
}
STATELESS = request_for(5, request_id="stateless")
STREAM = [Response(STATELESS.inputs, {"n": 1}, 1, final=False), Response({}, None, 1)]


def identity_of(request):
    """Returns a request's scope, key and fingerprint, as a router finds them."""
    scope = answers.scope_of(request.sequence_id, SESSION if request.session else "")
    fingerprint = answers.fingerprint_of(request, CALLABLE if request.session else 0, 0)
    return scope, answers.key_of(request.request_id, request.key_origin), fingerprint


class Sequence:
    """One sequence on a fresh instance of the model."""

    def __init__(self, repository, sequence_id, mode="exact"):
        folder = write_model(repository, "m", CONFIG, SOURCE)
        self.content = content_of(revisions_of(folder)[0], folder)
        self.runner = runner_of(folder)
        self.stepper = ModelStepper(self.runner, folder, "")
        self.executor = Executor(self.stepper, RecoveryPolicy(mode, mode == "exact", 2**20))
        self.held = Held(None, sequence_id, False, 0, None)

    def run(self, request, starts=False):
        layout = RequestValidator(self.runner.spec).validate(request).layout
        return self._run(
            Pending(held=self.held, step=Step(stored.encode_request(request), layout=layout), starts=starts)
        )

    def replay(self, logged, starts):
        return self._run(Pending(held=self.held, step=Step(logged.request), logged=logged, starts=starts))

    def _run(self, pending):
        ((row,),) = self.stepper.batches(self.executor.prepare(Job([], [pending])), self.executor.refuse)
        (response,) = self.runner.run([row.request]).results
        self.stepper.take_state(row, response)
        self.executor.conclude(pending, [response], 0)
        return pending


def fill(journal, repository):
    for kind, requests in SEQUENCES.items():
        sequence = Sequence(repository, requests[0].sequence_id, "replay" if kind == "replay" else "exact")
        holder = str(j.Holder("deployment", sequence.content, 1, "instance"))
        journal.claim(
            f"1.router.{kind}", identity_of(requests[0])[0], holder=holder, max_sessions=int(kind == "session")
        )
        for request in requests:
            (scope, key, fingerprint), ran = identity_of(request), sequence.run(request, request is requests[0])
            journal.write(
                key,
                scope,
                fingerprint=fingerprint,
                answer=ran.answer,
                record=ran.record,
                truncate=ran.truncate,
                number=requests.index(request) + 1,
            )
    assert journal.do(j.SetCallable(answers.scope_of(0, SESSION), CALLABLE, stored.encode((("x",), ("y", "wide")))))
    assert journal.do(j.Keep(*identity_of(STATELESS), "router.1", stored.encode_results(STREAM), 0))
    assert journal.do(j.End(answers.scope_of(8), 0, "", 0, "cancelled"))
    journal.engine.close()


def main():
    path = FOLDER / f"{j.JOURNAL_FORMAT}.sqlite"
    assert not path.exists(), f"there is already a sample of format {j.JOURNAL_FORMAT}"
    with tempfile.TemporaryDirectory() as folder, Valkey(folder, "--appendonly", "yes") as server:
        fill(Driver(lambda wall: SqliteEngine(str(path), durable=True, wall=wall)), folder)
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.executescript("PRAGMA journal_mode = DELETE; PRAGMA page_size = 1024; VACUUM;")
        fill(Driver(lambda wall: ValkeyEngine(server.url, wall=wall)), folder)
        client = redis.Redis.from_url(server.url, protocol=2)
        dumps = {key.hex(): client.dump(key).hex() for key in sorted(client.keys())}
    path.with_suffix(".valkey.json").write_text(json.dumps(dumps, indent=0) + "\n")


if __name__ == "__main__":
    main()
