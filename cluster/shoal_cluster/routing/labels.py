"""Finds the class labels for each model's outputs. An ensemble's output has those of the step that produces it."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from shoal_cluster.config.ensemble import steps_of
from shoal_cluster.config.spec import Labels
from shoal_cluster.routing.served_model import ServedModel


def labels_of(served: ServedModel, answering: Mapping[str, Sequence[ServedModel]]) -> Labels:
    """`answering` has each model's revisions that a request may go to."""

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
