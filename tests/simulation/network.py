"""A simulated clock, processes that can pause and die, and ordered channels that can delay and break."""

import contextlib
import heapq
import itertools
import random
import re
import threading
from collections import deque
from functools import partial
from types import SimpleNamespace
from unittest import mock

from shoal_cluster.runtime.links.channel import encode

_NAMES = re.compile(rb"<[A-Za-z]+ [0-9]+>")
"""A process has to do with each client whose name is in one of its messages."""


class Clock:
    """Simulated time, with its queue of events, the schedule's random generator, and the process that is running."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.process = None
        self.processes = {}
        self.cut_until = {}
        self.trace = None
        self._events = []
        self._order = itertools.count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def latency(self):
        draw = self.random.random()
        return draw * 0.02 if draw < 0.997 else self.random.random() * 1.2

    def step(self):
        self.now, _, action, arguments = heapq.heappop(self._events)
        action(*arguments)

    def log(self, *words):
        if self.trace:
            self.trace(f"{self.now:8.3f}", *words)

    def cut_s(self, one, other):
        """Returns how much longer two processes cannot reach each other."""
        return max(self.cut_until.get(frozenset((one, other)), 0) - self.now, 0)

    @property
    def _find_paused(self):
        """No model here holds the GIL, so an instance is silent only if it is paused or cut off."""

        def recall(served, name):
            served._batcher.recall(name)
            served._ticker.wake()

        return lambda served, name: self.process.call_later(self.latency(), recall, served, name)

    @contextlib.contextmanager
    def installed(self):
        """Replaces the clocks, event loops, sockets and random keys under the real services."""
        users = "instance.stateful instance.stateless instance.step_execution routing.journaled_model"
        users += " backends.calls backends.iterations instance.engine routing.gateway"
        users += " routing.served_model runtime.journal.connection runtime.ticker"
        futures = SimpleNamespace(futures=SimpleNamespace(Future=lambda: Future(self.process.thread)))
        fakes = {f"{user}.monotonic": lambda: self.now + self.process.skew_s for user in users.split()} | {
            "backends.runner.perf_counter_ns": lambda: int(self.now * 1e9),
            "core.request.secrets": SimpleNamespace(randbits=self.random.getrandbits),
            "instance.stateful.concurrent": futures,
            "instance.stateless.concurrent": futures,
            "routing.gateway.Subscription": lambda *arguments: self.process.subscribe(*arguments),
            "routing.gateway.apply_log_settings": lambda logs: None,
            "routing.served_model.spawn": _run_at_once,
            "scheduling.traffic.random": SimpleNamespace(Random=random.Random, choices=self.random.choices),
            "routing.served_model.ServedModel._probe_process": self._find_paused,
            "runtime.links.link.Link": lambda *arguments: Link(self.process, *arguments),
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch("asyncio.get_running_loop", lambda: self.process))
            for name, fake in fakes.items():
                stack.enter_context(mock.patch(f"shoal_cluster.{name}", fake))
            yield


def _run_at_once(coroutine):
    with contextlib.suppress(StopIteration):
        coroutine.send(None)


class Process:
    """A process that can be paused or killed. It is also its own event loop."""

    def __init__(self, clock, name):
        self.clock, self.name = clock, name
        self.alive, self.paused_until = True, 0.0
        self.skew_s = clock.random.randrange(1000)
        self.ends, self.clients, self._posted = [], set(), {}
        clock.process = clock.processes[name] = self

    def __repr__(self):
        return self.name

    def call_later(self, seconds, action, *arguments):
        timer = Timer(action, arguments)
        self.clock.after(max(seconds, 1e-6), self._run, timer)
        return timer

    def call_soon(self, action, *arguments):
        self.call_later(0, action, *arguments)

    call_soon_threadsafe = call_soon

    def post(self, sender, action, *arguments):
        """Keeps the order of one sender's actions, even while the process is paused."""
        self._posted.setdefault(sender, deque()).append(partial(action, *arguments))
        self.call_soon(lambda: self._posted[sender].popleft()())

    def die(self):
        self.alive = False
        for end in list(self.ends):
            end.sever()

    def _run(self, timer):
        if self.alive and self.clock.now < self.paused_until:
            self.clock.after(self.paused_until - self.clock.now + 1e-9, self._run, timer)
        elif self.alive and timer.action:
            self.clock.process = self
            timer.action(*timer.arguments)


class Timer:
    def __init__(self, action, arguments):
        self.action, self.arguments = action, arguments

    def cancel(self):
        self.action = None


class ModelThread(threading.Thread):
    """A thread that can block. It runs only while the clock's thread waits for it, so a schedule is repeatable."""

    def __init__(self, process):
        super().__init__(daemon=True)
        self.process, self._jobs, self._idle = process, deque(), True
        self._go, self._back = threading.Lock(), threading.Lock()
        self._go.acquire()
        self._back.acquire()
        self._error = None
        self.start()

    def submit(self, job):
        self._jobs.append(job)
        if self._idle:
            self._idle = False
            self.process.call_soon(self.resume)

    def submit_later(self, seconds, job):
        self.process.call_later(seconds, self.submit, job)

    def read_meanwhile(self):
        pass

    restart_clock = read_meanwhile

    def sleep(self, seconds):
        self.process.call_later(seconds, self.resume)
        self.block()

    def block(self):
        if self.process.alive:
            self._back.release()
            self._go.acquire()
        if not self.process.alive:
            raise SystemExit

    def resume(self):
        self._go.release()
        self._back.acquire()
        if self._error and self.process.alive:
            raise self._error

    def run(self):
        self._go.acquire()
        try:
            while self.process.alive:
                while self._jobs and self.process.alive:
                    self._jobs.popleft()()
                self._idle = True
                self.block()
        except BaseException as error:
            self._error = error
        self._back.release()


class Future:
    def __init__(self, thread):
        self._thread, self._results, self._awaited = thread, [], False

    def set_result(self, result):
        assert not self._results, "a future was set twice"
        self._results.append(result)
        self._wake()

    def _wake(self):
        if self._awaited:
            self._awaited = False
            self._thread.process.call_soon(self._thread.resume)

    def result(self, timeout=None):
        if not self._results:
            self._awaited = True
            timer = timeout and self._thread.process.call_later(timeout, self._wake)
            self._thread.block()
            if timer:
                timer.cancel()
        if not self._results:
            raise TimeoutError
        return self._results[0]


class Link:
    """Stands for a `LinkPool`'s link: it opens a new channel whenever its channel breaks."""

    local, failed, fallback = False, False, ""

    def __init__(self, process, pool, name, address):
        self.address, self._process, self._pool, self._name = address, process, pool, name
        self.decode, self._end = pool.decoder.decode, None
        self._timer = process.call_later(process.clock.latency(), self._connect)

    def close(self):
        self._timer.cancel()
        if end := self._end:
            self._end, end.is_open = None, False
            end.sever()
            self._pool.wake()
            self._pool.closed(self._name)

    def received(self, end, message):
        self._pool.wake()
        self._pool.received(self._name, message)

    def closed(self, end):
        self.close()
        self._timer = self._process.call_later(0.25, self._connect)

    def _connect(self):
        clock, callee = self._process.clock, self._process.clock.processes[self.address.actor_name]
        if not callee.alive or clock.now < callee.paused_until or clock.cut_s(self._process, callee):
            self.closed(None)
            return
        self._end, far = End(self._process, self), End(callee, callee.receiver)
        self._end.peer, far.peer = far, self._end
        self._pool.wake()
        self._pool.opened(self._name, self._end)


class End:
    """One end of an ordered stream of encoded messages, each of which arrives after a random delay."""

    def __init__(self, process, receiver):
        self.process, self._receiver = process, receiver
        self.is_open, self._severed, self._inbox = True, False, deque()
        process.ends.append(self)

    def flush(self):
        pass

    def send(self, message, more=False):
        if not self._severed:
            self.peer._post(data := bytes(encode(message)))
            for name in _NAMES.findall(data):
                self.process.clients.add(name.decode())
                self.peer.process.clients.add(name.decode())

    def sever(self):
        """Breaks the stream. Some messages in transit still arrive, perhaps after their sender has reconnected."""
        for end in () if self._severed else (self, self.peer):
            end._severed = True
            end.process.ends.remove(end)
            for _ in range(self.process.clock.random.randint(0, len(end._inbox))):
                end._inbox.pop()
            end._post(None)

    def _post(self, data):
        self._inbox.append(data)
        self.process.call_later(self.process.clock.latency(), self._arrive)

    def _arrive(self):
        clock = self.process.clock
        if wait_s := clock.cut_s(self.process, self.peer.process):
            self.process.call_later(wait_s + clock.latency(), self._arrive)
        elif self._inbox and self.is_open:
            message = (data := self._inbox.popleft()) and self._receiver.decode(data)
            clock.log(self.peer.process, "->", self.process, message or "closed")
            self.is_open = bool(data)
            self._receiver.received(self, message) if data else self._receiver.closed(self)
