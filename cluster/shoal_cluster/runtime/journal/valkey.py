"""The journal in Valkey or Redis. Each process that uses it runs the script in journal.lua."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from importlib import resources
from time import monotonic
from typing import Any

import msgspec
import redis

from shoal_cluster.core.settings import JOURNAL_BYTES
from shoal_cluster.runtime.journal.engine import (
    MAX_MARGIN_BYTES,
    JournalError,
    Unreachable,
    location_of,
    require_format,
)
from shoal_cluster.runtime.journal.primary import Primary
from shoal_cluster.runtime.journal.replication import Change, Replication, decode_view, encode_view
from shoal_cluster.runtime.journal.views import Arbiter, View, replicas_of
from shoal_cluster.sequences import journal as j
from shoal_cluster.sequences.journal import Batch, Results

_WAIT_MS = 250
_SCRIPT = resources.files(__package__).joinpath("journal.lua").read_text()
_SCRIPT_SHA = hashlib.sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()
_ADOPT = resources.files(__package__).joinpath("adopt.lua").read_text()
_SLICE_BYTES = 2**16
_SLOWEST_BYTES_PER_S = 2**17
_BUFFERED_BYTES = 8 * 2**20
_ALWAYS_TAKEN_BYTES = 2**19  # No setting of the server refuses a command of this size.
_FOLLOW_LOSS = """
if (tonumber(redis.call('HGET', 'shoal:journal', 'generation')) or 0) < tonumber(ARGV[1]) then
  redis.call('HSET', 'shoal:journal', 'generation', ARGV[1])
end"""
_IN_A_FAILOVER = ("UNBLOCKED", "NOREPLICAS", "MASTER is down", "WAIT cannot be used with replica")
_PROBLEMS: dict[type, str] = {redis.exceptions.OutOfMemoryError: "is full", redis.ReadOnlyError: "is read-only"}
_SURVIVES_IF_REPLICATED = "a crash of any process or machine, by a failover to a replica"
_SURVIVES_IF_SYNCED = "a crash of any process or machine, but not a failover, as no replica is in step"
_SURVIVES = "the loss of any of Shoal's processes or nodes, but not its own restart; "


class ValkeyEngine:
    """Applies each batch in one run of a script, over one connection."""

    def __init__(
        self,
        url: str,
        username: str = "",
        password: str = "",
        wall: Callable[[], float] = float,
        max_log_bytes: int = JOURNAL_BYTES,
        max_server_tick_ms: int = j.MAX_TICK_MS,
        arbiter: Arbiter | None = None,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        """By default the time is the server's. Without an arbiter, no write waits for a replica."""
        self.location = location_of(url)
        self.progressed: Callable[[], None] = lambda: None
        self.generation = 0
        self._find_primary = partial(Primary, url, username, password)
        self._primary: Primary | None = None
        self._arbiter, self._clock = arbiter, clock
        self._replication: Replication | None = None
        self._wall = wall
        self._max_server_tick_ms = max_server_tick_ms
        self._max_log_bytes = max_log_bytes
        self._connection: Any = None
        self._birth = b""
        self._broken_sends: list[int] = []
        """The payloads of the last two large batches, if both broke their connections."""

    def execute(self, batch: Batch) -> Results:
        # The server or a proxy may have a lower limit, and shows it only by closing the connection.
        limit_bytes = self._broken_sends[-1] // 2 if len(self._broken_sends) > 1 else j.MAX_BATCH_BYTES
        batch = j.trimmed(batch, limit_bytes)
        arguments: list[Any] = []
        for operation in batch.operations:
            arguments.append(operation.__struct_config__.tag)
            arguments += [int(field) if type(field) is bool else field for field in msgspec.structs.astuple(operation)]
        payload, is_sent = j.payload_bytes(batch), False
        try:
            with self._connected():
                is_sent = True
                full, crowded, replies, self.generation, view = self._run(batch, payload, arguments)
                is_sent = False
                self._await_replicas(view)
                results = list(map(_result, batch.operations, replies))
        except Unreachable:
            if is_sent and payload > _ALWAYS_TAKEN_BYTES:
                self._broken_sends = [*self._broken_sends[-1:], payload]
            raise
        self._broken_sends.clear()
        return Results(batch.model, batch.number, results, bool(full), crowded=bool(crowded))

    def models(self) -> dict[str, int]:
        with self._connected():
            fields = self._ask("HGETALL", "shoal:models")
            seconds, microseconds = map(int, self._ask("TIME"))
        now_ms = int(self._wall() * 1e3) or seconds * 1000 + microseconds // 1000
        return {name.decode(): now_ms - int(wall) for name, wall in zip(fields[::2], fields[1::2], strict=True)}

    def delete(self, model: str) -> None:
        with self._connected():
            self._run(Batch(model, 0, 0, 0, []), 0, ["delete"])

    def follow_loss(self, generation: int) -> None:
        with self._connected():
            self._ask("EVAL", _FOLLOW_LOSS, 0, generation)
            self._await_replicas(self._ask("HGET", "shoal:journal", "view"))
        self.generation = max(self.generation, generation)

    def describe(self) -> tuple[int, str]:
        """It also looks again at what can change while the server runs: its address, its log and its replicas."""
        if self._may_fail_over:
            self.close()
        with self._connected():
            info = self._info("default")
            return int(info["used_memory"]), self._adopt(info)

    def close(self) -> None:
        if self._connection:
            self._connection.disconnect()
            self._connection = None

    @property
    def _view(self) -> View:
        return self._replication.view if self._replication else View()

    @property
    def _may_fail_over(self) -> bool:
        return bool(self._view.number or (self._primary and self._primary.has_sentinels))

    def _await_replicas(self, stored_view: bytes | None) -> None:
        """Returns once no replica could be promoted that lacks this connection's writes and is not found out."""
        if not (stored_view and self._replication):
            return
        view = decode_view(stored_view)
        while True:
            self._connection.send_packed_command(
                self._connection.pack_commands([("WAIT", view.acknowledgements, _WAIT_MS), ("INFO", "replication")])
            )
            acknowledgements, info = self._connection.read_response(), _fields(self._connection.read_response())
            if view == self._view and view.replicas == replicas_of(info) and acknowledgements >= view.acknowledgements:
                self._replication.require_primacy()
                return
            self._adopt(self._info("default"))
            if self._view.first_number != view.first_number:
                raise Unreachable(f"{self.location} has not been the only primary meanwhile")
            if self._view.number > view.number:  # Whoever has the new view has the writes before it.
                return
            self.progressed()

    def _run(self, batch: Batch, payload: int, operations: list[Any]) -> Any:
        ticks = (j.MAX_TICK_MS, self._max_server_tick_ms)
        constants = (j.KEY_BYTES, j.KEPT_STEPS, *ticks, j.MAX_TOMBSTONES, j.MAX_CALLABLES, j.MAX_NOTES)
        is_large = payload > _SLICE_BYTES
        # The script's own measure would include the buffers that hold a large batch.
        used_bytes = self._info("memory")["used_memory"] if is_large else 0
        space = (MAX_MARGIN_BYTES, self._max_log_bytes, used_bytes)
        header = (int(self._wall() * 1e3), batch.model, batch.window_ms, batch.max_bytes)
        arguments = (0, *constants, *space, *header, *operations)
        ask = self._ask_slowly if is_large else self._ask
        try:
            return ask("EVALSHA", _SCRIPT_SHA, *arguments)
        except redis.exceptions.NoScriptError:
            return ask("EVAL", _SCRIPT, *arguments)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        """A connection is never reopened silently, because the server behind it may be another one by then."""
        try:
            if not self._connection:
                self._connect()
            yield
        except Exception as error:  # An option of the URL can make the client library raise anything.
            self.close()
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> JournalError:
        if isinstance(error, JournalError):
            return error
        if isinstance(error, redis.AuthenticationError):
            return JournalError(f"at {self.location} refuses the password: {error}")
        is_broken = isinstance(error, redis.ConnectionError | redis.TimeoutError) or "Protocol error" in str(error)
        is_demoted = isinstance(error, redis.ReadOnlyError) and self._may_fail_over
        if is_broken or is_demoted or any(words in str(error) for words in _IN_A_FAILOVER):
            return Unreachable(f"{self.location}: {error}")
        damaged = "user_script" in str(error) or "WRONGTYPE" in str(error)
        problem = _PROBLEMS.get(type(error), "is damaged" if damaged else "cannot be used")
        return JournalError(f"at {self.location} {problem}: {error}")

    def _connect(self) -> None:
        if not self._primary:
            self._primary = self._find_primary()
            if self._arbiter:
                self._replication = Replication(self._primary, self._arbiter, self.location, self._clock)
        self._connection = self._primary.new_connection()
        info = self._info("default")
        if info.get("loading") == "1":  # It then says that it keeps no log, which would end every sequence.
            raise Unreachable(f"{self.location} is still loading its data")
        if int(info.get("maxmemory", 0)) and info.get("maxmemory_policy", "").startswith("allkeys"):
            raise JournalError(
                f"at {self.location} may evict records, as its maxmemory-policy is {info['maxmemory_policy']}; "
                "set that to noeviction"
            )
        if info.get("cluster_enabled") == "1":
            raise JournalError(f"at {self.location} is a sharded cluster; give --journal a single primary")
        self._adopt(info)

    def _adopt(self, info: dict[str, str]) -> str:
        """Ends the open sequences if writes may have been lost. Returns what the journal survives."""
        remedy = self._why_not_synced(info)
        former_primary = info.get("master_replid2", "").strip("0")
        run = (j.JOURNAL_FORMAT, info.get("run_id", ""), int(not remedy), former_primary)
        while True:
            birth, stored_view = self._ask("HMGET", "shoal:journal", "birth", "view")
            change = self._review(birth, decode_view(stored_view), info)
            views = (stored_view or b"", encode_view(change.view))
            reply = self._ask("EVAL", _ADOPT, 0, *run, self._birth, change.proof.value, *views)
            require_format(reply[0], self.location)
            if birth and decode_view(reply[3]) == change.view:
                break
            info = self._info("default")  # The journal is new, or another process has changed its view meanwhile.
        _, self._birth, self.generation, _ = reply
        if self._replication:
            self._replication.view = change.view
        if change.view.acknowledgements:
            return _SURVIVES_IF_REPLICATED
        return _SURVIVES + remedy if remedy else _SURVIVES_IF_SYNCED

    def _review(self, birth: bytes | None, view: View, info: dict[str, str]) -> Change:
        if info.get("role") == "slave" and view.number:
            raise Unreachable(f"{self.location} leads to a replica, and not to the primary")
        if self._replication and birth and info.get("role") == "master":
            return self._replication.review(birth.decode(), view, info)
        return Change(view)

    def _why_not_synced(self, info: dict[str, str]) -> str:
        """Returns what it would take to know that each write is on the disk before it is acknowledged."""
        if info.get("aof_enabled") != "1":
            return "set appendonly to yes, and appendfsync to always"
        try:
            found = self._ask("CONFIG", "GET", "*appendfsync*")
        except redis.ResponseError:  # Managed servers refuse CONFIG.
            return "it does not let CONFIG GET show whether appendfsync is always"
        config = dict(zip(found[::2], found[1::2], strict=True))
        if config.get(b"appendfsync") != b"always":
            return "set appendfsync to always"
        return "set no-appendfsync-on-rewrite to no" if config.get(b"no-appendfsync-on-rewrite") == b"yes" else ""

    def _info(self, section: str) -> dict[str, str]:
        return _fields(self._ask("INFO", section))

    def _ask(self, *command: object) -> Any:
        self._connection.send_command(*command)
        return self._connection.read_response()

    def _ask_slowly(self, *command: object) -> Any:
        """Sends in slices, because the socket's timeout covers the whole of one send."""
        sent_bytes = 0
        for part in self._connection.pack_command(*command):
            for start in range(0, len(part), _SLICE_BYTES):
                self._connection.send_packed_command([memoryview(part)[start : start + _SLICE_BYTES]])
                self.progressed()
            sent_bytes += len(part)
        for _ in range(min(sent_bytes, _BUFFERED_BYTES) // _SLOWEST_BYTES_PER_S):  # Buffers still hold the last part.
            if self._connection.can_read(timeout=1):
                break
            self.progressed()
        return self._connection.read_response()


def _fields(info: bytes) -> dict[str, str]:
    return dict(line.partition(":")[::2] for line in info.decode().splitlines())


def _result(operation: j.Operation, reply: Any) -> j.Result:
    if isinstance(reply, int):
        return bool(reply)
    if isinstance(operation, j.Lookup):
        rows = sorted(map(_row, reply[0]), key=lambda row: row.pin)
        found = j.Found(rows, _receipt(reply[1]) if reply[1] else None, *reply[2:-1])
        found.may_lack_keys = bool(reply[-1])
        return found
    if isinstance(operation, j.Claim):
        return j.Claimed(_row(reply[0]), reply[1], reply[2])
    if isinstance(operation, j.Census):
        holders = zip(reply[0][::2], reply[0][1::2], strict=True)
        return j.Population({holder.decode(): int(count) for holder, count in holders}, bool(reply[1]))
    return _receipt(reply)


def _row(fields: list[Any]) -> j.Row:
    pin, token, holder, position, recoverable, reason, remaining_ms, steps, start, *rest = fields
    state = (bool(start), bool(recoverable), reason.decode(), remaining_ms)
    return j.Row(int(pin), token.decode(), holder.decode(), position, *state, steps, start, *rest)


def _receipt(fields: list[Any]) -> j.Receipt:
    return j.Receipt(fields[0], bool(fields[1]), fields[2], bool(fields[3]), fields[4])
