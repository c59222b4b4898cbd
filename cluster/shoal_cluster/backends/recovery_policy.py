"""Chooses how a model's sequences are recovered."""

from shoal_cluster.backends.base import OwnState
from shoal_cluster.backends.runner import Runner
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.sequences.recovery import RecoveryPolicy


def recovery_policy(runner: Runner) -> RecoveryPolicy:
    """Raises ConfigError if the config asks for more than the model allows."""
    options = runner.spec.options
    visible = _has_visible_state(runner)
    if options.recovery == "exact" and not visible:
        raise ConfigError(
            f"model {runner.spec.name!r}: shoal.recovery cannot be exact, because the model keeps its state to itself; "
            "move all of it to the state tensors of sequence_batching, add snapshot and restore methods, or use replay"
        )
    mode = options.recovery or ("exact" if visible else "replay")
    return RecoveryPolicy(mode, visible, options.max_replay_bytes)


def _has_visible_state(runner: Runner) -> bool:
    """A model that declares state is taken to have no other, unless its file shows otherwise."""
    backend = runner.backend
    if backend.own_state is OwnState.POSSIBLE:
        return backend.can_snapshot or bool(runner.spec.state_outputs)
    return backend.own_state is OwnState.NONE
