"""A gateway's traffic that needs the journal: the steps of sequences, and stateless requests that have a key."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Coroutine, Iterator
from functools import partial
from typing import Any

from shoal_cluster.core.errors import InvalidRequest, ShoalError
from shoal_cluster.core.request import VOID, Failure
from shoal_cluster.core.settings import Settings
from shoal_cluster.routing.admission import Admitted
from shoal_cluster.routing.journaled_model import JournaledModel
from shoal_cluster.runtime.journal.connection import JournalConnection
from shoal_cluster.runtime.process import spawn
from shoal_cluster.scheduling.budget import MemoryBudget
from shoal_cluster.scheduling.effects import Reach
from shoal_cluster.scheduling.routing_table import Report, RevisionInfo, RoutingTable
from shoal_cluster.scheduling.statistics import Statistics
from shoal_cluster.sequences.journal_client import JournalClient
from shoal_cluster.sequences.quota import Quota
from shoal_cluster.sequences.sequence_links import SequenceLinks
from shoal_cluster.sequences.sequence_router import SequenceRouter
from shoal_cluster.sequences.transcripts import Transcripts


class Journaled:
    """A gateway's connection to the journal, and the models that use it."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        budget: MemoryBudget,
        statistics: Statistics,
        need_journal: Callable[[], Coroutine[Any, Any, object]],
        reach_of: Callable[[str], Reach],
        *,
        is_driver: bool,
    ) -> None:
        self._name = name
        self._settings = settings
        self._budget = budget
        self._statistics = statistics
        self._is_driver = is_driver
        self.table = RoutingTable()
        self._need_journal = need_journal
        self._reach_of = reach_of
        self._asking: asyncio.Task[object] | None = None
        self._models: dict[str, JournaledModel] = {}
        self._transcripts = Transcripts(budget, settings.retry_bytes)
        self.quota = Quota(lambda: [journaled.journal for journaled in self._models.values()])
        self._connection = JournalConnection(settings, self._event)

    def __getitem__(self, model: str) -> JournaledModel:
        if (journaled := self._models.get(model)) is None:
            journal, account = self._connection.client(model), self._budget.for_model(model)
            router = SequenceRouter(model, self._name, self._settings, journal, account)
            router.quota = self.quota
            events = SequenceLinks(router, self._statistics.setdefault(model, {}), is_driver=self._is_driver)
            reach = partial(self._reach_of, model)
            journaled = self._models[model] = JournaledModel(router, events, journal, account, self._transcripts, reach)
            journaled.update(self.table)
            if not self.table.journal and not self._asking:
                self._asking = spawn(self._need_journal())
        return journaled

    def submit(self, admitted: Admitted) -> None:
        """Takes a request that has a key or a correlation ID. Raises ShoalError if it is refused at once.

        The sequences on a model's stateful revisions keep their steps, even if the chosen one is stateless.
        """
        served, request, batching, reply, _, scope, plan = admitted
        if served.spec.stateful:
            self[served.spec.name].step(admitted)
            return
        for old in plan.stateful:
            if request.sequence_id and (not scope.pinned or old.spec.version == served.spec.version):
                with contextlib.suppress(InvalidRequest):
                    # A START only ends what is open there, so it need not fit that revision's tensors.
                    own = batching if request.start else old.validator.validate(request)
                    step = admitted._replace(served=old, batching=own)
                    if request.barred:
                        reply.send(VOID)
                    else:
                        otherwise = partial(_later, self._submit_stateless, admitted)
                        self[old.spec.name].step(step, otherwise, served.spec.version)
                    return
        self._submit_stateless(admitted)

    def _submit_stateless(self, admitted: Admitted) -> None:
        served, request, _, _, _, _, plan = admitted
        is_numbered = request.sequence_id and request.number is not None
        if is_numbered and not (plan.leads_to_sequences or request.is_repeatable):
            # It may repeat a step of a revision that has gone.
            raise InvalidRequest(f"model {served.spec.name!r} leads to no sequence, so leave out sequence_step")
        # A request that is a whole sequence can have missed nothing, so it need neither start nor wait for a journal.
        is_exempt = request.start and request.end and (self.table.journal_error or not self.table.journal)
        if request.sequence_id and not is_exempt:  # Any model may have been of another kind at its START.
            self[served.spec.name].check_way(admitted, partial(_later, self._run))
        else:
            self._run(admitted)

    def _run(self, admitted: Admitted) -> None:
        served, request, batching, reply, deadline, _, _ = admitted
        if request.is_repeatable or (request.sequence_id and request.number is not None):
            self[served.spec.name].run_once(admitted)
        else:
            served.submit(request, batching, reply, deadline)

    def client_of(self, model: str) -> JournalClient | None:
        """Returns None if the server has no journal, and does not start one."""
        return self[model].journal if self.table.journal else None

    def update(self, table: RoutingTable, changed: Collection[RevisionInfo]) -> None:
        """`changed` has the revisions that have come, gone or changed since the last table."""
        has_moved, self.table = table.journal != self.table.journal, table
        self._connection.update(table.journal)
        models = {info.model for info in changed}
        for model, journaled in self._models.items():
            if has_moved or model in models or journaled.router.is_blocked:
                journaled.update(table)
            else:
                journaled.router.table = table
        for info in changed:
            if info.stateful:
                self[info.model]  # Its links are opened before its first step.

    def report(self, report: Report) -> None:
        fallbacks = report.about["ray_fallbacks"]
        fallbacks |= self._connection.links.fallbacks()
        for journaled in self._models.values():
            fallbacks |= journaled.report(report)

    def close(self, failure: Failure) -> None:
        for journaled in self._models.values():
            journaled.close(failure)
        self._connection.update(None)
        if self._asking:
            self._asking.cancel()

    @contextlib.contextmanager
    def _event(self, model: str) -> Iterator[None]:
        self._models[model].ticker.wake()
        yield


def _later(submit: Callable[[Admitted], None], admitted: Admitted) -> None:
    """Goes on with a request whose sender can no longer be given an exception."""
    try:
        submit(admitted)
    except ShoalError as error:
        admitted.reply.send(Failure.of(error))
