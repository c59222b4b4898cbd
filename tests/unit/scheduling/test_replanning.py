from shoal_cluster.scheduling.replanning import replanned
from shoal_cluster.scheduling.routing_table import RevisionInfo
from tests.support.pipelines import ensemble
from tests.support.specs import spec_of


def test_a_model_is_replanned_while_it_has_two_lists_of_steps_and_for_a_window_after_a_change():
    def at(now, *steps):
        configs = [spec_of(ensemble(f"{model} x>y")).config.SerializeToString() for model in steps]
        revisions = [RevisionInfo("m", 1, config, {}, False, True, {}, frozenset(), {}) for config in configs]
        return replanned(known, revisions, now, 60) == ["m"]

    known = {}
    assert not at(0, "a") and not at(1, "a", "a")
    assert at(2, "a", "b") and at(100, "a", "b")
    assert at(101, "b") and at(160, "b") and not at(162, "b")
    assert at(163) and at(164, "a") and at(165) and not at(300) and not known
