"""One revision of a model at one router."""

import math
import time
from collections.abc import Callable
from functools import partial
from time import monotonic

import msgspec

from shoal_cluster.admission import Admission, Footprint
from shoal_cluster.clockwork import Clockwork
from shoal_cluster.errors import Code
from shoal_cluster.links.channel import Channel
from shoal_cluster.links.pool import LinkPool
from shoal_cluster.pipelines.gate import Gate
from shoal_cluster.pipelines.graph import steps_of
from shoal_cluster.pipelines.run import Members
from shoal_cluster.request import Cancel, Failure, Reply, Request, Result
from shoal_cluster.routes import RevisionRoute
from shoal_cluster.scheduling.dispatcher import Dispatcher
from shoal_cluster.scheduling.messages import Done, Message, Part, Pong, Started, Waiting
from shoal_cluster.scheduling.ordering import InOrder
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.ticket import Phase, Ticket
from shoal_cluster.settings import Settings

_DECODER = msgspec.msgpack.Decoder(Done | Part | Started | Waiting | Pong)


class ModelRoute:
    def __init__(
        self, revision: str, route: RevisionRoute, counts: Counts, settings: Settings, members: Members
    ) -> None:
        self.revision = revision
        self.route = route
        self.spec = route.spec()
        self.admission = Admission(self.spec)
        self.counts = counts
        self.bytes_at_home = 0
        """Of this router's calls to the model's home that are still unanswered."""
        policy = BatchPolicy.of(self.spec)
        self.dispatcher = Dispatcher(route.model, policy, counts, settings.max_queue_bytes, settings.instance_wait_secs)
        self.scheduler: Dispatcher | Gate = self.dispatcher
        if self.spec.is_ensemble:
            self.scheduler = Gate(self.spec, members, counts, settings.max_queue_bytes, monotonic)
        self._members = members
        self._clockwork = Clockwork(self.scheduler.advance)
        # A stream that waited its turn would hold back the model, and with it the stream that it waits for.
        ordered = policy.preserve_ordering and not self.spec.decoupled
        self._order: InOrder[tuple[Reply, Result]] | None = InOrder(_deliver) if ordered else None
        self._pool = LinkPool(
            _DECODER,
            use_socket=settings.local_link == "socket",
            opened=self._opened,
            received=self._received,
            closed=lambda name: self.dispatcher.disconnected(name, monotonic()),
            then=self._clockwork.poke,
        )
        self.update(route)

    @property
    def ready(self) -> bool:
        if self.spec.is_ensemble:
            return all(map(self._members.is_ready, steps_of(self.spec.config)))
        names = self.route.instances.keys() - self.route.draining
        if self.spec.stateful:  # Its home has the links.
            return bool(names)
        targets = self.dispatcher.targets
        return any(targets[name].usable if name in targets else not self._pool.links[name].failed for name in names)

    def busy_instances(self) -> set[str]:
        targets = self.dispatcher.targets.values()
        return {target.name for target in targets if any(batch.live() for batch in target.work())}

    def update(self, route: RevisionRoute) -> None:
        if route.config != self.route.config:
            self.spec = route.spec()
        self.route = route
        self._pool.update({} if self.spec.stateful else route.instances)
        for name, target in self.dispatcher.targets.items():
            target.draining = name in route.draining
        self._clockwork.poke()

    def submit(self, request: Request, footprint: Footprint, reply: Reply, deadline: float = math.inf) -> Cancel:
        if self._order is not None:
            return self._submit_in_order(self._order, request, footprint, reply, deadline)
        return partial(self._cancel, self._enter(request, footprint, reply, deadline))

    def submit_once(
        self, request: Request, footprint: Footprint, reply: Reply, deadline: float
    ) -> Callable[[bool], bool]:
        """Returns a function that takes the request back, if forced or if it has not started, and says if it did."""
        ticket = self._enter(request, footprint, reply, deadline)

        def recall(force: bool) -> bool:
            if recalled := ticket is not None and (force or ticket.phase <= Phase.STAGED):
                self._cancel(ticket)
            return recalled

        return recall

    def close(self, failure: Failure) -> None:
        self.scheduler.close(failure, monotonic())
        self._pool.update({})
        self._clockwork.stop()

    def _enter(self, request: Request, footprint: Footprint, reply: Reply, deadline: float) -> Ticket | None:
        if self.spec.is_ensemble:
            reply = partial(self._then_poke, reply)
        elif footprint.policies and footprint.policies.isdisjoint(self.route.seat_policies):
            reply(_no_such_policy(self.route, footprint.policies))
            return None
        ticket = self.scheduler.submit(request, footprint, reply, monotonic(), deadline)
        self._clockwork.poke()
        if isinstance(ticket, Failure):
            reply(ticket)
            return None
        return ticket

    def _submit_in_order(
        self,
        order: InOrder[tuple[Reply, Result]],
        request: Request,
        footprint: Footprint,
        reply: Reply,
        deadline: float,
    ) -> Cancel:
        place = order.reserve()

        def finish(result: Result) -> None:
            if isinstance(result, Failure) and result.code in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED):
                order.settle(place)  # A refusal that waited its turn would miss its deadline.
                reply(result)
            else:
                order.settle(place, (reply, result))

        def cancel() -> None:
            self._cancel(ticket)
            order.settle(place)

        ticket = self._enter(request, footprint, finish, deadline)
        return cancel

    def _then_poke(self, reply: Reply, result: Result) -> None:
        """A request that leaves an ensemble makes room for the next."""
        self.counts.last_inference_ms = int(time.time() * 1e3)
        self._clockwork.poke()
        reply(result)

    def _cancel(self, ticket: Ticket | None) -> None:
        if ticket:
            self.scheduler.cancel(ticket, monotonic())
            self._clockwork.poke()

    def _opened(self, name: str, channel: Channel) -> None:
        self.dispatcher.connected(
            name, channel.send, self._pool.links[name].local, monotonic(), self.route.policies[name]
        )
        self.update(self.route)

    def _received(self, name: str, message: Message) -> None:
        self.counts.last_inference_ms = int(time.time() * 1e3)
        self.dispatcher.receive(name, message, monotonic())


def _no_such_policy(route: RevisionRoute, policies: frozenset[str]) -> Failure:
    return Failure(
        Code.INVALID_ARGUMENT,
        f"the request has buffers only for the host policies {sorted(policies)}, but the instances of model "
        f"{route.model!r} run under {sorted(route.seat_policies)}; add a plain buffer, or one for those",
    )


def _deliver(item: tuple[Reply, Result]) -> None:
    item[0](item[1])
