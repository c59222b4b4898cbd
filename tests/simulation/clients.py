"""Clients that retry, duplicate and cancel, and that know what every answer may be."""

from dataclasses import dataclass

import msgspec

from shoal_cluster.core.errors import Code
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Failure, Request, Response
from shoal_cluster.routing.scope import Scope
from shoal_cluster.sequences.answers import decode_results, note_key, scope_of
from shoal_cluster.sequences.journal import Batch, Claim, Holder, Keep, Write
from shoal_cluster.sequences.journal_client import limits_of
from tests.simulation.models import MODEL_FAILED, tensor_of

STEPS = 5


@dataclass(eq=False)
class Attempt:
    step: int
    router: object
    sent: float
    result: object = None
    cancelled: bool = False

    @property
    def is_open(self):
        return not (self.result or self.cancelled) and self.router.alive

    @property
    def is_refused(self):
        return isinstance(self.result, Failure) and self.result.code is Code.UNAVAILABLE


class Client:
    """Sends numbered steps, and checks that all the answers to one step are the same."""

    def __init__(self, world, name, model):
        self.world, self.clock, self.random = world, world.clock, world.clock.random
        self.name, self.model = name, model
        self.attempts, self.answers = [], {}
        self.done, self.scope = False, Scope()
        self.unruly = self.random.random() < 0.4
        self.router = self.random.choice(world.living("router") or [world.clients[0].router])
        self.roams = self.random.random() < 0.6
        self.clock.after(0.01 + self.random.random() * 2, self.begin)

    def pick_router(self):
        if self.roams or not self.router.alive or self.router.gateway.stopping:
            self.router = self.random.choice(self.world.living("router") or [self.router])

    def send(self, step):
        request = self.request(step)
        request.timeout_us = self.random.choice([0] * 6 + [30_000, 1_000_000]) * self.unruly
        request.priority = self.random.randrange(3)
        self.attempts.append(attempt := Attempt(step, self.router, self.clock.now))
        # A reply hides exceptions, so the checks run as events of their own.
        reply = CallbackReply(lambda result: self.clock.after(0, self._receive, attempt, result))
        self.router.call_soon(self._submit, attempt, request, reply)
        if self.unruly and self.random.random() < 0.1:
            self.router.call_later(self.random.random() * 0.2 + 1e-3, self._cancel, attempt, reply)

    def _submit(self, attempt, request, reply):
        self.clock.log(self.name, "sends", attempt.step, "to", attempt.router, "timeout", request.timeout_us)
        if not attempt.router.gateway.stopping:
            attempt.router.submit(self.model, request, reply, self.scope)

    def _cancel(self, attempt, reply):
        if not reply.done:
            self.clock.log(self.name, "cancels", attempt.step)
            attempt.cancelled = True
            reply.cancel()
            self.clock.after(0, self.settled, attempt)

    def _receive(self, attempt, result):
        self.clock.log(self.name, "gets for", attempt.step, result)
        if result.final:
            attempt.result = result
        if not self.world.is_exposed(self):
            self.check(attempt, result)
        if result.final:
            if isinstance(result, Response):
                self.answers.setdefault(attempt.step, result)
            self.settled(attempt)

    def check(self, attempt, result):
        if isinstance(result, Response) and result.final:
            first = self.answers.get(attempt.step, result)
            assert first == result, f"{self.name}: a repeat of step {attempt.step} got another answer"

    def audit(self):
        """Checks the journal once everything is over."""


class Retrying(Client):
    """Gives each step a key, and sends the first `window` unanswered steps again and again, through any router."""

    window, repeats_old_steps = 1, True

    def begin(self):
        self.round = 0
        self.repeat(0)

    def repeat(self, number):
        unanswered = [step for step in range(STEPS) if step not in self.answers]
        self.done |= not unanswered
        if number == self.round and not self.done:
            for _ in range(self.random.choice([1, 1, 2])):
                self.pick_router()
                for step in unanswered[: self.window]:
                    self.send(step)
            if self.answers and self.repeats_old_steps and self.random.random() < 0.1:
                self.send(self.random.choice(list(self.answers)))
            self.clock.after(self.random.choice([0.3, 2, 4]), self.repeat, number)

    def request(self, step):
        return Request({"x": tensor_of([step])}, request_id=f"{self.name}/{step}")

    def settled(self, attempt):
        if isinstance(attempt.result, Failure):
            self.done |= not is_transient(attempt.result)
        elif attempt.result and self.answers[attempt.step] is attempt.result and self.window == 1:
            self.round += 1
            self.clock.after(self.random.random(), self.repeat, self.round)


class KeyedStateless(Retrying):
    def check(self, attempt, result):
        super().check(attempt, result)
        assert isinstance(result, Response) or is_transient(result), f"{self.name} got {result}"


class Sequence(Client):
    """Runs one sequence of `history`, directly or through a pipeline. It may reuse an earlier client's ID."""

    history = b""

    def __init__(self, world, name, model, sequence_id=""):
        super().__init__(world, name, model)
        self.sequence_id, self.first_input = sequence_id or name, STEPS * bool(sequence_id)
        self.journal_scope, self.has_heir = scope_of(self.sequence_id), bool(sequence_id)

    def request(self, step):
        flags = {"sequence_id": self.sequence_id, "start": step == 0, "end": step == STEPS - 1}
        request = Request({"x": tensor_of([self.first_input + step])}, parameters=flags)
        if self.model != "caller":
            request.sequence_id, request.start, request.end = flags.values()
        if self.model == "stateful_caller" and self.roams:  # A call under another ID belongs to the whole batch.
            request.sequence_id = f"{self.name} outside"
        if isinstance(self, Retrying):
            request.request_id = f"{self.name}/{step}"
        return request

    def _receive(self, attempt, result):
        super()._receive(attempt, result)
        if self.done and not self.has_heir and all(isinstance(a.result, Response) for a in self.attempts):
            self.has_heir = True
            if self.random.random() < 0.3:
                self.world.add_client(self.sequence_id)

    def failed(self, step):
        return any(a.cancelled or isinstance(a.result, Failure) for a in self.attempts if a.step == step)

    def may_skip(self, step):
        return False

    def check(self, attempt, result):
        super().check(attempt, result)
        if isinstance(result, Failure):
            assert self.explains(attempt, result), f"{self.name} got {result.message!r} for step {attempt.step}"
            return
        history = bytes(result.outputs["y"].data)
        steps = [value - self.first_input for value in history[::2]]
        wrong = f"{self.name} has the steps {steps} after step {attempt.step}"
        if min(steps) < 0 and self.may_skip(0):  # Without its START, it has continued the earlier client's sequence.
            return
        assert steps[-1] == attempt.step and len(set(steps)) == len(steps), wrong
        if not self.may_skip(attempt.step):
            wanted = [step for step in range(attempt.step + 1) if not self.may_skip(step)]
            assert [step for step in steps if not self.may_skip(step)] == wanted, wrong
        if result.final:
            shorter, self.history = sorted((history, self.history), key=len)
            assert self.history.startswith(shorter), f"{self.name}: an answered step was lost, and ran again"

    def explains(self, attempt, failure):
        """Says whether something has happened in this schedule that could have caused a failure."""
        world, others = self.world, [a for a in self.attempts if a is not attempt]
        has_gap = not isinstance(self, KeyedSequence) and any(map(self.failed, {a.step for a in others}))
        answered = min(a.sent for a in self.attempts if a.step == max(self.answers, default=0))
        causes = {
            "sequence lost": world.may_lose(),
            "has left this instance": world.may_lose(),
            "it expired": self.clock.now > answered + min(world.idle_s, 20),
            "times that it ran": world.breaks >= 3,
            "had begun to respond": world.is_rough(),
            "must specify the START": has_gap or "rollback" in world.faults,
            "session is not found": "rollback" in world.faults,
            "is not loaded on this server": world.shared and "upgrade" in world.faults,
            f"{MODEL_FAILED}: ": world.faults,
            "perhaps because of another request": world.faults,
            MODEL_FAILED: "raise" in world.faults,
        }
        otherwise = (is_transient(failure) or failure.maybe_applied) and world.is_rough()
        return self.done or next((cause for text, cause in causes.items() if text in failure.message), otherwise)

    def audit(self):
        runs = {step: set() for step in range(STEPS)}
        for write in self.world.store.operations():
            is_own = isinstance(write, Write) and write.is_step and write.scope == self.journal_scope
            if is_own and isinstance(response := decode_results(write.answer)[-1], Response):
                step = response.outputs["y"].data[-2] - self.first_input
                runs.get(step, set()).add(response.parameters["run"])
        for step, numbers in runs.items():
            assert len(numbers) <= 1, f"{self.name}: step {step} was committed twice"
            if numbers or self.first_input + step in self.history[::2]:
                refused = all(attempt.is_refused for attempt in self.attempts if attempt.step == step)
                assert not refused, f"{self.name}: step {step} was applied, but its answer was UNAVAILABLE"

    def is_exposed_by(self, undone):
        """Says whether a rollback that undid these operations leaves this client without the guarantee."""
        own = [op for op in undone if isinstance(op, Write | Claim) and op.scope == self.journal_scope]
        repeated_start = sum(attempt.step == 0 for attempt in self.attempts) > 1
        notes = (op for op in undone if isinstance(op, Keep) and op.key.startswith(note_key(b"")))
        if not own:  # Without the note that a request has called a sequence, its repeat may run in another batch.
            return "caller" in self.model and any(self.name.encode() in note.key for note in notes)
        routers = {attempt.router for attempt in self.attempts}
        return len(routers) > 1 or "caller" in self.model or repeated_start


class KeyedSequence(Sequence, Retrying):
    """Where the idle limit allows, it is cut off for longer than the retry window, and then repeats its last key."""

    def settled(self, attempt):
        is_first = attempt.step == 1 and attempt.result and self.answers.get(1) is attempt.result
        if is_first and self.world.idle_s > 70 and "caller" not in self.model and not self.scope.session:
            self.round, self.repeats_old_steps = self.round + 1, False
            self.clock.after(65, self.send, 1)
            self.clock.after(70, self.repeat, self.round)
        else:
            super().settled(attempt)


class SessionUser(KeyedSequence):
    """Runs its steps in a session, which it leaves to expire."""

    def begin(self):
        self.scope, self.journal_scope, self.has_heir = Scope(session=self.name), scope_of(0, self.name), True
        if self.world.version > 1:  # Its version may be gone already.
            self.done = True
            return
        holder = str(Holder(self.router.deployment.name, "history.1", 1))
        claim = Claim(self.journal_scope, 0, "", 0, True, "0.session", holder, 20_000, 10)
        self.world.store.execute(Batch("shared/history", 0, *limits_of(self.world.settings), [claim]))
        super().begin()

    def request(self, step):
        return msgspec.structs.replace(super().request(step), start=False, end=False, sequence_id=self.name)


class KeyedPipeline(Sequence, Retrying):
    window = STEPS

    def may_skip(self, step):
        """A step with a key that fails is only dropped, so the steps behind it run, and then its repeat does."""
        return self.failed(step)


class Keyless(Sequence):
    """Waits for each answer, and sends a step again only if it was not applied. It may walk away before the END."""

    def begin(self):
        self.steps = STEPS - (self.random.random() < 0.15)
        self.send(0)
        self.watch()

    def may_skip(self, step):
        """An ensemble's step that fails before it reaches the sequence leaves a gap, as in Triton."""
        return self.model == "ensemble" and self.failed(step) and (self.scope.streamed or not self.was_refused(step))

    def was_refused(self, step):
        return all(a.is_refused or isinstance(a.result, Response) for a in self.attempts if a.step == step)

    def watch(self):
        self.done |= not self.router.alive
        if not self.done:
            self.clock.after(1, self.watch)

    def settled(self, attempt):
        step = attempt.step + (not attempt.is_refused)
        failure = attempt.result if isinstance(attempt.result, Failure) else None
        self.done |= step == self.steps or bool(failure and not is_transient(failure))
        self.done |= self.model == "caller" and not (attempt.is_refused or isinstance(attempt.result, Response))
        if isinstance(attempt.result, Response):
            self.pick_router()
        if not self.done:
            self.clock.after(self.random.random(), self.send, step)


class KeylessStream(Keyless):
    """Sends its steps on one stream, without keys, retries or waiting."""

    def begin(self):
        self.scope, at = Scope(streamed=True), 0
        for step in range(STEPS):
            self.clock.after(at := at + self.random.choice([0, 0, 0.01, 1]), self.send, step)
        self.watch()

    def settled(self, attempt):
        self.done |= attempt.step == STEPS - 1


def is_transient(failure):
    is_final = MODEL_FAILED in failure.message or "called a sequence, and then" in failure.message
    return failure.code in (Code.UNAVAILABLE, Code.UNKNOWN, Code.CANCELLED) and not is_final
