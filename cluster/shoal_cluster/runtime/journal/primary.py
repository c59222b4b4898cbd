"""Finds the Redis primary that a journal's URL stands for, at its address or through Sentinels."""

import contextlib
import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from shoal_cluster.runtime.journal.engine import JournalError, Unreachable, location_of

_TIMEOUT_S = 3
_SENTINEL_TIMEOUT_S = 0.5
_SENTINEL_PORT = 26379
_SILENT_MS = 2500  # A Sentinel pings each second, and calls a primary down only much later.
# The others change how replies are read, or open a connection again without the check for a restart.
_OPTIONS = re.compile(r"db|username|password|client_name|socket_(timeout|connect_timeout|keepalive)|ssl_\w+")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")


class _Opinion(NamedTuple):
    """What one Sentinel says of the primary."""

    epoch: int
    address: str
    is_healthy: bool
    is_failing_over: bool


class Primary:
    """Makes connections to whichever server is the primary at the time. It raises JournalError for a bad URL."""

    def __init__(self, url: str, username: str = "", password: str = "") -> None:
        self._location = location_of(url)
        self._credentials = {"username": username or None, "password": password or None}
        self._sentinels: list[dict[str, Any]] = []
        try:
            self._read(re.sub("^valkey", "redis", url))
        except (ValueError, TypeError):  # Their texts may quote the password.
            raise JournalError(
                f"at {self._location} is not a valid URL; check its host, its port and its options, "
                "and percent-encode the punctuation in its password"
            ) from None

    @property
    def has_sentinels(self) -> bool:
        return bool(self._sentinels)

    def new_connection(self) -> Any:
        """While no Sentinel answers, the last address that one gave stands."""
        if self._sentinels and (opinions := self._ask_sentinels()):
            self.address = max(opinions).address
        if not self.address:
            raise Unreachable(f"{self._location}: none of its Sentinels answers")
        host, _, port = self.address.rpartition(":")
        return _connection(self._options | {"host": host, "port": int(port)}, _TIMEOUT_S)

    def is_disputed(self) -> bool:
        """Says whether the Sentinels may be about to put another server in its place."""
        opinions = self._ask_sentinels()
        vouching = [opinion for opinion in opinions if opinion.is_healthy and opinion.address == self.address]
        if 2 * len(vouching) <= len(self._sentinels):
            return self.has_sentinels
        return max(opinions).address != self.address or any(opinion.is_failing_over for opinion in opinions)

    def _read(self, url: str) -> None:
        parts = urlsplit(url)
        scheme, has_sentinels, _ = parts.scheme.partition("+sentinel")
        options = dict(parse_qsl(parts.query))
        own = {name.partition("_")[2]: options.pop(name) for name in _SENTINEL_OPTIONS if name in options}
        # A misplaced @ means that what looks like a path or an option may be part of the password.
        refused = [name for name in options if not _OPTIONS.fullmatch(name)]
        if "@" in parts.path + parts.fragment or (refused and "@" in parts.query):
            raise ValueError
        if refused:
            raise JournalError(f"at {self._location} cannot have the option {refused[0]}; remove it from the URL")
        user, _, hosts = parts.netloc.rpartition("@")
        if not has_sentinels:
            self._options = self._credentials | _parse(f"{scheme}://{user}@{hosts}{parts.path}", options)
            self.address = f"{self._options['host']}:{self._options.get('port', 6379)}"
            return
        name, _, database = parts.path.removeprefix("/").partition("/")
        if not name:
            raise JournalError(f"at {self._location} names no primary; add /NAME, as the Sentinels call it")
        self._name, self.address = unquote(name), ""
        self._options = self._credentials | _parse(f"{scheme}://{user}@primary/{database}", options)
        tls = {key: value for key, value in options.items() if key.startswith("ssl_")}
        self._sentinels = [{"port": _SENTINEL_PORT} | _parse(f"{scheme}://{h}", tls | own) for h in hosts.split(",")]

    def _ask_sentinels(self) -> list[_Opinion]:
        """It asks them all, because one that is cut off from the others names a former primary."""
        opinions, refusal = [], None
        for options in self._sentinels:
            try:
                opinions.append(self._ask_sentinel(_connection(options, _SENTINEL_TIMEOUT_S)))
            except (redis.AuthenticationError, redis.ResponseError) as error:
                refusal = error
            except (redis.ConnectionError, redis.TimeoutError):
                continue
        if refusal and not opinions:
            raise JournalError(f"at {self._location} is refused by its Sentinels: {refusal}")
        return opinions

    def _ask_sentinel(self, connection: Any) -> _Opinion:
        with contextlib.ExitStack() as stack:
            stack.callback(connection.disconnect)
            connection.send_command("SENTINEL", "MASTER", self._name)
            words = [word.decode() for word in connection.read_response()]
            # Only this names the new primary while a failover is under way.
            connection.send_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name)
            address = b":".join(connection.read_response()).decode()
        state = dict(zip(words[::2], words[1::2], strict=True))
        is_healthy = state["flags"] == "master" and int(state["last-ok-ping-reply"]) < _SILENT_MS
        return _Opinion(int(state["config-epoch"]), address, is_healthy, "failover_in_progress" in state["flags"])


def _parse(url: str, options: dict[str, str]) -> dict[str, Any]:
    parsed: dict[str, Any] = dict(redis.connection.parse_url(f"{url}?{urlencode(options)}"))  # type: ignore[no-untyped-call]
    if "host" not in parsed:
        raise ValueError
    return parsed


def _connection(options: dict[str, Any], timeout_s: float) -> Any:
    defaults: dict[str, Any] = {
        "socket_timeout": timeout_s,
        "socket_connect_timeout": timeout_s,
        "retry": Retry(NoBackoff(), 0),
    }
    return redis.ConnectionPool(protocol=2, **(defaults | options)).make_connection()
