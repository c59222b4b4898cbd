"""Kills and pauses real processes on three nodes under load, and counts the steps that were lost or doubled."""

import argparse
import contextlib
import hashlib
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from tritonclient.utils import InferenceServerException

from tests.support.clients import Router, infer
from tests.support.cluster import Cluster
from tests.support.models import XY, scaler, write_model
from tests.support.waiting import eventually

CONFIG = """
max_batch_size: 64
input { name: "x" data_type: TYPE_INT64 dims: 1 }
output { name: "chain" data_type: TYPE_INT64 dims: 2 }
instance_group { count: 3 }
sequence_batching {
  oldest {}
  max_sequence_idle_microseconds: 600000000
  state { input_name: "previous" output_name: "chain" data_type: TYPE_INT64 dims: 2 }
}
"""
MODEL = """
    import hashlib
    import numpy as np
    import shoal

    class Chain(shoal.Model):
        def infer(self, inputs):
            rows = zip(inputs["previous"].tolist(), inputs["x"][:, 0].tolist())
            return {"chain": np.array([link(*previous, x) for previous, x in rows])}

    def link(count, digest, x):
        return count + 1, int.from_bytes(hashlib.sha256(f"{digest} {x}".encode()).digest()[:7])
"""
VICTIMS = ("instance", "home", "backup", "router", "controller", "node")
PAUSE_S, ATTEMPT_S, THINK_S, GIVE_UP_S = 4, 0.5, 0.2, 120


class Chaos:
    """Runs clients that check every answer, injects faults, and records how long each recovery takes."""

    def __init__(self, cluster: Cluster, server: Router, sequences: int, seed: int) -> None:
        self.cluster, self.server = cluster, server
        self.random = random.Random(seed)
        # Faults have their own generator, so that their order does not depend on the clients' timing.
        self.fault_random = random.Random(seed)
        self.counts: Counter[str] = Counter()
        self.recoveries: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
        self.clients: dict[str, object] = {}
        self.stop = threading.Event()
        # Each entry is when a client first sent its latest answered request. The last is the stateless client's.
        self.progress = [0.0] * (sequences + 1)
        self.threads = [threading.Thread(target=self.run_sequence, args=(n,), daemon=True) for n in range(sequences)]
        self.threads.append(threading.Thread(target=self.run_stateless, daemon=True))

    def run(self, faults: int, victims: list[str]) -> None:
        self.status_if_healthy(stateful=False)
        for thread in self.threads:
            thread.start()
        kinds = [
            (v, s) for v in victims for s in (signal.SIGKILL, signal.SIGSTOP) if (v, s) != ("node", signal.SIGKILL)
        ]
        try:
            for done in range(faults):
                if done % len(kinds) == 0:
                    self.fault_random.shuffle(kinds)
                victim, number = kinds[done % len(kinds)]
                status = eventually(self.status_if_healthy, GIVE_UP_S, "the cluster is healthy")
                print(f"fault {done + 1}: {number.name} to {victim}, {self.counts['steps']:,} steps", file=sys.stderr)
                self.inject(status, victim, number)
        except AssertionError as stall:
            self.counts["stalls"] += 1
            self.explain(stall)
        finally:
            self.stop.set()
        for thread in self.threads:
            thread.join(GIVE_UP_S)

    def explain(self, stall: AssertionError) -> None:
        stalled = [n + 1 for n, sent in enumerate(self.progress[:-1]) if sent < time.monotonic() - GIVE_UP_S / 2]
        print(stall, f"stalled sequences: {stalled}", json.dumps(self.server.status()), sep="\n", file=sys.stderr)

    def status_if_healthy(self, stateful: bool = True) -> dict | None:
        status = self.server.status()
        addresses = [router["grpc"] for router in status["routers"] if "grpc" in router and _exists(router["pid"])]
        self.clients = {a: self.clients.get(a) or Router("", a).grpc_client() for a in addresses}
        stores = [store for store in status["stores"] if _exists(store["pid"])]
        ready = [i for i in status["instances"] if i["state"] == "ready" and _exists(i["pid"])]
        paired = [sum("chain" in store[role] for store in stores) for role in ("homes", "backups")] == [1, 1]
        healthy = len(addresses) == 3 and len(ready) == 6 and len(stores) >= 3 and (paired or not stateful)
        return status | {"stores": stores, "instances": ready} if healthy else None

    def inject(self, status: dict, victim: str, number: signal.Signals) -> None:
        pids = self.choose(status, victim)
        began = time.monotonic()
        _signal(pids, number)
        resume = threading.Timer(PAUSE_S * (2 if victim == "node" else 1), _signal, (pids, signal.SIGCONT))
        if number == signal.SIGSTOP:
            resume.start()

        def recovery(clients: slice, what: str) -> float:
            eventually(lambda: min(self.progress[clients]) > began, GIVE_UP_S, what, longest_pause=0.02)
            return time.monotonic() - began

        stateless = recovery(slice(-1, None), "stateless requests are answered")
        self.recoveries[victim, number.name].append((recovery(slice(-1), "sequences go on"), stateless))
        if number == signal.SIGSTOP:
            resume.join()

    def choose(self, status: dict, victim: str) -> list[int]:
        if victim == "node":
            return [process.pid for process in self.fault_random.choice(self.cluster.nodes[1:]).processes()]
        if victim == "instance":  # One instance of each model is chosen.
            by_model = [[i for i in status["instances"] if i["model"] == model] for model in ("chain", "double")]
            return [self.fault_random.choice(instances)["pid"] for instances in by_model]
        candidates = {
            "home": [store for store in status["stores"] if "chain" in store["homes"]],
            "backup": [store for store in status["stores"] if "chain" in store["backups"]],
            # The router that the status is read from is never chosen.
            "router": [router for router in status["routers"] if router.get("grpc") not in (None, self.server.grpc)],
            "controller": [status["controller"]],
        }
        return [self.fault_random.choice([c for c in candidates[victim] if _exists(c["pid"])])["pid"]]

    def run_sequence(self, index: int) -> None:
        count = digest = 0
        while not self.stop.wait(THINK_S * self.random.random()):
            x, began = self.random.getrandbits(32), time.monotonic()
            options = {"sequence_id": index + 1, "sequence_start": count == 0, "parameters": {"request_id": count + 1}}
            expected = [count + 1, int.from_bytes(hashlib.sha256(f"{digest} {x}".encode()).digest()[:7])]
            for _ in range(2 if self.random.random() < 0.1 else 1):
                count, digest = self.send_until_answered({"x": np.array([[x]])}, options)
                self.counts["lost"] += max(expected[0] - count, 0)
                self.counts["doubled"] += max(count - expected[0], 0)
                self.counts["wrong"] += count == expected[0] and digest != expected[1]
                self.counts["answers"] += 1
            self.counts["steps"] += 1
            self.progress[index] = began

    def send_until_answered(self, arrays: dict, options: dict) -> list[int]:
        deadline = time.monotonic() + GIVE_UP_S
        while time.monotonic() < deadline:
            client = self.random.choice(list(self.clients.values()))
            try:
                return infer(client, "chain", arrays, client_timeout=ATTEMPT_S, **options).as_numpy("chain")[0].tolist()
            except InferenceServerException as error:
                if not any(word in error.status() for word in ("UNAVAILABLE", "DEADLINE", "CANCELLED")):
                    print(error, file=sys.stderr)
                    break
                self.counts["retries"] += 1
                time.sleep(0.02)
        self.counts["lost"] += 1
        raise SystemExit

    def run_stateless(self) -> None:
        """Sends stateless requests without retries, because the router must hide the loss of an instance by itself."""
        client, x = self.server.grpc_client(), np.ones((1, 1), np.float32)

        def send() -> None:
            try:
                self.counts["wrong"] += infer(client, "double", {"x": x}).as_numpy("y").item() != 2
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
            self.recoveries.items(), key=lambda item: (VICTIMS.index(item[0][0]), item[0])
        ):
            cells = [f"{statistics.median(column):.2f} ({max(column):.2f})" for column in zip(*times, strict=True)]
            print(f"| {victim} | {name} | {len(times)} | {' | '.join(cells)} |")
        bad = ("lost", "doubled", "wrong", "stateless errors", "stalls")
        print("\n" + ", ".join(f"{self.counts[name]:,} {name}" for name in ("steps", "answers", "retries", *bad)))
        return not any(self.counts[name] for name in bad)


def _exists(pid: int) -> bool:
    return Path(f"/proc/{pid}").exists()


def _signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--sequences", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--victims", nargs="+", choices=VICTIMS, default=VICTIMS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as repository, Cluster() as cluster:
        write_model(repository, "chain", CONFIG, MODEL)
        write_model(repository, "double", XY + "instance_group { count: 3 }", scaler(2))
        cluster.start_head()
        workers = [cluster.add_worker().id for _ in range(2)]
        with (
            contextlib.redirect_stdout(sys.stderr),
            cluster.serve(repository, "--routers=3", "--router-placement=apart") as server,
        ):
            (steady,) = (router for router in server.status()["routers"] if router["node"] not in workers)
            chaos = Chaos(cluster, Router(steady["http"], steady["grpc"]), options.sequences, options.seed)
            chaos.run(options.faults, options.victims)
    sys.exit(0 if chaos.report() else 1)


if __name__ == "__main__":
    main()
