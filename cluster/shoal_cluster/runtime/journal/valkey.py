"""The journal in Valkey or Redis. Each process that uses it runs the script in journal.lua."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator
from importlib import resources
from typing import Any
from urllib.parse import urlsplit

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from shoal_cluster.runtime.journal.engine import JournalError, Unreachable, location_of, require_format
from shoal_cluster.sequences import journal as j
from shoal_cluster.sequences.journal import Batch, Results

_TIMEOUT_S = 3
_SCRIPT = resources.files(__package__).joinpath("journal.lua").read_text()
_SCRIPT_SHA = hashlib.sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()
# It records which run of the server holds the journal. If writes may have been lost since the last one, every open
# sequence is lost.
_ADOPT = """
local format, run, logged = unpack(redis.call('HMGET', 'shoal:journal', 'format', 'run', 'logged'))
if format and format ~= ARGV[1] and format ~= '1' then return tonumber(format) or -1 end
if format ~= ARGV[1] or run ~= ARGV[2] or logged ~= ARGV[3] then
  if run and run ~= ARGV[2] and not (logged == '1' and ARGV[3] == '1' and ARGV[4] == '0') then
    redis.call('HINCRBY', 'shoal:journal', 'generation', 1)
  end
  redis.call('HSET', 'shoal:journal', 'format', ARGV[1], 'run', ARGV[2], 'logged', ARGV[3])
end
return tonumber(ARGV[1])
"""
_PROBLEMS: dict[type, str] = {redis.exceptions.OutOfMemoryError: "is full", redis.ReadOnlyError: "is read-only"}
_SURVIVES = {
    "": "the loss of any of Shoal's processes or nodes, but not its own restart; set appendonly to yes",
    "always": "a crash of any process or machine, but not a failover to a replica",
}
# With everysec, the server answers before it has written its log if the disk is still busy with the last second's.
_SURVIVES_BY_DEFAULT = (
    "the loss of any of Shoal's processes or nodes, but its own crash can lose steps; set appendfsync to always"
)


class ValkeyEngine:
    """Applies each batch in one run of a script, over one connection."""

    def __init__(self, url: str, username: str = "", password: str = "", wall: Callable[[], float] = float) -> None:
        """By default the time is the server's."""
        self.location = location_of(url)
        self._url = re.sub("^valkey", "redis", url)
        self._credentials = {"username": username or None, "password": password or None}
        self._wall = wall
        self._connection: Any = None
        self._survives = ""

    def execute(self, batch: Batch) -> Results:
        arguments: list[Any] = []
        for operation in batch.operations:
            arguments.append(operation.__struct_config__.tag)
            arguments += [int(field) if type(field) is bool else field for field in msgspec.structs.astuple(operation)]
        full, replies = self._run(batch, arguments)
        results = list(map(_result, batch.operations, replies))
        return Results(batch.model, batch.number, results, bool(full), crowded=False)

    def models(self) -> dict[str, int]:
        with self._connected():
            fields = self._ask("HGETALL", "shoal:models")
            seconds, microseconds = map(int, self._ask("TIME"))
        now_ms = int(self._wall() * 1e3) or seconds * 1000 + microseconds // 1000
        return {name.decode(): now_ms - int(wall) for name, wall in zip(fields[::2], fields[1::2], strict=True)}

    def delete(self, model: str) -> None:
        pattern, cursor = re.sub(r"[][*?\\]", r"\\\g<0>", f"shoal:{len(model.encode())}:{model}:") + "*", None
        self._run(Batch(model, 0, 0, 0, []), ["unload"])
        with self._connected():
            while cursor != b"0":
                cursor, keys = self._ask("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 10_000)
                if keys:
                    self._ask("UNLINK", *keys)
            self._ask("HDEL", "shoal:models", model)

    def describe(self) -> tuple[int, str]:
        with self._connected():
            return int(self._info("memory")["used_memory"]), self._survives

    def close(self) -> None:
        if self._connection:
            self._connection.disconnect()
            self._connection = None

    def _run(self, batch: Batch, operations: list[Any]) -> Any:
        constants = (j.KEY_BYTES, j.KEPT_STEPS, j.MAX_TICK_MS, j.MAX_TOMBSTONES, j.MAX_CALLABLES, j.MAX_NOTES)
        header = (int(self._wall() * 1e3), batch.model, batch.window_ms, batch.max_bytes)
        with self._connected():
            try:
                return self._ask("EVALSHA", _SCRIPT_SHA, 0, *constants, *header, *operations)
            except redis.exceptions.NoScriptError:
                return self._ask("EVAL", _SCRIPT, 0, *constants, *header, *operations)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        """A connection is never reopened silently, because the server behind it may be another one by then."""
        try:
            if not self._connection:
                self._connect()
            yield
        except (redis.RedisError, JournalError, ValueError) as error:
            self.close()
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> JournalError:
        if isinstance(error, JournalError):
            return error
        if isinstance(error, redis.AuthenticationError):
            return JournalError(f"at {self.location} refuses the password: {error}")
        if isinstance(error, redis.ConnectionError | redis.TimeoutError):
            return Unreachable(f"{self.location}: {error}")
        damaged = "user_script" in str(error) or "WRONGTYPE" in str(error)
        problem = _PROBLEMS.get(type(error), "is damaged" if damaged else "cannot be used")
        return JournalError(f"at {self.location} {problem}: {error}")

    def _connect(self) -> None:
        self._connection = self._new_connection()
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
        logged, promoted = info.get("aof_enabled", "0"), bool(info.get("master_replid2", "").strip("0"))
        adopt = (j.JOURNAL_FORMAT, info.get("run_id", ""), logged, int(promoted))
        require_format(self._ask("EVAL", _ADOPT, 0, *adopt), self.location)
        fsync = "unknown" if logged == "1" else ""
        with contextlib.suppress(redis.ResponseError):  # Managed servers refuse CONFIG.
            fsync = fsync and self._ask("CONFIG", "GET", "appendfsync")[1].decode()
        self._survives = _SURVIVES.get(fsync, _SURVIVES_BY_DEFAULT)

    def _new_connection(self) -> Any:
        options = {"socket_timeout": _TIMEOUT_S, "socket_connect_timeout": _TIMEOUT_S, "retry": Retry(NoBackoff(), 0)}
        with contextlib.suppress(ValueError, TypeError):  # Their texts may quote the password.
            if (parts := urlsplit(self._url)).hostname and "@" not in parts.path + parts.fragment:
                pool = redis.ConnectionPool.from_url(self._url, protocol=2, **options, **self._credentials)
                return pool.make_connection()
        raise JournalError(
            f"at {self.location} is not a valid URL; check its host, its port and its options, "
            "and percent-encode the punctuation in its password"
        )

    def _info(self, section: str) -> dict[str, str]:
        return dict(line.partition(":")[::2] for line in self._ask("INFO", section).decode().splitlines())

    def _ask(self, *command: object) -> Any:
        self._connection.send_command(*command)
        return self._connection.read_response()


def _result(operation: j.Operation, reply: Any) -> j.Result:
    if isinstance(reply, int):
        return bool(reply)
    if isinstance(operation, j.Lookup):
        rows = sorted(map(_row, reply[0]), key=lambda row: row.pin)
        return j.Found(rows, _receipt(reply[1]) if reply[1] else None, *reply[2:])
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
