"""Chooses how a model's sequences are recovered."""

from shoal_cluster.backends.runner import Runner
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.sequences.recovery import RecoveryPolicy


def recovery_policy(runner: Runner) -> RecoveryPolicy:
    """Raises ConfigError if the config asks for more than the model allows."""
    backend, options = runner.backend, runner.spec.options
    # A model that declares state is assumed to have no other.
    visible = bool(runner.spec.state_outputs) or backend.can_snapshot or not backend.keeps_state
    if options.recovery == "exact" and not visible:
        raise ConfigError(
            f"model {runner.spec.name!r}: shoal.recovery cannot be exact, because the model keeps its state to itself; "
            "declare the state in sequence_batching, add snapshot and restore methods, or use replay"
        )
    mode = options.recovery or ("none" if not options.replicate_state else "exact" if visible else "replay")
    return RecoveryPolicy(mode, visible, options.max_replay_bytes)
