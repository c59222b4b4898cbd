"""A simulated clock, processes that can pause and die, and ordered channels that can delay and break."""

import heapq
import itertools
import math
import random
from collections import deque
from functools import reduce
from operator import or_

import msgspec

from shoal_cluster.scheduling.messages import Ping, Pong
from shoal_cluster.sequences import messages as m
from shoal_cluster.sequences.replication import views

KINDS = [views.Append, views.Ack, views.Left, Ping, Pong, m.Establish, m.Attach, m.Calls, m.Answers, m.NotHere]
decode = msgspec.msgpack.Decoder(reduce(or_, [*KINDS, m.Adopt, m.Advance, m.Advanced, m.Forget])).decode


class Clock:
    """Simulated time, with its queue of scheduled events and the schedule's random generator."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self._events = []
        self._order = itertools.count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def latency(self):
        draw = self.random.random()
        return draw * 0.03 if draw < 0.995 else self.random.random() * 3

    def step(self):
        self.now, _, action, arguments = heapq.heappop(self._events)
        action(*arguments)


class Process:
    """The base of the simulated processes, which can be paused, cut off from the network or killed."""

    def __init__(self, clock, name):
        self.clock, self.name = clock, name
        self.alive = True
        self.paused_until = self.cut_off_until = 0.0
        self.links, self.channels = {}, []
        self._wake = math.inf

    def do(self, action, *arguments):
        """Runs an action as soon as this process is not paused, and then calls `advance`."""
        clock = self.clock
        if not self.alive:
            return
        if clock.now < self.paused_until:
            clock.after(self.paused_until - clock.now + clock.latency(), self.do, action, *arguments)
            return
        action(*arguments)
        if (wake := self.advance()) < self._wake:
            self._wake = wake
            clock.after(max(wake - clock.now, 0) + 1e-6, self.do, self._woken, wake)

    def advance(self):
        return math.inf

    def die(self):
        self.alive = False
        for channel in list(self.channels):
            channel.sever()

    def link_to(self, wanted):
        """Keeps exactly the `wanted` links. Each is a process and the callbacks opened, received and closed."""
        for key in [key for key in self.links if key not in wanted]:
            self.links.pop(key).close()
        for key, arguments in wanted.items():
            if key not in self.links:
                self.links[key] = Link(self, *arguments)

    def _woken(self, wake):
        if wake == self._wake:
            self._wake = math.inf


class Link:
    """A connection from one process to another that opens a new channel whenever its channel breaks."""

    def __init__(self, caller, callee, opened, received, closed):
        self.caller, self.callee = caller, callee
        self.opened, self.received, self.closed = opened, received, closed
        self.wanted, self.channel = True, None
        caller.clock.after(caller.clock.latency(), caller.do, self._connect)

    def close(self):
        self.wanted = False
        if channel := self.channel:
            channel.sever()
            self.lost(channel)

    def lost(self, channel):
        if self.channel is channel:
            self.channel = None
            self.closed()
            self.caller.clock.after(0.25, self.caller.do, self._connect)

    def _connect(self):
        if self.wanted and self.callee.alive:
            self.channel = Channel(self)
            self.opened(self.channel.to_callee)


class Channel:
    """An ordered two-way stream of encoded messages, each delivered after a random delay."""

    def __init__(self, link):
        self.link, self.clock = link, link.caller.clock
        self.ends = (link.caller, link.callee)
        self.queues = (deque(), deque())
        self.severed = False
        for end in self.ends:
            end.channels.append(self)

    def to_caller(self, message):
        self._send(0, message)

    def to_callee(self, message):
        self._send(1, message)

    def sever(self):
        """Breaks the channel. Some messages in transit still arrive, perhaps after the sender has reconnected."""
        if self.severed:
            return
        self.severed = True
        for side, queue in enumerate(self.queues):
            self.ends[side].channels.remove(self)
            for _ in range(self.clock.random.randint(0, len(queue))):
                queue.pop()
            queue.append(None)
            self.clock.after(self.clock.latency(), self._arrive, side)

    def _send(self, side, message):
        if not self.severed:
            self.queues[side].append(m.encode(message))
            self.clock.after(self.clock.latency(), self._arrive, side)

    def _arrive(self, side):
        if (wait := max(self.ends[0].cut_off_until, self.ends[1].cut_off_until) - self.clock.now) > 0:
            self.clock.after(wait + self.clock.latency(), self._arrive, side)
        else:
            self.ends[side].do(self._take, side)

    def _take(self, side):
        if not self.queues[side]:
            return
        data, link = self.queues[side].popleft(), self.link
        if side:
            link.callee.hung_up(self.to_caller) if data is None else link.callee.receive(decode(data), self.to_caller)
        elif link.channel is self:
            link.lost(self) if data is None else link.received(decode(data))
