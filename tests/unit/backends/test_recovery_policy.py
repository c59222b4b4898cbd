"""Which recovery a model gets, from its config and from where it keeps its state."""

import pytest

from shoal_cluster.backends.stepping import recovery_policy
from shoal_cluster.core.errors import ConfigError
from tests.support.models import option, write_model
from tests.support.specs import runner_of
from tests.support.stateful import CONTROLS, IMPLICIT, IO, PRIVATE, SNAPSHOTS, STATE, sequences

MODELS = {"tensors": (STATE % "", IMPLICIT), "snapshots": (CONTROLS, SNAPSHOTS), "private": (CONTROLS, PRIVATE)}


def policy_of(repository, state, **options):
    body, source = MODELS[state]
    config = IO + sequences(body) + "".join(option(f"shoal.{name}", value) for name, value in options.items())
    return recovery_policy(runner_of(write_model(repository, "m", config, source)))


@pytest.mark.parametrize(
    ("state", "options", "mode"),
    [
        ("tensors", {}, "exact"),
        ("snapshots", {}, "exact"),
        ("private", {}, "replay"),
        ("tensors", {"recovery": "replay"}, "replay"),
        ("private", {"recovery": "none"}, "none"),
        ("tensors", {"replicate_state": "false"}, "none"),
        ("tensors", {"replicate_state": "true"}, "exact"),
    ],
)
def test_the_mode_follows_the_state_unless_the_config_names_one(tmp_path, state, options, mode):
    policy = policy_of(tmp_path, state, max_replay_bytes=1000, **options)
    assert (policy.mode, policy.visible, policy.max_log_bytes) == (mode, state != "private", 1000)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"recovery": "exact"}, "keeps its state to itself"),
        ({"recovery": "always"}, "cannot be 'always'"),
    ],
)
def test_a_mode_that_cannot_work_is_refused(tmp_path, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        policy_of(tmp_path, "private", **options)
