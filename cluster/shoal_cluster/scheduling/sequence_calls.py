"""A router's answer to an instance whose model is about to call a sequence from a batch.

Such a call has an effect, so from then on the batch may run again only whole and under the same key. Each member that
a client may repeat first notes this in the journal, because the repeat may come through another router.
"""

from collections.abc import Callable

from shoal_cluster.core.request import mint_request_id
from shoal_cluster.scheduling.messages import Calling, Proceed
from shoal_cluster.scheduling.scheduler import Batch
from shoal_cluster.scheduling.targets import Target


def permit_calls(target: Target, calling: Calling, refused: Callable[[Batch, bool], None]) -> None:
    """Sends the instance a `Proceed`, perhaps later. `refused` takes the batch, and whether it may run afresh."""
    batch = target.batches.get(calling.batch) or target.streams.get(calling.batch)
    if batch is None:  # Its requests have been answered, perhaps by another instance.
        target.send(Proceed(calling.batch, mint_request_id() if calling.batch > target.recalled else 0))
        return
    members = [batch.requests[index] for index in calling.members] or batch.requests
    hooks = [pending.before_call for pending in batch.live() if pending.before_call and not batch.key]
    answers: list[bool] = []

    def answered(accepted: bool) -> None:
        answers.append(accepted)
        if len(answers) <= len(hooks):
            return
        if batch.recalled or not all(answers) or (not batch.key and set(batch.withdrawn).intersection(members)):
            batch.void = True
            refused(batch, all(answers))
        elif not batch.key:
            batch.key = mint_request_id()
            if calling.members and all(pending.batch is batch for pending in members):
                batch.whole = [(pending, pending.request) for pending in members]
            for pending in batch.live():
                pending.had_effects = True
        target.send(Proceed(calling.batch, batch.key))

    for hook in hooks:
        hook(len(calling.members) != 1, answered)
    answered(True)
