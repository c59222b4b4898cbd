"""Sends operations to an engine whose wall clock the test moves."""

from shoal_cluster.sequences import journal as j

EPOCH_MS = 1_800_000_000_000
WINDOW_MS = 10_000
TTL_MS = 600_000
HOLDER = "deployment/revision/1/instance"


class Driver:
    """`open_engine` takes the clock. Each method acts on the scope b"s" unless it is given another."""

    def __init__(self, open_engine):
        self.wall_ms, self.model, self.window_ms, self.max_bytes = EPOCH_MS, "n/m", WINDOW_MS, 2**30
        self.engine = open_engine(lambda: (self.wall_ms + 0.5) / 1e3)
        self.full = self.crowded = False

    def batch(self, *operations):
        results = self.engine.execute(j.Batch(self.model, 7, self.window_ms, self.max_bytes, list(operations)))
        assert (results.model, results.number, results.error) == (self.model, 7, "")
        self.full, self.crowded = results.full, results.crowded
        return results.results

    def do(self, operation):
        (result,) = self.batch(operation)
        return result

    def run_for(self, duration_ms):
        """Lets time pass while a server uses the model."""
        while duration_ms:
            self.wall_ms += (tick_ms := min(duration_ms, j.MAX_TICK_MS))
            duration_ms -= tick_ms
            self.do(j.Census())

    def row(self, scope=b"s", pin=0):
        return next((row for row in self.do(j.Lookup(scope, touch=False)).rows if row.pin == pin), None)

    def receipt(self, key, scope=b"s"):
        return self.do(j.Lookup(scope, key, touch=False)).receipt

    def claim(self, token, scope=b"s", pin=0, holder=HOLDER, ttl_ms=TTL_MS, max_sessions=0, **fields):
        """Takes over the open sequence, or else opens one."""
        row = self.row(scope, pin) or j.Row(pin)
        return self.do(
            j.Claim(
                scope, pin, row.token, row.position, bool(row.reason), token, holder, ttl_ms, max_sessions, **fields
            )
        )

    def step(self, key=b"", scope=b"s", pin=0, **fields):
        """Returns the write with which the current owner would commit its next step."""
        row = self.row(scope, pin)
        fields = {"starts": not row.started, "fingerprint": b"f", "answer": b"to " + key, "counted": True} | fields
        return j.Write(scope, pin, row.token, row.position, fields.pop("recoverable", True), True, key=key, **fields)

    def write(self, *arguments, **fields):
        write = self.step(*arguments, **fields)
        assert self.do(write) is True
        return write

    def end(self, reason, scope=b"s"):
        row = self.row(scope)
        assert self.do(j.End(scope, 0, row.token, row.position, reason)) is True

    def keep(self, key, holder="x", answer=b"", lease_ms=0, fingerprint=b"f"):
        return self.do(j.Keep(b"s", key, fingerprint, holder, answer, lease_ms))
