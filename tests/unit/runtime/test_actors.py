import ray

from shoal_cluster.controller.actor import Controller
from shoal_cluster.runtime.actors import for_any_release


def test_a_release_that_lacks_a_method_can_still_unpickle_the_actors_class(monkeypatch):
    pickled = ray.cloudpickle.dumps(ray.remote(for_any_release(Controller)).__ray_metadata__.modified_class)
    monkeypatch.delattr(Controller, "roll_back")
    assert issubclass(ray.cloudpickle.loads(pickled), Controller)
