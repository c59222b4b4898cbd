"""Chooses a request's revision, completes the request and validates it, from each routing table's plan."""

import contextlib
import functools
import hashlib
import itertools
import math
import operator
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from shoal_cluster.config.ensemble import steps_of
from shoal_cluster.config.spec import Labels, ModelSpec
from shoal_cluster.core.errors import Code, InvalidRequest, Unavailable
from shoal_cluster.core.reply import Lot, Reply
from shoal_cluster.core.request import Request
from shoal_cluster.core.tensors import DTYPES, Tensor
from shoal_cluster.routing.scope import Scope
from shoal_cluster.routing.served_model import ServedModel
from shoal_cluster.scheduling import traffic
from shoal_cluster.scheduling.effects import Reach
from shoal_cluster.scheduling.validation import BatchingInfo
from shoal_cluster.sequences.ways import Leads


class Admitted(NamedTuple):
    """A request that has passed validation, with all that came with it."""

    served: ServedModel
    request: Request
    batching: BatchingInfo
    reply: Reply
    deadline: float
    scope: Scope
    plan: "ModelPlan"

    @property
    def is_counted(self) -> bool:
        """Whether it is a pipeline's step with a client's key, or with a number in place of one."""
        request = self.request
        has_identity = request.has_client_key if request.request_id else request.number is not None
        return bool(has_identity and request.sequence_id and self.plan.leads_to_sequences)


@dataclass(frozen=True, slots=True)
class ModelPlan:
    """What one routing table says of one model."""

    revisions: dict[str, ServedModel]
    """All of them by ID, the highest version first and a rollout's candidates last."""
    versions: dict[str, ServedModel]
    """The current ones by version, in that order."""
    weights: dict[ServedModel, float]
    stateful: list[ServedModel]
    leads_to_sequences: bool
    """Whether it is stateful, can call others, or is an ensemble with such a step."""
    keeps_order: bool
    """Whether its current revisions are all stateful, and so order steps themselves."""

    @property
    def reach(self) -> Reach:
        reaches = (served.reach for served in self.revisions.values() if self.leads_to_sequences)
        return functools.reduce(operator.or_, reaches, Reach.NONE)

    @property
    def retired(self) -> list[ServedModel]:
        """The replaced revisions that remain because they have open sequences."""
        return [served for served in self.stateful if not served.info.current]

    def find(self, version: str) -> ServedModel | None:
        """Returns a version, or for "" the highest that is ready."""
        if not self.versions:
            return None
        if version:
            retired = (served for served in self.stateful if str(served.spec.version) == version)
            return self.versions.get(version) or next(retired, None)
        if len(self.versions) > 1:
            for served in self.versions.values():
                if served.ready:
                    return served
        return next(iter(self.versions.values()))

    def by_weight(self, served: ServedModel, key: object) -> ServedModel:
        """Returns the version for a request that names none. `served` is the one that `find` gave."""
        decoupled = served.spec.decoupled
        ready = {other: w for other, w in self.weights.items() if other.ready and other.spec.decoupled == decoupled}
        return traffic.choose(ready, key) if ready else served

    def admit(self, served: ServedModel, request: Request, scope: Scope) -> tuple[ServedModel, BatchingInfo]:
        """Returns the revision that will serve a request, which may not be `served`. Raises ShoalError."""
        is_split = bool(self.weights) and not (scope.pinned or scope.session)
        if is_split:
            if not scope.is_chosen:
                served = self.by_weight(served, request.sequence_id or request.request_id)
            served = _within_config(served, request)
        if scope.lot:
            served = self._as_in_lot(served, scope.lot, scope.pin(served.spec.version))
        if served.spec.seed_input or served.spec.iterative:
            complete(served.spec, request)
        try:
            batching = served.validator.validate(request)
        except InvalidRequest as error:
            served, batching = self._validate_on_retired(served, request, scope, error)
        if is_split:
            batching = msgspec.structs.replace(batching, is_split=True)
        elif served.spec.decoupled and (scope.pinned or scope.session):
            batching = msgspec.structs.replace(batching, is_pinned=True)
        if scope.affinity:
            batching = msgspec.structs.replace(batching, affinity=scope.affinity)
        if served.info.dormant:
            served.wake(request.priority)
        elif served.info.refusal:
            served.counts.record_failure(Code.UNAVAILABLE)
            raise Unavailable(served.info.refusal)
        if request.callers:
            batching = served.avoid_callers(request, batching)
        return served, batching

    def successor_of(self, old: ServedModel, is_pinned: bool) -> ServedModel | None:
        """Returns the revision for a stream that still waits for one which has been replaced."""
        new = self.versions.get(str(old.spec.version)) if is_pinned else self.find("")
        if new and not is_pinned:
            new = self.by_weight(new, None)
            new = new.baseline or new  # A candidate takes only requests that it can be judged by.
        return new if new and new.spec.decoupled and not new.spec.stateful else None

    def _as_in_lot(self, served: ServedModel, lot: Lot, pin: int) -> ServedModel:
        first = self.revisions.get(lot.revision_of(served.spec.name, pin))
        if first and first.info.current:
            return first
        lot.serve(served.spec.name, pin, served.revision)
        return served

    def _validate_on_retired(
        self, served: ServedModel, request: Request, scope: Scope, error: InvalidRequest
    ) -> tuple[ServedModel, BatchingInfo]:
        """A step that the current revision refuses may belong to a sequence on an earlier one, with other tensors."""
        if request.sequence_id and not request.start:
            for retired in (old for old in self.retired if not scope.pinned or old.spec.version == served.spec.version):
                with contextlib.suppress(InvalidRequest):
                    return retired, retired.validator.validate(request)
        served.counts.record_failure(error.code)
        raise error


NO_PLAN = ModelPlan({}, {}, {}, [], leads_to_sequences=False, keeps_order=True)


def make_plans(revisions: Iterable[ServedModel]) -> dict[str, ModelPlan]:
    """Also gives each revision its `leads`, and each candidate of a rollout its baseline."""
    ordered = sorted(revisions, key=lambda served: (served.is_candidate, -served.spec.version, served.revision))
    leading = _leading_to_sequences([served.spec for served in ordered])
    by_model: dict[str, list[ServedModel]] = {}
    for served in ordered:
        by_model.setdefault(served.spec.name, []).append(served)
    plans = {model: _plan_of(own, model in leading) for model, own in by_model.items()}
    for served in ordered:
        served.leads = _leads_of(served, plans)
    return plans


def _leads_of(served: ServedModel, plans: dict[str, ModelPlan]) -> dict[str, Leads]:
    leads: dict[str, Leads] = {"": {"": True} if served.spec.may_call else {}}
    for output, steps in served.steps_by_output.items():
        for step in steps:
            plan = plans.get(step.model, NO_PLAN)
            name = f"{step.model}/{step.version}"
            leads[""][name] = leads.setdefault(output, {})[name] = plan.leads_to_sequences or not plan.versions
    return leads


def _plan_of(revisions: list[ServedModel], leads_to_sequences: bool) -> ModelPlan:
    current = [served for served in revisions if served.info.current]
    stable = [served for served in current if not served.is_candidate]
    versions: dict[str, ServedModel] = {}
    for served in current:
        served.baseline = max(stable, key=lambda other: other.info.weight or 0) if served.is_candidate else None
        versions.setdefault(str(served.spec.version), served)
    return ModelPlan(
        {served.revision: served for served in revisions},
        versions,
        {served: served.info.weight for served in current if served.info.weight},
        [served for served in revisions if served.spec.stateful],
        leads_to_sequences,
        keeps_order=all(served.spec.stateful for served in current),
    )


def _leading_to_sequences(specs: list[ModelSpec]) -> set[str]:
    found = {spec.name for spec in specs if spec.stateful or spec.may_call}
    ensembles = [(spec.name, {step.model for step in steps_of(spec.config)}) for spec in specs if spec.is_ensemble]
    while more := {name for name, members in ensembles if members & found} - found:
        found |= more
    return found


def _within_config(chosen: ServedModel, request: Request) -> ServedModel:
    """A candidate gets no request that contradicts its config."""
    if chosen.baseline:
        complete(chosen.spec, copy := msgspec.structs.replace(request, inputs=dict(request.inputs)))
        try:
            chosen.validator.validate(copy)
        except InvalidRequest:
            return chosen.baseline
    return chosen


def complete(spec: ModelSpec, request: Request) -> None:
    """Adds a seed, with which a second run repeats the first, and makes a lone iterative request a sequence."""
    number = _number_for(request)
    if (name := spec.seed_input) and name not in request.inputs:
        wanted = spec.inputs[name]
        shape = tuple(map(abs, wanted.shape))
        if spec.max_batch_size:
            shape = (min(max(spec.rows_in(request), 1), spec.max_batch_size), *shape[1:])
        seeds = (number % 2**30 + np.arange(math.prod(shape))).astype(DTYPES[wanted.datatype])
        request.inputs[name] = Tensor.from_array(seeds.reshape(shape))
        if not request.request_id:
            request.incidental += (name,)
    if spec.iterative and not request.sequence_id:
        request.sequence_id = str(number) if spec.sequence_id_type is str else number
        request.start = request.end = True


def _number_for(request: Request) -> int:
    """A repeat under the same key must be the same request, in every release."""
    if not request.request_id:
        return secrets.randbits(63) or 1
    return int.from_bytes(hashlib.sha256(repr((request.request_id, request.sequence_id)).encode()).digest()[:8]) >> 1


def labels_of(served: ServedModel, answering: Mapping[str, Sequence[ServedModel]]) -> Labels:
    """Returns the class labels of its outputs. An ensemble's output has those of the step that produces it.

    `answering` has each model's revisions that a request may go to.
    """

    def of_revision(revision: ServedModel, output: str) -> list[str]:
        if output in revision.info.labels or not revision.spec.is_ensemble:
            return revision.info.labels.get(output, [])
        for step in steps_of(revision.spec.config):
            for own in (own for own, shared in step.outputs.items() if shared == output):
                members = answering.get(step.model, ())
                return _agreed(of_revision(m, own) for m in members if step.version in ("", str(m.spec.version)))
        return []

    rivals = dict.fromkeys([served, *answering.get(served.spec.name, ())])
    found = {output: _agreed(of_revision(rival, output) for rival in rivals) for output in served.spec.outputs}
    return {output: labels for output, labels in found.items() if labels}


def _agreed(lists: Iterable[list[str]]) -> list[str]:
    """In a rollout either revision may answer, so a class that they name differently gets no label."""
    first, *others = list(lists) or [[]]
    if all(other == first for other in others):
        return first
    names = ({name for name in row if name is not None} for row in itertools.zip_longest(first, *others))
    return [own.pop() if len(own) == 1 else "" for own in names]
