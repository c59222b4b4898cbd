"""Separate hosts on one machine: network namespaces on a bridge that leads nowhere else. Needs root."""

import contextlib
import ctypes
import os
import select
import socket
import subprocess
import threading
import time
from collections import deque

_CLONE_NEWNET = 0x40000000
_ALL_PROTOCOLS, _SOL_PACKET, _PACKET_VNET_HDR = 3, 263, 15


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
            ip("-n", first, "link add eth0 address 02:00:00:00:00:01 up type bridge")  # Or it would follow its ports'.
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

    def run(self, number, command):
        return subprocess.run(
            [*self.prefix(number), *command.split()], check=True, capture_output=True, text=True
        ).stdout

    @contextlib.contextmanager
    def dropping(self, number, ports):
        """Makes a host's packets from some TCP ports vanish, and tells nobody."""
        rule = f"ipproto tcp sport {ports} blackhole"
        self.run(number, f"ip rule add {rule}")
        try:
            yield
        finally:
            self.run(number, f"ip rule delete {rule}")

    @contextlib.contextmanager
    def slowed(self, number, rate):
        """Limits the bandwidth to and from a host."""
        devices = {0: f"port{number}", number: "eth0"}
        for host, device in devices.items():
            self.run(host, f"tc qdisc add dev {device} root tbf rate {rate} burst 128k latency 50ms")
        try:
            yield
        finally:
            for host, device in devices.items():
                self.run(host, f"tc qdisc delete dev {device} root")

    @contextlib.contextmanager
    def delayed(self, number, seconds):
        """Delays the packets to and from a host. Call it on host 0. Threads relay them, as few kernels have netem."""
        self.run(0, "ip link add inner up master eth0 type veth peer name outer")
        self.run(0, "ip link set outer up")
        with _packet_socket(f"port{number}") as far, _packet_socket("outer") as near:
            stop = threading.Event()
            relays = [threading.Thread(target=_relay, args=(*way, seconds, stop)) for way in ((far, near), (near, far))]
            for relay in relays:
                relay.start()
            self.cut_off(number)
            try:
                yield
            finally:
                stop.set()
                for relay in relays:
                    relay.join()
                self.run(0, "ip link delete inner")
                self.reconnect(number)

    @contextlib.contextmanager
    def entered(self, number):
        """Moves this thread to a host, and with it the threads and processes that it starts."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.names[number]}") as host:
            assert ctypes.CDLL(None).setns(host.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert ctypes.CDLL(None).setns(home.fileno(), _CLONE_NEWNET) == 0


def _packet_socket(device):
    packets = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    packets.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)  # Segmentation and checksums then stay offloaded.
    packets.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**22)
    packets.bind((device, _ALL_PROTOCOLS))
    return packets


def _relay(source, target, seconds, stop):
    waiting = deque()
    while not stop.is_set():
        if select.select([source], [], [], max(waiting[0][0] - time.monotonic(), 0) if waiting else 0.1)[0]:
            packet, (_, _, direction, *_) = source.recvfrom(2**17)
            if direction != socket.PACKET_OUTGOING:
                waiting.append((time.monotonic() + seconds, packet))
        while waiting and waiting[0][0] <= time.monotonic():
            target.send(waiting.popleft()[1])
