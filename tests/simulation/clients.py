"""Clients that retry and duplicate, and that know what every answer must be."""

from functools import partial

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Response
from shoal_cluster.sequences import messages as m

VALUES = "abcde"


class Client:
    """The base of the simulated clients. It checks that each answer holds exactly the steps sent so far."""

    def __init__(self, world, name):
        self.world, self.clock, self.name = world, world.clock, name
        self.done = False
        self.clock.after(self.clock.random.random() * 3, self.begin)

    def step(self, index, *, start, end):
        return m.Step("r", False, self.name, start, end, 0, 0, (), VALUES[index].encode())

    def check(self, index, answer):
        if isinstance(answer, Response):
            history = answer.parameters["history"]
            assert history == VALUES[: index + 1], f"{self.name} has {history!r} after step {index}"
        else:
            assert self.world.may_lose_sequences(), f"{self.name} got {answer} for step {index}"
            self.done = True


class Retrying(Client):
    """A client that sends each call repeatedly, through random routers, until one of the copies is answered."""

    def begin(self):
        self.turn = 0
        self.send(0)

    def send(self, turn):
        if turn != self.turn or self.done:
            return
        rng = self.clock.random
        for _ in range(rng.choice([1, 1, 2])):
            router = rng.choice(self.world.living("router"))
            self.clock.after(self.clock.latency(), router.do, self.call, router, turn)
        self.clock.after(rng.choice([0.2, 2, 4]), self.send, turn)

    def call(self, router, turn):
        operation, scope = self.operation(turn)
        key = f"{self.name}/{turn}".encode()
        pending = router.client.call(
            operation, lambda a: self.receive(router, pending, turn, a), self.clock.now, key, key, *scope
        )
        if self.clock.random.random() < 0.15:
            self.clock.after(self.clock.latency() * 2, router.do, self.cancel, router, pending)

    def cancel(self, router, pending):
        router.client.withdraw(pending, self.clock.now)

    def receive(self, router, pending, turn, answer):
        if isinstance(answer, Failure) and answer.code in (Code.UNAVAILABLE, Code.CANCELLED):
            return
        if self.world.ledger_was_lost():  # The keys were lost too, so a late START may run again.
            self.done = True
            return
        self.check_turn(turn, answer)
        if turn == self.turn:
            self.turn += 1
            self.done |= self.turn == self.turns
            self.clock.after(self.clock.random.random(), self.send, self.turn)


class KeyedSequence(Retrying):
    """A client that runs one sequence, with a key on every step."""

    turns = len(VALUES)

    def operation(self, turn):
        return self.step(turn, start=turn == 0, end=turn == self.turns - 1), ()

    def check_turn(self, turn, answer):
        self.check(turn, answer)


class SessionUser(Retrying):
    """A client that opens a session, makes a callable, and runs its steps through that."""

    turns = len(VALUES) + 2

    def operation(self, turn):
        setup = [m.OpenSession("r"), m.MakeCallable((), ())]
        return setup[turn] if turn < 2 else self.step(turn - 2, start=False, end=False), (self.name, 7)

    def check_turn(self, turn, answer):
        if turn >= 2:
            self.check(turn - 2, answer)
        else:
            assert isinstance(answer, m.Binding), f"{self.name} got {answer}"


class KeyedStateless(Retrying):
    """A client whose requests give a random result on each execution, yet must get one answer for each key."""

    turns = 3

    def begin(self):
        self.first = {}
        super().begin()

    def operation(self, turn):
        return m.Claim(), ()

    def receive(self, router, pending, turn, answer):
        if isinstance(answer, m.Granted):
            result = m.encode(Response({}, {"random": self.clock.random.random()}))
            self.clock.after(self.clock.latency(), router.do, router.client.settle, pending, result)
        else:
            super().receive(router, pending, turn, answer)

    def check_turn(self, turn, answer):
        assert isinstance(answer, Response) and self.first.setdefault(turn, answer) == answer, f"{self.name}: {answer}"


class Stream(Client):
    """A client that sends steps through one router without keys, retries or waiting, as on a gRPC stream."""

    def begin(self):
        self.router = self.clock.random.choice(self.world.living("router"))
        self.answers = 0
        self.router.do(self.send, 0)

    @property
    def done(self):
        return self._done or (hasattr(self, "router") and not self.router.alive)

    @done.setter
    def done(self, value):
        self._done = value

    def send(self, index):
        step = self.step(index, start=index == 0, end=index == len(VALUES) - 1)
        self.router.client.call(step, partial(self.receive, index), self.clock.now)
        if index + 1 < len(VALUES):
            self.clock.after(self.clock.random.choice([0, 0.01, 1]), self.router.do, self.send, index + 1)

    def receive(self, index, answer):
        # After an error the client knows that the sequence may have a gap.
        if self._done or (isinstance(answer, Failure) and answer.code in (Code.UNKNOWN, Code.UNAVAILABLE)):
            self.done = True
            return
        if self.world.ledger_was_lost() and self.answers == 0:
            self.done = True
            return
        self.check(index, answer)
        self.answers += 1
        self.done = self._done or self.answers == len(VALUES)
