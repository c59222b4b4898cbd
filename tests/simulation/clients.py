"""Clients that retry, duplicate and cancel, and that know what every answer may be."""

from dataclasses import dataclass

import msgspec

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.reply import CallbackReply
from shoal_cluster.core.request import Failure, Request, Response
from shoal_cluster.routing.scope import Scope
from shoal_cluster.sequences.answers import scope_of
from shoal_cluster.sequences.journal import KEPT_STEPS, Batch, Claim, Holder, Write
from shoal_cluster.sequences.journal_client import limits_of
from shoal_cluster.sequences.stored import decode_results
from tests.simulation.excuses import FINAL, excuse_for
from tests.simulation.models import DRIVEN_STEPS, POISON, REJECTED, tensor_of, values_in


@dataclass(eq=False)
class Attempt:
    step: int
    router: object
    sent: float
    timeout_s: float
    result: object = None
    cancelled: bool = False

    @property
    def is_open(self):
        return not (self.result or self.cancelled) and self.router.alive

    @property
    def applied(self):
        if isinstance(self.result, Failure):
            return self.result.applied
        return Applied.YES if self.result else Applied.UNKNOWN


class Client:
    """Sends steps, and checks that each error has a cause and that all the answers to one step are the same."""

    on_stream = False

    def __init__(self, world, number, model):
        self.world, self.clock, self.random = world, world.clock, world.clock.random
        self.name, self.model = f"<{type(self).__name__} {number}>", model
        self.sequence_id = self.key_prefix = self.name
        self.steps = self.random.choice([3, 5, 5, 8])
        self.attempts, self.answers, self.applied = [], {}, {}
        self.done, self.scope = False, Scope(stream=self.name if self.on_stream else None)
        self.unruly = self.random.random() < 0.4
        self.router = self.random.choice(world.living("router") or [world.clients[0].router])
        self.roams = self.random.random() < 0.6 and not self.on_stream
        self.clock.after(0.01 + self.random.random() * 2, self.begin)

    def pick_router(self):
        if self.roams or not self.router.alive or self.router.gateway.stopping:
            self.router = self.random.choice(self.world.living("router") or [self.router])

    def send(self, step):
        request = self.request(step)
        request.id, request.priority = self.name, self.random.randrange(3)
        request.timeout_us = self.random.choice([0] * 6 + [30_000, 1_000_000]) * self.unruly
        self.attempts.append(attempt := Attempt(step, self.router, self.clock.now, request.timeout_us / 1e6))
        self.router.clients.add(self.name)
        # A reply hides exceptions, so the checks run as events of their own.
        reply = CallbackReply(lambda result: self.clock.after(0, self._receive, attempt, result), sender=self.name)
        self.router.post(self.name, self._submit, attempt, request, reply)
        if self.unruly and self.random.random() < 0.1:
            self.clock.after(
                self.random.random() * 0.2 + 1e-3, self.router.post, self.name, self._cancel, attempt, reply
            )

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
        if isinstance(result, Response):
            self.check(attempt, result)
        else:
            assert excuse_for(self, attempt, result), f"{self.name} got {result.message!r} for step {attempt.step}"
            says_refused = result.code is Code.UNAVAILABLE
            assert result.applied is Applied.NO or not says_refused, f"{self.name}: {result} contradicts itself"
        if result.final:
            if isinstance(result, Response):
                self.answers[attempt.step] = result
            self.settled(attempt)

    def check(self, attempt, response):
        first = self.answers.get(attempt.step) if response.final else None
        if first and not self.world.has_forgotten(self):
            is_same = (first.outputs, first.parameters) == (response.outputs, response.parameters)
            assert is_same or self.may_run_again(attempt), (
                f"{self.name}: a repeat of step {attempt.step} got another answer"
            )

    def may_run_again(self, attempt):
        return False

    def audit(self):
        """Checks the journal once everything is over."""


class Retrying(Client):
    """Sends the first `window` steps that are not known to be applied again and again, through any router."""

    window, repeats_old_steps, is_keyed = 1, True, True

    def begin(self):
        self.round = self.stalls = 0
        self.repeat(0)

    def repeat(self, number):
        unapplied = [step for step in range(self.steps) if step not in self.applied]
        self.done |= not unapplied
        if number != self.round or self.done:
            return
        self.stalls += 1
        for _ in range(self.random.choice([1, 1, 2]) if self.may_duplicate(unapplied[0]) else 1):
            self.pick_router()
            for step in self.due(unapplied):
                self.send(step)
        # Only a stateful model keeps keys beyond the retry window, and only those of the latest steps.
        since = self.clock.now - self.world.settings.retry_window_secs / 2
        kept = unapplied[0] - KEPT_STEPS / 2 if self.model == "history" else self.steps
        old = [step for step, at in self.applied.items() if (at > since or step > kept) and self.may_duplicate(step)]
        if old and self.repeats_old_steps and self.random.random() < 0.1:
            self.send(self.random.choice(old))
        self.clock.after(self.random.choice([0.3, 2, 4]), self.repeat, number)

    def due(self, unapplied):
        if not self.may_duplicate(unapplied[0]) and any(attempt.is_open for attempt in self.attempts):
            return []
        return unapplied[: self.window]

    def may_duplicate(self, step):
        return True

    def request(self, step):
        return Request({"x": tensor_of([step])}, request_id=f"{self.key_prefix}/{step}")

    def settled(self, attempt):
        failure = attempt.result if isinstance(attempt.result, Failure) else None
        self.done |= bool(failure and any(words in failure.message for words in FINAL))
        # A journal that has lost a pipeline's count asks for a step that has been applied.
        known = [step + 1 for step, at in self.applied.items() if at < attempt.sent]
        self.done |= bool(failure) and failure.message.endswith(tuple(f"sequence is {number}" for number in known))
        if attempt.applied is Applied.YES and attempt.step not in self.applied:
            self.applied[attempt.step] = self.clock.now
            self.next_round()

    def next_round(self):
        if self.window == 1:
            self.round += 1
            self.clock.after(self.random.random() * (0.05 if self.steps > 8 else 1), self.repeat, self.round)


class KeyedStateless(Retrying):
    pass


class Driving(Retrying):
    """Each of its requests has a model drive a whole sequence."""

    repeats_old_steps = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.steps, self.pause_s = 1, self.random.choice([0, 0.3, 0.3, 15])
        self.is_keyed = self.random.random() < 0.5

    def request(self, step):
        """The name keeps the clients' payloads apart, as a router refuses all copies of one that it blames."""
        parameters = {"pause_s": self.pause_s, "driver": self.name}
        return Request({"x": tensor_of([0])}, parameters=parameters, request_id=self.name * self.is_keyed)

    def due(self, unapplied):
        last = self.attempts[-1] if self.attempts else None
        if last and last.is_open and (not self.is_keyed or self.stalls > 3):
            return []
        self.done |= bool(last) and not self.is_keyed and last.applied is not Applied.NO
        return [] if self.done else unapplied

    def may_duplicate(self, step):
        return self.is_keyed

    def check(self, attempt, response):
        super().check(attempt, response)
        steps = values_in(response.outputs["y"])[::2]
        assert steps == list(range(DRIVEN_STEPS)), f"{self.name} has the steps {steps}"

    def audit(self):
        starts = [op for op in self.world.store.operations() if isinstance(op, Write) and op.starts]
        distinct = {(op.token, op.position) for op in starts if op.scope == scope_of(self.name)}
        assert len(distinct) <= 1, f"{self.name}: START was committed twice"


class Sequence(Client):
    """Runs one sequence of `history`, directly or through a pipeline. It may reuse an earlier client's ID."""

    is_numbered = is_keyed = False

    def __init__(self, world, number, model, elder=None):
        super().__init__(world, number, model)
        self.elder, self.has_heir, self.history = elder, bool(elder), []
        self.sequence_id = elder.sequence_id if elder else self.name
        self.journal_scope = scope_of(self.sequence_id)
        if self.random.random() < 0.02 and type(self) is KeyedSequence:
            self.steps = 70
        self.inputs = [100 * bool(elder) + step for step in range(self.steps)]
        if self.random.random() < 0.15:
            bad = [POISON, REJECTED] if model in ("ensemble", "deep") else [POISON]
            self.inputs[self.random.randrange(1, self.steps)] = self.random.choice(bad)

    def request(self, step):
        flags = {"sequence_id": self.sequence_id, "start": step == 0, "end": step == self.steps - 1}
        request = Request({"x": tensor_of([self.inputs[step]])}, parameters=flags)
        if self.world.has_correlation_ids:
            request.sequence_id, request.start, request.end = flags.values()
            request.number = step + 1 if self.is_numbered else None
        if self.model == "stateful_caller" and self.roams and not self.elder and not self.has_heir:
            request.sequence_id = f"{self.name} outside"
        request.request_id = f"{self.key_prefix}/{step}" if self.is_keyed else 0
        return request

    def _receive(self, attempt, result):
        super()._receive(attempt, result)
        is_complete = len(self.answers) == self.steps and all(isinstance(a.result, Response) for a in self.attempts)
        if is_complete and not self.has_heir:
            self.done = self.has_heir = True
            if self.random.random() < 0.3 and not self.scope.session:
                self.world.add_heir(self)

    def check(self, attempt, response):
        super().check(attempt, response)
        history = values_in(response.outputs["y"])
        wanted = [value for value in self.inputs[: attempt.step + 1] if value != POISON]
        assert history[::2] == wanted, f"{self.name} has the steps {history[::2]} after step {attempt.step}"
        if response.final and not (self.world.has_forgotten(self) or self.may_run_again(attempt)):
            shorter, self.history = sorted((history, self.history), key=len)
            assert self.history[: len(shorter)] == shorter, f"{self.name}: an answered step was lost, and ran again"

    def audit(self):
        runs = {value: set() for value in self.inputs}
        for write in self.world.store.operations():
            is_own = isinstance(write, Write) and write.answer and write.scope == self.journal_scope
            if is_own and isinstance(response := decode_results(write.answer)[-1], Response):
                runs.get(values_in(response.outputs["y"])[-2], set()).add(response.parameters["run"])
        for step, value in enumerate(self.inputs):
            attempts = [attempt for attempt in self.attempts if attempt.step == step]
            is_shared = any(other.elder is self and other.inputs == self.inputs for other in self.world.sequences)
            if is_shared or (self.elder and self.elder.inputs == self.inputs):
                continue  # The journal does not say whose step it was.
            assert len(runs[value]) <= 1 or (attempts and self.may_run_again(attempts[0])), (
                f"{self.name}: step {step} was committed twice"
            )
            if runs[value] or value in self.history[::2]:
                is_denied = all(attempt.applied is Applied.NO for attempt in attempts)
                assert not is_denied, f"{self.name}: step {step} was applied, but its answer said that it was not"


class KeyedSequence(Sequence, Retrying):
    """Where the idle limit allows, it is cut off for longer than the retry window, and then repeats its last key."""

    is_keyed = True

    def __init__(self, world, *arguments):
        super().__init__(world, *arguments)
        self.is_numbered = world.has_correlation_ids and self.random.random() < 0.5

    def may_duplicate(self, step):
        """A journal that has lost a START's key takes its repeat for a new sequence, which only numbers can show."""
        return step > 0 or self.is_numbered or "rollback" not in self.world.fault_kinds

    def next_round(self):
        if len(self.applied) == 2 and self.world.idle_s > 70 and self.model == "history" and not self.scope.session:
            self.round, self.repeats_old_steps = self.round + 1, False
            self.clock.after(65, self.send, 1)
            self.clock.after(70, self.repeat, self.round)
        else:
            super().next_round()


class KeyReuser(KeyedSequence):
    """Repeats an earlier client's ID, keys and inputs, once the key of its START has expired."""

    repeats_old_steps = False

    def __init__(self, world, number, model, elder):
        super().__init__(world, number, model, elder)
        self.steps, self.inputs, self.key_prefix = elder.steps, elder.inputs, elder.key_prefix

    def check(self, attempt, response):
        is_elders = [self.elder.answers[step].parameters == response.parameters for step in (0, attempt.step)]
        began_anew = 0 in self.answers and self.answers[0].parameters != self.elder.answers[0].parameters
        if 0 in self.answers and not began_anew:
            return  # Its first attempt met the earlier key, which may have expired before its second.
        assert not (began_anew and is_elders[1]), f"{self.name} got the earlier client's answer to step {attempt.step}"
        if began_anew or not is_elders[1]:
            super().check(attempt, response)
        self.done |= is_elders[0]  # The key had not expired yet.

    def settled(self, attempt):
        self.done |= attempt.step == 0 and getattr(attempt.result, "code", None) is Code.ALREADY_EXISTS
        super().settled(attempt)


class SessionUser(KeyedSequence):
    """Runs its steps in a session, which it leaves to expire."""

    def begin(self):
        self.scope, self.journal_scope, self.is_numbered = Scope(session=self.name), scope_of(0, self.name), False
        if self.world.version > 1:  # Its version may be gone already.
            self.done = True
            return
        holder = str(Holder(self.router.deployment.name, "history.1", 1))
        claim = Claim(self.journal_scope, 0, "", 0, True, "0.session", holder, 20_000, 10)
        self.world.store.execute(Batch("shared/history", 0, *limits_of(self.world.settings), [claim]))
        super().begin()

    def request(self, step):
        return msgspec.structs.replace(super().request(step), start=False, end=False)


class KeyedStream(KeyedSequence):
    """Sends all its steps on a stream without waiting, and then again from the first that was not applied."""

    window, on_stream, repeats_old_steps = 8, True, False

    def next_round(self):
        pass

    def due(self, unapplied):
        """It opens another stream only once it has all the answers on the last."""
        waiting = [attempt for attempt in self.attempts if attempt.is_open]
        if any(attempt.router is not self.router for attempt in waiting) or len(waiting) > self.window:
            return []
        if not waiting and self.random.random() < 0.3:
            self.scope = Scope(stream=next(self.world.numbers))
        return super().due(unapplied)


class Numbered(Sequence, Retrying):
    """Has no keys. Once its START is answered, it sends each later step to any router, in any order."""

    is_numbered, is_keyed, window = True, False, 3

    def due(self, unapplied):
        if unapplied[0] == 0:
            return super().due([0])
        return self.random.sample(unapplied[: self.window], len(unapplied[: self.window]))

    def may_duplicate(self, step):
        """A START that comes after the END is a new sequence."""
        return step > 0

    def may_run_again(self, attempt):
        return attempt.step == 0


class Keyless(Sequence):
    """Waits for each answer, and sends a step again only if it was not applied. It may walk away before the END."""

    def begin(self):
        self.last = self.steps - (self.random.random() < 0.15)
        self.send(0)
        self.watch()

    def watch(self):
        self.done |= not self.router.alive
        if not self.done:
            self.clock.after(1, self.watch)

    def settled(self, attempt):
        step = attempt.step + (attempt.applied is Applied.YES)
        failure = attempt.result if isinstance(attempt.result, Failure) else None
        self.done |= step == self.last or bool(failure and any(words in failure.message for words in FINAL))
        self.done |= attempt.applied is Applied.UNKNOWN and not self.goes_on_in_doubt(attempt)
        if attempt.result and all(a.applied is not Applied.UNKNOWN for a in self.attempts if a.step >= step - 1):
            self.pick_router()
        if not self.done:
            self.clock.after(self.random.random(), self.send, step + (attempt.applied is Applied.UNKNOWN))

    def goes_on_in_doubt(self, attempt):
        """The router that had such a step ends the sequence if it was not applied, so the client stays with it."""
        return self.model == "history" and attempt.step + 1 < self.last


class KeylessStream(Keyless):
    """Sends its steps on one stream, without keys, retries or waiting."""

    on_stream = True

    def begin(self):
        at = 0
        for step in range(self.steps):
            self.clock.after(at := at + self.random.choice([0, 0, 0.01, 1]), self.send, step)
        self.watch()

    def settled(self, attempt):
        self.done |= attempt.step == self.steps - 1
