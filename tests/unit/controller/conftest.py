"""A planner with a fake clock, one router, and instances that do what each test says."""

import itertools
from functools import partial

import msgspec
import pytest

from shoal_cluster.controller.plan import placement, views
from shoal_cluster.controller.plan.actions import Verb
from shoal_cluster.controller.plan.instance_groups import expand
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.planner import Planner
from shoal_cluster.controller.plan.state import ClusterState, Lifecycle, Load
from shoal_cluster.controller.saved_state import SavedState, join_parts, parts_of
from shoal_cluster.core.address import Address
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance.spec import Condition, Health, Loaded
from shoal_cluster.repository.revision import read_versions
from shoal_cluster.scheduling.routing_table import Report, SyncRequest
from tests.support.models import XY, write_model


def node(name, labels=(), draining=False, **resources):
    return Node(name, name, dict(labels), resources, resources, draining)


class World:
    """Stands in for the controller's actor, and keeps the lines that it would log."""

    def __init__(self, repository):
        self.repository = repository
        self.now = 1000.0
        self.nodes = [node("a", CPU=4), node("b", CPU=4)]
        self.planner = Planner(ClusterState(), Settings(), self.now)
        self.report = Report(about={"role": "router", "node": "a"})
        self.actions = []
        self._saved = {}
        self._numbers = itertools.count(1)

    @property
    def state(self):
        return self.planner.state

    def configure(self, **settings):
        self.planner.settings = Settings.from_mapping(settings)

    def restart(self):
        self._save(self.state.touched)
        self.planner = Planner(join_parts(self._saved).state, self.planner.settings, self.now)

    def _save(self, models):
        self._saved |= parts_of(SavedState(state=self.state), models, with_counts=True)

    def _check_that_nothing_was_overlooked(self):
        """A step looks only at some models, but must leave the table and the checkpoint as if it had seen all."""
        state, table, instances = self.state, self.planner.routing_table, self.planner.instances
        facts = instances.on_their_way(state), self.planner.subscribers.reports(), instances.failures
        assert table.revisions == views.routable_revisions(state, *facts, instances.hopeless)
        assert table.index == views.index(state, instances.failures)
        assert join_parts(self._saved).state == state

    def write(self, name="m", config="", versions=(1,), tensors=XY):
        for version in versions:
            folder = write_model(self.repository, name, tensors + config, version=version)
        return folder

    def begin_load(self, name="m", atomic=False, listed=None, scale=None):
        settings, policies = self.planner.settings, self.planner.settings.host_policies
        count_gpus = partial(placement.gpu_count, self.nodes, on_demand=self.state.on_demand)
        gpus = {key: count_gpus(policy) for key, policy in policies.items()}
        locations = [str(self.repository / name)]
        revisions, failures = read_versions(name, locations, settings, count_gpus(), None, listed, gpus)
        versions = [expand(revision, settings, self.nodes, scale) for revision in revisions]
        self.planner.begin_load(name, Load(versions, "a test asked", failures, atomic))

    def load(self, name="m", failing=(), **options):
        self.begin_load(name, **options)
        self.settle(failing)
        return self.planner.models.outcome(name)

    def step(self, seconds=0, on_timer=True):
        """Plans once, and then lets the router report and the stopped actors die."""
        self.now += seconds
        actions = self.planner.plan(self.nodes, self.now, on_timer=on_timer)
        self._save(self.planner.planned)
        self._check_that_nothing_was_overlooked()
        self.actions += actions
        self.report.serial = self.planner.routing_table.serial
        report = msgspec.msgpack.decode(msgspec.msgpack.encode(self.report), type=Report)
        self.planner.heard(SyncRequest("router", report, next(self._numbers)), self.now)
        for action in actions:
            if action.verb is Verb.STOP_INSTANCE:
                self.planner.instances.gone(action.target)
        return [action.verb for action in actions]

    def settle(self, failing=()):
        """`failing` has the names of the models, and the numbers of the versions, that cannot load."""
        for _ in range(6):
            self.step()
            for instance in self.instances(Lifecycle.STARTING):
                if instance.spec.version in failing or instance.spec.model in failing:
                    self.health(instance, Condition.FAILED, "bad weights")
                elif instance.node_id:
                    self.health(instance, Condition.READY)

    def health(self, instance, condition, detail="", takes_bytes=0):
        health = Health(1, condition, detail, instance.node_id, 7)
        if condition in (Condition.READY, Condition.UNHEALTHY):
            address = Address(instance.name, instance.node_id, "/socket", 7)
            loaded = Loaded(self.state.find_version(instance.spec.model, instance.spec.revision).revision.config, True)
            health = msgspec.structs.replace(
                health, address=address, loaded=loaded, loaded_bytes=takes_bytes, peak_bytes=takes_bytes
            )
        self.planner.instances.reported(instance.name, health, self.now)

    def instances(self, phase=Lifecycle.READY):
        return [instance for instance in self.state.instances.values() if instance.phase is phase]

    def serving(self, name="m"):
        revisions = self.planner.routing_table.revisions.values()
        return sorted(info.version for info in revisions if info.current and info.model == name)

    def index(self):
        return [(row.version, row.state) for row in self.planner.routing_table.index]

    def take_log(self):
        lines = [str(action) for action in self.actions if action.verb is not Verb.STOP_INSTANCE]
        self.actions = []
        return lines


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)
