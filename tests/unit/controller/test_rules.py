import pytest

from shoal_cluster.config.options import ModelOptions
from shoal_cluster.controller.plan import placement
from shoal_cluster.controller.plan.autoscale import Autoscaler
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.reconcile import Backoff, reconcile
from shoal_cluster.controller.plan.state import InstanceRecord, Lifecycle
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.host_policy import HostPolicy, read_policies
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance.spec import InstanceSpec
from shoal_cluster.scheduling.messages import Timing
from shoal_cluster.scheduling.statistics import Counts


def spec(name, revision="r", kind="CPU", device=0, **policy):
    return InstanceSpec(revision, "m", 1, name, kind, device, False, "p", HostPolicy(**policy))


def instance(name, phase=Lifecycle.READY, **fields):
    return InstanceRecord(name, spec(name), since=0, phase=phase, **fields)


def actions(wanted, instances, drained=False):
    specs = list(map(spec, wanted))
    result = reconcile(specs, specs, instances, lambda _: True, lambda _: drained)
    return ["".join(item.name for item in items) for items in (result.start, result.drain, result.stop)]


def test_reconciling_starts_what_is_missing_drains_what_is_surplus_and_then_rests():
    assert actions("ab", [instance("a")]) == ["b", "", ""]
    assert actions("a", [instance("a"), instance("b"), instance("c", Lifecycle.STARTING)]) == ["", "b", "c"]
    assert actions("a", [instance("a"), instance("b", Lifecycle.DRAINING)]) == ["", "", ""]
    assert actions("a", [instance("a"), instance("b", Lifecycle.DRAINING)], drained=True) == ["", "", "b"]


def test_a_replaced_instance_serves_until_its_successor_is_ready():
    old = instance("a", replaced=True)
    assert actions("a", [old]) == ["a", "", ""]
    assert actions("a", [old, instance("a", Lifecycle.STARTING)]) == ["", "", ""]
    assert actions("a", [old, instance("a")]) == ["", "a", ""]


def test_restarts_back_off_up_to_a_limit_and_start_afresh_after_a_stable_run():
    backoff, crashing = Backoff(), instance("a", Lifecycle.STARTING)
    assert [backoff.crashed(crashing, 100) for _ in range(9)] == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert not backoff.allows(crashing.spec, 129.9) and backoff.allows(crashing.spec, 130)
    assert backoff.crashed(instance("a"), 200) == 0


def node(name, labels=(), **resources):
    return Node(name, name, dict(labels), resources, resources)


def test_placement_counts_its_own_reservations_and_reads_rays_selectors():
    nodes = [node("a", {"zone": "x"}, CPU=4), node("b", {"zone": "y"}, CPU=4, GPU=2)]
    taken = [InstanceRecord("t", spec("t", "other", cpus=3), 0, node_id="a")]
    assert placement.rank_nodes(spec("s", cpus=2), nodes, taken)[0].id == "b"
    assert placement.rank_nodes(spec("s", labels={"zone": "!in(y, z)"}), nodes, taken)[0].id == "a"
    assert placement.rank_nodes(spec("s", kind="GPU", device=1), nodes, [])[0].id == "b"
    assert placement.explain(spec("s", kind="GPU", device=2), nodes, []).endswith(
        "lacks GPU 2 (kind: KIND_CPU needs none)"
    )


def test_autoscaling_doubles_at_most_and_shrinks_only_after_the_delay():
    scaler, counts = Autoscaler(ModelOptions(max_instances=9, target_queue_ms=100, scale_down_delay_secs=10)), Counts()
    assert scaler.wanted(counts, 0, 2, 2, now=0) == 2
    counts.record_successes([5] * 10, 10, away_s=0, timing=Timing(10, infer_ns=4 * 10**9))
    assert scaler.wanted(counts, 0, 2, 2, now=2) == 4
    assert scaler.wanted(counts, 5, 4, 2, now=4) == 4
    assert [scaler.wanted(counts, 0, 4, 4, now) for now in (6, 12, 14)] == [4, 4, 3]


@pytest.mark.parametrize(
    "flag", ["a", "a,cpu-cores=3-1", "a,cpu-cores=x", "a,numa-node=-1", "a,gpus=1.5", "a,memory=lots"]
)
def test_a_bad_host_policy_is_refused(flag):
    with pytest.raises(ConfigError, match=r"host.policy"):
        read_policies(None, [flag])


def test_flags_a_windows_file_and_a_serve_config_give_the_same_policy(tmp_path):
    (path := tmp_path / "p.yaml").write_bytes(
        "p:\r\n  cpu-cores: 0-1\r\n  labels: {spot: true}\r\n".encode("utf-8-sig")
    )
    args = {"model-repository": "x", "host_policies": {"p": {"cpu_cores": "0-1", "labels": {"spot": True}}}}
    from_flags = read_policies(None, ["p,cpu-cores=0-1", "p,labels.spot=true"])
    assert from_flags == read_policies(str(path), []) == Settings.from_mapping(args).host_policies
