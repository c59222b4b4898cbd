"""Which instance gets a request whose beginning one of them may have cached."""

from types import SimpleNamespace

from shoal_cluster.scheduling.targets import Target, Targets


def router():
    targets = Targets()
    for name in "ABC":
        targets.add(Target(name=name, heard_at=0, send=print, local=True, policy="", room=8, opens_at_once=True))
    return targets


def choice(targets, affinity):
    pending = SimpleNamespace(affinity=affinity, rows=1, avoid=None, policies=None)
    return targets.with_affinity(pending, targets.shortlist(pending))


def test_routers_choose_alike_for_a_new_beginning_and_spread_different_ones():
    first, second = ([choice(targets, affinity).name for affinity in range(1, 60)] for targets in (router(), router()))
    assert first == second and set(first) == set("ABC")


def test_a_known_beginning_leaves_its_instance_only_when_that_is_far_busier_full_or_draining():
    own = choice(targets := router(), 7)
    own.streams = dict.fromkeys(range(2))
    assert choice(targets, 7) is own and choice(targets, 8) is not own
    own.streams = dict.fromkeys(range(3))
    second = choice(targets, 7)
    targets.set_draining(second.name, True)
    third = choice(targets, 7)
    assert len({own, second, third}) == 3
    third.room = 0
    targets.regroup(third)
    assert choice(targets, 7) is own
