"""A real Redis primary with its replicas and Sentinels, on loopback."""

import contextlib
import signal

import redis

from tests.support.processes import send_signal
from tests.support.valkey import Valkey
from tests.support.waiting import eventually

PASSWORD = "secret"
# The servers and the Sentinels reach each other as a user of their own, so that they alone can be cut off.
_FLAGS = ["--requirepass", PASSWORD, "--user", "peer", "on", ">peer", "~*", "&*", "+@all"]
_FLAGS += ["--masteruser", "peer", "--masterauth", "peer", "--repl-diskless-sync-delay", "0"]
_SENTINEL = """sentinel monitor main 127.0.0.1 {port} 2
sentinel auth-user main peer
sentinel auth-pass main peer
sentinel down-after-milliseconds main {down_after_ms}
sentinel failover-timeout main 3000
sentinel parallel-syncs main 2
"""


def command(server, *words, password=PASSWORD):
    with redis.Redis(port=server.port, password=password, protocol=2, socket_timeout=5) as client:
        return client.execute_command(*words)


def replication(server):
    return command(server, "INFO", "replication")


def follow(replica, primary):
    command(replica, "REPLICAOF", "127.0.0.1", primary.port)
    eventually(lambda: replication(replica)["master_link_status"] == "up")


def cut_off(server):
    """Parts a server from the other servers and the Sentinels, while its clients still reach it."""
    command(server, "ACL", "SETUSER", "peer", "off")
    command(server, "CLIENT", "KILL", "USER", "peer")


def reconnect(server):
    command(server, "ACL", "SETUSER", "peer", "on")


class Replicated(contextlib.ExitStack):
    def __init__(self, folder, replicas=2, sentinels=0, down_after_ms=1500):
        super().__init__()
        self._folder = folder
        self.servers = [self._start(f"server{number}", *_FLAGS) for number in range(replicas + 1)]
        first = self.servers[0]
        for replica in self.servers[1:]:
            follow(replica, first)
        self.sentinels = []
        for number in range(sentinels):
            (config := folder / f"{number}.conf").write_text(
                _SENTINEL.format(port=first.port, down_after_ms=down_after_ms)
            )
            self.sentinels.append(self._start(f"sentinel{number}", config=[config, "--sentinel"]))
        self.wait_until_whole()

    @property
    def url(self):
        hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in self.sentinels)
        return f"redis+sentinel://:{PASSWORD}@{hosts}/main"

    def primary(self):
        port = self._ask(self.sentinels[0], "GET-MASTER-ADDR-BY-NAME")[1] if self.sentinels else self.servers[0].port
        return next(server for server in self.servers if server.port == int(port))

    def wait_until_whole(self):
        eventually(self._is_whole)

    def fail_over(self, how):
        """Returns the former primary, once the Sentinels name another."""
        old = self.primary()
        if how == "planned":
            self._ask(self.sentinels[0], "FAILOVER")
        elif how == "frozen":
            send_signal(old.process.pid, signal.SIGSTOP)
        else:
            old.kill() if how == "killed" else cut_off(old)
        eventually(lambda: self.primary() is not old)
        return old

    def bring_back(self, old, how):
        """Does at once what the Sentinels would do after some seconds."""
        if how == "killed":
            old.start()
        old.process.send_signal(signal.SIGCONT)
        reconnect(old)
        follow(old, self.primary())
        self.wait_until_whole()

    def _start(self, name, *flags, **options):
        (self._folder / name).mkdir()
        return self.enter_context(Valkey(self._folder / name, *flags, **options))

    def _ask(self, sentinel, verb):
        return command(sentinel, "SENTINEL", verb, "main", password=None)

    def _is_whole(self):
        primary, others = self.primary(), len(self.servers) - 1
        info = replication(primary)
        if [info.get(f"slave{number}", {}).get("state") for number in range(others)] != ["online"] * others:
            return False
        for sentinel in self.sentinels:
            state, *replicas = map(_fields, [self._ask(sentinel, "MASTER"), *self._ask(sentinel, "REPLICAS")])
            facts = state["flags"], int(state["port"]), int(state["num-other-sentinels"]) + 1
            healthy = [r for r in replicas if (r["flags"], r.get("master-link-status")) == ("slave", "ok")]
            if facts != ("master", primary.port, len(self.sentinels)) or len(healthy) != others:
                return False
        return True


def _fields(words):
    return {key.decode(): value.decode() for key, value in zip(words[::2], words[1::2], strict=True)}
