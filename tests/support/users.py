"""Stock clients that use the example models throughout a deployment's change, and never retry."""

import itertools
import time

import numpy as np

from tests.support.clients import ONE, Router, Traffic, infer

DELTA = {"delta": np.ones((1, 1), np.int64)}
_first_ids = itertools.count(0, 100)


class Users(Traffic):
    """Two clients call `doubler` and the others count on `counter`. Each request opens a connection to `find()`."""

    def __init__(self, scenario, find, token="", conversations=2, pause_s=0.1):
        super().__init__(self._send, clients=2 + conversations)
        self.pause_s, self._first_id = pause_s, next(_first_ids)
        self._scenario, self._find, self._clients = scenario, find, 2 + conversations
        self._headers = {"authorization": f"Bearer {token}"} if token else {}
        self._answered = [[] for _ in range(self._clients)]

    def __exit__(self, kind, *_):
        try:
            if not kind:
                self.flows()
        finally:
            super().__exit__()
            gaps = (b - a for times in self._answered for a, b in itertools.pairwise(times))
            failed, gap = len(self.errors), max(gaps, default=0)
            print(f"\n{self._scenario}: {len(self.answers)} answered, {failed} failed, longest gap {gap:.1f} s")
        assert not self.errors, self.errors[:3]

    def flows(self, more=20):
        """Every client must have had another answer, or one that hangs would go unnoticed."""
        before = list(map(len, self._answered))
        while any(len(times) == count for times, count in zip(self._answered, before, strict=True)):
            super().flows(1)
        super().flows(more)

    def _send(self, number):
        turn, client = divmod(number, self._clients)
        time.sleep(self.pause_s)
        router, headers = self._find(), dict(self._headers)  # The HTTP client writes into them.
        with router.grpc_client() if client % 2 else router.http_client() as stock:
            if client < 2:
                assert infer(stock, "doubler", {"x": ONE * turn}, headers=headers).as_numpy("y") == 2 * turn
            else:
                step = {"sequence_id": self._first_id + client, "sequence_start": turn == 0, "headers": headers}
                assert infer(stock, "counter", DELTA, **step).as_numpy("total") == turn + 1
        self._answered[client].append(time.monotonic())


class Admin(Router):
    """The router at an address, on the default ports."""

    def __init__(self, address, token=""):
        super().__init__(f"{address}:8000", f"{address}:8001", token)
