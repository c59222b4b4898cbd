from types import SimpleNamespace

from shoal_cluster.instance.stateful import StatefulService
from shoal_cluster.sequences.messages import Adopt


def test_a_message_that_was_held_up_on_an_abandoned_channel_is_ignored():
    handled = []
    service = StatefulService(None, SimpleNamespace(submit=lambda job: handled.append(job.args[1].runs)))
    for number, epoch, name in ((1, 1, "first"), (2, 1, "fallback"), (1, 1, "held up"), (1, 2, "next home")):
        service.receiver.received(SimpleNamespace(number=number), Adopt(epoch, name))
    assert handled == ["first", "fallback", "next home"]
