"""Carries out the slices that `Pace` decides on: it divides requests by rows, and joins their responses again."""

import logging
from typing import Any, NamedTuple

import msgspec

from shoal_cluster.backends.runner import Runner
from shoal_cluster.core.request import Failure, Request, Response, Result
from shoal_cluster.core.rows import RowCursor, join_responses, join_rows
from shoal_cluster.core.tensors import Tensor, copies_of, size_of
from shoal_cluster.core.witness import are_alike, summary_of
from shoal_cluster.instance.health import NoEffects
from shoal_cluster.scheduling.costs import ROW_BYTES
from shoal_cluster.scheduling.pace import Pace, Work
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.stage import Division, Staged

_TRIAL_ROWS = 4
_log = logging.getLogger(__name__)


class Member(NamedTuple):
    """One request of a running batch."""

    staged: Staged[Any]
    position: int
    request: Request
    """It has only some of the rows if the member is a piece."""
    is_piece: bool = False


class _Trial(NoEffects):
    """Runs rows whose responses go to nobody."""

    takes_late_results = True

    def emit(self, index: int, result: Result) -> None:
        """A late result fails the trial."""


class Slicer:
    """Divides the requests of one instance, for as long as that has made no difference to their responses."""

    def __init__(self, runner: Runner, pace: Pace) -> None:
        spec = self._spec = runner.spec
        self._runner = runner
        self._pace = pace
        self._policy = BatchPolicy.of(spec)
        self._is_tried = not runner.backend.tells_requests_apart
        self._has_passed_equal_rows = False
        has_plain_rows = not (spec.decoupled or spec.ragged or spec.config.batch_input or spec.scattered)
        self._divides = has_plain_rows and (self._is_tried or spec.max_batch_size >= _TRIAL_ROWS)

    def work_of(self, member: Member) -> Work:
        staged, position, request, is_piece = member
        rows = self._spec.rows_in(request) or 1
        is_divisible = self._divides and rows > 1 and staged.run.layout is not None
        size = size_of(request.inputs) + rows * ROW_BYTES
        work = Work(self._policy.level_of(request.priority), request.tenant, rows, size, is_divisible)
        division = None if is_piece else self._division_of(staged, position)
        return work.first(division.cursor.remaining) if division else work

    def cut(self, members: list[Member], now: float) -> list[Member]:
        """Takes requests in the order of entitlement, and returns those, or pieces of them, that run now."""
        batch = list(map(self.work_of, members))
        counts = self._pace.cut(batch, now)
        last = len(counts) - 1
        is_new_division = counts[last] < batch[last].rows and not self._division_of(*members[last][:2])
        if is_new_division and not self._is_tried and not self._try_dividing(members[last].request):
            counts = self._pace.cut([*batch[:last], batch[last]._replace(is_divisible=False)], now)
        return [self._piece_of(member, rows) for member, rows in zip(members, counts, strict=False)]

    def collect(self, member: Member, result: Result | None) -> Result | None:
        """Takes a member's result, and returns its request's, if that has now ended."""
        staged, position, request, is_piece = member
        if is_piece and not isinstance(result, Failure):
            assert staged.division
            division = staged.division[position]
            if result:  # The model may reuse its arrays for the next slice.
                result.outputs = copies_of(result.outputs)
                division.pieces.append((self._spec.rows_in(request), result))
                if division.cursor.remaining and join_responses([division.pieces[0], division.pieces[-1]]):
                    return None
            del staged.division[position]
            if not (result := result and join_responses(division.pieces)):
                self._stop_dividing()
                return None
        staged.finished |= {position}
        return result

    def _division_of(self, staged: Staged[Any], position: int) -> Division | None:
        return staged.division.get(position) if staged.division and self._divides else None

    def _piece_of(self, member: Member, rows: int) -> Member:
        staged, position, request, _ = member
        if not (division := self._division_of(staged, position)):
            if rows >= self._spec.rows_in(request):
                return member
            division = Division(RowCursor(request.inputs))
            staged.division = (staged.division or {}) | {position: division}
        return Member(staged, position, msgspec.structs.replace(request, inputs=division.cursor.take(rows)), True)

    def _try_dividing(self, request: Request) -> bool:
        """Runs two of a request's rows together and apart. They differ if any do, as a model may sort them."""
        cursor = RowCursor(request.inputs)
        first = second = cursor.take(1)
        while cursor.remaining and second == first:
            second = cursor.take(1)
        if first == second and self._has_passed_equal_rows:
            return True
        if not all(self._is_alike_apart(request, *pair) for pair in ([first, second], [second, first])):
            return False
        self._is_tried, self._has_passed_equal_rows = first != second, True
        return True

    def _is_alike_apart(self, request: Request, *rows: dict[str, Tensor]) -> bool:
        """All are in one batch, so that nothing differs but which request a row belongs to."""
        pieces = [join_rows(rows), *(join_rows([row]) for row in rows)]
        trials = [msgspec.structs.replace(request, inputs=inputs, trace=None) for inputs in pieces]
        results = self._runner.run(trials, _Trial()).results
        if any(isinstance(result, Failure) for result in results):
            return False
        responses = [result for result in results if isinstance(result, Response)]
        joined = join_responses([(1, each) for each in responses[1:]]) if len(responses) == len(trials) else None
        if not (joined and _are_alike(responses[0], joined)):
            self._stop_dividing()
        return self._divides

    def _stop_dividing(self) -> None:
        self._divides = False
        _log.warning(
            "model %r answers a request's rows differently when they run apart, so urgent requests wait for whole ones",
            self._spec.name,
        )


def _are_alike(first: Response, second: Response) -> bool:
    if (first.outputs.keys(), first.parameters) != (second.outputs.keys(), second.parameters):
        return False
    return all(are_alike(summary_of(t), summary_of(second.outputs[name])) for name, t in first.outputs.items())
