"""Measures the journal: what state costs, how fast a sequence recovers, its ceiling, and whether it stays flat."""

import contextlib
import hashlib
import itertools
import os
import queue
import signal
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import grpc
import numpy as np

from benchmarks import servers
from benchmarks.load import Measurement
from benchmarks.rounds import Plan, median, spread_of_ratios
from shoal_cluster.core.tensors import DTYPES, FLOAT_TYPES, Tensor
from shoal_cluster.core.witness import summary_of
from shoal_cluster.runtime.journal.engine import JournalEngine
from shoal_cluster.runtime.journal.sqlite import SqliteEngine
from shoal_cluster.runtime.journal.valkey import ValkeyEngine
from shoal_cluster.sequences.journal import Batch, Claim, Write
from shoal_protos import kserve_pb2 as pb
from tests.support.clients import Router, facts
from tests.support.models import option, write_model
from tests.support.stateful import DIGITS, IO, sequences, step
from tests.support.valkey import Valkey
from tests.support.waiting import eventually

TENSORS = """
max_batch_size: 64
input { name: "x" data_type: TYPE_INT32 dims: 1 }
output { name: "y" data_type: TYPE_INT32 dims: 1 }
"""
STATE = 'state { input_name: "old" output_name: "new" data_type: TYPE_INT32 dims: %d }'
CORRID = 'control_input { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }'
IN_TENSORS = """
    import time
    import shoal

    class Sum(shoal.Model):
        def infer(self, inputs):
            time.sleep(0.003)
            state = inputs["old"]
            state[:, :1] += inputs["x"]
            return {"y": state[:, :1], "new": state}
"""
IN_THE_MODEL = """
    import collections, time
    import numpy as np
    import shoal

    class Sum(shoal.Model):
        def load(self, context):
            self.states = collections.defaultdict(lambda: np.zeros(%d, np.int32))

        def infer(self, inputs):
            time.sleep(0.003)
            states = [self.states[key] for key in inputs["id"][:, 0].tolist()]
            for state, x in zip(states, inputs["x"]):
                state[:1] += x
            return {"y": np.stack([state[:1] for state in states])}

        def snapshot(self, sequence_id):
            return self.states[sequence_id].tobytes()

        def restore(self, sequence_id, snapshot):
            self.states[sequence_id] = np.frombuffer(snapshot, np.int32).copy()

        def sequence_ended(self, sequence_id, reason):
            del self.states[sequence_id]
"""
SIZES = (4096, 2**20)
ONE = np.int32(1).tobytes()


def run_steps(
    server: servers.Server, model: str, sequences: int, in_flight: int, keyed: bool = False
) -> Iterator[None]:
    """Takes the sequences in turn on one stream, and yields after each step, whose sum has been checked."""
    request = pb.InferRequest(model_name=model, inputs=[{"name": "x", "datatype": "INT32", "shape": [1, 1]}])
    request.raw_input_contents.append(ONE)
    outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def send(number: int) -> None:
        request.parameters["sequence_id"].int64_param = number % sequences + 1
        request.parameters["sequence_start"].bool_param = number < sequences
        request.parameters["request_id"].int64_param = (number + 1) * keyed
        outgoing.put(request.SerializeToString())

    with grpc.insecure_channel(server.grpc) as channel:
        replies = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")(iter(outgoing.get, None))
        for number in range(in_flight):
            send(number)
        try:
            for number, payload in enumerate(replies):
                reply = pb.StreamResponse.FromString(payload)
                if reply.infer_response.raw_output_contents != [(number // sequences + 1).to_bytes(4, "little")]:
                    raise RuntimeError(f"step {number} got {reply}")
                send(number + in_flight)
                yield
        finally:
            outgoing.put(None)
            for _ in replies:
                pass


def measure_state(server: servers.Server, model: str, seconds: float) -> Measurement:
    steps = run_steps(server, model, 64, 64)
    for _ in range(128):
        next(steps)
    count, began = 0, time.monotonic()
    while (elapsed := time.monotonic() - began) < seconds or count % 64:
        next(steps)
        count += 1
    steps.close()
    return Measurement.of([0.0] * count, elapsed, 0)


def write_sum(repository: str, where: str, mode: str, size: int) -> str:
    body, source = (STATE % (size // 4), IN_TENSORS) if where == "tensors" else (CORRID, IN_THE_MODEL % (size // 4))
    config = TENSORS + sequences(body, "oldest { max_candidate_sequences: 10000 }", 600)
    return write_model(repository, f"{where}_{mode}_{size}", config + option("shoal.recovery", mode), source).name


def by_state_size(plan: Plan) -> None:
    print("| State | Mode | 4 KiB, steps/s | 1 MiB, steps/s | 1 MiB ÷ 4 KiB |\n|---|---|--:|--:|--:|")
    for where in ("snapshots", "tensors"):
        with tempfile.TemporaryDirectory() as repository:
            models = {
                mode: [write_sum(repository, where, mode, size) for size in SIZES] for mode in ("replay", "exact")
            }
            with servers.shoal(Path(repository)) as server:
                for mode, names in models.items():
                    small, large = plan.interleave(
                        {name: partial(measure_state, server, name) for name in names}
                    ).values()
                    rates = " | ".join(f"{median(runs, 'per_second'):,.0f}" for runs in (small, large))
                    print(f"| {where} | `{mode}` | {rates} | {spread_of_ratios(large, small)} |", flush=True)


def kill_to_answer(plan: Plan) -> None:
    """Kills the owner of a sequence that has 100 logged steps, beside a second instance, and times the next step."""
    with tempfile.TemporaryDirectory() as repository:
        write_model(repository, "m", IO + sequences("") + "instance_group { count: 2 }", DIGITS.replace("10 * ", ""))
        with servers.shoal(Path(repository)) as server:
            router, seconds, owner = Router(server.http, server.grpc), [], 0
            client = router.grpc_client()
            for _ in range(plan.rounds):
                eventually(lambda dead=owner: len({i["pid"] for i in router.instances("m")} - {dead}) == 2)
                for turn in range(100):
                    owner = facts(step(client, "m", 1, 1, start=turn == 0))["pid"]
                began = time.monotonic()
                os.kill(owner, signal.SIGKILL)
                if (total := step(client, "m", 1, 1, end=True).as_numpy("y").item()) != 101:
                    raise RuntimeError(f"the sum is {total} after a kill")
                seconds.append(time.monotonic() - began)
    print(f"That takes **{statistics.median(seconds):.3f} s** ({min(seconds):.3f}-{max(seconds):.3f}).")


def measure_engine(engine: JournalEngine, seconds: float) -> Measurement:
    """Commits batches of 32 keyed steps, each with 100 bytes of input and 100 of answer, one batch after another."""
    model, scopes, data = os.urandom(4).hex(), [b"%d" % number for number in range(32)], os.urandom(100)

    def execute(operations: list) -> list:
        return engine.execute(Batch(model, 0, 1000, 2**28, operations)).results

    first = execute([Claim(scope, 0, "", 0, True, "t", "h", 60_000) for scope in scopes])[0].row.position
    latencies, began = [], time.monotonic()
    while (now := time.monotonic()) < began + seconds:
        count = len(latencies) // 32
        step = {"is_step": True, "truncate": count % 20 == 0, "record": data, "key": b"c%d" % count, "answer": data}
        if not all(execute([Write(scope, 0, "t", first + count, True, **step) for scope in scopes])):
            raise RuntimeError("the journal refused a write")
        latencies += [time.monotonic() - now] * 32
    return Measurement.of(latencies, now - began, 0)


def ceiling(plan: Plan) -> None:
    with contextlib.ExitStack() as stack:
        folders = (stack.enter_context(tempfile.TemporaryDirectory()) for _ in itertools.count())
        engines: dict[str, JournalEngine] = {
            "SQLite, temporary": SqliteEngine(f"{next(folders)}/journal", durable=False),
            "SQLite, `--journal PATH`": SqliteEngine(f"{next(folders)}/journal", durable=True),
        }
        for fsync in ("everysec", "always"):
            server = stack.enter_context(Valkey(next(folders), "--appendonly", "yes", "--appendfsync", fsync))
            engines[f"Redis, `appendfsync {fsync}`"] = ValkeyEngine(server.url)
        print("| Journal | Records/s | ms for a batch |\n|---|--:|--:|")
        for name, runs in plan.interleave({name: partial(measure_engine, e) for name, e in engines.items()}).items():
            rates = [run.per_second for run in runs]
            spread = f"{statistics.median(rates):,.0f} ({min(rates):,.0f}-{max(rates):,.0f})"
            print(f"| {name} | {spread} | {median(runs, 'p50_ms'):.2f} |")


def witness(plan: Plan, count: int = 50_257) -> None:
    """Times the summary of one step's logits, against a SHA-256 of the same bytes."""

    def measure(summarise: Callable[[], object], seconds: float) -> Measurement:
        calls = int(seconds * 2000)
        elapsed = timeit.timeit(summarise, number=calls)
        return Measurement.of([elapsed / calls] * calls, elapsed, 0)

    print("| Type | µs for a witness | Its rate ÷ SHA-256's |\n|---|--:|--:|")
    logits = np.random.default_rng(0).normal(size=count)
    for datatype in sorted(FLOAT_TYPES):
        tensor = Tensor(datatype, (count,), logits.astype(DTYPES[datatype]).tobytes())
        summaries = {"witness": partial(summary_of, tensor), "digest": partial(hashlib.sha256, tensor.data)}
        ours, digest = plan.interleave({name: partial(measure, each) for name, each in summaries.items()}).values()
        print(f"| {datatype} | {1e6 / median(ours, 'per_second'):.0f} | {spread_of_ratios(ours, digest)} |")


def memory(plan: Plan, total: int = 1_000_000) -> None:
    """The retry window is short, so that the table of keys reaches its steady size early."""
    with tempfile.TemporaryDirectory() as repository:
        model = write_sum(repository, "tensors", "exact", SIZES[0])
        with servers.shoal(Path(repository), "--retry-window-secs=10") as server:
            print("| Steps | Open sequences | PSS of all processes, MiB | Journal, MiB |\n|--:|--:|--:|--:|")
            for number, _ in zip(range(1, total + 1), run_steps(server, model, 10_000, 256, keyed=True), strict=False):
                if number % (total // 10) == 0:
                    status = Router(server.http, server.grpc).status()
                    sizes = f"{server.pss_mib():,.0f} | {status['journal']['bytes'] / 2**20:,.0f}"
                    print(f"| {number:,} | {status['models'][0]['sequences']:,} | {sizes} |", flush=True)
