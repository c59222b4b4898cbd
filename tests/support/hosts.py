"""Separate hosts on one machine: network namespaces on a bridge that leads nowhere else. Needs root."""

import contextlib
import ctypes
import os
import subprocess

_CLONE_NEWNET = 0x40000000


def ip(*words):
    subprocess.run(["ip", *" ".join(words).split()], check=True)


def available():
    with contextlib.suppress(OSError):
        return subprocess.run(["unshare", "--net", "--mount", "ip", "link"], capture_output=True).returncode == 0
    return False


class Hosts:
    def __init__(self, count):
        self.names = [f"shoal{os.getpid()}-{number}" for number in range(count)]
        self.addresses = [f"192.0.2.{number + 1}" for number in range(count)]

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            for name in self.names:
                ip("netns add", name)
                cleanup.callback(ip, "netns delete", name)
                ip("-n", name, "link set lo up")
            first = self.names[0]
            ip("-n", first, "link add eth0 up type bridge")
            for number, name in enumerate(self.names[1:], 1):
                ip("-n", first, f"link add port{number} up master eth0 type veth peer name eth0 netns", name)
                ip("-n", name, "link set eth0 up")
            for name, address in zip(self.names, self.addresses, strict=True):
                ip("-n", name, f"address add {address}/24 dev eth0")
                ip("-n", name, "route add default dev eth0")  # Ray finds its own address by its default route.
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def prefix(self, number, hidden=None):
        """What to put before a command to run it on a host, where a folder can be made to look empty."""
        hide = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden] if hidden else []
        return ["ip", "netns", "exec", self.names[number], *hide]

    def cut_off(self, number):
        """Packets vanish both ways, and nobody is told."""
        ip("-n", self.names[0], f"link set port{number} nomaster")

    def reconnect(self, number):
        ip("-n", self.names[0], f"link set port{number} master eth0")

    @contextlib.contextmanager
    def entered(self, number):
        """Moves this thread to a host, and with it the threads and processes that it starts."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.names[number]}") as host:
            assert ctypes.CDLL(None).setns(host.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert ctypes.CDLL(None).setns(home.fileno(), _CLONE_NEWNET) == 0
