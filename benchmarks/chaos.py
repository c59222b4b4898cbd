"""Kills, pauses and misuses a server on three nodes under load, and counts the steps that were lost or doubled."""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
from tritonclient.utils import InferenceServerException

from tests.support import hostile
from tests.support.clients import Router, infer, journals_in
from tests.support.cluster import Cluster
from tests.support.models import XY, option, write_model
from tests.support.pipelines import ensemble
from tests.support.stateful import sequences
from tests.support.valkey import Valkey
from tests.support.waiting import eventually

TENSORS = """
max_batch_size: 64
input { name: "x" data_type: TYPE_INT64 dims: 1 }
output { name: "y" data_type: TYPE_INT64 dims: 2 }
"""
STATE = 'state { input_name: "previous" output_name: "y" data_type: TYPE_INT64 dims: 2 }'
CONTROLS = """
control_input { name: "start" control { kind: CONTROL_SEQUENCE_START bool_false_true: [false, true] } }
control_input { name: "ready" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } }
"""
# A sequence's state is the count and a polynomial hash of its inputs, which TorchScript can compute in 64 bits.
FACTOR = 1_000_003
PRIME = 2**42 - 11
HEADER = f"""
    import json
    import numpy as np
    import triton_python_backend_utils as pb

    def link(count, digest, x):
        return count + 1, (digest * {FACTOR} + x) % {PRIME}
"""
EXACT = """
    import shoal

    class Chain(shoal.Model):
        def infer(self, inputs):
            rows = zip(inputs["previous"].tolist(), inputs["x"][:, 0].tolist())
            return {"y": np.array([link(*previous, x) for previous, x in rows])}
"""
REPLAYED = """
    class TritonPythonModel:
        chains = {}

        def execute(self, requests):
            for request in requests:
                previous = (0, 0) if request.flags() & 1 else self.chains[request.correlation_id()]
                self.chains[request.correlation_id()] = link(*previous, request.inputs()[0].as_numpy().item())
            chains = [self.chains[request.correlation_id()] for request in requests]
            return [pb.InferenceResponse([pb.Tensor("y", np.array([chain]))]) for chain in chains]
"""
CALLER = """
    class TritonPythonModel:
        def execute(self, requests):
            (request,) = requests
            asked = {"chain": request.correlation_id(), "first": request.flags()} | json.loads(request.parameters())
            call = pb.InferenceRequest(
                model_name="exact", inputs=request.inputs(), requested_output_names=["y"],
                correlation_id=asked["chain"], flags=asked["first"],
            )
            return [call.exec()]
"""
NESTED = """
    class TritonPythonModel:
        def execute(self, requests):
            calls = [
                pb.InferenceRequest(
                    model_name="caller", inputs=request.inputs(), requested_output_names=["y"],
                    parameters=request.parameters(),
                )
                for request in requests
            ]
            return [call.exec() for call in calls]
"""
ROUTES = ("exact", "replayed", "ensemble", "caller", "nested", "scripted")
"""The models that the sequences take in turn.

The ensemble leads to `replayed`, and `caller` to `exact`. `nested` batches, and calls `caller` with no correlation ID.
"""
INSTANCES = {"exact": 2, "replayed": 2, "caller": 2, "nested": 2, "scripted": 2, "fragile": 2}
VICTIMS = ("instance", "journal", "router", "controller", "node")
CLIENTS = ("poison", "reader", "heavy")
"""The faults that a client causes: an input that crashes or hangs a model, unread replies, and heavy conversions."""
PARTS = ("instances", "routers", "stores")
NEEDS = {
    "instance": ("instances",),
    "poison": ("instances",),
    "router": ("routers",),
    "journal": ("stores",),
    "node": PARTS,
}
"""The parts that must be whole before each fault. The others may still be starting again after an earlier one."""
PAUSE_S, ATTEMPT_S, THINK_S, GIVE_UP_S = 4, 0.5, 0.2, 120


class Scripted(torch.nn.Module):
    """Keeps the state of each slot in a row of a buffer."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("chains", torch.zeros(64, 2, dtype=torch.int64))
        self.factor = FACTOR
        self.prime = PRIME

    def forward(self, x: torch.Tensor, start: torch.Tensor, ready: torch.Tensor) -> torch.Tensor:
        chains = self.chains[: x.size(0)]
        count, digest = chains.masked_fill(start, 0).chunk(2, 1)
        linked = torch.cat([count + 1, (digest * self.factor + x) % self.prime], 1)
        chains.copy_(torch.where(ready, linked, chains))
        return linked


class Chaos:
    """Runs clients that check every answer, injects faults, and records how long each recovery takes."""

    def __init__(self, cluster: Cluster, server: Router, valkey: Valkey | None, sequences: int, seed: int) -> None:
        self.cluster, self.server, self.valkey = cluster, server, valkey
        self.random = random.Random(seed)
        # Faults have their own generator, so that their order does not depend on the clients' timing.
        self.fault_random = random.Random(seed)
        self.counts: Counter[str] = Counter()
        self.recoveries: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
        self.clients: dict[str, object] = {}
        self.errors: dict[int, str] = {}
        """The latest error that each sequence has retried."""
        self.stop = threading.Event()
        self.poisoner: threading.Thread | None = None
        # Each entry is when a client first sent its latest answered request. The last is the stateless client's.
        self.progress = [0.0] * (sequences + 1)
        self.threads = [threading.Thread(target=self.run_sequence, args=(n,), daemon=True) for n in range(sequences)]
        self.threads.append(threading.Thread(target=self.run_stateless, daemon=True))

    def run(self, faults: int, victims: list[str]) -> None:
        self.wait_until_whole(PARTS)
        for thread in self.threads:
            thread.start()
        kinds = [
            (v, s)
            for v in victims
            for s in ((None,) if v in CLIENTS else (signal.SIGKILL, signal.SIGSTOP))
            if (v, s) != ("node", signal.SIGKILL)
        ]
        try:
            eventually(lambda: all(self.progress), GIVE_UP_S, "every client has had an answer")
            began = time.monotonic()
            for done in range(faults):
                if done % len(kinds) == 0:
                    self.fault_random.shuffle(kinds)
                victim, number = kinds[done % len(kinds)]
                status = self.wait_until_whole(NEEDS.get(victim, ()))
                what = f"{number.name} to {victim}" if number else victim
                so_far = f"{time.monotonic() - began:.0f} s and {self.counts['steps']:,} steps"
                print(f"fault {done + 1}: {what}, after {so_far}", file=sys.stderr)
                self.inject(status, victim, number) if number else self.misbehave(victim)
            self.wait_until_whole(PARTS)
        except AssertionError as stall:
            self.counts["stalls"] += 1
            self.explain(stall)
        except KeyboardInterrupt:
            print("interrupted; the report covers the faults so far", file=sys.stderr)
        finally:
            self.stop.set()
        for thread in self.threads:
            thread.join(GIVE_UP_S)

    def explain(self, stall: AssertionError) -> None:
        stalled = [n + 1 for n, sent in enumerate(self.progress[:-1]) if sent < time.monotonic() - GIVE_UP_S / 2]
        errors = [f"sequence {number} stalled at {self.errors.get(number)}" for number in stalled]
        print(stall, *errors, json.dumps(self.server.status()), sep="\n", file=sys.stderr)

    def wait_until_whole(self, parts: tuple[str, ...]) -> dict:
        if "instances" in parts and self.poisoner:
            self.poisoner.join()
        return eventually(lambda: self.status_if_whole(parts), GIVE_UP_S, f"these are whole: {parts}")

    def status_if_whole(self, parts: tuple[str, ...]) -> dict | None:
        status = self.server.status()
        addresses = [router["grpc"] for router in status["routers"] if "grpc" in router and _exists(router["pid"])]
        self.clients = {a: self.clients.get(a) or Router("", a).grpc_client() for a in addresses}
        stores = [store for store in journals_in(status) if _exists(store["pid"])]
        ready = [
            i for i in status["instances"] if i["model"] in INSTANCES and i["state"] == "ready" and _exists(i["pid"])
        ]
        is_whole = {
            "instances": len(ready) == sum(INSTANCES.values()),
            "routers": len(addresses) == 3,
            "stores": stores,
        }
        return status | {"stores": stores, "instances": ready} if all(is_whole[part] for part in parts) else None

    def inject(self, status: dict, victim: str, number: signal.Signals) -> None:
        pids = self.choose(status, victim)
        began = time.monotonic()
        _signal(pids, number)
        resume = threading.Timer(PAUSE_S * (2 if victim == "node" else 1), _signal, (pids, signal.SIGCONT))
        if number == signal.SIGSTOP:
            resume.start()
        elif victim == "journal" and self.valkey:
            self.valkey.kill()
            self.valkey.start()
        self.note_recovery(victim, number.name, began)
        if number == signal.SIGSTOP:
            resume.join()

    def misbehave(self, kind: str) -> None:
        """Recovery is timed while the client does its harm."""
        harm = threading.Thread(target=getattr(self, f"send_{kind}"))
        harm.start()
        self.note_recovery(kind, "", time.monotonic())
        if kind == "poison":  # An input that hangs its model is answered only after the time limit.
            self.poisoner = harm
        else:
            harm.join()

    def send_poison(self) -> None:
        poison = self.fault_random.choice([hostile.SEGFAULT, hostile.HANG, hostile.EXIT, hostile.RAISE])
        self.counts["wrong"] += self.server.ask("fragile", poison, salt=self.fault_random.random()).ok

    def send_reader(self) -> None:
        with hostile.unread_stream(self.server, 6000, 2**20), hostile.unread_pipelines(self.server, 8, 2**23):
            time.sleep(PAUSE_S)

    def send_heavy(self) -> None:
        try:
            self.fault_random.choice(list(hostile.heavy_requests(self.server, scale=0.25).values()))()
        except Exception as error:
            print(error, file=sys.stderr)
            self.counts["stateless errors"] += 1

    def note_recovery(self, victim: str, name: str, began: float) -> None:
        def recovery(clients: slice, what: str) -> float:
            eventually(lambda: min(self.progress[clients]) > began, GIVE_UP_S, what, longest_pause=0.02)
            return time.monotonic() - began

        stateless = recovery(slice(-1, None), "stateless requests are answered")
        self.recoveries[victim, name].append((recovery(slice(-1), "sequences go on"), stateless))

    def choose(self, status: dict, victim: str) -> list[int]:
        if victim == "node":
            return [process.pid for process in self.fault_random.choice(self.cluster.nodes[1:]).processes()]
        if victim == "journal":
            return [status["stores"][0]["pid"], *([self.valkey.process.pid] if self.valkey else [])]
        if victim == "instance":  # One instance each of two models is chosen.
            models = (self.fault_random.choice(list(INSTANCES)[:-1]), "fragile")
            by_model = [[i for i in status["instances"] if i["model"] == model] for model in models]
            return [self.fault_random.choice(instances)["pid"] for instances in by_model]
        candidates = {
            # The router that the status is read from is never chosen.
            "router": [router for router in status["routers"] if router.get("grpc") not in (None, self.server.grpc)],
            "controller": [status["controller"]],
        }
        return [self.fault_random.choice([c for c in candidates[victim] if _exists(c["pid"])])["pid"]]

    def run_sequence(self, index: int) -> None:
        count = digest = 0
        model = ROUTES[index % len(ROUTES)]
        # Every other round of the routes numbers its steps and has no keys.
        is_numbered = index // len(ROUTES) % 2 == 1 and model != "nested"
        while not self.stop.wait(THINK_S * self.random.random()):
            x, began = self.random.getrandbits(32), time.monotonic()
            options = _step_options(model, index + 1, count + 1, is_numbered)
            expected = [count + 1, (digest * FACTOR + x) % PRIME]
            may_repeat = count > 0 or not is_numbered  # A START without a key would begin a new sequence.
            for _ in range(2 if may_repeat and self.random.random() < 0.1 else 1):
                count, digest = self.send_until_answered(index + 1, model, {"x": np.array([[x]])}, options)
                self.counts["lost"] += max(expected[0] - count, 0)
                self.counts["doubled"] += max(count - expected[0], 0)
                self.counts["wrong"] += count == expected[0] and digest != expected[1]
                self.counts["answers"] += 1
            self.counts["steps"] += 1
            self.progress[index] = began

    def send_until_answered(self, chain: int, model: str, arrays: dict, options: dict) -> list[int]:
        deadline = time.monotonic() + GIVE_UP_S
        attempt_s = ATTEMPT_S
        while time.monotonic() < deadline:
            client = self.random.choice(list(self.clients.values()))
            try:
                return infer(client, model, arrays, client_timeout=attempt_s, **options).as_numpy("y")[0].tolist()
            except InferenceServerException as error:
                if not any(word in error.status() for word in ("UNAVAILABLE", "DEADLINE", "CANCELLED", "UNKNOWN")):
                    print(model, options, error, file=sys.stderr)
                    break
                self.counts["retries"] += 1
                self.errors[chain] = f"{model}: {error}"
                if "DEADLINE" in error.status():  # On a busy machine, short attempts alone would never get through.
                    attempt_s = min(1.5 * attempt_s, PAUSE_S)
                time.sleep(0.02)
        self.counts["lost"] += 1
        raise SystemExit

    def run_stateless(self) -> None:
        """Sends stateless requests without retries, because the router must hide the loss of an instance by itself."""
        client, x = self.server.grpc_client(), np.ones((1, 1), np.float32)

        def send() -> None:
            try:
                self.counts["wrong"] += infer(client, "fragile", {"x": x}).as_numpy("y").item() != 2
            except InferenceServerException:
                self.counts["stateless errors"] += 1

        while not self.stop.wait(THINK_S / 2):
            began, together = time.monotonic(), [threading.Thread(target=send) for _ in range(6)]
            for action in (threading.Thread.start, threading.Thread.join):
                for thread in together:  # Six concurrent requests are enough to reach every instance.
                    action(thread)
            self.progress[-1] = began

    def report(self) -> bool:
        print("\n| Victim | Signal | Faults | Sequences, s: median (max) | Stateless, s: median (max) |")
        print("|---|---|--:|--:|--:|")
        for (victim, name), times in sorted(
            self.recoveries.items(), key=lambda item: ((VICTIMS + CLIENTS).index(item[0][0]), item[0])
        ):
            cells = [f"{statistics.median(column):.2f} ({max(column):.2f})" for column in zip(*times, strict=True)]
            print(f"| {victim} | {name} | {len(times)} | {' | '.join(cells)} |")
        bad = ("lost", "doubled", "wrong", "stateless errors", "stalls")
        print("\n" + ", ".join(f"{self.counts[name]:,} {name}" for name in ("steps", "answers", "retries", *bad)))
        return not any(self.counts[name] for name in bad)


def _step_options(model: str, chain: int, number: int, is_numbered: bool) -> dict:
    if model == "nested":
        return {"parameters": {"chain": chain, "first": int(number == 1), "request_id": f"{chain} {number}"}}
    parameters = {"sequence_step" if is_numbered else "request_id": number}
    return {"sequence_id": chain, "sequence_start": number == 1, "parameters": parameters}


def _exists(pid: int) -> bool:
    return Path(f"/proc/{pid}").exists()


def _signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def write_models(repository: str) -> None:
    slots = "oldest { max_candidate_sequences: 64 }"
    for name, config, source in (
        ("exact", TENSORS + sequences(STATE, slots, 600), HEADER + EXACT),
        ("replayed", TENSORS + sequences("", slots, 600), HEADER + REPLAYED),
        ("caller", TENSORS, HEADER + CALLER),
        ("nested", TENSORS + "dynamic_batching {}", HEADER + NESTED),
        ("scripted", TENSORS + sequences(CONTROLS, "direct {}", 600), ""),
        ("fragile", XY + "dynamic_batching {}" + option("shoal.max_execution_secs", 10), hostile.FRAGILE),
    ):
        write_model(repository, name, config + f"instance_group {{ count: {INSTANCES[name]} }}", source)
    Path(repository, "scripted/1/model.py").unlink()
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(Scripted()), Path(repository, "scripted/1/model.pt"))
    hostile.write_roomy_models(repository)
    (write_model(repository, "ensemble", ensemble("replayed x>y", tensors=TENSORS)) / "1/model.py").unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--sequences", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--victims", nargs="+", choices=VICTIMS + CLIENTS, default=VICTIMS + CLIENTS)
    parser.add_argument("--engine", choices=("sqlite", "redis"), default="sqlite")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        repository, data = (stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(2))
        durable = ("--appendonly", "yes", "--appendfsync", "always")
        valkey = stack.enter_context(Valkey(data, *durable)) if options.engine == "redis" else None
        cluster = stack.enter_context(Cluster())
        write_models(repository)
        cluster.start_head()
        workers = [cluster.add_worker().id for _ in range(2)]
        with (
            contextlib.redirect_stdout(sys.stderr),
            cluster.serve(
                repository, "--routers=3", "--router-placement=apart", f"--journal={valkey.url if valkey else ''}"
            ) as server,
        ):
            (steady,) = (router for router in server.status()["routers"] if router["node"] not in workers)
            chaos = Chaos(cluster, Router(steady["http"], steady["grpc"]), valkey, options.sequences, options.seed)
            chaos.run(options.faults, options.victims)
    sys.exit(0 if chaos.report() else 1)


if __name__ == "__main__":
    main()
